//! Long packed values, which are converted a piece at a time while the other pieces travel.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, ThreadId};
use std::time::Duration;

use rucx_ucp::{AmId, Pack, Packed, Result, Status, Tag, Unpack};

use crate::over_each_transport;
use crate::support::{Pair, Transport, assert_same, finish, finish_on, pattern, progress_until, status};

over_each_transport! {
    packing_stays_close_to_unpacking,
    a_stream_is_packed_as_it_leaves,
    a_dropped_receive_puts_back_what_it_has_unpacked,
    a_dropped_receive_that_kept_no_copy_fails_the_next,
    a_forced_close_fails_the_receive_half_way,
    short_values_arrive_in_a_burst_whenever_their_receives_are_posted,
}

over_each_transport! {
    apart:
    a_receiver_that_is_away_holds_back_only_its_own_message,
    a_flush_does_not_wait_for_the_receiver_to_unpack,
    a_dropped_send_needs_no_more_progress,
    waits_wake_for_each_piece,
    a_threshold_still_keeps_a_long_value_eager,
    a_receiver_that_is_away_borrows_no_room_from_its_sender,
}

const LONG: usize = (12 << 20) + 77;
/// The most that a transfer may hold.
const HELD: usize = 4 << 20;

/// How far each end has come.
#[derive(Debug, Default)]
struct Meter {
    packed: AtomicUsize,
    unpacked: AtomicUsize,
    longest_lead: AtomicUsize,
}

/// Insists on order, and on the thread that made it.
#[derive(Debug)]
struct Metered {
    bytes: Vec<u8>,
    meter: Arc<Meter>,
    thread: ThreadId,
}

fn metered(bytes: Vec<u8>, meter: &Arc<Meter>) -> Metered {
    Metered { bytes, meter: meter.clone(), thread: thread::current().id() }
}

fn ends() -> (Packed<Metered>, Packed<Metered>, Arc<Meter>) {
    let meter = Arc::default();
    (Packed::new(metered(pattern(1, LONG), &meter)), Packed::new(metered(vec![0; LONG], &meter)), meter)
}

impl Pack for Metered {
    fn packed_size(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        assert_eq!(
            (self.meter.packed.fetch_add(into.len(), SeqCst), thread::current().id()),
            (offset, self.thread)
        );
        self.meter.longest_lead.fetch_max(offset + into.len() - self.meter.unpacked.load(SeqCst), SeqCst);
        into.copy_from_slice(&self.bytes[offset..][..into.len()]);
        Ok(into.len())
    }
}

impl Unpack for Metered {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        assert_eq!(
            (self.meter.unpacked.fetch_add(from.len(), SeqCst), thread::current().id()),
            (offset, self.thread)
        );
        self.bytes[offset..][..from.len()].copy_from_slice(from);
        Ok(())
    }
}

#[track_caller]
fn assert_arrived(into: Packed<Metered>) {
    assert_same(&into.into_inner().bytes, &pattern(1, LONG));
}

fn until_half_way(pair: &Pair, meter: &Meter) {
    pair.until(|| (meter.unpacked.load(SeqCst) > LONG / 2).then_some(()));
}

fn packing_stays_close_to_unpacking(transport: Transport) {
    let (pair, (from, into, meter)) = (Pair::new(transport), ends());
    let send = pair.to_b.send(Tag(1), from);
    assert_arrived(pair.finish(pair.b.recv(Tag(1), into)).unwrap().1);
    pair.finish(send).unwrap();
    assert!(meter.longest_lead.load(SeqCst) <= HELD, "{meter:?}");

    let (from, into, meter) = ends();
    let send = pair.to_b.send_am(AmId(1), b"header", from);
    let mut message = pair.until(|| pair.b.next_am(AmId(1)).now());
    assert_arrived(pair.finish(message.fetch(into)).unwrap().1);
    pair.finish(send).unwrap();
    assert!(meter.longest_lead.load(SeqCst) <= HELD, "{meter:?}");
}

fn a_stream_is_packed_as_it_leaves(transport: Transport) {
    let (pair, (from, _, meter)) = (Pair::new(transport), ends());
    let (send, behind) = (pair.to_b.stream_send(from), pair.to_b.stream_send("behind"));
    assert!(meter.packed.load(SeqCst) <= HELD, "{meter:?}");
    let (_, read) = pair.finish(pair.to_a().stream_recv_exact(vec![0; LONG + 6])).unwrap();
    assert_same(&read, &[&pattern(1, LONG), &b"behind"[..]].concat());
    pair.finish(send).unwrap();
    pair.finish(behind).unwrap();
}

fn a_receiver_that_is_away_holds_back_only_its_own_message(transport: Transport) {
    let (pair, (from, into, meter)) = (Pair::new(transport), ends());
    let (receive, send) = (pair.b.recv(Tag(1), into), pair.to_b.send(Tag(1), from));
    progress_until(&[&pair.a], || (meter.packed.load(SeqCst) >= 1 << 20).then_some(()));
    // Each needs a reply from the receiver's service thread, which takes in all that it is sent.
    let others: Vec<_> = (0..HELD >> 17).map(|_| pair.b.recv(Tag(2), vec![0u8; 2])).collect();
    others.iter().for_each(|_| _ = finish(pair.to_b.send_sync(Tag(2), "hi")).unwrap());
    assert!(meter.packed.load(SeqCst) <= HELD && meter.unpacked.load(SeqCst) == 0, "{meter:?}");
    assert_arrived(pair.finish(receive).unwrap().1);
    pair.finish(send).unwrap();
}

