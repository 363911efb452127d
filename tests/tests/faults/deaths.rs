//! Peers that are killed, and peers that only seem dead.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rucx_ucp::op::Operation;
use rucx_ucp::{
    Access, Address, AmDelivery, AmId, AmOptions, Atomic, Endpoint, RemoteKey, Request, Selector, Status,
    Tag, Worker,
};

use crate::over_each_transport;
use crate::process::{Holdings, Peer, alone, await_death, die, heap_in_use, memory};
use crate::support::{LARGE, Transport, assert_same, deadline, finish, pattern, progress_until, status};
use crate::talk::{
    admit, await_drained_queues, echo, failure, hear_key, lanes, listen, meet, ping, ping_each_protocol,
    worker, worker_with,
};

over_each_transport! { and_verbs:
    a_death_fails_all_that_involves_the_peer_and_nothing_else,
    a_death_in_mid_transfer_is_reported_as_one,
    a_death_wakes_a_worker_that_sleeps,
    a_forked_child_does_not_hide_its_parents_death,
    a_server_outlives_its_clients,
    a_restarted_peer_is_a_new_one,
}

const ANNOUNCED: AmOptions = AmOptions { reply: false, delivery: AmDelivery::Announced };

fn a_death_fails_all_that_involves_the_peer_and_nothing_else(transport: Transport) {
    kill_with_all_pending(transport, |_| {});
}

/// `judge` is given the time from the kill to the last operation's failure.
pub fn kill_with_all_pending(transport: Transport, judge: impl FnOnce(Duration)) {
    alone(|| {
        let worker = worker_with(transport, &[("RNDV_THRESH", "1M")]);
        let (_bystander, other) = meet(&worker, transport, |_, endpoint| echo(&endpoint));
        ping(&other, 8);
        let before = Holdings::now();
        let mut peer = Peer::start(|line| {
            let endpoint = line.connect(&worker_with(transport, &[("RNDV_THRESH", "1M")]));
            let region = endpoint.worker().context().register(vec![0u8; LARGE], Access::all()).unwrap();
            let _open = [2, 3].map(|tag| endpoint.send(Tag(tag), vec![1u8; 64 << 20]));
            let _announced = endpoint.send_am_with(AmId(1), b"", vec![0u8; LARGE], ANNOUNCED);
            finish(endpoint.send(Tag(1), "last words")).unwrap();
            line.tell(&region.packed_key());
            await_death();
        });
        let endpoint = peer.line.connect(&worker);
        let key = hear_key(&peer.line);
        worker.probe(Tag(1)).wait_until(deadline()).unwrap();
        let expected = match transport {
            Transport::Cma => "shm cma",
            Transport::Tcp => "tcp",
            Transport::Verbs => "verbs verbs",
            _ => "shm",
        };
        assert_eq!(lanes(&endpoint), expected);
        peer.stop();

        let mut unmatched = worker.recv(Tag(9), vec![0u8; 8]);
        let begun = worker.recv(Tag(2), vec![0u8; 64 << 20]);
        let reads = endpoint.stream_recv(vec![0u8; 8]);
        // The atomic needs the peer's processor, and holds back the get, which a device could serve.
        let (add, get) =
            (endpoint.fetch_atomic(&key, 0, Atomic::Add(1u64)), endpoint.get(&key, 0, vec![0u8; LARGE]));
        let sends = [
            endpoint.send(Tag(1), vec![0u8; LARGE]),
            endpoint.send_sync(Tag(1), vec![0u8; 8]),
            endpoint.send_am_with(AmId(1), b"", vec![0u8; 8], ANNOUNCED),
            endpoint.stream_send(vec![0u8; LARGE]),
            endpoint.put(&key, 0, vec![0u8; LARGE]),
        ];
        let flushes = [endpoint.flush(), worker.flush()];
        worker.progress();
        let killed = Instant::now();
        peer.kill();

        let mut statuses = vec![status(finish(reads)), status(finish(get)), status(finish(add))];
        let begun = finish(begun);
        statuses.extend(sends.map(|send| status(finish(send))));
        statuses.extend(flushes.map(|flush| status(finish(flush))));
        judge(killed.elapsed());
        match begun {
            // A device can read the whole of a stopped peer's message.
            Ok((_, bytes)) if transport == Transport::Verbs => assert_same(&bytes, &vec![1u8; 64 << 20]),
            begun => assert_eq!(status(begun), Status::ConnectionReset),
        }
        statuses.push(status(finish(worker.recv(Tag(3), vec![0u8; 8]))));
        statuses.push(status(finish(worker.next_am(AmId(1)).wait().fetch_to_vec())));
        statuses.push(status(finish(endpoint.send(Tag(1), "too late"))));
        assert_eq!(statuses, [Status::ConnectionReset; 13]);
        assert!(failure(&endpoint).to_string().contains(&format!(":{}", peer.pid.as_raw_nonzero())));
        assert_eq!(finish(worker.recv(Tag(1), vec![0u8; 10])).unwrap().1, b"last words");
        assert!(!unmatched.is_ready());
        drop(peer);
        await_drained_queues(&[&worker]);
        assert_eq!(Holdings::now(), before);
        finish(endpoint.close()).unwrap();
        ping_each_protocol(&other);
    });
}

