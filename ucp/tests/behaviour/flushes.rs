//! What a flush, a close and a fence promise, and who hears of a failure.

use std::time::{Duration, Instant};

use rucx_ucp::{Access, AmId, Atomic, Label, RemoteData, RemoteKey, Status, Tag};

use crate::over_each_transport;
use crate::support::{LARGE, Pair, Transport, assert_same, deadline, finish, pattern, status};

over_each_transport! { apart:
    a_flush_delivers_what_no_receive_has_matched,
    a_worker_that_is_dropped_delivers_its_open_sends,
    a_close_fails_if_the_peer_never_has_room,
    a_send_that_is_kept_outlives_a_close_that_fails,
    a_close_fails_rather_than_wait_for_a_synchronous_send,
    the_receive_meant_for_a_cancelled_send_fails,
    a_stream_that_is_cut_does_not_seem_to_end,
    a_failure_reaches_its_own_endpoint_and_the_worker,
    a_put_to_a_worker_that_has_gone_fails_both_flushes,
    a_put_that_landed_before_its_target_left_is_no_failure,
    a_get_that_races_with_unmapping_fails_or_is_right,
    a_fence_holds_later_operations_until_a_get_has_ended,
    a_fence_holds_later_operations_behind_a_stalled_stream,
    a_flush_of_a_client_waits_for_the_verdict,
    flushes_of_a_client_that_is_closed_meanwhile_hear_the_verdict,
    a_close_hands_over_a_send_that_flushes_have_passed,
    a_send_too_long_for_the_peer_keeps_no_shorter_one_waiting,
    a_forced_close_spares_what_the_program_takes_to_be_sent,
    a_close_waits_for_as_long_as_the_peer_goes_on_receiving,
    a_forced_close_cancels_a_synchronous_send_that_a_flush_has_passed,
    queries_do_not_wait_for_a_connection,
}

const SIZES: [usize; 4] = [8, LARGE, 70_001, 2 * LARGE];

fn stale_key(pair: &Pair) -> RemoteKey {
    RemoteKey::unpack(&pair.b.context().register(vec![0u8; 64], Access::all()).unwrap().packed_key()).unwrap()
}

fn lull(pair: &Pair) {
    let end = Instant::now() + Duration::from_millis(30);
    pair.until(|| (Instant::now() > end).then_some(()));
}

fn a_flush_delivers_what_no_receive_has_matched(transport: Transport) {
    let pair = Pair::new(transport);
    let mut sends = SIZES.map(|size| pair.to_b.send(Tag(1), pattern(1, size)));
    let mut active = pair.to_b.send_am(AmId(1), &[], pattern(2, LARGE));
    pair.finish(pair.to_b.flush()).unwrap();
    assert!(sends.iter_mut().all(|send| send.is_ready()) && active.is_ready());
    sends.into_iter().for_each(|send| send.wait().unwrap().fill(0));
    active.wait().unwrap().fill(0);

    let Pair { a, b, to_b, .. } = pair;
    drop((a, to_b));
    for size in SIZES {
        assert_same(&finish(b.recv(Tag(1), vec![0u8; size])).unwrap().1, &pattern(1, size));
    }
    let mut message = b.next_am(AmId(1)).wait_until(deadline()).unwrap();
    assert_same(&finish(message.fetch(vec![0u8; LARGE])).unwrap().1, &pattern(2, LARGE));
}

fn a_worker_that_is_dropped_delivers_its_open_sends(transport: Transport) {
    let Pair { a, b, to_b, .. } = Pair::new(transport);
    let label = Label { tag: None, data: Some(RemoteData(7)) };
    SIZES.into_iter().for_each(|size| drop(to_b.send_labelled(label, pattern(1, size))));
    drop((a, to_b));
    for size in SIZES {
        let (envelope, bytes) = finish(b.recv_untagged(vec![0u8; size])).unwrap();
        assert_eq!(envelope.data, label.data);
        assert_same(&bytes, &pattern(1, size));
    }
}

fn cramped(transport: Transport) -> Pair {
    Pair::with(transport, &[("UNEXPECTED_BUDGET", "256K"), ("LINGER", "50ms")])
}