fn a_flush_does_not_wait_for_the_receiver_to_unpack(transport: Transport) {
    let (pair, (from, into, meter)) = (Pair::new(transport), ends());
    let (receive, mut send) = (pair.b.recv(Tag(1), into), pair.to_b.send(Tag(1), from));
    progress_until(&[&pair.a], || (meter.packed.load(SeqCst) > 1 << 20).then_some(()));
    finish(pair.to_b.flush()).unwrap();
    assert!(send.is_ready() && meter.unpacked.load(SeqCst) == 0);
    assert_arrived(finish(receive).unwrap().1);
}

fn a_dropped_send_needs_no_more_progress(transport: Transport) {
    let (pair, (from, into, _)) = (Pair::new(transport), ends());
    drop(pair.to_b.send(Tag(1), from));
    assert_arrived(finish(pair.b.recv(Tag(1), into)).unwrap().1);
}

fn waits_wake_for_each_piece(transport: Transport) {
    /// Long enough that the other end goes to sleep.
    struct Slow(Metered);

    impl Unpack for Slow {
        fn capacity(&self) -> usize {
            self.0.capacity()
        }

        fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()> {
            thread::sleep(Duration::from_millis(3));
            self.0.unpack(offset, from)
        }
    }

    let (worker, meter) = (transport.context().worker().unwrap(), Arc::<Meter>::default());
    let address = worker.address().clone();
    thread::scope(|scope| {
        scope.spawn(|| {
            let sender = transport.context().worker().unwrap();
            let endpoint = sender.connect(&address).unwrap();
            finish(endpoint.send(Tag(1), Packed::new(metered(pattern(1, LONG), &meter)))).unwrap();
        });
        let into = Packed::new(Slow(metered(vec![0; LONG], &meter)));
        assert_same(&finish(worker.recv(Tag(1), into)).unwrap().1.into_inner().0.bytes, &pattern(1, LONG));
    });
    assert!(meter.longest_lead.load(SeqCst) <= HELD, "{meter:?}");
}

fn a_threshold_still_keeps_a_long_value_eager(transport: Transport) {
    let (pair, (from, into, _)) = (Pair::with(transport, &[("RNDV_THRESH", "inf")]), ends());
    pair.finish(pair.to_b.send(Tag(1), from)).unwrap();
    assert_arrived(finish_on(&[&pair.b], pair.b.recv(Tag(1), into)).unwrap().1);
}

const SHORT: usize = 70_001;

fn short(bytes: Vec<u8>) -> Packed<Metered> {
    Packed::new(metered(bytes, &Arc::default()))
}

fn short_values_arrive_in_a_burst_whenever_their_receives_are_posted(transport: Transport) {
    let pair = Pair::new(transport);
    let sends: Vec<_> = (0..30).map(|seed| pair.to_b.send(Tag(1), short(pattern(seed, SHORT)))).collect();
    for seed in 0..29 {
        if seed == 20 {
            pair.settle();
        }
        let (_, into) = pair.finish(pair.b.recv(Tag(1), short(vec![0; SHORT]))).unwrap();
        assert_same(&into.into_inner().bytes, &pattern(seed, SHORT));
    }
    assert_eq!(status(pair.finish(pair.b.recv(Tag(1), short(vec![0; SHORT - 1])))), Status::MessageTruncated);
    sends.into_iter().for_each(|send| _ = pair.finish(send).unwrap());
}

fn a_receiver_that_is_away_borrows_no_room_from_its_sender(transport: Transport) {
    let pair = Pair::new(transport);
    let receives: Vec<_> = (0..30).map(|_| pair.b.recv(Tag(1), short(vec![0; SHORT]))).collect();
    (0..30).for_each(|seed| _ = finish(pair.to_b.send_sync(Tag(1), short(pattern(seed, SHORT)))).unwrap());
    for (seed, receive) in (0..).zip(receives) {
        assert_same(&finish(receive).unwrap().1.into_inner().bytes, &pattern(seed, SHORT));
    }
}

fn a_dropped_receive_puts_back_what_it_has_unpacked(transport: Transport) {
    let (pair, (from, into, meter)) = (Pair::new(transport), ends());
    let (receive, send) = (pair.b.recv(Tag(1), into), pair.to_b.send(Tag(1), from));
    until_half_way(&pair, &meter);
    drop(receive);
    assert_same(&pair.finish(pair.b.recv(Tag(1), vec![0; LONG])).unwrap().1, &pattern(1, LONG));
    pair.finish(send).unwrap();
}

fn a_dropped_receive_that_kept_no_copy_fails_the_next(transport: Transport) {
    let (pair, (from, into, meter)) = (Pair::new(transport), ends());
    let receive = pair.b.recv(Tag(1), Packed::without_copy(into.into_inner()));
    let send = pair.to_b.send(Tag(1), from);
    until_half_way(&pair, &meter);
    drop(receive);
    assert_eq!(status(pair.finish(pair.b.recv(Tag(1), vec![0u8; LONG]))), Status::NoMemory);
    pair.finish(send).unwrap();
}

fn a_forced_close_fails_the_receive_half_way(transport: Transport) {
    let (pair, (from, into, meter)) = (Pair::new(transport), ends());
    let endpoint = pair.a.connect(pair.b.address()).unwrap();
    let (receive, send) = (pair.b.recv(Tag(1), into), endpoint.send(Tag(1), from));
    until_half_way(&pair, &meter);
    pair.finish(endpoint.abort()).unwrap();
    assert_eq!(status(pair.finish(send)), Status::Canceled);
    assert_eq!(status(pair.finish(receive)), Status::ConnectionReset);
    pair.settle();
}
