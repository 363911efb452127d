//! Many callers at once, with few descriptors.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rucx_ucp::{Address, Endpoint, EndpointOptions, Status, Tag, Worker};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::confine::{become_ordinary_user, cap_descriptors, use_up_descriptors};
use crate::congestion::{LOW_LIMIT, congest, pass_descriptor};
use crate::process::{Peer, alone, await_death};
use crate::support::{Transport, deadline, finish, status};
use crate::talk::{echo, failure, lanes, listen, meet, ping, ping_each_protocol, worker, worker_with};

const USUAL_LIMIT: usize = 1024;
const IMPATIENT: [(&str, &str); 1] = [("CONNECT_TIMEOUT", "300ms")];
/// Several times what [`IMPATIENT`] waits.
const A_WHILE: Duration = Duration::from_millis(1200);

/// 1,100 clients call a server that is not looking, and stay connected. Gives how many were served.
fn storm(transport: Transport) -> usize {
    const CROWDS: usize = 4;
    const EACH: usize = 275;
    let server = Peer::start(|line| {
        cap_descriptors(USUAL_LIMIT);
        let worker = worker_with(transport, &[("CONNECT_TIMEOUT", "2s")]);
        let (_bystander, healthy) = meet(&worker, transport, |_, endpoint| echo(&endpoint));
        ping(&healthy, 8);
        let (listener, mut clients) = (listen(&worker, transport), Vec::new());
        line.tell(listener.local_address().to_string().as_bytes());
        line.hear();
        while worker.probe(Tag(2)).now().is_none() {
            clients.extend(std::iter::from_fn(|| listener.next_request().now()).map(|it| worker.accept(it)));
            ping(&healthy, 8);
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    let door = String::from_utf8(server.line.hear()).unwrap().parse().unwrap();
    let crowds = [(); CROWDS].map(|()| {
        Peer::start(|line| {
            cap_descriptors(USUAL_LIMIT);
            let worker = worker(transport);
            let clients: Vec<_> = (0..EACH).map(|_| worker.dial(door).unwrap()).collect();
            let sends: Vec<_> = clients.iter().map(|client| client.send(Tag(1), "hello")).collect();
            line.tell(b"");
            let refusals = sends.into_iter().filter_map(|send| finish(send).err());
            let refused =
                refusals.inspect(|it| assert!(it.to_string().contains("RLIMIT_NOFILE"), "{it}")).count();
            line.tell(&(EACH - refused).to_ne_bytes());
            line.hear();
            clients.iter().for_each(|client| drop(finish(client.send(Tag(2), ""))));
        })
    });
    crowds.iter().for_each(|crowd| drop(crowd.line.hear()));
    server.line.tell(b"");
    let served = crowds.iter().map(|crowd| usize::from_ne_bytes(crowd.line.hear().try_into().unwrap())).sum();
    crowds.iter().for_each(|crowd| crowd.line.tell(b""));
    server.succeeds();
    served
}

#[test]
fn each_caller_in_a_storm_is_served_or_refused() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let served = storm(transport);
        assert!((USUAL_LIMIT * 9 / 10..USUAL_LIMIT).contains(&served), "{served} were served");
    }
}

/// The program takes the last descriptors between accepting its clients and their connecting.
#[test]
fn accepted_clients_do_not_wait_for_the_descriptors_that_they_hold() {
    const CLIENTS: usize = 40;
    let server = Peer::start(|line| {
        let worker = worker_with(Transport::Shm, &IMPATIENT);
        let listener = listen(&worker, Transport::Shm);
        line.tell(listener.local_address().to_string().as_bytes());
        let requests = [(); CLIENTS].map(|()| listener.next_request().wait_until(deadline()).unwrap());
        let _taken = use_up_descriptors(0);
        let _clients = requests.map(|request| worker.accept(request).unwrap());
        await_death();
    });
    let door = String::from_utf8(server.line.hear()).unwrap().parse().unwrap();
    let worker = worker(Transport::Shm);
    let clients = [(); CLIENTS].map(|()| worker.dial(door).unwrap());
    let sends = clients.each_ref().map(|client| client.send(Tag(1), "hello"));
    let refusals: Vec<_> = sends.into_iter().filter_map(|send| finish(send).err()).collect();
    assert!((1..CLIENTS).contains(&refusals.len()), "{refusals:?}");
    assert!(refusals.iter().all(|refusal| refusal.error.status() == Status::Rejected), "{refusals:?}");
}

/// A stopped process, and the addresses of its workers.
fn stopped_workers(count: usize) -> (Peer, Vec<Address>) {
    let peer = Peer::start(|line| {
        let workers: Vec<_> = (0..count).map(|_| worker(Transport::Shm)).collect();
        workers.iter().for_each(|worker| line.tell(&worker.address().to_bytes()));
        await_death();
    });
    let addresses = (0..count).map(|_| Address::from_bytes(&peer.line.hear()).unwrap()).collect();
    peer.stop();
    (peer, addresses)
}

#[test]
fn no_descriptor_is_passed_to_a_stopped_peer() {
    alone(|| {
        become_ordinary_user();
        cap_descriptors(USUAL_LIMIT);
        let (stopped, addresses) = stopped_workers(16);
        let dialers = [(); 24].map(|()| worker_with(Transport::Shm, &IMPATIENT));
        let dial_all =
            |dialer: &Worker| addresses.iter().map(|to| dialer.connect(to).unwrap()).collect::<Vec<_>>();
        let endpoints: Vec<_> = dialers.iter().flat_map(dial_all).collect();
        let mut sends: Vec<_> = endpoints.iter().map(|endpoint| endpoint.send(Tag(1), "first")).collect();
        assert!(!sends[0].ready_by(Instant::now() + A_WHILE));
        let unread = UnixStream::pair().unwrap();
        assert_eq!(pass_descriptor(&unread.0), Ok(()));
        stopped.resume();
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
    });
}

/// The limit is the sender's, so either end may be the only one that meets it.
#[test]
fn peers_connect_when_no_descriptor_can_be_passed() {
    for limits in [[LOW_LIMIT, LOW_LIMIT], [LOW_LIMIT, USUAL_LIMIT], [USUAL_LIMIT, LOW_LIMIT]] {
        alone(|| {
            become_ordinary_user();
            let _in_flight = congest();
            let acceptor = Peer::start(|line| {
                cap_descriptors(limits[0]);
                let worker = worker(Transport::Cma);
                line.tell(&worker.address().to_bytes());
                worker.probe(crate::talk::PING).wait();
                echo(&worker.connect(&Address::from_bytes(&line.hear()).unwrap()).unwrap());
            });
            cap_descriptors(limits[1]);
            let endpoint = acceptor.line.connect(&worker(Transport::Cma));
            ping_each_protocol(&endpoint);
            assert!(lanes(&endpoint).starts_with("shm"));
        });
    }
}

#[test]
fn peers_that_dial_each_other_connect_when_no_descriptor_can_be_passed() {
    alone(|| {
        become_ordinary_user();
        let _in_flight = congest();
        for _ in 0..10 {
            let (_peer, endpoint) =
                meet(&worker(Transport::Shm), Transport::Shm, |_, endpoint| echo(&endpoint));
            ping(&endpoint, 8);
        }
    });
}

/// Each loan holds a descriptor until its handshake ends.
#[test]
fn loans_leave_room_for_as_many_peers_as_there_are_descriptors() {
    const PEERS: usize = 8;
    for theirs in [LOW_LIMIT, USUAL_LIMIT] {
        alone(|| {
            become_ordinary_user();
            let _in_flight = congest();
            let acceptors = Peer::start(|line| {
                cap_descriptors(theirs);
                let workers = [(); PEERS].map(|()| worker(Transport::Shm));
                workers.iter().for_each(|worker| line.tell(&worker.address().to_bytes()));
                await_death();
            });
            let dialer = worker(Transport::Shm);
            let addresses = [(); PEERS].map(|()| Address::from_bytes(&acceptors.line.hear()).unwrap());
            let _taken = use_up_descriptors(PEERS + 5);
            // No connection of such an endpoint is given up for another.
            let options = || EndpointOptions { handles_errors: true, ..EndpointOptions::default() };
            let endpoints = addresses.map(|address| dialer.connect_with(&address, options()).unwrap());
            let sends = endpoints.each_ref().map(|endpoint| endpoint.send(Tag(1), "first"));
            sends.into_iter().for_each(|send| _ = finish(send).unwrap());
        });
    }
}

fn check_waits(endpoint: &Endpoint, release: impl FnOnce()) {
    let mut send = endpoint.send(Tag(1), "patience");
    assert!(!send.ready_by(Instant::now() + A_WHILE), "{:?}", status(finish(send)));
    release();
    finish(send).unwrap();
}

/// A process that is not dumpable cannot lend its descriptors either.
#[test]
fn peers_that_can_neither_pass_nor_lend_descriptors_wait() {
    alone(|| {
        become_ordinary_user();
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        let (peer, addresses) = stopped_workers(1);
        peer.resume();
        let in_flight = congest();
        let endpoint = worker_with(Transport::Shm, &IMPATIENT).connect(&addresses[0]).unwrap();
        check_waits(&endpoint, || drop(in_flight));
    });
}

fn fill_backlog(address: &Address) {
    let name = format!("rucx.worker.{:016x}", address.worker_id().0);
    let door = SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
    let call =
        || connect(socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::NONBLOCK, None)?, &door);
    assert_eq!(std::iter::repeat_with(call).find_map(Result::err), Some(Errno::AGAIN));
}

#[test]
fn a_stopped_peer_whose_backlog_is_full_is_not_dead() {
    alone(|| {
        let (mut peer, addresses) = stopped_workers(1);
        fill_backlog(&addresses[0]);
        let dial = || worker_with(Transport::Shm, &IMPATIENT).connect(&addresses[0]).unwrap();
        check_waits(&dial(), || peer.resume());

        peer.stop();
        fill_backlog(&addresses[0]);
        let endpoint = dial();
        peer.kill();
        assert_eq!(failure(&endpoint).status(), Status::Unreachable);
    });
}
