//! Runs of operations behave like single ones.

use std::thread;
use std::time::{Duration, Instant};

use rucx_ucp::select::{Burst, Operation, SelectKey};
use rucx_ucp::{Access, AmId, RemoteKey, Selector, Status, Tag};

use crate::over_each_transport;
use crate::support::{LARGE, Pair, Transport, assert_same, finish, pattern, status, traffic};

over_each_transport! {
    apart:
    short_messages_match_in_order_whatever_is_asked_for,
    short_active_messages_keep_their_place_among_long_ones,
    each_flush_answers_for_its_own_put,
    a_target_that_stops_polling_is_served_and_woken,
    a_put_behind_a_short_message_needs_no_more_of_its_target,
}

/// After this many messages, a worker watches its peer closely.
const WARM_UP: usize = 64;

fn warm_pair(transport: Transport) -> Pair {
    let pair = Pair::new(transport);
    (0..WARM_UP).for_each(|_| pair.settle());
    pair
}

fn short_messages_match_in_order_whatever_is_asked_for(transport: Transport) {
    let (pair, mut random) = (warm_pair(transport), fastrand::Rng::with_seed(1));
    for round in 0..200u64 {
        let draw = |index: u64| (Tag(random.u64(..3)), pattern(round * 100 + index, random.usize(..40)));
        let mut waiting: Vec<_> = (0..40).map(draw).collect();
        let sends: Vec<_> = waiting.iter().map(|(tag, data)| pair.to_b.send(*tag, data.clone())).collect();
        sends.into_iter().for_each(|send| drop(finish(send).unwrap()));
        while !waiting.is_empty() {
            let tag = waiting[if random.u8(..8) == 0 { random.usize(..waiting.len()) } else { 0 }].0;
            let (_, sent) = waiting.remove(waiting.iter().position(|(other, _)| *other == tag).unwrap());
            let mut room = vec![0; if random.u8(..16) == 0 { sent.len() / 2 } else { 40 }];
            let received = pair.b.recv_blocking(tag, &mut room);
            if room.len() < sent.len() {
                assert_eq!(status(received), Status::MessageTruncated);
            } else {
                let envelope = received.unwrap();
                assert_eq!((envelope.tag, &room[..envelope.length]), (tag, &sent[..]));
            }
        }
    }
    pair.settle();
    assert_eq!(pair.b.probe(Selector::ANY).now(), None);
}

fn short_active_messages_keep_their_place_among_long_ones(transport: Transport) {
    let pair = warm_pair(transport);
    let shapes = || (0..70).flat_map(|length| [0, 1, 16, 48].map(|header| (header, length)));
    let send = |(header, length)| pair.to_b.send_am(AmId(1), &pattern(1, header), pattern(2, length));
    let sends: Vec<_> = shapes().map(send).collect();
    for (header, length) in shapes() {
        let message = pair.until(|| pair.b.next_am(AmId(1)).now());
        assert_same(message.header(), &pattern(1, header));
        assert_same(message.body().unwrap(), &pattern(2, length));
    }
    sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
}

#[test]
fn a_burst_is_copied_once_from_a_shorter_length_than_a_lone_message_is() {
    const BOTH: &str = "rendezvous-both";
    // The measured start differs by machine, and a long one puts the pipeline between these lengths.
    let pair = Pair::with(Transport::Cma, &[("CMA_START", "0.7us")]);
    pair.settle();
    let tables = pair.to_b.protocols().unwrap();
    let copied_once_from = |burst| {
        let table =
            tables.iter().find(|table| table.key == SelectKey { burst, ..SelectKey::of(Operation::Tag) });
        let protocol = |size| table.unwrap().choice(size).unwrap().protocol.name();
        (1..).map(|pages| pages << 12).find(|size| [BOTH, "rendezvous-get"].contains(&protocol(*size)))
    };
    let [lone, in_burst, in_exchange] =
        [Burst::No, Burst::Yes, Burst::Exchange].map(|burst| copied_once_from(burst).unwrap() as usize);
    assert!(in_exchange < in_burst && in_burst < lone, "{in_exchange}, {in_burst} and {lone}");
    let copied_once = |count: u64, size: usize| {
        let before = traffic(&pair.to_b).get(BOTH).copied().unwrap_or(0);
        let receives: Vec<_> = (0..count).map(|tag| pair.b.recv(Tag(tag), vec![0u8; size])).collect();
        let sends: Vec<_> = (0..count).map(|tag| pair.to_b.send(Tag(tag), pattern(tag, size))).collect();
        for (send, receive) in sends.into_iter().zip(receives) {
            assert_same(&pair.finish(receive).unwrap().1, &pair.finish(send).unwrap());
        }
        traffic(&pair.to_b).get(BOTH).copied().unwrap_or(0) - before
    };
    // One send stays open, since the service thread may end each of the others before the next.
    let of_burst = |size: usize| {
        let open = pair.to_b.send(Tag(100), vec![0u8; lone]);
        let count = copied_once(100, size);
        pair.finish(pair.b.recv(Tag(100), vec![0u8; lone])).unwrap();
        pair.finish(open).unwrap();
        count
    };
    let (short, long) = (in_exchange.midpoint(in_burst), in_burst.midpoint(lone));
    assert_eq!([copied_once(1, long), of_burst(short), of_burst(long)], [0, 0, 100]);
    copied_once(1, long);
    assert_eq!(copied_once(1, long), 0);

    let answer = pair.a.recv(Tag(0), vec![0u8; short]);
    pair.finish(pair.to_a().send(Tag(0), pattern(0, short))).unwrap();
    pair.finish(answer).unwrap();
    assert_eq!(of_burst(short), 100);
}

