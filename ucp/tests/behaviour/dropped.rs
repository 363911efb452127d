//! A receive that is dropped loses nothing.

use rucx_ucp::op::Operation;
use rucx_ucp::{
    AmDelivery, AmId, AmOptions, Label, Packed, Pieces, RemoteData, Request, Result, Selector, Status, Tag,
    Token, Unpack,
};

use crate::over_each_transport;
use crate::support::{LARGE, Pair, Transport, assert_same, pattern, status};

over_each_transport! {
    a_message_survives_a_drop_at_any_stage,
    messages_go_back_in_their_order,
    a_posted_receive_gets_what_another_puts_back,
    every_kind_of_buffer_puts_back,
    a_truncated_message_is_reported_by_the_next_receive,
    a_truncated_message_gives_the_next_receive_nothing_to_unpack,
    a_queue_puts_back_what_it_has_not_given,
    a_counted_or_lent_receive_goes_back_unless_the_program_has_had_its_bytes,
    stream_bytes_go_back_in_their_order,
    a_waiting_read_starts_again_with_what_is_put_back,
    a_dropped_fetch_gives_its_body_back,
    an_active_message_goes_back_with_its_dropped_fetch,
}

const TAG: Tag = Tag(1);

fn step(pair: &Pair, steps: usize) {
    (0..steps).for_each(|step| _ = [&pair.b, &pair.a][step % 2].progress());
}

fn room(size: usize) -> Vec<u8> {
    vec![0; size]
}

/// Lets a request end, and does not take its output.
fn ended<O: Operation>(pair: &Pair, mut request: Request<O>) -> Request<O> {
    pair.until(|| request.is_ready().then_some(()));
    request
}

#[track_caller]
fn assert_next_is(pair: &Pair, bytes: &[u8]) {
    let (envelope, received) = pair.finish(pair.b.recv(Selector::ANY, room(bytes.len()))).unwrap();
    assert_same(&received[..envelope.length], bytes);
}

#[track_caller]
fn assert_none_waits(pair: &Pair) {
    pair.settle();
    assert_eq!(pair.b.probe(Selector::ANY).now(), None);
}

fn a_message_survives_a_drop_at_any_stage(transport: Transport) {
    let pair = Pair::new(transport);
    let labels = [Some(TAG), None].map(|tag| [None, Some(RemoteData(7))].map(|data| Label { tag, data }));
    for (label, size) in
        labels.concat().into_iter().flat_map(|label| [0, 8, 40_000, LARGE].map(|size| (label, size)))
    {
        let receive = || match label.tag {
            Some(_) => pair.b.recv(Selector::ANY, room(size + 4)),
            None => pair.b.recv_untagged(room(size + 4)),
        };
        for (is_early, steps) in [(true, 1), (true, 3), (true, 200), (false, 0), (false, 2)] {
            let early = is_early.then(receive);
            let send = pair.to_b.send_labelled(label, pattern(1, size));
            let later = pair.to_b.send_labelled(Label { data: None, ..label }, "next");
            let dropped = early.unwrap_or_else(|| {
                pair.settle();
                receive()
            });
            step(&pair, steps);
            drop(dropped);
            // This one may wait for bytes that are still arriving in the first.
            drop(receive());
            let (envelope, bytes) = pair.finish(receive()).unwrap();
            assert_eq!((envelope.tag, envelope.data), (label.tag.unwrap_or_default(), label.data));
            assert_same(&bytes[..envelope.length], &pair.finish(send).unwrap());
            assert_eq!(&pair.finish(receive()).unwrap().1[..4], pair.finish(later).unwrap().as_bytes());
        }
    }
    assert_none_waits(&pair);
}

fn messages_go_back_in_their_order(transport: Transport) {
    let (pair, mut random) = (Pair::new(transport), fastrand::Rng::with_seed(1));
    let message = |number: u64| pattern(number, if number % 9 == 4 { 300_000 } else { 8 });
    let receive = |tag| pair.b.recv(Tag(tag), room(300_000));
    // A third of the tags each: posted before, received after, and left waiting.
    let mut receives: Vec<_> = (0..40).step_by(3).map(receive).collect();
    let sends: Vec<_> = (0..40).map(|number| pair.to_b.send(Tag(number), message(number))).collect();
    pair.settle();
    receives.extend((1..40).step_by(3).map(receive));
    random.shuffle(&mut receives);
    drop(receives);
    for number in 0..40 {
        let probed = pair.b.probe(Tag(number)).now().unwrap();
        assert_eq!((probed.length, Some(probed)), (message(number).len(), pair.b.probe(Selector::ANY).now()));
        assert_next_is(&pair, &message(number));
    }
    sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
}

fn a_posted_receive_gets_what_another_puts_back(transport: Transport) {
    let pair = Pair::new(transport);
    for size in [8, LARGE] {
        let send = pair.to_b.send_sync(TAG, pattern(1, size));
        let first = pair.until(|| pair.b.claim(TAG).now()).recv_to_vec();
        let second = pair.b.recv(TAG, room(size));
        drop(first);
        assert_same(&pair.finish(second).unwrap().1, &pair.finish(send).unwrap());
    }
    assert_none_waits(&pair);
}