/// A dying process loses its registrations, its queues and its sockets one after another.
fn a_death_in_mid_transfer_is_reported_as_one(transport: Transport) {
    const SIZE: usize = 256 << 10;
    let worker = worker(transport);
    for round in 0..12 {
        let (peer, endpoint) = meet(&worker, transport, |line, endpoint| {
            endpoint.wait_connected().unwrap();
            let region = endpoint.worker().context().register(vec![1u8; SIZE], Access::all()).unwrap();
            let _offered: Vec<_> = (0..8).map(|_| endpoint.send(Tag(round), vec![1u8; SIZE])).collect();
            line.tell(&region.packed_key());
            line.hear();
            sleep(Duration::from_millis(round));
            die(());
        });
        let key = hear_key(&peer.line);
        peer.line.tell(b"");
        let transfer = || {
            let claimed = (round % 3 == 0).then(|| worker.claim(Tag(round)).now()).flatten();
            match claimed {
                Some(message) => assert_same(&finish(message.recv_to_vec())?.1, &vec![1u8; SIZE]),
                None if round % 3 == 1 => drop(finish(endpoint.put(&key, 0, vec![1u8; SIZE]))?),
                None => assert_same(&finish(endpoint.get(&key, 0, vec![0u8; SIZE]))?, &vec![1u8; SIZE]),
            }
            finish(endpoint.flush())
        };
        for error in [progress_until(&[&worker], || transfer().err()), failure(&endpoint)] {
            assert_eq!(error.status(), Status::ConnectionReset, "round {round}: {error}");
        }
    }
}

fn a_death_wakes_a_worker_that_sleeps(transport: Transport) {
    let (_peer, endpoint) = meet(&worker(transport), transport, |_, endpoint| {
        finish(endpoint.worker().recv(Tag(1), Vec::<u8>::new())).unwrap();
        sleep(Duration::from_millis(100));
        die(());
    });
    finish(endpoint.send(Tag(1), "")).unwrap();
    let deadline = deadline();
    assert_eq!(failure(&endpoint).status(), Status::ConnectionReset);
    assert!(Instant::now() < deadline, "only the deadline woke it");
}

fn a_forked_child_does_not_hide_its_parents_death(transport: Transport) {
    let (mut peer, endpoint) = meet(&worker(transport), transport, |line, endpoint| {
        // One child cleans up all that it inherited, and another outlives its parent, until the test ends.
        let mut inherited = Some(endpoint);
        alone(|| drop(inherited.take()));
        let heir = Peer::start(|parent| {
            rustix::process::set_parent_process_death_signal(None).unwrap();
            let _own = worker(transport);
            parent.tell(b"");
            let _ = std::io::Read::read(&mut &line.0, &mut [0]);
        });
        heir.line.hear();
        echo(&inherited.unwrap());
    });
    ping_each_protocol(&endpoint);
    peer.kill();
    assert_eq!(failure(&endpoint).status(), Status::ConnectionReset);
}

/// Uses every kind of operation until it is killed, having come by the server's address or by its listener.
fn pester(endpoint: &Endpoint, key: &RemoteKey) -> ! {
    loop {
        let _sends = [100, 20_000, 300_000].map(|size| endpoint.send(Tag(1), vec![1u8; size]));
        let _active =
            endpoint.send_am_with(AmId(1), b"", vec![2u8; 50_000], AmOptions { reply: true, ..ANNOUNCED });
        let _others = [endpoint.stream_send(vec![3u8; 999]), endpoint.put(key, 0, vec![4u8; 200_000])];
        endpoint.get(key, 0, vec![0u8; 200_000]).wait().unwrap();
    }
}

/// A dropped receive would put its message back, so `open` keeps each until it has ended.
fn serve(worker: &Worker, open: &mut Vec<Box<dyn FnMut() -> bool>>) {
    fn until_ended<O: Operation + 'static>(request: Request<O>) -> Box<dyn FnMut() -> bool> {
        let mut request = Some(request);
        Box::new(move || request.take_if(Request::is_ready).map(Request::wait).is_none())
    }
    worker.progress();
    while let Some(message) = worker.claim(Selector::ANY).now() {
        open.push(until_ended(message.recv_to_vec()));
    }
    while let Some(mut message) = worker.next_am(AmId(1)).now() {
        drop(message.reply_to().unwrap().send(Tag(2), vec![0u8; 100_000]));
        open.push(until_ended(message.fetch_to_vec()));
    }
    open.retain_mut(|is_open| is_open());
}

fn a_server_outlives_its_clients(transport: Transport) {
    outlive(transport, 100);
}

