//! Giving the core away while spinning, if somebody wants it.
//!
//! MPIs spin, so two ranks on one core would pay a time slice for each message. Yielding cures that only
//! within one scheduling group, and MPICH starts each rank in a session, and so a group, of its own. A
//! worker that is kept off its core in spite of yielding therefore naps instead.

use std::time::{Duration, Instant};

use rucx_ucs::crowding::{Usage, yield_and_count};
use rucx_ucs::tree::snapshot::Mpi;

use super::waiting::Stopwatch;

/// The clock is read once in this many empty progress calls.
const CALLS_PER_LOOK: u32 = 16;
/// The same while nobody has wanted the core. A reading takes as long as three calls.
const CALLS_PER_PATIENT_LOOK: u32 = 64;
/// While naps are due, each call keeps a peer off the core, and over TCP each is a system call.
const CALLS_PER_NAPPING_LOOK: u32 = 2;
/// A caller who takes longer over a call has other things to do.
const SPINNING: Duration = Duration::from_micros(5);
const LONGEST_SPIN: Duration = Duration::from_micros(256);
/// A quicker yield has let nobody run. A slower one may not have either, where system calls are slow.
const SWITCH: Duration = Duration::from_micros(2);
/// Once the kernel has counted a switch, this many yields are judged by their time alone.
const UNCOUNTED_YIELDS: u8 = 31;
/// Whoever runs for longer was not spinning, or does not yield.
const SLICE: Duration = Duration::from_micros(200);
/// Long enough for the answer of a peer that has a core of its own.
const SPIN_BEFORE_NAP: Duration = Duration::from_micros(8);
/// A nap ends sooner if a peer sends. This bounds the delay to whatever else the caller is polling.
pub(crate) const NAP: Duration = Duration::from_micros(100);
/// The least time over which crowding is judged, and for how long the verdict stands.
const TRIAL: Duration = Duration::from_millis(4);
const VERDICT: Duration = Duration::from_millis(200);
/// The least time between two rounds of what costs a look at every peer that we wait on.
const BETWEEN_SLOW: Duration = Duration::from_micros(100);
/// A pause that is many times the cost of being woken.
const QUIET: Duration = Duration::from_micros(250);

/// What an idle worker should do, with its lock released.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct IdleAction {
    /// Set if it should yield: to whether it should also have the kernel count the switches.
    yields: Option<bool>,
    pub naps: bool,
    /// Whether `slow_progress` is due.
    pub is_slow_due: bool,
}

/// How long a yield took, and whether it may have let another thread run.
pub(crate) struct Yielded(Duration, bool);

impl IdleAction {
    pub fn give_way(self) -> Option<Yielded> {
        let (counts, start) = (self.yields?, Instant::now());
        if !counts {
            std::thread::yield_now();
        }
        let may_have_switched = !counts || yield_and_count();
        Some(Yielded(start.elapsed(), may_have_switched))
    }
}

pub(crate) struct Idle {
    empty_calls: u32,
    /// A power of two.
    calls_per_look: u32,
    /// The same, or fewer while the stopwatch wants that.
    calls_per_reading: u32,
    since: Instant,
    /// The first look after the last work.
    quiet_since: Instant,
    /// When the caller last had other things to do.
    spinning_since: Instant,
    last_look: Instant,
    patience: Duration,
    uncounted_yields: u8,
    last_slow: Instant,
    usage: Usage,
    /// Whether the last trial found the core crowded. One alone may be a passing process.
    was_crowded: bool,
    naps_until: Instant,
    next: IdleAction,
    stopwatch: Stopwatch,
}

impl Default for Idle {
    fn default() -> Idle {
        let usage = Usage::now();
        let now = usage.at();
        Idle {
            empty_calls: 0,
            calls_per_look: CALLS_PER_LOOK,
            calls_per_reading: CALLS_PER_LOOK,
            since: now,
            quiet_since: now,
            spinning_since: now,
            last_look: now,
            patience: LONGEST_SPIN,
            uncounted_yields: 0,
            last_slow: now,
            usage,
            was_crowded: false,
            naps_until: now,
            next: IdleAction::default(),
            stopwatch: Stopwatch::new(now, None),
        }
    }
}

impl Idle {
    pub fn under(mpi: Option<Mpi>) -> Idle {
        Idle { stopwatch: Stopwatch::new(Instant::now(), mpi), ..Idle::default() }
    }

    #[inline(always)]
    pub fn note_work(&mut self) {
        self.empty_calls = 0;
    }

    /// True if there is an action to take.
    #[inline(always)]
    pub fn note_nothing(&mut self) -> bool {
        self.empty_calls = self.empty_calls.wrapping_add(1);
        self.empty_calls & (self.calls_per_reading - 1) == 0 && self.look()
    }

