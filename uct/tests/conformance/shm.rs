//! What peers that do not read can cost a shm interface.

use std::time::Instant;

use rucx_uct::*;

use crate::pair::{ACCEPTOR, DIALER, End, Pair, pairs};
use crate::{fill, has_whole, pattern};

/// One record each, and a sixteenth of a block of the pool.
const PIECE: [u8; 4096] = [7; 4096];

fn shm_pair() -> Pair {
    pairs(|attr| attr.mapped.is_some()).remove(0)
}

/// Connects the dialer to `idle` again and again, and fills each connection, until they hold its whole pool.
fn use_up_pool(pair: &mut Pair, idle: &mut End) -> Vec<Endpoint> {
    let (sender, mut hogs) = (pair.end(DIALER), Vec::new());
    let healthy = sender.ep;
    // Fewer pieces fit in a ring than in a block.
    while hogs.last().is_none_or(|(_, pieces)| *pieces >= 16) {
        sender.join(idle, None);
        hogs.push((sender.ep, fill(sender, &PIECE)));
    }
    sender.ep = healthy;
    hogs.into_iter().map(|(ep, _)| ep).collect()
}

/// How many pieces the dialer can send before its healthy peer reads any.
fn room(pair: &mut Pair) -> usize {
    let pieces = fill(pair.end(DIALER), &PIECE);
    (0..100).for_each(|_| pair.end(ACCEPTOR).progress());
    assert_eq!(std::mem::take(&mut pair.end(ACCEPTOR).inbox).len(), pieces);
    pieces
}

#[test]
fn an_empty_pool_is_gone_round_and_fills_again() {
    for closes in [false, true] {
        let mut pair = shm_pair();
        let (mut idle, plenty) = (End::new(&pair.domain), room(&mut pair));
        let hogs = use_up_pool(&mut pair, &mut idle);
        if closes {
            hogs.iter().for_each(|ep| pair.end(DIALER).iface.close(*ep));
        }
        assert!((1..16).contains(&room(&mut pair)));
        for (count, size) in (1..).zip([1025, 4096, 4097, 200_000, 8]) {
            let (header, payload) = (Header::new(1, [!0; Header::MAX_WORDS]), pattern(size, count));
            pair.send(&header, &payload, 700, Method::Copy);
            pair.run_until(|pair| has_whole(pair, count));
            assert!(pair.end(ACCEPTOR).inbox[count - 1] == (header, size, payload));
        }
        pair.end(ACCEPTOR).inbox.clear();

        (0..100).for_each(|_| idle.progress());
        assert!(idle.inbox.len() >= 511 * 16 && idle.inbox.iter().all(|(_, _, bytes)| *bytes == PIECE));
        // Nothing more is sent to those peers, and yet their blocks come back.
        assert_eq!((0..20).map(|_| room(&mut pair)).last(), Some(plenty));
    }
}

#[test]
fn a_closed_connection_is_freed_when_its_unread_peer_hangs_up() {
    let mut pair = shm_pair();
    fill(pair.end(DIALER), &PIECE);
    let sender = pair.end(DIALER);
    sender.iface.close(sender.ep);
    let held = sender.iface.bytes_held();
    pair.ends.remove(ACCEPTOR);
    pair.end(DIALER).progress();
    assert!(pair.end(DIALER).iface.bytes_held() < held);
}

#[test]
fn a_peer_that_does_not_read_is_nudged_ever_more_seldom() {
    let (mut pair, start) = (shm_pair(), Instant::now());
    pair.send(&Header::new(0, []), &[], 1, Method::Inline);
    let sender = pair.end(DIALER);
    assert!((0..1000).all(|_| sender.iface.nudge(sender.ep)));
    let socket = pair.end(ACCEPTOR).control.clone().unwrap();
    let (wakes, _) = rustix::net::recv(&*socket, &mut [0; 1000], rustix::net::RecvFlags::DONTWAIT).unwrap();
    assert!(wakes <= 12 + start.elapsed().as_millis() as usize / 64, "{wakes}");
}
