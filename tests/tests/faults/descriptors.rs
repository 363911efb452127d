//! More peers than the soft limit on descriptors allows.

use std::fs::File;
use std::os::fd::AsRawFd;

use rucx_ucp::{Address, Tag};
use rustix::process::{Resource, getrlimit};

use crate::confine::limit;
use crate::process::{Peer, alone, await_death};
use crate::support::{Transport, finish};
use crate::talk::worker;

const PEERS: usize = 12;
const SELECTABLE: usize = 1024;

/// Takes the descriptors below `end`, until the result is dropped.
fn take_below(end: usize) -> Vec<File> {
    let opened = std::iter::from_fn(|| File::open("/dev/null").ok());
    opened.take_while(|file| (file.as_raw_fd() as usize) < end).collect()
}

/// Connects to [`PEERS`] workers of another process, or has them connect to us, between `before` and `after`.
fn meet_many<T>(transport: Transport, we_dial: bool, before: impl FnOnce() -> T, after: impl FnOnce()) {
    if getrlimit(Resource::Nofile).maximum.is_some_and(|hard| hard < 2 * SELECTABLE as u64) {
        return eprintln!("skipped: the hard limit on descriptors leaves nothing to raise");
    }
    alone(|| {
        let peer = Peer::start(|line| {
            let workers = [(); PEERS].map(|()| worker(transport));
            workers.iter().for_each(|worker| line.tell(&worker.address().to_bytes()));
            let to = Address::from_bytes(&line.hear()).unwrap();
            let endpoints = workers.each_ref().map(|worker| worker.connect(&to).unwrap());
            endpoints.iter().for_each(|endpoint| _ = finish(endpoint.send(Tag(1), "first")).unwrap());
            await_death();
        });
        let (ours, addresses) = (worker(transport), [(); PEERS].map(|()| peer.line.hear()));
        let _held = before();
        let endpoints = addresses.map(|bytes| ours.connect(&Address::from_bytes(&bytes).unwrap()).unwrap());
        if we_dial {
            endpoints.iter().for_each(|endpoint| _ = finish(endpoint.send(Tag(1), "first")).unwrap());
        } else {
            peer.line.tell(&ours.address().to_bytes());
            (0..PEERS).for_each(|_| _ = finish(ours.recv(Tag(1), vec![0_u8; 5])).unwrap());
        }
        after();
    });
}

#[test]
fn the_soft_limit_is_raised_when_it_is_met() {
    for transport in [Transport::Shm, Transport::Tcp] {
        for (we_dial, spare) in [(true, 0), (true, 1), (false, 0), (false, 5)] {
            let use_up = || {
                limit(Resource::Nofile, 256);
                take_below(256 - spare)
            };
            meet_many(transport, we_dial, use_up, || ());
        }
    }
}

#[test]
fn the_soft_limit_stays_while_there_is_room() {
    let check = || assert_eq!(getrlimit(Resource::Nofile).current, Some(SELECTABLE as u64));
    for we_dial in [true, false] {
        meet_many(Transport::Tcp, we_dial, || limit(Resource::Nofile, SELECTABLE), check);
    }
}

#[test]
fn peers_leave_the_program_numbers_that_select_takes() {
    const TAKEN: usize = 600;
    let crowd = || {
        limit(Resource::Nofile, SELECTABLE);
        take_below(TAKEN)
    };
    // A connection that is being made holds a low number for a moment.
    let check = || assert!(take_below(SELECTABLE).len() >= SELECTABLE - TAKEN - 1);
    for we_dial in [true, false] {
        meet_many(Transport::Tcp, we_dial, crowd, check);
    }
}
