//! Sparing cache lines their trips between two cores.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use super::cache::hold_back_loads;
use crate::types::{Bytes, BytesMut};

/// What a peer has sent without waiting for anything from us.
#[derive(Default)]
pub(super) struct Streak {
    /// Where our own ring stood when it began, and the count with its first record.
    our_cell: usize,
    start: u64,
    /// The count when we last caught up with it.
    caught_up_at: u64,
    /// How many more times not to hang back, since that gained nothing.
    abstentions: u8,
}

impl Streak {
    /// A peer that has sent so many records after its first is streaming.
    const STREAM: u64 = 3;

    /// Whether the record that has come answers ours. It is then likely alone, and looking for a second can cost a
    /// trip between the cores.
    #[inline(always)]
    pub fn is_dialogue(&self, our_cell: usize) -> bool {
        self.our_cell != our_cell
    }

    /// How many cells we have sent since it began, in the present lap of our ring.
    #[inline(always)]
    pub fn sent_since(&self, our_cell: usize) -> usize {
        our_cell.checked_sub(self.our_cell).unwrap_or(our_cell)
    }

    #[inline(always)]
    pub fn restart(&mut self, our_cell: usize, start: u64) {
        (self.our_cell, self.start) = (our_cell, start);
    }

    /// Notes that the peer's ring is empty after `count` records, and says whether to [`hang_back`] before the next look.
    #[inline(always)]
    pub fn catch_up(&mut self, our_cell: usize, count: u64) -> bool {
        let gained = count - std::mem::replace(&mut self.caught_up_at, count);
        if gained == 0 || self.is_dialogue(our_cell) || count - self.start < Streak::STREAM {
            return false;
        }
        let abstains = self.abstentions > 0 || gained == 1;
        // If it sends no faster than we take, each of its messages would only be late.
        self.abstentions = self.abstentions.checked_sub(1).unwrap_or(if abstains { 32 } else { 0 });
        !abstains
    }
}

/// Lets a producer that we have caught up with get ahead. Watching the line that it writes next would cost
/// it a trip between the cores for each record.
#[inline(never)]
pub(super) fn hang_back() {
    let until = Instant::now() + Duration::from_nanos(300);
    while Instant::now() < until {
        std::hint::spin_loop();
    }
}

/// How long a line takes to come from the peers' cores. That changes whenever one of us is moved.
#[derive(Default)]
pub(super) struct Distance {
    /// Rises with each quick trip, and falls further with each slow one, which costs more than a quick one saves.
    nearness: i8,
    /// How many more trips go untimed.
    rest: u8,
}

impl Distance {
    /// A trip takes 30 to 60 ns within a group of cores, and about 130 ns between two.
    const NEAR: Duration = Duration::from_nanos(80);
    const CERTAIN: i8 = 4;
    /// A timing takes as long as copying a page, so few are made while they agree.
    const REST: u8 = 7;

    /// Runs `load`, which reads a word and says whether the peer has written it since the last time.
    pub fn time(&mut self, stores: Stores, load: impl FnOnce() -> bool) {
        if stores != Stores::ByDistance {
            load();
            return;
        }
        if !self.is_due() {
            // The processor guesses this way when a timing is due too, and would fetch the line before that.
            hold_back_loads();
            load();
            return;
        }
        // The stores of a copy would hold up a reading, and the load could run ahead of one.
        fence(SeqCst);
        let [before, start] = [(); 2].map(|()| (Instant::now(), hold_back_loads()).0);
        if load() {
            self.note(start.elapsed().saturating_sub(start - before));
        }
    }

    fn is_due(&mut self) -> bool {
        let is_due = self.rest == 0;
        self.rest = self.rest.saturating_sub(1);
        is_due
    }

    fn note(&mut self, trip: Duration) {
        let vote = if trip < Distance::NEAR { 1 } else { -2 };
        self.nearness = (self.nearness + vote).clamp(-Distance::CERTAIN, Distance::CERTAIN);
        self.rest = if self.nearness.abs() == Distance::CERTAIN { Distance::REST } else { 0 };
    }

    #[inline(always)]
    pub fn resolve(&self, stores: Stores) -> Stores {
        match stores {
            Stores::ByDistance if self.nearness > 0 => Stores::Allocating,
            Stores::ByDistance => Stores::Streaming,
            chosen => chosen,
        }
    }
}

/// How a payload is written for another core to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stores {
    /// By the C library's copy.
    Cached,
    /// Into the caches for certain. On AMD's processors that copy leaves out lines that are not in them yet, so a block
    /// that has once dropped out would pass through memory for good.
    Allocating,
    /// Past the caches, so that no line has to be taken from the other core first.
    Streaming,
    /// Streaming, or allocating while the other cores are near.
    ByDistance,
}

impl Stores {
    /// A shorter copy is left to the C library. The fence after streaming stores would cost more than they save.
    #[cfg(target_arch = "x86_64")]
    const BY_LINES_FROM: usize = 400;

    /// AMD's cores lie in groups that share no cache, and a line is slow to take from another group.
    pub fn best_here() -> Stores {
        if crate::sys::processor::is_amd() { Stores::ByDistance } else { Stores::Cached }
    }

    /// Fills `into` from `parts`, leaving out their first `skip` bytes.
    #[inline(always)]
    pub fn gather(self, into: BytesMut<'_>, parts: &[Bytes<'_>], skip: usize) {
        #[cfg(target_arch = "x86_64")]
        match self {
            _ if into.len() < Stores::BY_LINES_FROM => {}
            Stores::Streaming => return super::cache::lines::gather::<true>(into, parts, skip),
            Stores::Allocating => return super::cache::lines::gather::<false>(into, parts, skip),
            Stores::Cached | Stores::ByDistance => {}
        }
        into.gather(parts, skip);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stores_follow_the_distance_but_not_one_odd_trip() {
        let mut distance = Distance::default();
        let mut streams_after = |trips: &[u64]| {
            trips.iter().for_each(|nanos| distance.note(Duration::from_nanos(*nanos)));
            distance.resolve(Stores::ByDistance) == Stores::Streaming
        };
        assert!(!streams_after(&[70; 100]) && !streams_after(&[5000]));
        assert!(streams_after(&[120; 7]) && streams_after(&[20]));
        assert!(streams_after(&[120, 25].repeat(20)), "half of the peers are far");
    }

    #[test]
    fn few_trips_are_timed_until_one_disagrees() {
        let mut distance = Distance::default();
        let mut timed_of = |trips: usize, nanos| {
            let mut is_timed = || distance.is_due().then(|| distance.note(Duration::from_nanos(nanos)));
            (0..trips).filter(|_| is_timed().is_some()).count()
        };
        assert_eq!([timed_of(2, 120), timed_of(80, 120)], [2, 10]);
        assert_eq!([timed_of(7, 30), timed_of(8, 30), timed_of(80, 30)], [0, 8, 10]);
    }
}
