//! The contract of a transport. Every domain that opens takes each test whose capability it declares.
#![allow(unsafe_code)]

mod pair;
mod shm;

use std::sync::atomic::Ordering::SeqCst;

use pair::{ACCEPTOR, DIALER, End, Pair, domains, pairs};
use rucx_ucs::Status;
use rucx_ucs::config::Config;
use rucx_ucs::cost::Seconds;
use rucx_uct::*;

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + seed) % 251) as u8).collect()
}

fn has_whole(pair: &mut Pair, count: usize) -> bool {
    let inbox = &pair.end(ACCEPTOR).inbox;
    inbox.len() >= count && inbox[count - 1].1 == inbox[count - 1].2.len()
}

fn between_workers(attr: &IfaceAttr) -> bool {
    attr.carries_messages() && attr.reach != Reach::Worker
}

#[test]
fn the_host_transports_all_open() {
    let names: Vec<_> = domains().iter().map(|domain| domain.component()).take(4).collect();
    assert_eq!(names, ["self", "shm", "cma", "tcp"]);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn both_rdma_devices_open() {
    assert_eq!(domains().iter().skip(4).map(|domain| domain.name()).collect::<Vec<_>>(), ["rxe0", "rxe1"]);
}

#[test]
fn messages_arrive_whole_and_in_order_by_every_method() {
    const SIZES: [usize; 14] = [0, 1, 8, 40, 41, 56, 1023, 1024, 1025, 4097, 16384, 65536, 200_000, 3];
    for mut pair in pairs(IfaceAttr::carries_messages) {
        let mut sent = Vec::new();
        for method in [Method::Inline, Method::Copy, Method::ZeroCopy] {
            for (size, piece) in SIZES.into_iter().flat_map(|size| [(size, usize::MAX), (size, 700)]) {
                let words: Vec<_> = (0..sent.len() as u64 % 8).map(|word| !word).collect();
                let header = Header::from_slice(sent.len() as u8, &words).unwrap();
                let payload = pattern(size, sent.len());
                pair.send(&header, &payload, piece, method);
                sent.push((header, payload));
            }
        }
        pair.run_until(|pair| has_whole(pair, sent.len()));
        assert_eq!(pair.end(ACCEPTOR).inbox.len(), sent.len());
        for ((got, _, bytes), (header, payload)) in pair.end(ACCEPTOR).inbox.iter().zip(&sent) {
            assert_eq!((got.kind(), got.words()), (header.kind(), header.words()));
            assert!(bytes == payload, "message {} differs", header.kind());
        }
    }
}

#[test]
fn the_shortcuts_keep_their_place_among_other_messages() {
    for mut pair in pairs(IfaceAttr::carries_messages) {
        let (mut sent, mut glanced) = (Vec::new(), 0);
        pair.end(ACCEPTOR).iface.unwatch();
        for number in 0..3000 {
            let size = if number % 7 == 0 { number % 5000 } else { number % (MAX_SHORT + 1) };
            let (header, payload) =
                (Header::new(1 + (number % 11 == 0) as u8, [number as u64]), pattern(size, number));
            let (end, (prefix, data)) = (pair.end(DIALER), payload.split_at(size / 3));
            // SAFETY: these are slices.
            let is_sent = unsafe {
                match size {
                    0..=MAX_SHORT => {
                        end.iface.send_short(end.ep, header.kind(), number as u64, Span::of(&payload))
                    }
                    _ => end.iface.send_whole(end.ep, &header, prefix, Span::of(data), Method::Inline),
                }
            };
            if !is_sent {
                pair.send(&header, &payload, usize::MAX, Method::Copy);
            }
            sent.push((header, size, payload));
            if number % 5 == 0 {
                glanced += pair.end(ACCEPTOR).glance(1);
            }
            if number % 20 == 19 {
                pair.end(ACCEPTOR).progress();
            }
        }
        pair.run_until(|pair| has_whole(pair, sent.len()));
        assert!(pair.end(ACCEPTOR).inbox == sent);
        assert_eq!(glanced > 0, matches!(pair.domain.name(), "shm" | "tcp"));
    }
}

/// Sends numbered messages, with nobody receiving, until one is refused or cut short.
fn fill(end: &mut End, payload: &[u8]) -> usize {
    (0..)
        .take_while(|&number| {
            let header = Header::new(1, [number]);
            // SAFETY: the payload is a slice.
            let sent =
                unsafe { end.iface.send(end.ep, &header, &[Span::of(payload)], payload.len(), Method::Copy) };
            sent.is_some_and(|sent| sent.bytes == payload.len())
        })
        .count()
}

#[test]
fn a_peer_that_does_not_read_holds_the_sender_back_and_loses_nothing() {
    for mut pair in pairs(IfaceAttr::carries_messages) {
        let payload = pattern(3000, 0);
        let count = fill(pair.end(DIALER), &payload);
        pair.run_until(|pair| has_whole(pair, count));
        for (number, (header, _, bytes)) in pair.end(ACCEPTOR).inbox.iter().take(count).enumerate() {
            assert_eq!((header.words(), bytes), (&[number as u64][..], &payload));
        }
    }
}

#[test]
fn an_armed_interface_is_woken_by_a_message_however_busy_it_was() {
    for mut pair in pairs(between_workers) {
        let mut count = 0;
        for busy in [0, 1, 100] {
            for _ in 0..busy {
                pair.send(&Header::new(0, []), &[], 1, Method::Inline);
                count += 1;
                pair.run_until(|pair| has_whole(pair, count));
            }
            pair.run_until(|pair| pair.end(ACCEPTOR).iface.arm() && !pair.end(ACCEPTOR).is_woken(0));
            pair.send(&Header::new(0, []), &[], 1, Method::Inline);
            count += 1;
            pair.end(DIALER).iface.push();
            assert!(pair.end(ACCEPTOR).is_woken(30_000));
            pair.run_until(|pair| has_whole(pair, count));
        }
    }
}

#[test]
fn a_refused_sender_is_woken_by_room() {
    for mut pair in pairs(between_workers) {
        let mut count = fill(pair.end(DIALER), &[7; 3000]);
        // The first try may find that room has just been made.
        while !pair.end(DIALER).iface.arm() {
            pair.end(DIALER).progress();
            count += fill(pair.end(DIALER), &[7; 3000]);
        }
        while !pair.end(DIALER).is_woken(1) {
            pair.end(ACCEPTOR).progress();
        }
        pair.run_until(|pair| has_whole(pair, count));
    }
}

#[test]
fn what_has_departed_arrives_before_the_senders_death_is_reported_once() {
    for mut pair in pairs(between_workers) {
        let payload = pattern(5000, 1);
        let held = (0..10).map(|_| pair.send(&Header::new(0, []), &payload, usize::MAX, Method::Copy)).last();
        let sender = pair.end(DIALER);
        while held.flatten().is_some_and(|ticket| sender.iface.departed(sender.ep) < ticket) {
            sender.progress();
        }
        pair.ends.remove(DIALER);
        pair.run_until(|pair| pair.end(ACCEPTOR).closings > 0);
        assert!(has_whole(&mut pair, 10));
        let survivor = pair.end(ACCEPTOR);
        survivor.progress();
        assert_eq!(survivor.closings, 1);
        assert!(survivor.inbox.iter().all(|(_, _, bytes)| *bytes == payload));
    }
}

#[test]
fn shared_words_are_the_same_from_both_ends() {
    for mut pair in pairs(|attr| attr.shared_words > 0) {
        let last = pair.attr().shared_words - 1;
        let end = pair.end(DIALER);
        end.iface.shared_word(end.ep, Side::Ours, last).unwrap().store(77, SeqCst);
        assert!(end.iface.shared_word(end.ep, Side::Ours, last + 1).is_none());
        let end = pair.end(ACCEPTOR);
        assert_eq!(end.iface.shared_word(end.ep, Side::Theirs, last).unwrap().load(SeqCst), 77);
    }
}

#[test]
fn reads_and_writes_reach_the_peers_memory() {
    let theirs = pattern(100_000, 2);
    for mut pair in pairs(|attr| attr.read_peer.is_some()) {
        let (mut ours, end) = (vec![0; theirs.len()], pair.end(DIALER));
        // SAFETY: both buffers are this test's.
        unsafe { end.iface.read_peer(end.ep, Span::of_mut(&mut ours), Span::of(&theirs).address()) }.unwrap();
        assert!(ours == theirs);
    }
    for mut pair in pairs(|attr| attr.write_peer.is_some()) {
        let mut target = vec![0; theirs.len()];
        let (to, end) = (Span::of_mut(&mut target).address(), pair.end(DIALER));
        // SAFETY: as above.
        unsafe { end.iface.write_peer(end.ep, Span::of(&theirs), to) }.unwrap();
        assert!(target == theirs);
        pair.ends.remove(ACCEPTOR);
        let end = pair.end(DIALER);
        // SAFETY: as above.
        let after_death = unsafe { end.iface.write_peer(end.ep, Span::of(&[0xff; 8]), to) };
        assert_eq!(after_death.unwrap_err().status(), Status::ConnectionReset);
        assert!(target == theirs);
    }
}

#[test]
fn each_allocation_flag_is_set_only_where_it_works() {
    for mut pair in pairs(|_| true) {
        let attr = pair.domain.query().unwrap();
        let allocated = pair.domain.allocate(10_000, Placement::ANYWHERE);
        assert_eq!(allocated.is_ok(), attr.flags.contains(DomainFlags::ALLOC));
        assert_eq!(pair.attr().mapped.is_some(), attr.flags.contains(DomainFlags::RKEY_PTR));
        let Ok(first) = allocated else { continue };
        assert!(pair.domain.allocate(attr.max_alloc as usize + 1, Placement::ANYWHERE).is_err());
        if attr.flags.contains(DomainFlags::FIXED) {
            let taken = pair.domain.allocate(100, Placement::at(first.span().start()));
            assert_eq!(taken.err().map(|error| error.status()), Some(Status::AlreadyExists));
            let free = 0x6a00_0000_0000 as *mut u8;
            assert_eq!(pair.domain.allocate(100, Placement::at(free)).unwrap().span(), Span::new(free, 100));
            let near = |hint| pair.domain.allocate(100, Placement::near(hint)).unwrap().span().start();
            assert!(near(free) == free && near(first.span().start()) != first.span().start());
        }
        if !attr.flags.contains(DomainFlags::RKEY_PTR) {
            continue;
        }
        // So that the next lies far into the domain's memory.
        let _before = pair.domain.allocate(attr.max_alloc as usize, Placement::ANYWHERE).unwrap();
        let memory = pair.domain.allocate(10_000, Placement::ANYWHERE).unwrap();
        let (key, end) = (memory.packed_key(), pair.end(DIALER));
        assert_eq!((key.len(), attr.flags.contains(DomainFlags::NEED_RKEY)), (attr.rkey_packed_size, true));
        let attached = end.iface.attach(end.ep, &key).unwrap();
        let (written, mut read) = (pattern(10_000, 3), vec![0; 10_000]);
        // SAFETY: both views are mapped, and nothing else uses them.
        unsafe {
            attached.span().unwrap().copy_from(Span::of(&written));
            Span::of_mut(&mut read).copy_from(memory.span());
        }
        assert!(read == written);
        drop(memory);
        assert_eq!(attached.span().is_none(), attr.flags.contains(DomainFlags::INVALIDATE));
        assert!(end.iface.attach(end.ep, &key).is_err());
    }
}

#[test]
fn an_operator_can_override_one_domains_registration_cost() {
    let mut config = Config::defaults(&settings());
    config.set("UCX_TLS", "sm").unwrap();
    config.set("UCX_CMA_REG_OVERHEAD", "16us").unwrap();
    config.set("UCX_CMA_REG_GROWTH", "0.06ns").unwrap();
    let [_, shm, cma] = &open_domains(&config).open[..] else { panic!("sm is shm and cma, beside self") };
    assert_eq!(cma.query().unwrap().reg_cost.to_string(), "f(x) = 1.600000e-05 + x * 6.000000e-11");
    assert_eq!(shm.query().unwrap().reg_cost.at(1 << 20), Seconds(0.0));
}