/// Keeps nothing from which the message could be made again.
struct Sum(u64);

impl Unpack for Sum {
    fn capacity(&self) -> usize {
        usize::MAX
    }

    fn unpack(&mut self, _: usize, from: &[u8]) -> Result<()> {
        self.0 += from.iter().take(8).map(|byte| u64::from(*byte)).sum::<u64>();
        Ok(())
    }
}

fn every_kind_of_buffer_puts_back(transport: Transport) {
    let pair = Pair::new(transport);
    for size in [100, LARGE] {
        let send = pair.to_b.send(TAG, pattern(1, size));
        pair.settle();
        let pieces = || pair.b.recv(TAG, Pieces(vec![room(3), room(0), room(50), room(size)]));
        let packed = || pair.b.recv(TAG, Packed::new(Sum(0)));
        if transport == Transport::Shm {
            drop(packed())
        } else {
            drop(pieces())
        }
        drop(ended(&pair, pieces()));
        drop(ended(&pair, packed()));
        assert_next_is(&pair, &pair.finish(send).unwrap());
    }
}

fn a_truncated_message_gives_the_next_receive_nothing_to_unpack(transport: Transport) {
    #[derive(Debug)]
    struct Unpacked(usize);

    impl Unpack for Unpacked {
        fn capacity(&self) -> usize {
            5000
        }

        fn unpack(&mut self, _: usize, from: &[u8]) -> Result<()> {
            self.0 += from.len();
            Ok(())
        }
    }

    let pair = Pair::new(transport);
    pair.finish(pair.to_b.send(TAG, pattern(1, 4000))).unwrap();
    drop(ended(&pair, pair.b.recv(TAG, room(2000))));
    let failed = pair.finish(pair.b.recv(TAG, Packed::new(Unpacked(0)))).unwrap_err();
    assert_eq!((failed.error.status(), failed.buffer.into_inner().0), (Status::MessageTruncated, 0));
}

fn a_truncated_message_is_reported_by_the_next_receive(transport: Transport) {
    let pair = Pair::new(transport);
    for size in [8, LARGE] {
        let sends = [pattern(1, size), pattern(2, 8)].map(|bytes| pair.to_b.send(TAG, bytes));
        pair.settle();
        drop(pair.b.recv(TAG, room(size / 2)));
        drop(ended(&pair, pair.b.recv(TAG, room(size))));
        let failed = pair.finish(pair.b.recv(TAG, room(size))).unwrap_err();
        assert_eq!(
            (failed.error.status(), failed.truncated.unwrap().length),
            (Status::MessageTruncated, size)
        );
        assert!(failed.error.to_string().contains("dropped"), "{failed}");
        assert_next_is(&pair, &pattern(2, 8));
        sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
    }
}

fn a_queue_puts_back_what_it_has_not_given(transport: Transport) {
    let pair = Pair::new(transport);
    let queue = pair.b.completion_queue();
    queue.add_quietly(Token(0), pair.b.recv(TAG, room(8))).unwrap();
    [8, 8, 8, 1].into_iter().for_each(|size| queue.add(Token(1), pair.b.recv(TAG, room(size))).unwrap());
    (0..4).for_each(|number| pair.to_b.inject(TAG, &pattern(number, 8)).unwrap());
    pair.settle();
    assert!(queue.next().now().is_some());
    drop(queue);
    (2..4).for_each(|number| assert_next_is(&pair, &pattern(number, 8)));
    assert_none_waits(&pair);
}

fn a_counted_or_lent_receive_goes_back_unless_the_program_has_had_its_bytes(transport: Transport) {
    let pair = Pair::new(transport);
    let counter = pair.b.counter();
    for (size, count) in [(8, 1), (LARGE, 3)] {
        let (data, mut lent) = (pattern(1, size), room(size));
        let send = || {
            drop(pair.to_b.send(TAG, data.clone()));
            pair.settle();
        };
        // As a `select!` drops a branch that it has never polled: while the message arrives, and once it has.
        for arrive in [&(|| ()) as &dyn Fn(), &|| pair.settle()] {
            send();
            pair.b.scope(|scope| {
                let _receive = pair.b.recv(TAG, scope.lend_mut(&mut lent));
                arrive();
            });
            assert_next_is(&pair, &data);
            send();
            let counted = pair.b.recv(TAG, room(size)).counted_by(&counter);
            arrive();
            drop(counted);
            assert_next_is(&pair, &data);
            assert_eq!(status(pair.until(|| counter.reaches(count).now())), Status::Canceled);
            assert_eq!(counter.successes(), count - 1);
        }
        send();
        pair.b.scope(|scope| {
            let _receive = pair.b.recv(TAG, scope.lend_mut(&mut lent)).counted_by(&counter);
            assert_eq!(pair.until(|| counter.reaches(count).now()), Ok(count));
        });
        assert_same(&lent, &data);
        assert_none_waits(&pair);

        let owned = pair.b.recv(TAG, room(size)).counted_by(&counter);
        send();
        assert_eq!(pair.until(|| counter.reaches(count + 1).now()), Ok(count + 1));
        drop(owned);
        assert_next_is(&pair, &data);
    }
}

