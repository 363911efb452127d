//! Withdrawing receives and sends.

use std::time::Instant;

use rucx_ucp::{Label, Selector, Status, Tag, TagMask};

use crate::over_each_transport;
use crate::support::{LARGE, PATIENCE, Pair, Transport, assert_same, deadline, pattern, status};

over_each_transport! {
    a_cancelled_receive_leaves_its_message_to_the_next,
    a_matched_receive_is_not_cancelled,
    an_unmatched_send_is_withdrawn_from_the_receiver,
    a_send_is_either_cancelled_or_delivered,
    a_claimed_send_is_past_cancelling,
}

fn a_cancelled_receive_leaves_its_message_to_the_next(transport: Transport) {
    let pair = Pair::new(transport);
    for selector in [Tag(1).into(), Selector::ANY] {
        let (mut first, second) = (pair.b.recv(selector, vec![7u8; 2]), pair.b.recv(selector, vec![0u8; 2]));
        first.cancel();
        first.cancel();
        assert!(first.is_ready());
        pair.finish(pair.to_b.send(Tag(1), "hi")).unwrap();
        assert_eq!(pair.finish(second).unwrap().1, b"hi");
        let failed = first.wait().unwrap_err();
        assert_eq!((failed.error.status(), failed.buffer), (Status::Canceled, vec![7, 7]));
    }
}

fn a_matched_receive_is_not_cancelled(transport: Transport) {
    let pair = Pair::new(transport);
    for size in pair.sizes() {
        let send = pair.to_b.send(Tag(1), pattern(1, size));
        pair.settle();
        let mut receive = pair.b.recv(Tag(1), vec![0u8; size]);
        receive.cancel();
        assert_same(&pair.finish(receive).unwrap().1, &pair.finish(send).unwrap());
    }
}

fn an_unmatched_send_is_withdrawn_from_the_receiver(transport: Transport) {
    let pair = Pair::new(transport);
    for size in pair.sizes() {
        let mut send = pair.to_b.send_sync(Tag(1), pattern(1, size));
        let next = pair.to_b.send(Tag(1), "next");
        pair.settle();
        send.cancel();
        let failed = pair.finish(send).unwrap_err();
        assert_eq!(failed.error.status(), Status::Canceled, "{size} bytes");
        assert_same(&failed.buffer, &pattern(1, size));
        assert_eq!(pair.finish(pair.b.recv(Tag(1), vec![0u8; 4])).unwrap().1, b"next");
        pair.finish(next).unwrap();
    }
}

/// Cancels at each stage of a send's life, with and without a receive waiting.
fn a_send_is_either_cancelled_or_delivered(transport: Transport) {
    let pair = Pair::new(transport);
    for size in pair.sizes() {
        for (steps, expected) in (0..4).flat_map(|steps| [(steps, true), (steps, false)]) {
            let post = || pair.b.recv(Tag(1), vec![0u8; size]);
            let early = expected.then(post);
            let mut send = pair.to_b.send(Tag(1), pattern(steps, size));
            (0..steps).for_each(|step| _ = [&pair.a, &pair.b][step as usize % 2].progress());
            send.cancel();
            let mut receive = early.unwrap_or_else(post);
            match pair.finish(send) {
                Ok(sent) => assert_same(&pair.finish(receive).unwrap().1, &sent),
                Err(failed) => {
                    assert_eq!(failed.error.status(), Status::Canceled);
                    pair.settle();
                    receive.cancel();
                    let untouched = pair.finish(receive).unwrap_err();
                    assert_eq!(untouched.error.status(), Status::Canceled);
                    assert_same(&untouched.buffer, &vec![0; size]);
                }
            }
        }
    }
}

fn a_claimed_send_is_past_cancelling(transport: Transport) {
    let pair = Pair::new(transport);
    let mut send = pair.to_b.send(Tag(1), pattern(1, LARGE));
    let claimed = pair.until(|| pair.b.claim(Tag(1)).now());
    send.cancel();
    pair.settle();
    assert_same(&pair.finish(claimed.recv_to_vec()).unwrap().1, &pair.finish(send).unwrap());

    let mut again = pair.to_b.send(Tag(1), pattern(1, LARGE));
    again.cancel();
    assert_eq!(status(pair.finish(again)), Status::Canceled);
}

