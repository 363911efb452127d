//! How a registry's recent lookups went, from which the cost of its next is guessed.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use rucx_ucs::rcache::{Extent, Lookup};
use rucx_ucs::sync::Mutex;

/// The miss rate when nothing is known.
const USUAL_RATE: f64 = 1.0 / 16.0;
/// The weight of one lookup in the average.
const WEIGHT: f64 = 1.0 / 16.0;
/// A high rate stops the registrations that could lower it, so it fades to the usual one over this time.
const FADE: Duration = Duration::from_secs(4);
/// How many uncacheable extents are remembered. Each is for [`FADE`], since other memory may take its addresses.
const REMEMBERED: usize = 8;

/// Threads that share it may lose one another's updates, which only makes the average a little staler.
pub(super) struct History {
    start: Instant,
    /// The bits of the rate at the last lookup, and how many microseconds after `start` that was.
    rate: AtomicU64,
    noted_at: AtomicU64,
    uncacheable: Mutex<VecDeque<(Extent, Instant)>>,
    /// Spares most callers the lock and the clock.
    has_uncacheable: AtomicBool,
}

impl History {
    pub fn new(start: Instant) -> History {
        History {
            start,
            rate: AtomicU64::new(USUAL_RATE.to_bits()),
            noted_at: AtomicU64::new(0),
            uncacheable: Mutex::default(),
            has_uncacheable: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn note(&self, extent: Extent, lookup: Lookup, now: Instant) {
        let (rate, missed) = (self.miss_rate(now), f64::from(lookup != Lookup::Hit));
        self.rate.store((rate + WEIGHT * (missed - rate)).to_bits(), Relaxed);
        self.noted_at.store(self.micros(now), Relaxed);
        if lookup == Lookup::Uncached {
            self.remember(extent, now);
        }
    }

    #[cold]
    fn remember(&self, extent: Extent, now: Instant) {
        let mut known = self.uncacheable.lock();
        known.retain(|(other, _)| !extent.covers(*other));
        known.truncate(REMEMBERED - 1);
        known.push_front((extent, now));
        self.has_uncacheable.store(true, Relaxed);
    }

    #[inline]
    pub fn miss_rate(&self, now: Instant) -> f64 {
        let age = self.micros(now).saturating_sub(self.noted_at.load(Relaxed));
        let kept = (1.0 - age as f64 / FADE.as_micros() as f64).max(0.0);
        USUAL_RATE + kept * (f64::from_bits(self.rate.load(Relaxed)) - USUAL_RATE)
    }

    #[inline]
    pub fn is_uncacheable(&self, extent: Extent, now: impl FnOnce() -> Instant) -> bool {
        self.has_uncacheable.load(Relaxed) && self.is_remembered(extent, now())
    }

    fn is_remembered(&self, extent: Extent, now: Instant) -> bool {
        let mut known = self.uncacheable.lock();
        known.retain(|(_, found)| now - *found < FADE);
        self.has_uncacheable.store(!known.is_empty(), Relaxed);
        let end = |extent: &Extent| extent.start.saturating_add(extent.len);
        known.iter().any(|(other, _)| other.start < end(&extent) && extent.start < end(other))
    }

    #[inline]
    fn micros(&self, now: Instant) -> u64 {
        (now - self.start).as_micros() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUFFER: Extent = Extent { start: 0x1000, len: 0x1000 };

    #[test]
    fn the_miss_rate_follows_the_lookups_and_then_fades() {
        let start = Instant::now();
        let history = History::new(start);
        assert_eq!(history.miss_rate(start), USUAL_RATE);
        (0..100).for_each(|_| history.note(BUFFER, Lookup::Miss, start));
        assert!(history.miss_rate(start) > 0.99 && history.miss_rate(start + FADE / 2) < 0.6);
        assert_eq!(history.miss_rate(start + FADE), USUAL_RATE);
        (0..100).for_each(|_| history.note(BUFFER, Lookup::Hit, start + FADE));
        assert!(history.miss_rate(start + FADE) < 0.001);
    }

    #[test]
    fn only_uncached_extents_are_remembered_and_not_for_ever() {
        let start = Instant::now();
        let history = History::new(start);
        history.note(BUFFER, Lookup::Miss, start);
        assert!(!history.is_uncacheable(BUFFER, || start));
        history.note(BUFFER, Lookup::Uncached, start);
        let at = |address| history.is_uncacheable(Extent::new(address, 8), || start);
        assert_eq!([0xff8, 0xffc, 0x1ff8, 0x2000].map(at), [false, true, true, false]);
        assert!(!history.is_uncacheable(BUFFER, || start + FADE));
    }
}