#[test]
fn another_workers_counter_refuses_a_receive_that_has_ended() {
    let pair = Pair::new(Transport::Local);
    let (ours, theirs) = (pair.b.counter(), Transport::Local.context().worker().unwrap().counter());
    pair.finish(pair.to_b.send(TAG, "kept")).unwrap();
    pair.settle();
    drop(pair.b.recv(TAG, room(4)).counted_by(&theirs));
    assert_eq!((ours.successes(), ours.failures(), theirs.successes(), theirs.failures()), (0, 0, 0, 1));
    assert_next_is(&pair, b"kept");
}

fn stream_bytes_go_back_in_their_order(transport: Transport) {
    let (pair, mut random) = (Pair::new(transport), fastrand::Rng::with_seed(2));
    let reader = pair.to_a();
    for round in 0..60 {
        let data = pattern(round, 300);
        let mut reads = Vec::new();
        for part in data.chunks(100) {
            for _ in 0..random.usize(..6) {
                let into = room(random.usize(1..90));
                reads.push(if random.bool() {
                    reader.stream_recv(into)
                } else {
                    reader.stream_recv_exact(into)
                });
            }
            pair.finish(pair.to_b.stream_send(part.to_vec())).unwrap();
            pair.settle();
            random.shuffle(&mut reads);
            reads.truncate(random.usize(..=reads.len()));
        }
        drop(reads);
        let mut read = reader.stream_take().unwrap().unwrap().to_vec();
        read.extend(pair.finish(reader.stream_recv_exact(room(300 - read.len()))).unwrap().1);
        assert_same(&read, &data);
    }
}

fn a_waiting_read_starts_again_with_what_is_put_back(transport: Transport) {
    let pair = Pair::new(transport);
    let (first, second) = (pair.to_a().stream_recv_exact(room(4)), pair.to_a().stream_recv_exact(room(5)));
    pair.finish(pair.to_b.stream_send("abcdef")).unwrap();
    pair.settle();
    drop(first);
    assert_eq!(pair.finish(second).unwrap().1, b"abcde");
    drop(pair.to_a().stream_recv(Packed::new(Sum(0))));
    assert_eq!(pair.finish(pair.to_a().stream_recv(room(5))).unwrap(), (1, b"f\0\0\0\0".to_vec()));
}

const ID: AmId = AmId(1);
const DELIVERIES: [(AmDelivery, usize); 3] =
    [(AmDelivery::Whole, 100), (AmDelivery::Announced, 100), (AmDelivery::Announced, LARGE)];

fn a_dropped_fetch_gives_its_body_back(transport: Transport) {
    let pair = Pair::new(transport);
    for (delivery, size) in DELIVERIES {
        let send = || pair.to_b.send_am_with(ID, b"", pattern(1, size), AmOptions { reply: false, delivery });
        let sends = [send(), send()];
        let mut message = pair.until(|| pair.b.next_am(ID).now());
        drop(message.fetch_to_vec());
        drop(message.fetch_to_vec());
        drop(ended(&pair, message.fetch_to_vec()));
        assert_same(&pair.finish(message.fetch_to_vec()).unwrap().1, &pattern(1, size));
        assert_eq!(status(pair.finish(message.fetch_to_vec())), Status::NoMessage);
        drop(message);

        let mut rejected = pair.until(|| pair.b.next_am(ID).now());
        drop(rejected.fetch_to_vec());
        rejected.reject();
        sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
        assert!(pair.b.next_am(ID).now().is_none());
    }
}

fn an_active_message_goes_back_with_its_dropped_fetch(transport: Transport) {
    let pair = Pair::new(transport);
    for (delivery, size) in DELIVERIES {
        let options = AmOptions { reply: true, delivery };
        let sends =
            [0, 1, 2].map(|seed| pair.to_b.send_am_with(ID, &[seed], pattern(seed.into(), size), options));
        let next = || pair.until(|| pair.b.next_am(ID).now());
        let (first, mut second) = (next().fetch_to_vec(), next());
        drop(second.fetch_to_vec());
        drop((second, first));
        for (seed, send) in (0..).zip(sends) {
            let mut message = next();
            assert!(message.header() == [seed] && message.reply_to().is_some());
            assert_same(&pair.finish(message.fetch_to_vec()).unwrap().1, &pair.finish(send).unwrap());
        }
    }
}

#[test]
fn a_message_outlives_its_sender_and_a_dropped_receive() {
    let pair = Pair::new(Transport::Tcp);
    let (receive, worker) = (pair.b.recv(TAG, room(4)), pair.b.clone());
    pair.to_b.inject(TAG, b"last").unwrap();
    let receive = ended(&pair, receive);
    drop(pair);
    (0..1000).for_each(|_| _ = worker.progress());
    drop(receive);
    assert_eq!(crate::support::finish(worker.recv(TAG, room(4))).unwrap().1, b"last");
}
