//! What peers that do not read can cost a shm interface, and when it looks for more.

use std::time::Instant;

use rucx_uct::*;

use crate::pair::{ACCEPTOR, DIALER, End, Pair, packets, pairs, pattern};

/// One record each. It takes a page of memory, and a block of the pool has so many whole ones.
const PIECE: [u8; 4096] = [7; 4096];
const PER_BLOCK: usize = 15;

fn shm_pair() -> Pair {
    pairs(|attr| attr.mapped.is_some()).remove(0)
}

/// Connects the dialer to `idle` again and again, and fills each connection, until they hold its whole pool.
fn use_up_pool(pair: &mut Pair, idle: &mut End) -> Vec<Endpoint> {
    let (sender, mut hogs) = (pair.end(DIALER), Vec::new());
    let healthy = sender.ep;
    // Fewer pieces fit in a ring than in a block.
    while hogs.last().is_none_or(|(_, pieces)| *pieces >= PER_BLOCK) {
        sender.join(idle, None);
        hogs.push((sender.ep, sender.fill(&PIECE)));
    }
    sender.ep = healthy;
    hogs.into_iter().map(|(ep, _)| ep).collect()
}

/// How many pieces the dialer can send before its healthy peer reads any.
fn room(pair: &mut Pair) -> usize {
    let pieces = pair.end(DIALER).fill(&PIECE);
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
            hogs.iter().for_each(|ep| pair.end(DIALER).iface().close(*ep));
        }
        assert!((1..PER_BLOCK).contains(&room(&mut pair)));
        for (count, size) in (1..).zip([1025, 4096, 4097, 200_000, 8]) {
            let (header, payload) = (Header::new(1, [!0; Header::MAX_WORDS]), pattern(size, count));
            pair.send(&header, &payload, 700, Method::Copy);
            pair.run_until(|pair| pair.has_whole(count));
            assert!(pair.end(ACCEPTOR).inbox[count - 1] == (header, size, payload));
        }
        pair.end(ACCEPTOR).inbox.clear();

        (0..100).for_each(|_| idle.progress());
        assert!(
            idle.inbox.len() >= 511 * PER_BLOCK && idle.inbox.iter().all(|(_, _, bytes)| *bytes == PIECE)
        );
        // Nothing more is sent to those peers, and yet their blocks come back.
        assert_eq!((0..20).map(|_| room(&mut pair)).last(), Some(plenty));
    }
}

/// Connects the dialer to so many more peers, each of which it reaches by the endpoint beside it.
fn crowd(pair: &mut Pair, count: usize) -> Vec<(Endpoint, End)> {
    let (domain, sender) = (pair.domain.clone(), pair.end(DIALER));
    let first = sender.ep;
    let join = |_| {
        let mut peer = End::new(&domain);
        sender.join(&mut peer, None);
        (std::mem::replace(&mut sender.ep, first), peer)
    };
    (0..count).map(join).collect()
}

fn send_to(sender: &mut End, ep: Endpoint, payload: &[u8]) {
    let sent = sender.am().send(ep, &Header::new(1, [0]), &[Bytes::of(payload)], payload.len(), Method::Copy);
    assert_eq!(sent.map(|sent| sent.bytes), Some(payload.len()));
}

/// Each peer is sent to in turn, and reads either at once or when all have been.
#[test]
fn many_peers_that_keep_up_take_little_of_the_pool() {
    for (size, reads_at_once) in
        [(1500, false), (4096, false), (10_000, false), (4096, true), (100_000, true)]
    {
        let mut pair = shm_pair();
        let (mut peers, sender) = (crowd(&mut pair, 64), pair.end(DIALER));
        let (before, bytes) = (sender.iface().bytes_held(), pattern(size + 100, 0));
        for round in 0..(70_000 / size).max(2) {
            let payload = |index: usize| &bytes[(round + index) % 100..][..size];
            for (index, (ep, peer)) in peers.iter_mut().enumerate() {
                send_to(sender, *ep, payload(index));
                if reads_at_once {
                    peer.progress();
                }
            }
            for (index, (_, peer)) in peers.iter_mut().enumerate() {
                peer.progress();
                assert!(peer.inbox.drain(..).map(|(_, _, bytes)| bytes).eq([payload(index)]));
            }
        }
        let growth = sender.iface().bytes_held() - before;
        assert!(growth <= 3 << 19, "{growth} bytes for messages of {size}");
    }
}

