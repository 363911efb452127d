//! Inline sends, batches, credits and settings, as the domain's counters show them.

use rucx_ucs::Status;
use rucx_ucs::config::Config;
use rucx_uct::*;

use crate::node::Nodes;

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_message_is_inline_up_to_the_advertised_limit() {
    let mut nodes = Nodes::new(&[("UCX_IB_TX_MIN_INLINE", "800")]);
    let [ours, theirs] = nodes.connect(0, 1);
    let (limit, header) = (ours.attr.inline.unwrap().max, Header::new(0, [0; Header::MAX_WORDS]));
    assert!((64..800).contains(&limit), "the device cannot have granted all: {limit}");
    for (len, inline) in [(limit, 1), (limit + 1, 1)] {
        let mut source = vec![5; len];
        nodes.until(|all| all[0].iface.send(ours.ep, &header, &[Bytes::of(&source)], len, Method::Inline));
        source.fill(0);
        assert_eq!((nodes.receive(theirs), nodes.all[0].counter("inline_requests")), (vec![5; len], inline));
    }
}

// Soft-RoCE takes more than a queue's depth, which a card refuses.
#[test]
#[ignore = "runs in the RDMA guest"]
fn no_more_is_posted_than_each_queue_holds() {
    for limit in ["UCX_IB_TX_QUEUE_LEN", "UCX_RC_TX_CQ_LEN", "UCX_IB_TX_MAX_BUFS"] {
        let mut nodes = Nodes::new(&[(limit, "20")]);
        let ([ours, _], at) = (nodes.connect(0, 1), nodes.all[1].target(0));
        nodes.run(ours, Work::FetchAdd(0), at).unwrap();
        let (iface, work) = (nodes.all[0].iface.rma().unwrap(), Work::FetchAdd(1));
        // SAFETY: an atomic names no local memory.
        let taken = (0..100).take_while(
            |&token| unsafe { iface.post(ours.ep, work, at, TransferToken(token)) } == Ok(Posted::Yes),
        );
        assert_eq!(taken.count(), 20, "{limit}");
        for token in 0..20 {
            let completion = nodes.until(|all| all[0].completed.pop_front());
            assert_eq!((completion.token.0, completion.result), (token, Ok(token)));
        }
        // The greeting, the first atomic, a batch of 16 and one of 4.
        assert_eq!(["requests", "doorbells"].map(|name| nodes.all[0].counter(name)), [22, 4]);
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_sender_stops_at_its_window_and_most_sends_are_unsignalled() {
    let mut nodes = Nodes::new(&[("UCX_RC_FC_WND_SIZE", "40"), ("UCX_RC_TX_CQ_MODERATION", "10")]);
    let ([ours, theirs], header) = (nodes.connect(0, 1), Header::new(0, []));
    nodes.until(|all| (all[0].counter("connections") == 1).then_some(()));
    let sender = &mut nodes.all[0];
    let taken = (0..100).take_while(|_| {
        sender.progress();
        sender.iface.send(ours.ep, &header, &[], 0, Method::Inline).is_some()
    });
    assert_eq!((taken.count(), sender.counter("signalled_requests")), (40, 4));
    nodes.send(ours, &[b"last"]);
    assert_eq!((0..41).map(|_| nodes.receive(theirs)).last().unwrap(), b"last");
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_burst_shares_segments() {
    let mut nodes = Nodes::new(&[]);
    let [ours, theirs] = nodes.connect(0, 1);
    (0..1000_u64).for_each(|number| nodes.send(ours, &[&number.to_le_bytes()]));
    (0..1000_u64).for_each(|number| assert_eq!(nodes.receive(theirs), number.to_le_bytes()));
    assert!(nodes.all[0].counter("requests") < 10);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn many_peers_share_the_smallest_queues() {
    let smallest = [
        ("UCX_IB_RX_QUEUE_LEN", "8"),
        ("UCX_IB_TX_MAX_BUFS", "4"),
        ("UCX_RC_TX_CQ_LEN", "4"),
        ("UCX_IB_SEG_SIZE", "256"),
    ];
    let mut nodes = Nodes::new(&smallest);
    let pairs: Vec<_> =
        (0..6).map(|_| nodes.connect(0, 1)).flat_map(|[one, other]| [(one, other), (other, one)]).collect();
    let message = |seed: u64, len: u64| (0..len).map(|index| (index * seed % 251) as u8).collect::<Vec<_>>();
    for len in [1, 5000, 300] {
        pairs.iter().for_each(|(from, _)| nodes.send(*from, &[&message(from.token, len)]));
        pairs.iter().for_each(|(from, to)| assert!(nodes.receive(*to) == message(from.token, len)));
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn the_device_proves_that_it_counts_packets() {
    assert_eq!(Nodes::new(&[]).all[0].file("packet_count"), "proven");
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn the_cost_of_registering_is_measured_only_on_request() {
    let nodes = Nodes::new(&[]);
    let (node, estimate) = (&nodes.all[0], nodes.all[0].domain.query().unwrap().reg_cost);
    assert_eq!(node.file("reg_cost_source"), "estimated");
    node.domain.calibrate();
    let measured = node.domain.query().unwrap().reg_cost;
    assert!(measured != estimate && measured.at(4096).0 > 0.0, "{measured}");
    assert_eq!([0, 1].map(|node| nodes.all[node].file("reg_cost_source")), ["measured", "estimated"]);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn the_port_is_chosen_by_the_device_unless_overridden() {
    let port = |settings| ["port/gid_index", "port/mtu"].map(|path| Nodes::new(settings).all[0].file(path));
    assert_eq!(port(&[]), ["1", "4096"]);
    assert_eq!(port(&[("UCX_IB_GID_INDEX", "0"), ("UCX_IB_PATH_MTU", "1024")]), ["0", "1024"]);
    for (name, value) in
        [("UCX_IB_GID_INDEX", "9"), ("UCX_IB_PKEY", "0x8001"), ("UCX_NET_DEVICES", "mlx5_0:1")]
    {
        let mut config = Config::defaults(&settings());
        config.set(name, value).unwrap();
        let verbs = open_domains(&config).unavailable.into_iter().find(|it| it.component == "verbs").unwrap();
        assert!(verbs.reason.to_string().contains(name), "{}", verbs.reason);
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_malformed_offer_is_refused() {
    let mut nodes = Nodes::new(&[]);
    let iface = &mut nodes.all[0].iface;
    let (ep, offer) = iface.offer(Role::Acceptor, PeerToken(1), None).unwrap();
    for bytes in [vec![], vec![0; offer.bytes.len()], vec![0xff; offer.bytes.len()]] {
        let refused = iface.connect(ep, Offer { bytes, fds: Vec::new() }, None);
        assert_eq!(refused.unwrap_err().status(), Status::InvalidParam);
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_port_going_down_is_counted_and_fails_the_atomic_that_is_under_way() {
    let link = |state| {
        assert!(
            std::process::Command::new("ip")
                .args(["link", "set", "rail1", state])
                .status()
                .unwrap()
                .success()
        )
    };
    let mut nodes = Nodes::new(&[("UCX_RC_TIMEOUT", "30ms")]);
    let ([ours, _], at) = (nodes.connect(0, 1), nodes.all[1].target(0));
    nodes.run(ours, Work::FetchAdd(1), at).unwrap();
    link("down");
    let outcome = nodes.run(ours, Work::FetchAdd(1), at);
    link("up");
    // The peer's count shows that it never ran, so it has waited in vain for a new queue pair.
    assert_eq!(outcome.unwrap_err().status(), Status::Unreachable);
    nodes.until(|all| all.iter().all(|node| node.file("events").contains("port active")).then_some(()));
    assert!(nodes.all[1].file("events").contains("1 port error"));
}
