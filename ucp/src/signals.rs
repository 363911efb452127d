//! What a worker's owner and the service thread know of each other without the lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use rucx_ucs::timer::Timer;

/// How soon work that is left behind must be looked at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    Later = 1,
    /// Batched sends. Up to two ticks pass before a takeover, and they must leave within 1 ms.
    Soon = 2,
}

impl Urgency {
    pub fn tick(self) -> Duration {
        Duration::from_micros(if self == Urgency::Soon { 450 } else { 2000 })
    }

    fn of(code: u8) -> Option<Urgency> {
        [Urgency::Later, Urgency::Soon].into_iter().find(|urgency| *urgency as u8 == code)
    }
}

#[derive(Default)]
pub(crate) struct Signals {
    /// The owner's count of its progress calls, and what that was at the timer's last tick.
    progress: AtomicU64,
    progress_at_tick: AtomicU64,
    /// Asks the owner to look at its descriptors.
    attention: AtomicBool,
    /// The urgency with which the timer is ticking, or zero. It changes only under the lock.
    ticking: AtomicU8,
    /// The greatest urgency of the work left behind since the last tick.
    wanted: AtomicU8,
    /// A worker with no service thread has none.
    timer: Option<Arc<Timer>>,
}

impl Signals {
    pub fn with(timer: Arc<Timer>) -> Signals {
        Signals { timer: Some(timer), ..Signals::default() }
    }

    #[inline(always)]
    pub fn progress_calls(&self) -> u64 {
        self.progress.load(Relaxed)
    }

    /// True if the owner is asked to look at its descriptors.
    #[inline(always)]
    pub fn note_progress_call(&self) -> bool {
        self.progress.store(self.progress_calls() + 1, Relaxed);
        self.wants_attention()
    }

    pub fn call_attention(&self) {
        self.attention.store(true, Relaxed);
    }

    #[inline(always)]
    fn wants_attention(&self) -> bool {
        self.attention.load(Relaxed)
    }

    pub fn take_attention(&self) -> bool {
        self.wants_attention() && self.attention.swap(false, Relaxed)
    }

    /// Has the service thread finish what the owner leaves behind. One timer serves a whole burst.
    #[inline(always)]
    pub fn arm_timer(&self, urgency: Urgency) {
        if self.wanted.load(Relaxed) < urgency as u8 {
            self.wanted.store(urgency as u8, Relaxed);
        }
        if self.ticking.load(Relaxed) < urgency as u8 {
            self.start_timer(Some(urgency), urgency.tick());
        }
    }

    /// With no urgency, the next `arm_timer` starts it anew.
    #[inline(never)]
    pub fn start_timer(&self, urgency: Option<Urgency>, delay: Duration) {
        self.ticking.store(urgency.map_or(0, |urgency| urgency as u8), Relaxed);
        self.progress_at_tick.store(self.progress_calls(), Relaxed);
        self.timer.iter().for_each(|timer| timer.start(delay));
    }

    pub fn stop_timer(&self) {
        self.ticking.store(0, Relaxed);
        self.timer.iter().for_each(|timer| timer.stop());
    }

    pub fn ticking(&self) -> Option<Urgency> {
        Urgency::of(self.ticking.load(Relaxed))
    }

    /// The urgency of the work that has been left behind since the last call.
    pub fn take_wanted(&self) -> Option<Urgency> {
        Urgency::of(self.wanted.swap(0, Relaxed))
    }

    /// Notes a tick. True if the owner has made no progress call since the last.
    pub fn tick(&self) -> bool {
        let progress = self.progress_calls();
        self.progress_at_tick.swap(progress, Relaxed) == progress
    }
}