#[test]
fn a_busy_peer_has_no_less_room_among_many_that_hold_some() {
    let mut pair = shm_pair();
    let (peers, alone) = (crowd(&mut pair, 64), room(&mut pair));
    peers.iter().for_each(|(ep, _)| send_to(pair.end(DIALER), *ep, &PIECE));
    assert!(room(&mut pair) >= alone);
}

#[test]
fn a_closed_connection_is_freed_when_its_unread_peer_hangs_up() {
    let mut pair = shm_pair();
    pair.end(DIALER).fill(&PIECE);
    let sender = pair.end(DIALER);
    sender.transport.iface_mut().close(sender.ep);
    let held = sender.iface().bytes_held();
    pair.ends.remove(ACCEPTOR);
    pair.end(DIALER).progress();
    assert!(pair.end(DIALER).iface().bytes_held() < held);
}

#[test]
fn a_peer_that_does_not_read_is_woken_ever_more_seldom() {
    let (mut pair, start) = (shm_pair(), Instant::now());
    pair.send(&Header::new(0, []), &[], 1, Method::Inline);
    let (ep, sender) = (pair.end(DIALER).ep, pair.end(DIALER));
    assert!((0..1000).all(|_| sender.am().wake_peer(ep)));
    let socket = pair.end(ACCEPTOR).control.clone().unwrap();
    let (wakes, _) = rustix::net::recv(&*socket, &mut [0; 1000], rustix::net::RecvFlags::DONTWAIT).unwrap();
    assert!(wakes <= 12 + start.elapsed().as_millis() as usize / 64, "{wakes}");
}

#[test]
fn a_dialogue_is_taken_one_message_at_a_time_and_a_stream_in_batches() {
    let (mut pair, mut out) = (shm_pair(), packets::<16>());
    for turn in 0..1000 {
        assert!(pair.end(turn).send_short(1, turn as u64, &[1; 8]));
        assert_eq!(pair.end(turn + 1).poll(&mut out), Polled { count: 1, has_more: false });
    }
    assert!((0..22).all(|number| pair.end(DIALER).send_short(1, number, &[1; 8])));
    let polls = [(); 4].map(|()| pair.end(ACCEPTOR).poll(&mut out));
    assert_eq!(polls.map(|polled| polled.count), [1, 16, 5, 0]);
    assert!(polls[1].has_more && !polls[3].has_more);
}

#[test]
fn a_polled_ring_is_released_once_it_has_gone_quiet() {
    let (mut pair, mut out) = (shm_pair(), packets::<16>());
    let ep = pair.end(DIALER).ep;
    assert!((0..20).all(|number| pair.end(DIALER).send_short(1, number, &[1; 8])));
    pair.end(ACCEPTOR).progress();
    assert!(pair.end(DIALER).am().wake_peer(ep));
    (0..200).for_each(|_| assert_eq!(pair.end(ACCEPTOR).am().poll(&mut out), Polled::NOTHING));
    assert!(!pair.end(DIALER).am().wake_peer(ep));
}

#[test]
fn a_death_is_reported_though_another_peer_has_an_answer_ready_for_every_poll() {
    let (mut pair, mut out) = (shm_pair(), packets::<16>());
    let (mut doomed, partner) = (Some(End::new(&pair.domain)), pair.end(ACCEPTOR).ep);
    doomed.as_mut().unwrap().join(pair.end(ACCEPTOR), None);
    pair.end(ACCEPTOR).ep = partner;
    for round in 0..25 {
        drop(doomed.take_if(|_| round == 20));
        assert!(pair.ends.iter_mut().all(|end| end.send_short(1, round, &[0; 8])));
        pair.end(DIALER).progress();
        let hub = pair.end(ACCEPTOR);
        let count = hub.poll(&mut out).count;
        out[..count].iter().for_each(|packet| hub.take(packet));
    }
    assert_eq!((pair.end(ACCEPTOR).inbox.len(), pair.end(ACCEPTOR).closings), (25, 1));
}