/// So many that a search of the queue for each would outlast [`PATIENCE`] several times over.
const MANY: usize = 150_000;

/// Calls `step` with each item, and fails once that has taken as long as a hang.
fn in_time<T>(items: impl IntoIterator<Item = T>, mut step: impl FnMut(T)) {
    let deadline = deadline();
    for item in items {
        step(item);
        assert!(Instant::now() < deadline, "it has taken {PATIENCE:?}");
    }
}

#[test]
fn cancelling_a_receive_does_not_search_those_before_it() {
    let pair = Pair::new(Transport::Local);
    let kinds: [&dyn Fn() -> _; 2] =
        [&|| pair.b.recv(Tag(1), vec![0u8]), &|| pair.b.recv_untagged(vec![0u8])];
    for (receive, label) in kinds.into_iter().zip([Tag(1).into(), Label::UNTAGGED]) {
        let (oldest, others, newest) =
            (receive(), (0..MANY).map(|_| receive()).collect::<Vec<_>>(), receive());
        pair.settle();
        in_time(others.into_iter().rev(), drop);
        for (receive, byte) in [(oldest, 1), (newest, 2)] {
            pair.to_b.inject(label, &[byte]).unwrap();
            assert_eq!(pair.finish(receive).unwrap().1, [byte]);
        }
    }
}

#[test]
fn ending_a_scope_does_not_search_the_other_requests() {
    let (pair, mut rooms) = (Pair::new(Transport::Local), [[0u8]; 3]);
    let _others: Vec<_> = (0..MANY).map(|_| pair.b.recv(Tag(1), Vec::<u8>::new())).collect();
    in_time(0..MANY / 3, |turn| {
        pair.b.scope(|scope| {
            let mut receives =
                Vec::from(rooms.each_mut().map(|room| pair.b.recv(Tag(2), scope.lend_mut(room))));
            receives.remove(turn % 3).cancel();
            receives.into_iter().for_each(std::mem::forget);
        });
    });
    pair.to_b.inject(Tag(2), b"x").unwrap();
    pair.until(|| pair.b.probe(Tag(2)).now());
}

#[test]
fn withdrawing_a_send_does_not_search_those_before_it() {
    let pair = Pair::new(Transport::Local);
    let sends: Vec<_> = (0..MANY / 2).map(|_| pair.to_b.send_sync(Tag(1), "")).collect();
    pair.settle();
    in_time(sends.into_iter().rev(), |mut send| {
        send.cancel();
        assert_eq!(status(pair.finish(send)), Status::Canceled);
    });
}

#[test]
fn putting_a_message_back_does_not_search_those_around_it() {
    let pair = Pair::new(Transport::Local);
    let send = |tag| (0..MANY / 3).for_each(|number| drop(pair.to_b.send(Tag(tag), vec![number])));
    send(2);
    let receives: Vec<_> = (0..MANY / 3).map(|_| pair.b.recv(Tag(1), vec![0usize])).collect();
    send(1);
    send(2);
    pair.settle();
    in_time(receives, drop);
    in_time(0..MANY / 3, |number| {
        assert_eq!(pair.finish(pair.b.recv(Tag(1), vec![0usize])).unwrap().1, [number])
    });
}

#[test]
fn masks_in_rotation_do_not_search_the_queue() {
    const COUNT: u64 = 30_000;
    let pair = Pair::new(Transport::Local);
    (0..COUNT).for_each(|tag| drop(pair.to_b.send(Tag(tag), "")));
    pair.settle();
    in_time((0..COUNT).rev(), |tag| {
        let selector = Selector::masked(Tag(tag), TagMask(u64::MAX >> (tag % 7)));
        assert_eq!(pair.finish(pair.b.recv(selector, Vec::<u8>::new())).unwrap().0.tag, Tag(tag));
    });
}
