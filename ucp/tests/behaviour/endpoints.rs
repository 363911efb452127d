//! Connecting, closing and failing.

use rucx_ucp::{Address, EndpointOptions, Status, Tag};

use crate::over_each_transport;
use crate::support::{LARGE, Pair, Transport, assert_same, finish, pattern, status};

over_each_transport! {
    the_lanes_are_those_that_the_settings_allow,
    closing_delivers_what_was_sent,
    aborting_ends_unmatched_sends,
    closing_one_endpoint_leaves_another,
}

over_each_transport! { apart:
    a_worker_that_has_gone_is_unreachable,
    sends_outlive_their_worker,
    unused_endpoints_keep_their_names_and_places_whichever_side_connects,
}

fn the_lanes_are_those_that_the_settings_allow(transport: Transport) {
    let pair = Pair::new(transport);
    let options = EndpointOptions { name: Some("named".into()), ..EndpointOptions::default() };
    let endpoint = pair.a.connect_with(pair.b.address(), options).unwrap();
    pair.settle();
    let info = endpoint.info().unwrap();
    let mut lanes: Vec<_> = info.lanes.iter().map(|lane| lane.transport.as_str()).collect();
    lanes.sort();
    let expected: &[&str] = match transport {
        Transport::Local => &["self"],
        Transport::Cma => &["cma", "shm"],
        Transport::Shm => &["shm"],
        Transport::Tcp => &["tcp"],
        Transport::Verbs => &["verbs", "verbs"],
    };
    assert_eq!((info.name.as_str(), &lanes[..], info.error), ("named", expected, None));
}

fn unused_endpoints_keep_their_names_and_places_whichever_side_connects(transport: Transport) {
    for we_connect in [true, false] {
        let [ours, theirs] = [(); 2].map(|()| transport.context().worker().unwrap());
        let connect = |name: Option<&str>| {
            let options = EndpointOptions { name: name.map(String::from), ..EndpointOptions::default() };
            ours.connect_with(theirs.address(), options).unwrap()
        };
        finish(connect(None).close()).unwrap();
        let unused = [connect(Some("named")), connect(None)];
        let names = || unused.each_ref().map(|endpoint| endpoint.info().unwrap().name);
        assert_eq!(names(), ["named", "endpoint-2"]);
        let facing = [(); 3].map(|()| theirs.connect(ours.address()).unwrap());
        for index in [1, 0] {
            let (ours, theirs) = (&unused[index], &facing[index + 1]);
            let (from, to) = if we_connect { (ours, theirs) } else { (theirs, ours) };
            finish(from.stream_send(vec![index as u8])).unwrap();
            assert_eq!(finish(to.stream_recv(vec![9_u8])).unwrap().1, [index as u8]);
        }
        assert_eq!(names(), ["named", "endpoint-2"]);
    }
}

fn closing_delivers_what_was_sent(transport: Transport) {
    // With no time to linger, the worker's end delivers nothing.
    let pair = Pair::with(transport, &[("LINGER", "0s")]);
    let sizes = [8, LARGE, 3000, 70_001].repeat(5);
    sizes.iter().for_each(|&size| drop(pair.to_b.send(Tag(1), pattern(1, size))));
    let Pair { a, b, to_b, .. } = pair;
    finish(to_b.close()).unwrap();
    drop(a);
    for size in sizes {
        assert_same(&finish(b.recv(Tag(1), vec![0u8; size])).unwrap().1, &pattern(1, size));
    }
}

fn aborting_ends_unmatched_sends(transport: Transport) {
    let pair = Pair::new(transport);
    let endpoint = pair.a.connect(pair.b.address()).unwrap();
    let send = endpoint.send(Tag(1), pattern(1, LARGE));
    pair.until(|| pair.b.probe(Tag(1)).now());
    finish(endpoint.abort()).unwrap();
    let mut failed = finish(send).unwrap_err();
    assert_eq!(failed.error.status(), Status::Canceled);

    // The buffer is ours again, so the receiver must not take what is now in it for the message.
    failed.buffer.fill(0);
    let mut receive = pair.b.recv(Tag(1), vec![0u8; LARGE]);
    pair.settle();
    receive.cancel();
    assert!(pair.finish(receive).is_err());
}

fn closing_one_endpoint_leaves_another(transport: Transport) {
    let pair = Pair::new(transport);
    let waiting = pair.to_b.send(Tag(1), pattern(1, LARGE));
    for turn in 0..50u8 {
        let other = pair.a.connect(pair.b.address()).unwrap();
        pair.finish(other.send(Tag(2), vec![turn])).unwrap();
        assert_eq!(pair.finish(pair.b.recv(Tag(2), vec![0u8])).unwrap().1, [turn]);
        pair.finish(if turn % 2 == 0 { other.close() } else { other.abort() }).unwrap();
    }
    assert_same(
        &pair.finish(pair.b.recv(Tag(1), vec![0u8; LARGE])).unwrap().1,
        &pair.finish(waiting).unwrap(),
    );
}

fn a_worker_that_has_gone_is_unreachable(transport: Transport) {
    let context = transport.context();
    let (worker, address) = (context.worker().unwrap(), context.worker().unwrap().address().clone());
    let endpoint = worker.connect(&address).unwrap();
    assert_eq!(status(finish(endpoint.send(Tag(1), "anyone?"))), Status::Unreachable);
    assert_eq!(endpoint.failure().wait().status(), Status::Unreachable);
    finish(endpoint.close()).unwrap();
}

fn sends_outlive_their_worker(transport: Transport) {
    let receiver = transport.context().worker().unwrap();
    let endpoint = transport.context().worker().unwrap().connect(receiver.address()).unwrap();
    (0..500u64).for_each(|turn| _ = finish(endpoint.send(Tag(1), vec![turn; 20])).unwrap());
    drop(endpoint);
    for turn in 0..500u64 {
        assert_eq!(finish(receiver.recv(Tag(1), vec![0u64; 20])).unwrap().1, [turn; 20]);
    }
}

#[test]
fn workers_with_no_transport_in_common_are_told_what_to_change() {
    let (a, b) = (Transport::Shm.context().worker().unwrap(), Transport::Tcp.context().worker().unwrap());
    let sent = a.connect(b.address()).and_then(|endpoint| Ok(finish(endpoint.send(Tag(1), "hi"))?));
    let error = sent.unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    assert!(error.to_string().contains("UCX_TLS"), "{error}");
}

#[test]
fn a_damaged_address_is_refused() {
    let bytes = Transport::Tcp.context().worker().unwrap().address().to_bytes();
    assert_eq!(Address::from_bytes(&bytes).unwrap().to_bytes(), bytes);
    for at in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x10;
        assert!(Address::from_bytes(&damaged).is_err(), "byte {at}");
        assert!(Address::from_bytes(&bytes[..at]).is_err(), "{at} bytes");
    }
}
