//! Device buffers in messages that come early, have labels, find no credit or are taken back.

use rucx_ucp::{Context, Label, RemoteData, Status, Tag};

use crate::over_each_route;
use crate::route::{Route, device_room, on_device, sent_by};
use crate::support::{LARGE, Pair, assert_same, pattern, status};

over_each_route! {
    labelled_untagged_and_synchronous_messages_wait_for_their_receives,
    more_messages_than_credit_or_shared_words_arrive_in_order,
    an_eager_message_is_received_while_it_is_arriving,
    a_cancelled_send_leaves_nothing_behind,
    a_send_that_is_aborted_half_way_arrives_whole_or_not_at_all,
}

const ALL_EAGER: &[(&str, &str)] = &[("RNDV_THRESH", "inf"), ("UNEXPECTED_BUDGET", "256M")];

fn pair(route: Route, overrides: &[(&str, &str)]) -> Pair {
    let worker = || Context::with_config(route.config(overrides)).unwrap().worker().unwrap();
    let pair = Pair::between(worker(), worker());
    pair.settle();
    pair
}

fn labelled_untagged_and_synchronous_messages_wait_for_their_receives(route: Route) {
    let (pair, label) = (pair(route, &[]), Label { tag: Some(Tag(1)), data: Some(RemoteData(7)) });
    for size in [9, LARGE] {
        let data = |seed| on_device(&pattern(seed, size));
        let sends = [
            pair.to_b.send_labelled(label, data(0)),
            pair.to_b.send_untagged(data(1)),
            pair.to_b.send_sync(Tag(2), data(2)),
        ];
        pair.settle();
        let receives = [
            pair.b.recv(Tag(1), device_room(size)),
            pair.b.recv_untagged(device_room(size)),
            pair.b.recv(Tag(2), device_room(size)),
        ];
        for (seed, (send, receive)) in sends.into_iter().zip(receives).enumerate() {
            let (envelope, room) = pair.finish(receive).unwrap();
            assert_eq!(envelope.data, label.data.filter(|_| seed == 0));
            assert_same(&room.to_vec().unwrap(), &pattern(seed as u64, size));
            pair.finish(send).unwrap();
        }
    }
}

fn more_messages_than_credit_or_shared_words_arrive_in_order(route: Route) {
    const SIZE: usize = 8000;
    let pair = pair(route, &[("RNDV_THRESH", "64K"), ("UNEXPECTED_BUDGET", "1M")]);
    let sends: Vec<_> =
        (0..400).map(|seed| pair.to_b.send(Tag(1), on_device(&pattern(seed, SIZE)))).collect();
    pair.settle();
    for (seed, send) in sends.into_iter().enumerate() {
        let (_, room) = pair.finish(pair.b.recv(Tag(1), device_room(SIZE))).unwrap();
        assert_same(&room.to_vec().unwrap(), &pattern(seed as u64, SIZE));
        pair.finish(send).unwrap();
    }
    assert!(sent_by(&pair.to_b, "rendezvous-pipeline") > 0, "neither credit nor words ran out");
}

fn an_eager_message_is_received_while_it_is_arriving(route: Route) {
    let (pair, size) = (pair(route, ALL_EAGER), (16 << 20) + 3);
    let (data, room) = (pattern(1, size), device_room(size));
    let send = pair.to_b.send(Tag(1), on_device(&data));
    pair.until(|| pair.b.probe(Tag(1)).now());
    assert_same(&pair.finish(pair.b.recv(Tag(1), room)).unwrap().1.to_vec().unwrap(), &data);
    pair.finish(send).unwrap();
    assert_eq!(sent_by(&pair.to_b, "rendezvous-pipeline") + sent_by(&pair.to_b, "rendezvous-ipc"), 0);
}

fn a_cancelled_send_leaves_nothing_behind(route: Route) {
    let pair = pair(route, &[]);
    let mut send = pair.to_b.send(Tag(1), device_room(LARGE));
    pair.settle();
    send.cancel();
    assert_eq!(status(pair.finish(send)), Status::Canceled);
    // It takes the same shared word, and is in the host's memory.
    let _send = pair.to_b.send(Tag(1), pattern(1, LARGE));
    let (_, room) = pair.finish(pair.b.recv(Tag(1), device_room(LARGE))).unwrap();
    assert_same(&room.to_vec().unwrap(), &pattern(1, LARGE));
}

fn a_send_that_is_aborted_half_way_arrives_whole_or_not_at_all(route: Route) {
    for overrides in [ALL_EAGER, &[("RNDV_SCHEME", "pipeline")]] {
        let (pair, size) = (pair(route, overrides), (16 << 20) + 3);
        let (data, room, doomed) =
            (pattern(1, size), device_room(size), pair.a.connect(pair.b.address()).unwrap());
        let send = doomed.send(Tag(1), on_device(&data));
        pair.until(|| pair.b.probe(Tag(1)).now());
        let receive = pair.b.recv(Tag(1), room);
        pair.a.progress();
        drop(doomed.abort());
        drop(pair.finish(send));
        match pair.finish(receive) {
            Ok((_, room)) => assert_same(&room.to_vec().unwrap(), &data),
            failed => assert_eq!(status(failed), Status::ConnectionReset),
        }
        pair.settle();
    }
}