fn a_close_fails_if_the_peer_never_has_room(transport: Transport) {
    let pair = cramped(transport);
    for is_stream in [false, true] {
        let endpoint = pair.a.connect(pair.b.address()).unwrap();
        let bytes = pattern(1, 2 * LARGE);
        drop(if is_stream { endpoint.stream_send(bytes) } else { endpoint.send(Tag(1), bytes) });
        assert_eq!(status(pair.finish(endpoint.close())), Status::TimedOut);
    }
    assert_eq!(status(pair.finish(pair.b.recv(Tag(1), vec![0u8; 2 * LARGE]))), Status::ConnectionReset);
}

fn a_send_that_is_kept_outlives_a_close_that_fails(transport: Transport) {
    let pair = cramped(transport);
    let endpoint = pair.a.connect(pair.b.address()).unwrap();
    let mut send = endpoint.send(Tag(1), pattern(1, 2 * LARGE));
    // An MPI flushes a window while its messages wait for receives that come only afterwards.
    pair.finish(endpoint.flush()).unwrap();
    pair.finish(pair.a.flush()).unwrap();
    assert_eq!(status(pair.finish(endpoint.close())), Status::TimedOut);
    assert!(!send.is_ready());
    let received = pair.finish(pair.b.recv(Tag(1), vec![0u8; 2 * LARGE])).unwrap().1;
    assert_same(&received, &pair.finish(send).unwrap());
}

fn a_close_fails_rather_than_wait_for_a_synchronous_send(transport: Transport) {
    let pair = cramped(transport);
    let [short, long] = [(); 2].map(|()| pair.a.connect(pair.b.address()).unwrap());
    let mut delivered = short.send_sync(Tag(1), "here already");
    pair.finish(short.close()).unwrap();
    drop(long.send_sync(Tag(2), pattern(1, 2 * LARGE)));
    assert_eq!(status(pair.finish(long.close())), Status::TimedOut);
    assert!(!delivered.is_ready());
    pair.finish(pair.b.recv(Tag(1), vec![0u8; 12])).unwrap();
    pair.finish(delivered).unwrap();
}

fn the_receive_meant_for_a_cancelled_send_fails(transport: Transport) {
    // Before the connection is made a send is only queued, and afterwards it is announced.
    for is_connected in [false, true] {
        let pair = Pair::new(transport);
        is_connected.then(|| pair.settle());
        let endpoint = pair.a.connect(pair.b.address()).unwrap();
        let first = endpoint.send(Tag(1), pattern(1, 2 * LARGE));
        finish(endpoint.abort()).unwrap();
        assert_eq!(status(finish(first)), Status::Canceled);
        pair.finish(pair.to_b.send(Tag(1), "second")).unwrap();
        pair.settle();
        assert_eq!(status(pair.finish(pair.b.recv(Tag(1), vec![0u8; 2 * LARGE]))), Status::ConnectionReset);
        assert_eq!(pair.finish(pair.b.recv(Tag(1), vec![0u8; 6])).unwrap().1, b"second");
    }
}

fn a_stream_that_is_cut_does_not_seem_to_end(transport: Transport) {
    let pair = cramped(transport);
    let (reader, whole) = (pair.b.connect(pair.a.address()).unwrap(), pattern(1, LARGE));
    let Pair { b, to_b, a, .. } = pair;
    let _send = to_b.stream_send(whole.clone());
    let mut read = crate::support::finish_on(&[&a, &b], reader.stream_recv_exact(vec![0u8; 10])).unwrap().1;
    finish(to_b.abort()).unwrap();
    let error = loop {
        match finish(reader.stream_recv(vec![0u8; LARGE])) {
            Ok((length, bytes)) => read.extend(&bytes[..length]),
            Err(failed) => break failed.error,
        }
    };
    assert!(read.len() < LARGE && whole.starts_with(&read));
    assert_eq!(error.status(), Status::ConnectionReset);
}

