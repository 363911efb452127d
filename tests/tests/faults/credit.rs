//! Flow control among many peers: none can stall another, and the budget alone stalls nobody for ever.

use rucx_ucp::{Access, AmId, Endpoint, RemoteData, RemoteKey, Tag, Worker};

use crate::over_each_transport;
use crate::process::{Peer, alone, await_death};
use crate::support::{Pair, Transport, assert_same, deadline, finish, finish_on, pattern, progress_until};
use crate::talk::{shown, worker, worker_with};

over_each_transport! { and_verbs:
    idle_peers_give_their_credit_back,
    a_stopped_peers_credit_is_written_off,
    a_stream_is_served_once_another_peers_flood_has_been_received,
    each_class_passes_those_that_are_not_taken,
    workers_that_all_send_first_make_room,
}

const KIB: usize = 1 << 10;
const BUDGET: usize = 2048 * KIB;

fn frugal(transport: Transport) -> Worker {
    worker_with(transport, &[("UNEXPECTED_BUDGET", &BUDGET.to_string()), ("RNDV_THRESH", "inf")])
}

/// Sends that end although nothing receives them.
fn send_unreceived(endpoint: &Endpoint, receiver: &Worker, tag: Tag, bytes: usize) {
    for _ in 0..bytes / (8 * KIB) {
        finish_on(&[endpoint.worker(), receiver], endpoint.send(tag, vec![0u8; 8 * KIB])).unwrap();
    }
}

fn receive_all(receiver: &Worker, tag: Tag, bytes: usize) {
    (0..bytes / (8 * KIB)).for_each(|_| drop(finish(receiver.recv(tag, vec![0u8; 8 * KIB])).unwrap()));
}

fn idle_peers_give_their_credit_back(transport: Transport) {
    let receiver = frugal(transport);
    let idle: Vec<_> = (0..12).map(|_| frugal(transport).connect(receiver.address()).unwrap()).collect();
    for endpoint in &idle {
        send_unreceived(endpoint, &receiver, Tag(1), 256 * KIB);
        receive_all(&receiver, Tag(1), 256 * KIB);
    }
    send_unreceived(
        &frugal(transport).connect(receiver.address()).unwrap(),
        &receiver,
        Tag(2),
        BUDGET * 7 / 8,
    );
}

fn a_stopped_peers_credit_is_written_off(transport: Transport) {
    alone(|| {
        let receiver = frugal(transport);
        let peers = [(); 12].map(|()| {
            let peer = Peer::start(|line| {
                let endpoint = line.connect(&frugal(transport));
                (0..32).for_each(|_| endpoint.send_blocking(Tag(1), &[0u8; 8 * KIB]).unwrap());
                await_death()
            });
            let endpoint = peer.line.connect(&receiver);
            receive_all(&receiver, Tag(1), 256 * KIB);
            peer.stop();
            (peer, endpoint)
        });
        send_unreceived(
            &frugal(transport).connect(receiver.address()).unwrap(),
            &receiver,
            Tag(2),
            BUDGET * 7 / 8,
        );
        drop(peers);
    });
}

fn a_stream_is_served_once_another_peers_flood_has_been_received(transport: Transport) {
    let receiver = frugal(transport);
    let [flooder, writer] = [(); 2].map(|()| frugal(transport).connect(receiver.address()).unwrap());
    let all = [&receiver, flooder.worker(), writer.worker()];
    let flood: Vec<_> = (0..BUDGET / (4 * KIB)).map(|_| flooder.send(Tag(1), vec![0u8; 8 * KIB])).collect();
    let mark = flooder.send(Tag(2), "");
    finish_on(&all, receiver.recv(Tag(2), vec![0u8; 0])).unwrap();
    let mut stream = writer.stream_send(pattern(1, BUDGET / 2));
    progress_until(&all, || shown("pending").contains("awaiting-credit").then_some(()));
    assert!(!stream.is_ready());
    receive_all(&receiver, Tag(1), 2 * BUDGET);
    finish_on(&all, stream).unwrap();
    drop((flood, mark));
}