/// The heap is judged only here: at first the process's list of recent events is still filling.
#[test]
#[ignore = "make test-large"]
fn large_number_of_clients_are_outlived() {
    let transports = [Transport::Cma, Transport::Shm, Transport::Tcp];
    transports
        .map(|transport| Peer::start(|_| outlive(transport, 1000)))
        .into_iter()
        .for_each(Peer::succeeds);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn large_number_of_clients_are_outlived_over_verbs() {
    crate::guest::over_verbs(|verbs| outlive(verbs, 1000));
}

fn outlive(transport: Transport, clients: usize) {
    alone(|| {
        let server = worker(transport);
        let listener = listen(&server, transport);
        let region = server.context().register(vec![0u8; 200_000], Access::all()).unwrap();
        let (key, address, door) = (region.packed_key(), server.address(), listener.local_address());
        let (_bystander, other) = admit(&server, transport, |endpoint| echo(&endpoint));
        ping_each_protocol(&other);
        let (before, mut rng, mut accepted) = (Holdings::now(), fastrand::Rng::with_seed(1), Vec::new());
        let (mut marks, mut receives) = (Vec::new(), Vec::new());
        for number in 1..=clients {
            // It dies within start-up, the handshake or the traffic, whatever the machine's speed.
            let (stage, delay) = (rng.usize(..3), Duration::from_micros(rng.u64(..1500)));
            let mut client = Peer::start(|line| {
                let reach = |reached| (reached == stage).then(|| line.tell(b""));
                reach(0);
                let worker = worker(transport);
                reach(1);
                let endpoint =
                    if number % 2 == 0 { worker.connect(address) } else { worker.dial(door) }.unwrap();
                endpoint.wait_connected().unwrap();
                reach(2);
                pester(&endpoint, &RemoteKey::unpack(&key).unwrap());
            });
            if number % 2 == 1 && stage == 2 {
                accepted.push(server.accept(listener.next_request().wait()).unwrap());
            }
            client.line.hear();
            let end = Instant::now() + delay;
            while Instant::now() < end {
                serve(&server, &mut receives);
                accepted.extend(listener.next_request().now().map(|request| server.accept(request).unwrap()));
                server.wait_for_activity(Some(end)).unwrap();
            }
            client.kill();
            drop(client);
            progress_until(&[&server], || {
                serve(&server, &mut receives);
                drop(listener.next_request().now());
                accepted.retain(|endpoint: &Endpoint| endpoint.failure().now().is_none());
                (accepted.is_empty() && receives.is_empty() && Holdings::now() == before).then_some(())
            });
            if number % (clients / 4) == 0 {
                // This also brings back TCP's spare batch, which a client may have taken with it.
                ping_each_protocol(&other);
                marks.push(heap_in_use());
            }
        }
        eprintln!("heap after each quarter of {clients} clients: {marks:?}; resident: {}", memory("RssAnon"));
        assert!(clients < 1000 || marks[3] < marks[0] + (32 << 10), "the heap grows: {marks:?}");
    });
}

fn a_restarted_peer_is_a_new_one(transport: Transport) {
    alone(|| {
        crate::confine::unshare(libc::CLONE_NEWPID);
        // Pids are this namespace's own, so one can be given out again.
        alone(|| {
            let (ours, host) = (worker(transport), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
            let port = host.local_addr().unwrap().port().to_string();
            drop(host);
            let start = || {
                std::fs::write("/proc/sys/kernel/ns_last_pid", "99").unwrap();
                let peer = Peer::start(|line| {
                    let worker = worker_with(transport, &[("TCP_PORT_RANGE", &port)]);
                    let (context, bytes) = (worker.context(), pattern(1, 4096));
                    let regions = [
                        context.allocate(4096, Access::all()),
                        Ok(context.register(bytes, Access::all()).unwrap()),
                    ];
                    regions.iter().flatten().for_each(|region| line.tell(&region.packed_key()));
                    line.tell(&worker.address().to_bytes());
                    echo(&line.connect(&worker));
                });
                let keys = [(); 2].map(|()| hear_key(&peer.line));
                let address = Address::from_bytes(&peer.line.hear()).unwrap();
                let endpoint = peer.line.connect(&ours);
                ping_each_protocol(&endpoint);
                (peer, endpoint, address, keys)
            };
            let (mut first, old_endpoint, old_address, old_keys) = start();
            old_keys.iter().for_each(|key| drop(finish(old_endpoint.get(key, 0, vec![0u8; 8])).unwrap()));
            first.kill();
            let (second, endpoint, _, keys) = start();
            assert_eq!(first.pid, second.pid);

            assert_eq!(failure(&ours.connect(&old_address).unwrap()).status(), Status::Unreachable);
            for key in &old_keys {
                assert_eq!(status(finish(old_endpoint.put(key, 0, "old"))), Status::ConnectionReset);
                assert_eq!(status(finish(endpoint.get(key, 0, vec![0u8; 8]))), Status::InvalidParam);
                let put = finish(endpoint.put(key, 0, "old")).map_err(|failed| failed.error);
                assert_eq!(status(put.and_then(|_| finish(endpoint.flush()))), Status::InvalidParam);
            }
            for (key, expected) in keys.iter().zip([vec![0u8; 4096], pattern(1, 4096)]) {
                assert_same(&finish(endpoint.get(key, 0, vec![1u8; 4096])).unwrap(), &expected);
            }
        });
    });
}