fn a_failure_reaches_its_own_endpoint_and_the_worker(transport: Transport) {
    let pair = Pair::new(transport);
    let (stale, other) = (stale_key(&pair), pair.a.connect(pair.b.address()).unwrap());
    let failing: [&dyn Fn(); 6] = [
        &|| drop(pair.to_b.get(&stale, 0, vec![0u8; 8])),
        &|| drop(pair.to_b.get(&stale, 1000, vec![0u8; 8])),
        &|| _ = pair.finish(pair.to_b.put(&stale, 0, "refused later")).unwrap(),
        &|| pair.to_b.inject_put(&stale, 0, b"refused later", None).unwrap(),
        &|| drop(pair.to_b.fetch_atomic(&stale, 0, Atomic::Add(1u64))),
        &|| {
            // It has ended by the time that it is dropped.
            let _get = pair.to_b.get(&stale, 0, vec![0u8; 8]);
            pair.settle();
        },
    ];
    for (turn, fail) in failing.into_iter().enumerate() {
        fail();
        pair.finish(other.flush()).unwrap_or_else(|error| panic!("{turn}: {error}"));
        let expected = if turn == 1 { Status::OutOfRange } else { Status::InvalidParam };
        assert_eq!(status(pair.finish(pair.to_b.flush())), expected, "{turn}");
        assert_eq!(status(pair.finish(pair.a.flush())), expected, "{turn}");
        pair.finish(pair.to_b.flush()).and(pair.finish(pair.a.flush())).unwrap();
    }
    pair.finish(pair.to_b.get(&stale, 0, vec![0u8; 8])).unwrap_err();
    pair.finish(pair.to_b.flush()).and(pair.finish(pair.a.flush())).unwrap();
    drop(other.get(&stale, 0, vec![0u8; 8]));
    assert_eq!(status(pair.finish(other.close())), Status::InvalidParam);
}

fn a_put_to_a_worker_that_has_gone_fails_both_flushes(transport: Transport) {
    let pair = Pair::new(transport);
    pair.settle();
    let region = pair.b.context().register(vec![0u8; 8], Access::all()).unwrap();
    let Pair { a, b, to_b, .. } = pair;
    drop(b);
    drop(to_b.put(&RemoteKey::unpack(&region.packed_key()).unwrap(), 0, "lost"));
    to_b.failure().wait_until(deadline()).unwrap();
    assert_eq!(status(finish(a.flush())), Status::ConnectionReset);
    assert_eq!(status(finish(to_b.close())), Status::ConnectionReset);
    assert_eq!(region.to_vec().unwrap(), [0; 8]);
}

fn a_put_that_landed_before_its_target_left_is_no_failure(transport: Transport) {
    let pair = Pair::new(transport);
    let region = pair.b.context().register(vec![0u8; 6], Access::all()).unwrap();
    pair.finish(pair.to_b.put(&RemoteKey::unpack(&region.packed_key()).unwrap(), 0, "landed")).unwrap();
    pair.until(|| (region.to_vec().unwrap() == b"landed").then_some(()));
    let Pair { a, b, to_b, .. } = pair;
    drop(b);
    to_b.failure().wait_until(deadline()).unwrap();
    finish(a.flush()).and(finish(to_b.flush())).and(finish(to_b.close())).unwrap();
}

fn a_get_that_races_with_unmapping_fails_or_is_right(transport: Transport) {
    const SIZE: usize = 16 << 20;
    let (pair, contents) = (Pair::new(transport), vec![7u8; SIZE]);
    for turn in 0..8 {
        let region = pair.b.context().allocate(SIZE, Access::all()).unwrap();
        region.write(0, &contents).unwrap();
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        pair.finish(pair.to_b.get(&key, 0, vec![0u8; 1])).unwrap();
        let unmapper = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_micros(1500 * turn));
            drop(region);
        });
        let mut room = vec![0u8; SIZE];
        while let Ok(bytes) = pair.finish(pair.to_b.get(&key, 0, room)) {
            assert_same(&bytes, &contents);
            room = bytes;
        }
        unmapper.join().unwrap();
    }
}