fn each_class_passes_those_that_are_not_taken(transport: Transport) {
    let pair = Pair::between(frugal(transport), frugal(transport));
    let region = pair.b.context().register(vec![0u8; 8], Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    let others_pass = |word: &'static str| {
        pair.settle();
        pair.finish(pair.to_b.put(&key, 0, word)).unwrap();
        pair.finish(pair.to_b.flush()).and(pair.finish(pair.a.flush())).unwrap();
        assert_eq!(pair.finish(pair.to_b.get(&key, 0, vec![0u8; 8])).unwrap(), word.as_bytes());
        let put = pair.to_b.put_with_data(&key, 0, "", RemoteData(1));
        pair.until(|| pair.b.next_put().now());
        pair.finish(put).unwrap();
    };
    let mut stream = pair.to_b.stream_send(pattern(1, 2 * BUDGET));
    others_pass("a stream");
    let first = pair.to_b.send_am(AmId(1), &[], vec![0u8; 100 * KIB]);
    pair.until(|| pair.b.next_am(AmId(1)).now());
    let mut actives: Vec<_> =
        (0..100).map(|turn| pair.to_b.send_am(AmId(1), &[], pattern(turn, 8 * KIB))).collect();
    others_pass("and more");
    assert!(!stream.is_ready() && !actives[99].is_ready());

    for turn in 0..100 {
        assert_same(pair.until(|| pair.b.next_am(AmId(1)).now()).body().unwrap(), &pattern(turn, 8 * KIB));
    }
    let read = pair.finish(pair.to_a().stream_recv_exact(vec![0u8; 2 * BUDGET])).unwrap().1;
    assert_same(&read, &pair.finish(stream).unwrap());
    drop((first, actives));
}

fn workers_that_all_send_first_make_room(transport: Transport) {
    const COUNT: u64 = 3 * BUDGET as u64 / (8 * KIB as u64);
    fn send_first(endpoint: &Endpoint) {
        (0..COUNT).for_each(|turn| drop(finish(endpoint.send(Tag(1), pattern(turn, 8 * KIB))).unwrap()));
        finish(endpoint.stream_send(pattern(0, 4 * BUDGET))).unwrap();
        for turn in 0..COUNT {
            assert_same(
                &finish(endpoint.worker().recv(Tag(1), vec![0u8; 8 * KIB])).unwrap().1,
                &pattern(turn, 8 * KIB),
            );
        }
        finish(endpoint.stream_recv_exact(vec![0u8; 4 * BUDGET])).unwrap();
    }
    let warnings = || shown("events").matches("keeping more than UCX_UNEXPECTED_BUDGET (2M)").count();
    alone(|| {
        let peer = Peer::start(|line| {
            send_first(&line.connect(&frugal(transport)));
        });
        let ours = frugal(transport);
        let endpoint = peer.line.connect(&ours);
        send_first(&endpoint);
        peer.succeeds();
        assert!(warnings() <= 1);
    });
    alone(|| {
        let ours = frugal(transport);
        send_first(&ours.connect(ours.address()).unwrap());
        assert_eq!(warnings(), 1);
    });
}

#[test]
#[ignore = "long"]
fn a_large_number_of_announcements_is_held_back_too() {
    // Past the 64 MiB that their entries may always take.
    const COUNT: usize = 420_000;
    let transport = Transport::Cma;
    alone(|| {
        let receiver = worker_with(transport, &[("UNEXPECTED_BUDGET", "64K")]);
        let endpoint = worker(transport).connect(receiver.address()).unwrap();
        let all = [&receiver, endpoint.worker()];
        let sends: Vec<_> =
            (0..COUNT).map(|_| (endpoint.send(Tag(1), "."), all.map(Worker::progress)).0).collect();
        let last = endpoint.send(Tag(2), "last");
        progress_until(&all, || shown("events").contains("must wait").then_some(()));
        assert!(receiver.probe(Tag(2)).now().is_none());
        for _ in 0..COUNT / 1000 {
            let receives: Vec<_> = (0..1000).map(|_| receiver.recv(Tag(1), vec![0u8; 1])).collect();
            receives.into_iter().for_each(|receive| assert_eq!(finish_on(&all, receive).unwrap().1, b"."));
        }
        receiver.probe(Tag(2)).wait_until(deadline()).unwrap();
        drop((sends, last));
    });
}
