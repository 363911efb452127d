//! Queue pairs that have been stopped, and may still hold buffers of the shared receive queue.
//!
//! A device flushes such a buffer some time after the stop, and then reports the pair's last work request. Destroying
//! the pair sooner discards that completion, and the buffer is lost to every other peer.

use std::collections::VecDeque;

use super::connection::Request;
use super::context::QpNumber;
use super::queues::QueuePair;

/// Not every provider sends the event, so a pair waits only for this many of the interface's ticks.
const TICKS: u8 = 3;

pub struct Stopped {
    pub pair: QueuePair,
    /// What it had under way, which nobody waits for any more. The device may still be using their segments.
    pub requests: VecDeque<Request>,
}

#[derive(Default)]
pub struct Draining(Vec<(Stopped, u8)>);

impl Draining {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes room for one more.
    pub fn reserve(&mut self) -> bool {
        self.0.try_reserve(1).is_ok()
    }

    pub fn add(&mut self, stopped: Stopped) {
        self.0.push((stopped, TICKS));
    }

    pub fn take(&mut self, number: QpNumber) -> Option<Stopped> {
        let index = self.0.iter().position(|(stopped, _)| stopped.pair.number == number)?;
        Some(self.0.swap_remove(index).0)
    }

    /// Counts a tick, and gives the pairs that have waited long enough.
    pub fn tick(&mut self) -> Vec<Stopped> {
        self.0.iter_mut().for_each(|(_, ticks)| *ticks -= 1);
        self.0.extract_if(.., |(_, ticks)| *ticks == 0).map(|(stopped, _)| stopped).collect()
    }
}