fn each_flush_answers_for_its_own_put(transport: Transport) {
    let pair = warm_pair(transport);
    let register = || pair.b.context().register(vec![0u8; LARGE], Access::all()).unwrap();
    let (region, stale) = (register(), RemoteKey::unpack(&register().packed_key()).unwrap());
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..300 {
        let (data, is_stale) = (pattern(round, [8, 5000, 300_000][random.usize(..3)]), random.u8(..5) == 0);
        for _ in 0..if random.u8(..6) == 0 { 2 } else { 1 } {
            pair.finish(pair.to_b.put(if is_stale { &stale } else { &key }, 0, data.clone())).unwrap();
        }
        // The answer may come before the flush is asked for.
        if random.bool() {
            pair.settle();
        }
        let is_own_first = random.bool();
        let flush = |is_own| pair.finish(if is_own { pair.to_b.flush() } else { pair.a.flush() });
        let flushed = flush(is_own_first);
        assert_eq!(flushed.is_err(), is_stale, "round {round}: {flushed:?}");
        let mut landed = vec![0; data.len()];
        region.read(0, &mut landed).unwrap();
        assert_eq!(landed == data, !is_stale, "round {round}");
        assert_eq!(flush(!is_own_first).is_err(), is_stale, "round {round}");
    }
}

fn a_target_that_stops_polling_is_served_and_woken(transport: Transport) {
    let pair = warm_pair(transport);
    let region = pair.b.context().register(pattern(1, 100), Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    let spin = || (0..20_000).for_each(|_| _ = pair.b.progress());
    spin();
    assert_same(&finish(pair.to_b.get(&key, 0, vec![0; 100])).unwrap(), &pattern(1, 100));
    spin();
    let (receive, address) = (pair.b.recv(Tag(1), vec![0u8; 4]), pair.b.address().clone());
    let sender = thread::spawn(move || {
        let endpoint = transport.context().worker().unwrap().connect(&address).unwrap();
        for (tag, text) in [(Tag(2), "soon"), (Tag(1), "late")] {
            finish(endpoint.send_sync(tag, text)).unwrap();
            thread::sleep(Duration::from_millis(50));
        }
    });
    finish(pair.b.recv(Tag(2), vec![0u8; 4])).unwrap();
    spin();
    assert_eq!(finish(receive).unwrap().1, b"late");
    sender.join().unwrap();
}

fn a_put_behind_a_short_message_needs_no_more_of_its_target(transport: Transport) {
    let pair = warm_pair(transport);
    let region = pair.b.context().register(vec![0u8; 8], Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    for round in 0..20 {
        let receive = pair.b.recv(Tag(1), vec![0u8; 4]);
        // It has just been asleep, or else spinning.
        match round % 2 {
            0 => drop(pair.b.probe(Tag(2)).wait_until(Instant::now() + Duration::from_millis(2))),
            _ => (0..5000).for_each(|_| _ = pair.b.progress()),
        }
        let (send, put) = (pair.to_b.send(Tag(1), "ping"), pair.to_b.put(&key, 0, pattern(round, 8)));
        let flush = pair.to_b.flush();
        finish(receive).unwrap();
        finish(flush).unwrap();
        assert_same(&region.to_vec().unwrap(), &finish(put).unwrap());
        finish(send).unwrap();
    }
}
