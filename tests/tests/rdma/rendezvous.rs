//! Large messages: stripes, the cache behind them, and what happens when a side gives up.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use rucx_tests::{Process, run, wait_until};
use rucx_ucp::raw::registration::Class;
use rucx_ucp::{AmId, Endpoint, EndpointOptions, Pieces, Status, Tag};
use rucx_uct::{Mapping, Placement};
use rustix::process::Signal;

use crate::side::*;

const LARGE: usize = 512 << 10;

fn transfer(endpoint: &Endpoint, receiver: &Side, from: &[u8], into: &mut [u8]) {
    receiver.worker.scope(|scope| {
        let receive = receiver.worker.recv(TAG, scope.lend_mut(into));
        endpoint.send_blocking(TAG, from).unwrap();
        assert!(receive.wait().is_ok());
    });
}

fn delivers(endpoint: &Endpoint, receiver: &Side, len: usize) -> bool {
    let (message, mut room) = (pattern(len, len), vec![0; len]);
    transfer(endpoint, receiver, &message, &mut room);
    room == message
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn both_rails_carry_bytes_of_one_message() {
    for (rails, expected) in [("2", [LARGE / 2, LARGE / 2 + 1]), ("1", [LARGE + 1, 0])] {
        let (_sender, receiver, endpoint) = Side::pair(&[("UCX_MAX_RNDV_RAILS", rails)]);
        assert!(delivers(&endpoint, &receiver, LARGE + 1));
        assert_eq!(receiver.counters("read_bytes"), expected);
        assert_eq!(protocols(&endpoint), [("rendezvous-rdma", 1)]);
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_device_that_is_slow_to_register_is_left_out() {
    let (_sender, receiver, endpoint) = Side::pair(&[("UCX_RXE0_REG_OVERHEAD", "1s")]);
    assert!(delivers(&endpoint, &receiver, LARGE));
    assert_eq!(receiver.counters("read_bytes"), [0, LARGE]);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn memory_mapped_again_at_the_same_address_carries_the_new_bytes() {
    let (sender, receiver, endpoint) = Side::pair(&[]);
    let places = [0x30_0000_0000_usize, 0x31_0000_0000];
    let map = || places.map(|place| Mapping::private(LARGE, Placement::at(place as *mut u8)).unwrap());
    let mut memory = map();
    for round in 1..=4 {
        for seed in [round, round + 100] {
            // SAFETY: both are mapped, and nothing else refers to them.
            let [from, into] = memory
                .each_ref()
                .map(|it| unsafe { std::slice::from_raw_parts_mut(it.span().start(), LARGE) });
            from.copy_from_slice(&pattern(LARGE, seed));
            transfer(&endpoint, &receiver, from, into);
            assert!(from == into, "round {round}");
        }
        for cache in [sender.cache(Class::ReadOnly), receiver.cache(Class::ReadWrite)] {
            assert_eq!((cache.misses, cache.hits, cache.stale), (round as u64, round as u64, 1));
        }
        let replace = move || {
            drop(memory);
            map()
        };
        memory = if round % 2 == 0 {
            std::thread::scope(|scope| scope.spawn(replace).join().unwrap())
        } else {
            replace()
        };
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn without_userfaultfd_nothing_is_cached_and_info_says_so() {
    const CONFINED: &str = "RUCX_TEST_CONFINED";
    if std::env::var_os(CONFINED).is_none() {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let said = run(command.args(["--include-ignored", "without_userfaultfd"]).env(CONFINED, "y"));
        return assert!(said.contains("1 passed"), "{said}");
    }
    crate::confine::refuse_userfaultfd();
    let (sender, receiver, endpoint) = Side::pair(&[]);
    assert!((0..3).all(|_| delivers(&endpoint, &receiver, LARGE)));
    assert_eq!(protocols(&endpoint), [("rendezvous-rdma", 3)]);
    for cache in [sender.cache(Class::ReadOnly), receiver.cache(Class::ReadWrite)] {
        assert_eq!((cache.hits, cache.stale), (0, 0));
    }
    let report = run(rucx_tests::rucx().args(["info", "-d"]));
    assert!(report.lines().any(|line| line.contains("eager: ") && line.contains("userfaultfd")), "{report}");
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn short_scattered_and_active_receives_get_the_right_bytes() {
    let ((sender, receiver, endpoint), message) = (Side::pair(&[]), pattern(LARGE, 1));
    let short = receiver.worker.recv(TAG, vec![0_u8; LARGE / 2]);
    let scattered = receiver.worker.recv(TAG, Pieces(vec![vec![0_u8; LARGE / 2]; 2]));
    (0..2).for_each(|_| endpoint.send_blocking(TAG, &message).unwrap());
    let short = short.wait().unwrap_err();
    assert!(short.error.status() == Status::MessageTruncated && short.buffer == message[..LARGE / 2]);
    assert!(scattered.wait().unwrap().1.0.concat() == message);

    let active = endpoint.send_am(AmId(1), b"header", message.clone());
    assert!(receiver.worker.next_am(AmId(1)).wait().fetch_to_vec().wait().unwrap().1 == message);
    active.wait().unwrap();
    assert_eq!(protocols(&endpoint), [("rendezvous-pipeline", 1), ("rendezvous-rdma", 2)]);
    assert_eq!(sender.cache(Class::ReadOnly).in_use, 0);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_send_that_is_cancelled_or_aborted_is_never_read_and_spares_the_connection() {
    let (sender, receiver, endpoint) = Side::pair(&[]);
    // With no endpoint left, the connection would end of itself.
    let _keeper = sender.worker.connect(receiver.worker.address()).unwrap();
    let mut cancelled = endpoint.send(TAG, pattern(LARGE, 1));
    receiver.worker.probe(TAG).wait();
    cancelled.cancel();
    assert_eq!(cancelled.wait().unwrap_err().error.status(), Status::Canceled);

    let aborted = endpoint.send(TAG, pattern(LARGE, 2));
    let claimed = receiver.worker.claim(TAG).wait();
    endpoint.abort().wait().unwrap();
    aborted.wait().unwrap_err().buffer.fill(0);
    wait_until("the sender's pins are released", || sender.cache(Class::ReadOnly).in_use == 0);
    assert_eq!(claimed.recv_to_vec().wait().unwrap_err().error.status(), Status::ConnectionReset);
    assert_eq!(receiver.counters("read_bytes"), [0, 0]);

    assert!(delivers(&sender.worker.connect(receiver.worker.address()).unwrap(), &receiver, LARGE));
    assert_eq!(sender.counters("connections"), [1, 1]);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_read_that_races_an_abort_fails_or_gives_the_message() {
    let (sender, receiver, _keeps_the_connection) = Side::pair(&[]);
    for round in 0..8 {
        let endpoint = sender.worker.connect(receiver.worker.address()).unwrap();
        let message = pattern(4 * LARGE, round);
        let send = endpoint.send(TAG, message.clone());
        let receive = receiver.worker.claim(TAG).wait().recv_to_vec();
        endpoint.abort().wait().unwrap();
        let _overwritten = send.wait().map_err(|mut failure| {
            failure.buffer.fill(0);
            failure
        });
        match receive.wait() {
            Ok((_, received)) => assert!(received == message, "round {round}"),
            Err(failure) => assert_eq!(failure.error.status(), Status::ConnectionReset),
        }
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn when_the_second_rail_fails_its_message_still_arrives() {
    let (sender, receiver, endpoint) = Side::pair(&[("UCX_RC_TIMEOUT", "100ms")]);
    assert!(delivers(&endpoint, &receiver, LARGE));
    // Taking rxe1's link down would take rxe0's with it.
    let address = format!("{}/24", rail_address(1));
    let change = |action| run(Command::new("ip").args(["address", action, &address, "dev", "rail1"]));
    change("del");
    let delivered = [1, 2].map(|more| delivers(&endpoint, &receiver, LARGE + more));
    let (sent, rerouted) = (protocols(&endpoint), sender.counters("rerouted_bytes"));
    drop((endpoint, sender, receiver));
    change("add");
    assert_eq!(delivered, [true; 2]);
    // Only the stripe that was under way took the bypass. The next message took the first rail alone.
    assert_eq!((sent, rerouted), (vec![("rendezvous-rdma", 3)], vec![0, LARGE / 2 + 1]));
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_listeners_clients_connect_through_rdma_cm_from_the_device_that_has_their_address() {
    let (client, server) = (Side::new(&[]), Side::new(&[]));
    let listener = server.worker.listen(SocketAddr::new(rail_address(1), 0)).unwrap();
    let options =
        EndpointOptions { local_address: Some(SocketAddr::new(rail_address(0), 0)), ..Default::default() };
    let dialed = client.worker.dial_with(listener.local_address(), options).unwrap();
    let accepted = server.worker.accept(listener.next_request().wait()).unwrap();
    assert!(delivers(&dialed, &server, LARGE) && delivers(&accepted, &client, LARGE));
    assert_eq!([&client, &server].map(|side| side.counters("connections_by_rdma_cm")), [[1, 0], [0, 1]]);
    assert_eq!(server.counters("read_bytes"), [LARGE / 2; 2]);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_killed_peer_fails_its_requests() {
    const SERVER: &str = "RUCX_TEST_SERVER";
    let side = Side::new(&[]);
    if let Ok(server) = std::env::var(SERVER) {
        let endpoint = side.worker.dial(server.parse().unwrap()).unwrap();
        let region = side.context.allocate(LARGE, rucx_ucp::Access::all()).unwrap();
        let _never_received = endpoint.send(Tag(2), pattern(LARGE, 0));
        endpoint.send_blocking(TAG, &region.packed_key()).unwrap();
        panic!("the test ended without killing us: {}", endpoint.failure().wait());
    }
    let listener = side.worker.listen(SocketAddr::new(rail_address(0), 0)).unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--include-ignored", "a_killed_peer"]).env(SERVER, listener.local_address().to_string());
    let mut victim = Process::spawn(&mut command, Duration::from_secs(60));
    let endpoint = side.worker.accept(listener.next_request().wait()).unwrap();
    let key =
        rucx_ucp::RemoteKey::unpack(&side.worker.claim(TAG).wait().recv_to_vec().wait().unwrap().1).unwrap();
    let unmatched = endpoint.send(TAG, pattern(LARGE, 1));
    victim.signal(Signal::KILL);
    victim.wait();

    let (receive, get) =
        (side.worker.recv(Tag(2), vec![0_u8; LARGE]), endpoint.get(&key, 0, vec![0_u8; LARGE]));
    let errors = [
        unmatched.wait().unwrap_err().error,
        receive.wait().unwrap_err().error,
        get.wait().unwrap_err().error,
    ];
    assert_eq!(errors.each_ref().map(|error| error.status()), [Status::ConnectionReset; 3], "{errors:?}");
    assert_eq!(endpoint.failure().wait().status(), Status::ConnectionReset);
    while side.worker.progress() > 0 {}
    assert_eq!(Class::ALL.map(|class| side.cache(class).in_use), [0, 0]);
}
