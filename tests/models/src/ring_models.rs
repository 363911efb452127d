//! The ring and the doorbell, and the steps by which a shm endpoint sleeps on them and is woken.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Mutex, mpsc};
use loom::thread;

use crate::doorbell::{self, Doorbell};
use crate::ring::{Cells, Consumer, Miss, Producer};

const CELLS: usize = 6;

#[derive(Default)]
struct Ring {
    first_words: [AtomicU64; CELLS],
    /// loom reports a body that is read and written at once.
    bodies: [UnsafeCell<u32>; CELLS],
    tail: AtomicU64,
    polled: AtomicU64,
    wants_room: AtomicU64,
    /// The least that the producer claims ahead.
    claim: usize,
}

// SAFETY: that the bodies are never used at once is what the models check.
unsafe impl Sync for Ring {}

impl Cells for Ring {
    const COUNT: usize = CELLS;

    fn first_word(&self, cell: usize) -> &AtomicU64 {
        &self.first_words[cell]
    }

    fn tail(&self) -> &AtomicU64 {
        &self.tail
    }
}

impl Ring {
    fn send(&self, producer: &mut Producer, cells: usize, label: u32) -> bool {
        let fill = |first: usize| {
            // SAFETY: see `Sync`.
            self.bodies[first..first + cells]
                .iter()
                .for_each(|body| body.with_mut(|body| unsafe { *body = label }));
        };
        if cells == 1 && producer.publish_in_run(self, label, fill) {
            return true;
        }
        let Some(first) = producer.reserve(self, cells) else { return false };
        fill(first);
        // A payload may look like the record that will start there on the second lap.
        (first + 1..first + cells)
            .for_each(|cell| self.first_words[cell].store(1 << 63 | 1 << 54 | 1 << 32, Relaxed));
        producer.publish(self, cells, label);
        producer.claim_ahead(self, cells.max(self.claim));
        producer.open_run::<Ring>();
        true
    }

    fn receive(&self, consumer: &mut Consumer) -> Option<u32> {
        let record = match consumer.take_in_run(self, u32::MAX) {
            Err(Miss::OutOfRun) => consumer.next(self).unwrap(),
            taken => taken.ok(),
        }?;
        consumer.open_run(CELLS);
        for body in &self.bodies[record.cell..][..record.cells] {
            // SAFETY: see `Sync`.
            assert_eq!(body.with(|body| unsafe { *body }), record.label);
        }
        Some(record.label)
    }
}

/// The records wrap round, and the producer sleeps whenever the ring is full.
fn stream(lengths: [usize; 5], claim: usize) {
    let (ring, (wake, woken)) = (Arc::new(Ring { claim, ..Ring::default() }), mpsc::channel());
    let theirs = ring.clone();
    let receiver = thread::spawn(move || {
        let mut consumer = Consumer::default();
        for label in 1..=lengths.len() as u32 {
            let mut received = theirs.receive(&mut consumer);
            while received.is_none() {
                thread::yield_now();
                received = theirs.receive(&mut consumer);
            }
            assert_eq!(received, Some(label));
            consumer.release(&*theirs);
            // loom orders sequentially consistent accesses only by a fence.
            fence(SeqCst);
            if theirs.wants_room.load(SeqCst) != 0 && theirs.wants_room.swap(0, SeqCst) != 0 {
                wake.send(()).unwrap();
            }
        }
    });
    let mut producer = Producer::default();
    for (label, cells) in (1..).zip(lengths) {
        while !ring.send(&mut producer, cells, label) {
            let before = producer.last_consumed();
            ring.wants_room.swap(1, SeqCst);
            fence(SeqCst);
            if producer.consumed(&*ring) == before {
                woken.recv().unwrap();
            }
        }
    }
    receiver.join().unwrap();
}

#[test]
fn records_arrive_in_order_and_a_sender_out_of_room_is_woken() {
    crate::check(|| stream([2, 2, 1, 2, 1], 0));
}

/// A ring this short has runs only if more is claimed than one-cell records ask for.
#[test]
fn so_it_is_when_some_are_published_in_a_run() {
    crate::check(|| stream([1, 1, 2, 2, 1], 3));
}

/// The worker was polling the ring, stops, and sleeps, while messages come.
///
/// The sender has no fence. Time is modelled by a lock that it holds from writing a record until it has read the flag:
/// the delay before the second look outlasts any such stretch that has begun.
#[test]
fn no_message_is_slept_through() {
    crate::check(|| {
        let bell: Arc<Vec<_>> = Arc::new((0..doorbell::WORDS).map(|_| AtomicU64::default()).collect());
        let (ring, (wake, woken)) = (Arc::new(Ring::default()), mpsc::channel());
        ring.polled.store(1, Relaxed);
        let in_flight = Arc::new(Mutex::new(()));
        let (their_ring, their_bell, their_flight) = (ring.clone(), bell.clone(), in_flight.clone());
        let sender = thread::spawn(move || {
            let mut producer = Producer::default();
            for label in 1..=2 {
                let flight = their_flight.lock().unwrap();
                assert!(their_ring.send(&mut producer, 1, label));
                let is_polled = their_ring.polled.load(Relaxed) != 0;
                drop(flight);
                if !is_polled && Doorbell(&their_bell).ring(70) {
                    wake.send(()).unwrap();
                }
            }
        });
        ring.polled.store(0, Relaxed);
        fence(SeqCst);
        let mut owes_second_look = true;
        let (mut consumer, mut received, mut is_due) = (Consumer::default(), Vec::new(), true);
        loop {
            Doorbell(&bell).answer(|bit| is_due |= bit == 70);
            if std::mem::take(&mut is_due) {
                received.extend(std::iter::from_fn(|| ring.receive(&mut consumer)));
            }
            if received.len() == 2 {
                break;
            }
            if !Doorbell(&bell).sleep() {
                continue;
            }
            if std::mem::take(&mut owes_second_look) {
                drop(in_flight.lock());
                is_due = true;
            } else {
                woken.recv().unwrap();
            }
        }
        sender.join().unwrap();
        assert_eq!(received, [1, 2]);
    });
}
