//! Queue pairs that have been stopped, and may still hold buffers of the shared receive queue.
//!
//! A device flushes such a buffer some time after the stop, and then reports the pair's last work request. Destroying
//! the pair sooner discards that completion, and the buffer is lost to every other peer.

use std::collections::VecDeque;

use super::context::QpNumber;
use super::queues::QueuePair;
use super::request::Request;

/// Not every provider sends the event, so a pair waits only for this many of the interface's ticks.
pub const TICKS: u8 = 3;

pub struct Stopped {
    pub pair: QueuePair,
    /// What it had under way, which nobody waits for any more. The device may still be using their segments.
    pub requests: VecDeque<Request>,
}

#[derive(Default)]
pub struct Draining(Vec<(Stopped, u8)>);

impl Draining {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Makes room for one more.
    pub fn reserve(&mut self) -> bool {
        self.0.try_reserve(1).is_ok()
    }

    pub fn add(&mut self, stopped: Stopped) {
        self.0.push((stopped, TICKS));
    }

    pub fn take(&mut self, number: QpNumber) -> Option<Stopped> {
        self.take_if(|(stopped, _)| stopped.pair.number == number)
    }

    pub fn tick(&mut self) {
        self.0.iter_mut().for_each(|(_, ticks)| *ticks = ticks.saturating_sub(1));
    }

    /// A pair that has waited long enough.
    pub fn take_overdue(&mut self) -> Option<Stopped> {
        self.take_if(|(_, ticks)| *ticks == 0)
    }

    fn take_if(&mut self, is_it: impl Fn(&(Stopped, u8)) -> bool) -> Option<Stopped> {
        let index = self.0.iter().position(is_it)?;
        Some(self.0.swap_remove(index).0)
    }
}
