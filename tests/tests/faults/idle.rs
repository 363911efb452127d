//! More peers than the hard limit on descriptors allows.

use rucx_ucp::{Address, Endpoint, EndpointOptions, Tag, Worker};

use crate::confine::use_up_descriptors;
use crate::process::{Peer, alone};
use crate::support::child::Line;
use crate::support::{LARGE, Transport, assert_same, finish, pattern, progress_until};
use crate::talk::{PING, echo_once, failure, ping, shown, worker};

/// How many descriptors are left for connections. rucx gives connections up once fewer than 32 are.
const SPARE: usize = 40;
const RANKS: usize = 28;

/// A process with so many workers, each of which echoes `ours` once it has been sent something.
fn crowd(
    ours: &Worker,
    transport: Transport,
    count: usize,
    options: EndpointOptions,
) -> (Peer, Vec<Address>) {
    let peer = Peer::start(|line| {
        let workers: Vec<_> = (0..count).map(|_| worker(transport)).collect();
        workers.iter().for_each(|worker| line.tell(&worker.address().to_bytes()));
        let (to, mut endpoints) = (Address::from_bytes(&line.hear()).unwrap(), Vec::new());
        endpoints.resize_with(count, || None);
        loop {
            for (worker, endpoint) in workers.iter().zip(&mut endpoints) {
                worker.progress();
                if worker.probe(PING).now().is_some() {
                    echo_once(
                        endpoint.get_or_insert_with(|| worker.connect_with(&to, options.clone()).unwrap()),
                    );
                }
            }
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    });
    let addresses = (0..count).map(|_| Address::from_bytes(&peer.line.hear()).unwrap()).collect();
    peer.line.tell(&ours.address().to_bytes());
    (peer, addresses)
}

fn connect_all(ours: &Worker, addresses: &[Address]) -> Vec<Endpoint> {
    addresses.iter().map(|address| ours.connect(address).unwrap()).collect()
}

fn is_connected(endpoint: &Endpoint) -> bool {
    !endpoint.info().unwrap().lanes.is_empty()
}

fn watching() -> EndpointOptions {
    EndpointOptions { handles_errors: true, ..EndpointOptions::default() }
}

/// Sends to all ranks at once, three times, with descriptors for about half of them.
fn exchange(line: &Line, rank: usize, transport: Transport) {
    let message = |from: usize, round| pattern(from as u64 * 8 + round, if round == 1 { 70_000 } else { 8 });
    let ours = worker(transport);
    line.tell(&ours.address().to_bytes());
    let addresses = [(); RANKS].map(|()| Address::from_bytes(&line.hear()).unwrap());
    let (endpoints, taken) = (connect_all(&ours, &addresses), use_up_descriptors(RANKS / 2 + 4));
    // A rank's messages share a tag, so only their order tells them apart.
    let all = || (0..3).flat_map(|round| (0..RANKS).map(move |peer| (peer, round)));
    let receive = |(from, round)| ours.recv(Tag(from as u64), vec![0; message(from, round).len()]);
    let mut receives = all().map(receive).collect::<Vec<_>>().into_iter();
    for round in 0..3 {
        let sends: Vec<_> =
            endpoints.iter().map(|to| to.send(Tag(rank as u64), message(rank, round))).collect();
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
        for (from, receive) in receives.by_ref().take(RANKS).enumerate() {
            assert_same(&finish(receive).unwrap().1, &message(from, round));
        }
    }
    finish(ours.flush()).unwrap();
    drop(taken);
    assert_ne!(shown("suspended_connections").trim(), "0");
    line.tell(b"");
    line.hear();
}

#[test]
fn ranks_with_too_few_descriptors_for_each_other_all_get_their_messages_in_order() {
    for transport in [Transport::Tcp, Transport::Cma] {
        let ranks: [Peer; RANKS] =
            std::array::from_fn(|rank| Peer::start(|line| exchange(line, rank, transport)));
        let addresses = ranks.each_ref().map(|rank| rank.line.hear());
        ranks.iter().for_each(|rank| addresses.iter().for_each(|address| rank.line.tell(address)));
        ranks.iter().for_each(|rank| drop(rank.line.hear()));
        ranks.iter().for_each(|rank| rank.line.tell(b""));
        ranks.into_iter().for_each(Peer::succeeds);
    }
}

#[test]
fn the_connection_that_has_been_unused_longest_goes_first() {
    alone(|| {
        let ours = worker(Transport::Tcp);
        let (_peer, addresses) = crowd(&ours, Transport::Tcp, 20, EndpointOptions::default());
        let (endpoints, _taken) = (connect_all(&ours, &addresses), use_up_descriptors(SPARE));
        for endpoint in &endpoints {
            ping(&endpoints[0], 8);
            ping(endpoint, 8);
            // Long enough for a connection to count as idle.
            std::thread::sleep(std::time::Duration::from_millis(25));
        }
        progress_until(&[&ours], || (!is_connected(&endpoints[1])).then_some(()));
        let connected: Vec<_> = endpoints.iter().map(is_connected).collect();
        assert!(connected[0] && connected[1..].is_sorted() && connected[15], "{connected:?}");
        endpoints.iter().for_each(|endpoint| ping(endpoint, LARGE));
    });
}

#[test]
fn peers_that_are_stopped_do_not_keep_the_others_from_making_room() {
    alone(|| {
        let ours = worker(Transport::Tcp);
        let (sleeper, sleepers) = crowd(&ours, Transport::Tcp, 33, EndpointOptions::default());
        let (_others, others) = crowd(&ours, Transport::Tcp, 24, EndpointOptions::default());
        let (sleepers, others) = (connect_all(&ours, &sleepers), connect_all(&ours, &others));
        sleepers.iter().chain(&others[..12]).for_each(|endpoint| ping(endpoint, 8));
        sleeper.stop();
        let _taken = use_up_descriptors(4);
        others[12..].iter().for_each(|endpoint| ping(endpoint, 8));
    });
}

#[test]
fn a_connection_stays_if_either_end_must_hear_of_a_death_or_has_a_stream() {
    alone(|| {
        let ours = worker(Transport::Tcp);
        let (_watcher, watchers) = crowd(&ours, Transport::Tcp, 1, watching());
        let (victim, victims) = crowd(&ours, Transport::Tcp, 1, EndpointOptions::default());
        let (_others, others) = crowd(&ours, Transport::Tcp, 21, EndpointOptions::default());
        let watched = ours.connect_with(&victims[0], watching()).unwrap();
        let (watching_us, others) = (ours.connect(&watchers[0]).unwrap(), connect_all(&ours, &others));
        let _taken = use_up_descriptors(SPARE);
        finish(others[0].stream_send("bytes")).unwrap();
        for endpoint in [&watched, &watching_us].into_iter().chain(&others) {
            ping(endpoint, 8);
            std::thread::sleep(std::time::Duration::from_millis(25));
        }
        progress_until(&[&ours], || (!is_connected(&others[1])).then_some(()));
        assert_eq!([&watched, &watching_us, &others[0]].map(is_connected), [true; 3]);
        drop(victim);
        failure(&watched);
    });
}