    #[inline(never)]
    fn look(&mut self) -> bool {
        let (now, is_due) = (Instant::now(), self.empty_calls & (self.calls_per_look - 1) == 0);
        self.stopwatch.read(now, self.empty_calls, self.calls_per_reading);
        self.next = if is_due { self.look_at(now) } else { IdleAction::default() };
        self.calls_per_reading = self.calls_per_look.min(self.stopwatch.most_calls_per_reading());
        self.next != IdleAction::default() || self.stopwatch.has_sample()
    }

    pub fn take_action(&mut self) -> IdleAction {
        std::mem::take(&mut self.next)
    }

    fn look_at(&mut self, now: Instant) -> IdleAction {
        if now - std::mem::replace(&mut self.last_look, now) >= SPINNING * self.calls_per_look {
            self.spinning_since = now;
        }
        if self.empty_calls == self.calls_per_look {
            (self.since, self.quiet_since) = (now, now);
        }
        self.calls_per_look = match (now < self.naps_until, self.patience < LONGEST_SPIN) {
            (true, _) => CALLS_PER_NAPPING_LOOK,
            (false, true) => CALLS_PER_LOOK,
            (false, false) => CALLS_PER_PATIENT_LOOK,
        };
        let waited = now - self.since;
        if now < self.naps_until && waited.min(now - self.spinning_since) >= SPIN_BEFORE_NAP {
            self.since = now;
            return IdleAction { naps: true, ..IdleAction::default() };
        }
        IdleAction {
            yields: (waited >= self.patience && now >= self.naps_until).then_some(self.uncounted_yields == 0),
            naps: false,
            is_slow_due: now - self.last_slow >= BETWEEN_SLOW && waited >= self.patience / 8,
        }
    }

    pub fn note_yield(&mut self, Yielded(took, may_have_switched): Yielded) {
        self.since = Instant::now();
        self.learn_from_yield(took, may_have_switched);
        if !self.patience.is_zero() && self.since - self.usage.at() >= TRIAL {
            self.end_trial();
        }
    }

    fn end_trial(&mut self) {
        let usage = if self.was_crowded { Usage::in_full() } else { Usage::now() };
        let earlier = std::mem::replace(&mut self.usage, usage);
        // The trial that spans the naps proves nothing, so one more like the last is enough.
        if earlier.at() < self.naps_until {
            return;
        }
        let is_crowded = usage.was_crowded_since(&earlier);
        match (std::mem::replace(&mut self.was_crowded, is_crowded), is_crowded) {
            (false, true) => self.usage = Usage::in_full(),
            (true, true) => self.naps_until = self.since + VERDICT,
            (_, false) => {}
        }
    }

    fn learn_from_yield(&mut self, took: Duration, may_have_switched: bool) {
        (self.patience, self.uncounted_yields) = if may_have_switched && (SWITCH..SLICE).contains(&took) {
            (Duration::ZERO, self.uncounted_yields.checked_sub(1).unwrap_or(UNCOUNTED_YIELDS))
        } else {
            ((2 * self.patience).clamp(SWITCH, LONGEST_SPIN), 0)
        };
    }

    /// Whether the last look found that nothing had happened for a while.
    pub fn is_quiet(&self) -> bool {
        self.quiet_for() >= QUIET
    }

    /// For how long nothing had happened at the last look.
    pub fn quiet_for(&self) -> Duration {
        self.last_look - self.quiet_since
    }

    /// The waiting that has gathered, once there is enough to account for.
    pub fn take_waited(&mut self) -> Option<Duration> {
        self.stopwatch.take_sample()
    }

    /// True, and starts the wait anew, if such a round has not been made lately.
    pub fn claim_slow(&mut self) -> bool {
        let now = Instant::now();
        let due = now - self.last_slow >= BETWEEN_SLOW;
        if due {
            self.last_slow = now;
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_crowded_core_only_a_caller_that_spins_naps() {
        let naps = |gaps: &[u64]| {
            let mut idle = Idle { calls_per_look: CALLS_PER_NAPPING_LOOK, ..Idle::default() };
            let mut now = idle.since;
            idle.naps_until = now + VERDICT;
            gaps.iter().cycle().take(100).any(|micros| {
                now += Duration::from_micros(*micros);
                idle.look_at(now).naps
            })
        };
        assert!(naps(&[1]));
        assert!(!naps(&[20, 1, 1]), "it computes, and polls a few times in between");
    }

    #[test]
    fn slow_system_calls_do_not_pass_for_a_shared_core() {
        let mut idle = Idle::default();
        let mut patience_after = |yields: u8, is_shared: bool| {
            for _ in 0..yields {
                idle.learn_from_yield(2 * SWITCH, is_shared || idle.uncounted_yields > 0);
            }
            idle.patience
        };
        assert_eq!(patience_after(100, false), LONGEST_SPIN);
        assert_eq!(patience_after(1, true), Duration::ZERO);
        assert_eq!(patience_after(UNCOUNTED_YIELDS + 8, false), LONGEST_SPIN);
    }
}
