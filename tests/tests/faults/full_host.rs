//! The memory of a host on which every rank has talked to every other.

use std::fs;

use rucx_ucp::{Address, Endpoint, Tag, Worker};

use crate::process::Peer;
use crate::support::{Transport, assert_same, finish};
use crate::talk::worker;

const MIB: usize = 1 << 20;
const SIZE: usize = 4096;
/// More than fill a block of the staging pool.
const ROUNDS: u64 = 20;

/// What the process has resident, other than files. A shared page is divided among those that map it.
fn share_of_memory(peer: &Peer) -> usize {
    let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", peer.pid.as_raw_nonzero())).unwrap();
    let bytes = |field| {
        let line = rollup.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    };
    bytes("Pss_Anon:") + bytes("Pss_Shmem:")
}

/// As MPIs do it: in each round a rank posts all its receives, sends to all the others, and then waits.
fn all_to_all(me: u64, ours: &Worker, endpoints: &[(u64, Endpoint)]) {
    for round in 0..ROUNDS {
        let data = |from: u64, to: u64| vec![(round + 3 * from + 7 * to) as u8; SIZE];
        let receives: Vec<_> =
            endpoints.iter().map(|(from, _)| ours.recv(Tag(*from), vec![0u8; SIZE])).collect();
        for (to, endpoint) in endpoints {
            finish(endpoint.send(Tag(me), data(me, *to))).unwrap();
        }
        for ((from, _), receive) in endpoints.iter().zip(receives) {
            assert_same(&finish(receive).unwrap().1, &data(*from, me));
        }
    }
}

/// Checks the mean memory of so many processes, once each has talked to all the others.
fn check_host(ranks: u64, most: usize) {
    let start = |me| {
        Peer::start(move |line| {
            let ours = worker(Transport::Shm);
            line.tell(&ours.address().to_bytes());
            let addresses: Vec<_> = (0..ranks).map(|_| Address::from_bytes(&line.hear()).unwrap()).collect();
            let others = (0..).zip(&addresses).filter(|(rank, _)| *rank != me);
            let endpoints: Vec<_> = others.map(|(rank, to)| (rank, ours.connect(to).unwrap())).collect();
            all_to_all(me, &ours, &endpoints);
            line.tell(b"");
            line.hear();
        })
    };
    let peers: Vec<_> = (0..ranks).map(start).collect();
    let addresses: Vec<_> = peers.iter().map(|peer| peer.line.hear()).collect();
    for peer in &peers {
        // A rank gives up by itself if a message does not come.
        peer.line.0.set_read_timeout(None).unwrap();
        addresses.iter().for_each(|address| peer.line.tell(address));
    }
    peers.iter().for_each(|peer| drop(peer.line.hear()));
    let each = peers.iter().map(share_of_memory).sum::<usize>() / peers.len();
    println!("{ranks} ranks take {} KiB each", each >> 10);
    assert!(each <= most);
}

#[test]
fn each_of_48_ranks_takes_at_most_3_mib() {
    check_host(48, 3 * MIB);
}

#[test]
#[ignore = "`make test-large` runs it"]
fn each_of_a_large_number_of_ranks_takes_at_most_4_mib_at_128() {
    check_host(128, 4 * MIB);
}

#[test]
#[ignore = "`make test-large` runs it"]
fn each_of_a_large_number_of_ranks_takes_at_most_8_mib_at_256() {
    check_host(256, 8 * MIB);
}