fn a_fence_holds_later_operations_until_a_get_has_ended(transport: Transport) {
    let pair = Pair::new(transport);
    pair.settle();
    // One is reached by messages and the other, on one host, by stores.
    let source = pair.b.context().register(pattern(1, 64), Access::all()).unwrap();
    let target = pair.b.context().allocate(64, Access::all()).unwrap();
    let [from, to] = [&source, &target].map(|region| RemoteKey::unpack(&region.packed_key()).unwrap());
    for turn in 0..20 {
        let mut get = pair.to_b.get(&from, 0, vec![0u8; 64]);
        pair.a.fence();
        let mut later =
            if turn % 2 == 0 { pair.to_b.send(Tag(1), "reuse it") } else { pair.to_b.put(&to, 0, "flag") };
        pair.until(|| later.is_ready().then_some(()));
        // The service thread may have ended the get, which shows only after this.
        pair.a.progress();
        assert!(get.is_ready(), "turn {turn}");
    }
}

fn a_fence_holds_later_operations_behind_a_stalled_stream(transport: Transport) {
    let pair = cramped(transport);
    let stream = pair.to_b.stream_send(pattern(1, LARGE));
    pair.settle();
    pair.a.fence();
    let (later, mut receive) = (pair.to_b.send(Tag(1), "after"), pair.b.recv(Tag(1), vec![0u8; 5]));
    lull(&pair);
    assert!(!receive.is_ready());
    let read = pair.finish(pair.to_a().stream_recv_exact(vec![0u8; LARGE])).unwrap().1;
    assert_same(&read, &pair.finish(stream).unwrap());
    assert_eq!(pair.finish(receive).unwrap().1, pair.finish(later).unwrap().as_bytes());
}

fn a_flush_of_a_client_waits_for_the_verdict(transport: Transport) {
    let pair = Pair::new(transport);
    let listener = pair.b.listen(([127, 0, 0, 1], 0).into()).unwrap();
    for accepts in [true, false] {
        let client = pair.a.dial(listener.local_address()).unwrap();
        let mut flushes = [client.flush(), pair.a.flush()];
        let request = pair.until(|| listener.next_request().now());
        lull(&pair);
        assert!(flushes.iter_mut().all(|flush| !flush.is_ready()));
        let _server = accepts.then_some(request).map(|request| pair.b.accept(request).unwrap());
        let outcomes = flushes.map(|flush| pair.finish(flush).map_err(|error| error.status()));
        assert_eq!(outcomes, [if accepts { Ok(()) } else { Err(Status::Rejected) }; 2]);
    }
}

fn flushes_of_a_client_that_is_closed_meanwhile_hear_the_verdict(transport: Transport) {
    let pair = Pair::new(transport);
    let listener = pair.b.listen(([127, 0, 0, 1], 0).into()).unwrap();
    for has_sent in [false, true] {
        let client = pair.a.dial(listener.local_address()).unwrap();
        let send = has_sent.then(|| client.send(Tag(1), "never"));
        let (flushes, close) = ([client.flush(), pair.a.flush()], client.close());
        drop(pair.until(|| listener.next_request().now()));
        flushes.into_iter().for_each(|flush| assert_eq!(status(pair.finish(flush)), Status::Rejected));
        assert_eq!(pair.finish(close).is_err(), has_sent);
        send.into_iter().for_each(|send| assert_eq!(status(pair.finish(send)), Status::Rejected));
    }
}

fn a_close_hands_over_a_send_that_flushes_have_passed(transport: Transport) {
    let pair = Pair::with(transport, &[("UNEXPECTED_BUDGET", "256K"), ("RNDV_THRESH", "10K")]);
    let endpoint = pair.a.connect(pair.b.address()).unwrap();
    let flood: Vec<_> = (0..100).map(|_| endpoint.send_am(AmId(1), &[], vec![0u8; 8000])).collect();
    let last = endpoint.send_am(AmId(2), &[], pattern(1, 50_000));
    pair.settle();
    let close = endpoint.close();
    (0..flood.len()).for_each(|_| drop(pair.until(|| pair.b.next_am(AmId(1)).now())));
    let mut kept = pair.until(|| pair.b.next_am(AmId(2)).now());
    pair.finish(close).unwrap();
    assert_same(&pair.finish(kept.fetch_to_vec()).unwrap().1, &pair.finish(last).unwrap());
}

