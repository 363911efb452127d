//! Endpoints and connections that come and go.

use std::time::{Duration, Instant};

use rucx_ucp::{Access, Address, Endpoint, Status, Tag, Worker};
use rustix::process::Resource;

use crate::confine::limit;
use crate::over_each_transport;
use crate::process::{Holdings, Peer, alone, await_death, heap_in_use, memory};
use crate::support::{Pair, Transport, finish, finish_on, progress_until, status};
use crate::talk::{await_drained_queues, hear_key, meet, shown, worker};
use crate::timed::Pace;

over_each_transport! { and_verbs:
    a_connection_goes_with_its_last_endpoint,
    endpoints_face_each_other_on_a_later_connection,
    endpoints_made_while_a_connection_ends_lose_nothing,
    a_server_keeps_nothing_of_closed_endpoints,
    a_forced_close_frees_the_worker_from_a_stopped_peer,
}

fn visit(from: &Worker, to: &Worker) {
    let endpoint = from.connect(to.address()).unwrap();
    finish_on(&[from, to], endpoint.send(Tag(1), "hello")).unwrap();
    finish_on(&[from, to], endpoint.close()).unwrap();
    finish_on(&[from, to], to.recv(Tag(1), vec![0u8; 5])).unwrap();
}

fn await_disconnection(workers: &[&Worker]) {
    progress_until(workers, || shown("peer_name").is_empty().then_some(()));
}

fn a_connection_goes_with_its_last_endpoint(transport: Transport) {
    alone(|| {
        let (client, servers) = (worker(transport), [(); 4].map(|()| worker(transport)));
        let tour = || {
            let last = client.connect(servers[0].address()).unwrap();
            last.wait_connected().unwrap();
            servers.iter().for_each(|server| visit(&client, server));
            assert!(!shown("peer_name").is_empty());
            finish(last.close()).unwrap();
            await_disconnection(&[&client]);
            await_drained_queues(&[&client]);
            Holdings::now()
        };
        // The first connection makes what later ones share.
        let first = tour();
        assert_eq!(tour(), first);

        let kept = servers[0].connect(client.address()).unwrap();
        visit(&client, &servers[0]);
        finish(kept.send(Tag(2), "still here")).unwrap();
        finish(client.recv(Tag(2), vec![0u8; 10])).unwrap();
    });
}

fn endpoints_face_each_other_on_a_later_connection(transport: Transport) {
    alone(|| {
        let (a, b) = (worker(transport), worker(transport));
        let hears = |writer: &Endpoint, reader: &Endpoint| {
            finish(writer.stream_send("word")).unwrap();
            assert_eq!(finish(reader.stream_recv_exact(vec![0u8; 4])).unwrap().1, b"word");
        };
        (0..2).for_each(|_| visit(&a, &b));
        visit(&b, &a);
        await_disconnection(&[&a, &b]);
        // The second of `b` faces one that `a` has long closed, and its third faces the third of `a`.
        let [second, third] = [(); 2].map(|()| b.connect(a.address()).unwrap());
        assert_eq!(status(finish(second.stream_recv(vec![0u8; 1]))), Status::NotConnected);
        let theirs = a.connect(b.address()).unwrap();
        hears(&theirs, &third);
        hears(&third, &theirs);
    });
}

fn endpoints_made_while_a_connection_ends_lose_nothing(transport: Transport) {
    const ROUNDS: u64 = 3;
    alone(|| {
        let peer = Peer::start(|line| {
            let worker = worker(transport);
            line.tell(&worker.address().to_bytes());
            let theirs = Address::from_bytes(&line.hear()).unwrap();
            for round in 0..ROUNDS {
                assert_eq!(finish(worker.recv(Tag(1), vec![0u64])).unwrap().1, [round]);
                let endpoint = worker.connect(&theirs).unwrap();
                assert_eq!(finish(endpoint.stream_recv_exact(vec![0u64])).unwrap().1, [round]);
                finish(worker.recv(Tag(2), vec![0u8; 9])).unwrap();
                finish(worker.connect(&theirs).unwrap().close()).unwrap();
                finish(endpoint.close()).unwrap();
                line.tell(b"");
            }
            line.hear();
        });
        let (ours, theirs) = (worker(transport), Address::from_bytes(&peer.line.hear()).unwrap());
        peer.line.tell(&ours.address().to_bytes());
        for round in 0..ROUNDS {
            let endpoint = ours.connect(&theirs).unwrap();
            let sends = [endpoint.send(Tag(1), vec![round]), endpoint.stream_send(vec![round])];
            let other = ours.connect(&theirs).unwrap();
            drop(other.send(Tag(2), "behind it"));
            let closed = other.close();
            peer.resume();
            finish(closed).unwrap();
            sends.into_iter().for_each(|send| drop(finish(send).unwrap()));
            peer.line.hear();
            assert_eq!(status(finish(endpoint.stream_recv(vec![0u8]))), Status::NotConnected);
            // Our proposal to disconnect is still unanswered when the next round begins.
            peer.stop();
            finish(endpoint.close()).unwrap();
            let later = Instant::now() + Duration::from_millis(250);
            progress_until(&[&ours], || (Instant::now() > later).then_some(()));
        }
        peer.resume();
        peer.line.tell(b"");
        peer.succeeds();
    });
}

fn a_forced_close_frees_the_worker_from_a_stopped_peer(transport: Transport) {
    alone(|| {
        let ours = worker(transport);
        let (peer, endpoint) = meet(&ours, transport, |line, endpoint| {
            let region = endpoint.worker().context().register(vec![0u8; 8], Access::all()).unwrap();
            line.tell(&region.packed_key());
            await_death()
        });
        let key = hear_key(&peer.line);
        endpoint.wait_connected().unwrap();
        peer.stop();
        finish(endpoint.put(&key, 0, "unheard")).unwrap();
        let earlier = ours.flush();
        finish(endpoint.abort()).unwrap();
        finish(earlier).and(finish(ours.flush())).unwrap();
    });
}

fn a_server_keeps_nothing_of_closed_endpoints(transport: Transport) {
    alone(|| drop(cycle(transport, 3000)));
}

fn cycle(transport: Transport, count: usize) -> Pace {
    let Pair { a, b, to_b: _kept, .. } = Pair::between(worker(transport), worker(transport));
    let mut pace = Pace::of(count);
    (0..count / 10).for_each(|_| visit(&a, &b));
    let (before, heap) = (Holdings::now(), heap_in_use());
    limit(Resource::As, memory("VmSize") + (128 << 20));
    pace.run(count, |_| visit(&a, &b));
    assert_eq!(Holdings::now(), before);
    let after = heap_in_use();
    assert!(after < heap + 16_000, "{count} cycles have kept {} bytes", after - heap);
    pace
}

#[test]
#[ignore = "long"]
fn a_large_number_of_cycles_leaves_the_process_level() {
    alone(|| cycle(Transport::Cma, 1_000_000).check_level("connecting and closing"));
}

/// If each close looked at every request, this would take minutes.
#[test]
fn closing_does_not_look_at_other_requests() {
    let pair = Pair::new(Transport::Tcp);
    pair.settle();
    let receives: Vec<_> = (0..200_000).map(|tag| pair.a.recv(Tag(tag), Vec::<u8>::new())).collect();
    let limit = Instant::now() + crate::support::PATIENCE;
    for _ in 0..40_000 {
        finish(pair.a.connect(pair.b.address()).unwrap().abort()).unwrap();
        assert!(Instant::now() < limit, "it never ended");
    }
    drop(receives);
}
