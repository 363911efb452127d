//! The contract of `Am::lend` and `Am::lend_room`.

use rucx_ucs::config::Config;
use rucx_uct::*;

use crate::pair::{ACCEPTOR, DIALER, End, Pair, copy_of, is_simulated, packets, pairs, pattern};

const LEN: usize = 4000;
const OTHER: [u8; LEN] = [0xff; LEN];

/// Each pair that lends, with the loan of a message that holds `pattern(LEN, 1)`.
fn lending() -> Vec<(Pair, Loan)> {
    let lend = |mut pair: Pair| {
        pair.send(&Header::new(1, [0]), &pattern(LEN, 1), LEN, Method::Copy);
        let mut out = packets::<1>();
        while pair.end(ACCEPTOR).poll(&mut out).count == 0 {
            pair.end(DIALER).progress();
        }
        let (end, part) = (pair.end(ACCEPTOR), Some(out[0].part).filter(|part| part.len() == LEN)?);
        let ep = end.ep;
        assert!(end.am().lend(ep, Bytes::of(&OTHER)).is_none(), "it lent what is not its own");
        // SAFETY: there has been no poll since.
        let loan = end.am().lend(ep, unsafe { Bytes::new(part) })?;
        Some((pair, loan))
    };
    let all: Vec<_> = pairs(IfaceAttr::carries_messages).into_iter().filter_map(lend).collect();
    assert!(all.iter().any(|(pair, _)| pair.domain.component() == "shm"));
    all
}

#[track_caller]
fn assert_intact(loan: &Loan) {
    assert!(copy_of(loan.bytes().span()) == pattern(LEN, 1));
}

/// Its borrower may be waiting for them.
#[test]
fn a_loan_outlasts_any_number_of_later_messages() {
    for (mut pair, loan) in lending() {
        // Several times what one peer may hold of shared memory's pool.
        for sent in 1..=500 {
            pair.send(&Header::new(1, [0]), &OTHER, LEN, Method::Copy);
            pair.run_until(|pair| pair.has_whole(sent));
        }
        assert_intact(&loan);
    }
}

/// A simulated lane lends memory that is not its room.
#[test]
fn a_loan_keeps_its_room_and_its_end_alone_frees_that() {
    for (mut pair, loan) in lending().into_iter().filter(|(pair, _)| !is_simulated(&pair.domain)) {
        let fill_and_read = |pair: &mut Pair| {
            let sent = pair.end(DIALER).fill(&OTHER);
            (0..200).for_each(|_| pair.end(ACCEPTOR).progress());
            pair.end(ACCEPTOR).am().arm();
            sent
        };
        let rounds = [(); 20].map(|()| fill_and_read(&mut pair));
        assert!(pair.has_whole(rounds.iter().sum()));
        assert_intact(&loan);
        std::thread::spawn(|| drop(loan)).join().unwrap();
        assert!(rounds[19] > 0 && fill_and_read(&mut pair) > 10 * rounds[19], "{rounds:?}");
    }
}

#[test]
fn a_loan_outlasts_its_endpoint_and_its_interface() {
    for (mut pair, loan) in lending() {
        let mut receiver = pair.ends.remove(ACCEPTOR);
        receiver.transport.iface_mut().close(receiver.ep);
        drop(receiver);
        // A sender that took its peer to be gone would give the same memory to the next.
        let (mut next, sender) = (End::new(&pair.domain), pair.end(DIALER));
        sender.progress();
        sender.transport.iface_mut().close(sender.ep);
        sender.join(&mut next, None);
        assert!(sender.fill(&OTHER) > 0);
        assert_intact(&loan);
        drop(pair);
        assert_intact(&loan);
    }
}

#[test]
fn the_peer_hears_of_a_close_once_the_loan_has_ended() {
    for (mut pair, loan) in lending() {
        let receiver = pair.end(ACCEPTOR);
        receiver.transport.iface_mut().close(receiver.ep);
        drop(loan);
        pair.end(DIALER).progress();
        assert_eq!(pair.end(DIALER).closings, 1);
    }
}

const ROOM: usize = 100_001;

/// Streaming stores need a copy, so an interface that may use them need not lend.
fn lending_room() -> Pair {
    let mut config = Config::defaults(&settings());
    config.set("MM_STREAMING_STORES", "no").unwrap();
    let domains = open_domains(&config).open;
    Pair::new(domains.iter().find(|domain| domain.component() == "shm").unwrap(), None)
}

/// Sends `pattern(ROOM, seed)` from lent room, whole, if there is any.
fn send_in_place(end: &mut End, seed: usize) -> Option<()> {
    let ep = end.ep;
    let room = end.am().lend_room(ep, ROOM)?;
    // SAFETY: it is lent for writing.
    unsafe { BytesMut::new(room.bytes().span()) }.copy_from(Bytes::of(&pattern(ROOM, seed)));
    let mut sent =
        end.am().send(ep, &Header::new(1, []), &[room.bytes().take(seed + 1)], ROOM, Method::Copy)?.bytes;
    sent += end.am().send_more(ep, &[room.bytes().skip(sent)], Method::Copy)?.bytes;
    assert_eq!(sent, ROOM);
    Some(())
}

fn assert_sent_in_place(receiver: &mut End, count: usize) {
    (0..200).for_each(|_| receiver.progress());
    let payloads = std::mem::take(&mut receiver.inbox).into_iter().map(|(.., payload)| payload);
    assert!(count > 0 && payloads.eq((0..count).map(|seed| pattern(ROOM, seed))));
}

#[test]
fn room_is_lent_again_only_once_its_message_has_been_read() {
    let mut pair = lending_room();
    let counts = [(); 20].map(|()| {
        let count = (0..).map_while(|seed| send_in_place(pair.end(DIALER), seed)).count();
        assert_sent_in_place(pair.end(ACCEPTOR), count);
        count
    });
    assert_eq!(counts, [counts[0]; 20]);
}

#[test]
fn room_that_a_closed_peer_may_yet_read_is_kept_until_it_hangs_up() {
    let mut pair = lending_room();
    let (mut next, mut first) = (End::new(&pair.domain), pair.ends.remove(ACCEPTOR));
    let sender = pair.end(DIALER);
    let count = (0..).map_while(|seed| send_in_place(sender, seed)).count();
    sender.transport.iface_mut().close(sender.ep);
    sender.join(&mut next, None);
    assert!(send_in_place(sender, 0).is_none());
    assert_sent_in_place(&mut first, count);
    drop(first);
    sender.progress();
    assert_eq!((0..).map_while(|seed| send_in_place(sender, seed)).count(), count);
}

#[test]
fn room_that_an_idle_peer_has_read_is_lent_for_another() {
    let mut pair = lending_room();
    let (mut next, mut first) = (End::new(&pair.domain), pair.ends.remove(ACCEPTOR));
    let sender = pair.end(DIALER);
    let count = (0..).map_while(|seed| send_in_place(sender, seed)).count();
    assert_sent_in_place(&mut first, count);
    sender.join(&mut next, None);
    assert_eq!((0..).map_while(|seed| send_in_place(sender, seed)).count(), count);
}