fn a_send_too_long_for_the_peer_keeps_no_shorter_one_waiting(transport: Transport) {
    let pair =
        Pair::with(transport, &[("UNEXPECTED_BUDGET", "256K"), ("LINGER", "50ms"), ("RNDV_THRESH", "10K")]);
    let _long = pair.to_b.send(Tag(1), pattern(1, LARGE));
    pair.finish(pair.to_b.flush()).unwrap();
    let flood: Vec<_> = (0..50).map(|_| pair.to_b.send(Tag(2), vec![0u8; 8000])).collect();
    let short = pair.to_b.send(Tag(3), vec![0u8; 8000]);
    pair.settle();
    (0..flood.len()).for_each(|_| drop(pair.finish(pair.b.recv(Tag(2), vec![0u8; 8000])).unwrap()));
    pair.finish(short).unwrap();
}

fn a_forced_close_spares_what_the_program_takes_to_be_sent(transport: Transport) {
    let pair = cramped(transport);
    let [injector, flusher] = [(); 2].map(|()| pair.a.connect(pair.b.address()).unwrap());
    injector.inject(Tag(1), b"before the connection").unwrap();
    finish(injector.abort()).unwrap();
    drop((flusher.send(Tag(2), pattern(1, 2 * LARGE)), flusher.stream_send(pattern(2, LARGE))));
    pair.finish(flusher.flush()).unwrap();
    drop(flusher.stream_send("cancelled"));
    finish(flusher.abort()).unwrap();
    pair.finish(pair.a.flush()).unwrap();

    assert_eq!(pair.finish(pair.b.recv(Tag(1), vec![0u8; 21])).unwrap().1, b"before the connection");
    assert_same(&pair.finish(pair.b.recv(Tag(2), vec![0u8; 2 * LARGE])).unwrap().1, &pattern(1, 2 * LARGE));
    let [_, _, reader] = [(); 3].map(|()| pair.b.connect(pair.a.address()).unwrap());
    assert_same(&pair.finish(reader.stream_recv_exact(vec![0u8; LARGE])).unwrap().1, &pattern(2, LARGE));
    assert_eq!(status(pair.finish(reader.stream_recv(vec![0u8; 9]))), Status::ConnectionReset);
}

fn a_close_waits_for_as_long_as_the_peer_goes_on_receiving(transport: Transport) {
    const COUNT: u64 = 40;
    let settings = [("UNEXPECTED_BUDGET", "0"), ("RNDV_THRESH", "10K"), ("LINGER", "1s")];
    let pair = Pair::with(transport, &settings);
    let endpoint = pair.a.connect(pair.b.address()).unwrap();
    (0..COUNT).for_each(|tag| drop(endpoint.send(Tag(tag), pattern(tag, 100_000))));
    let close = endpoint.close();
    // The oldest waits for longer than the close would.
    for tag in (0..COUNT).rev() {
        lull(&pair);
        assert_same(
            &pair.finish(pair.b.recv(Tag(tag), vec![0u8; 100_000])).unwrap().1,
            &pattern(tag, 100_000),
        );
    }
    pair.finish(close).unwrap();
}

fn a_forced_close_cancels_a_synchronous_send_that_a_flush_has_passed(transport: Transport) {
    let pair = Pair::new(transport);
    let endpoint = pair.a.connect(pair.b.address()).unwrap();
    drop(endpoint.send_sync(Tag(1), pattern(1, 2 * LARGE)));
    pair.finish(endpoint.flush()).and(pair.finish(endpoint.abort())).unwrap();
    assert_eq!(status(pair.finish(pair.b.recv(Tag(1), vec![0u8; 2 * LARGE]))), Status::ConnectionReset);
}

fn queries_do_not_wait_for_a_connection(transport: Transport) {
    let pair = Pair::new(transport);
    let listener = pair.b.listen(([127, 0, 0, 1], 0).into()).unwrap();
    assert_eq!(status(pair.a.dial(listener.local_address()).unwrap().protocols()), Status::NotConnected);

    let names = || {
        let tables = pair.to_b.protocols().unwrap();
        tables.iter().map(|table| table.ranges.last().unwrap().protocol).collect::<Vec<_>>()
    };
    let expected = names();
    lull(&pair);
    assert!(pair.to_b.info().unwrap().lanes.is_empty(), "a query has made it connect");
    pair.settle();
    assert_eq!(names(), expected);
}
