//! Looking for a quick peer's answer once, when it is due, instead of all the time.
//!
//! A line that its reader watches makes two trips between the cores for each message: to the writer, and back. Left
//! alone, it can go to the writer while that is still waiting for the question, and only the second trip takes time.

use std::hint::black_box;
use std::time::{Duration, Instant};

/// A time, in turns of an empty loop. The clock takes as long to read as a line takes between near cores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Spins(u16);

/// How long to leave a peer's ring alone after sending to it.
#[derive(Default)]
pub(super) struct Backoff {
    delay: Spins,
    /// How many more answers to watch for in the plain way.
    abstentions: u16,
    untimed_looks: u8,
    /// Rises with each timed delay that did not pay, and falls with each other.
    doubt: u8,
}

impl Backoff {
    /// The delay settles where about one look in six is too early. Fewer would make every look wait for the slowest.
    const LENGTHENING: Spins = Spins(16);
    const SHORTENING: Spins = Spins(3);
    /// About a microsecond.
    const LONGEST: Spins = Spins(2048);
    /// So many that finding out again costs about 10 ns an answer.
    const LONG_REST: u16 = 4096;
    const SHORT_REST: u16 = 16;
    const LOOKS_PER_TIMING: u8 = 64;
    /// A watched answer takes at least three trips and this long, so a delay up to that loses nothing.
    const QUICKEST_PEER: Duration = Duration::from_nanos(100);
    /// Backing off has its own cost, which a trip within one group of cores does not repay. This counts a reading of
    /// the clock.
    const LEAST_SAVING: Duration = Duration::from_nanos(75);
    /// A delay may also be long because the thread was interrupted, so it takes three.
    const DOUBT_PER_LOSS: u8 = 3;
    const MOST_DOUBT: u8 = 6;

    /// Notes an answer, and says whether to back off after the next question.
    #[inline(always)]
    pub fn is_wanted(&mut self) -> bool {
        self.abstentions = self.abstentions.saturating_sub(1);
        self.abstentions == 0
    }

    /// Notes that there was no occasion to, as on a worker that has other peers to serve.
    pub fn pass(&mut self) {
        self.abstentions = Backoff::SHORT_REST;
    }

    /// Waits, and runs `look`, which says whether the answer has come. If so, it has saved `trips`.
    #[inline(always)]
    pub fn wait_and(&mut self, trips: u32, look: impl FnOnce() -> bool) -> bool {
        self.untimed_looks = (self.untimed_looks + 1) % Backoff::LOOKS_PER_TIMING;
        let start = (self.untimed_looks == 0).then(Instant::now);
        (0..self.delay.0).for_each(|_| black_box(()));
        let looked_at = start.map(|_| Instant::now());
        let has_come = look();
        if let (Some(start), Some(looked_at), true) = (start, looked_at, has_come) {
            self.judge(looked_at - start, looked_at.elapsed(), trips);
        }
        self.adapt(has_come);
        has_come
    }

    #[inline(always)]
    fn adapt(&mut self, has_come: bool) {
        self.delay.0 = match has_come {
            true => self.delay.0.saturating_sub(Backoff::SHORTENING.0),
            false => self.delay.0 + Backoff::LENGTHENING.0,
        };
        if self.delay > Backoff::LONGEST || self.doubt > Backoff::MOST_DOUBT {
            *self = Backoff { abstentions: Backoff::LONG_REST, ..Backoff::default() };
        }
    }

    fn judge(&mut self, waited: Duration, trip: Duration, trips: u32) {
        let has_paid = waited <= 3 * trip + Backoff::QUICKEST_PEER && trips * trip >= Backoff::LEAST_SAVING;
        self.doubt =
            if has_paid { self.doubt.saturating_sub(1) } else { self.doubt + Backoff::DOUBT_PER_LOSS };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The delay before each of so many answers, which take `time`. It is zero for those that are watched for.
    fn delays(backoff: &mut Backoff, answers: usize, time: Spins) -> Vec<u16> {
        let mut exchange = || {
            let delay = backoff.is_wanted().then_some(backoff.delay)?;
            backoff.adapt(delay >= time);
            Some(delay.0)
        };
        (0..answers).map(|_| exchange().unwrap_or(0)).collect()
    }

    #[test]
    fn the_delay_follows_the_peers_time_and_is_seldom_too_short() {
        let mut backoff = Backoff::default();
        for time in [600, 100] {
            let settled = &delays(&mut backoff, 1200, Spins(time))[200..];
            assert!(settled.iter().all(|delay| delay.abs_diff(time) <= 16), "{settled:?}");
            assert!(settled.iter().filter(|delay| **delay < time).count() < 200);
        }
    }

    #[test]
    fn a_slow_peer_is_hardly_waited_for_until_it_becomes_quick() {
        let mut backoff = Backoff::default();
        let waited: usize = delays(&mut backoff, 100_000, Spins(u16::MAX)).into_iter().map(usize::from).sum();
        assert!(waited / 100_000 < 40, "{waited}");
        assert!(delays(&mut backoff, 5000, Spins(300))[4999] > 280);
    }

    #[test]
    fn delays_that_cost_more_than_what_they_save_are_given_up_but_not_one_odd_one() {
        let is_wanted_after = |waits: &[u64], trips| {
            let mut backoff = Backoff::default();
            for nanos in waits {
                backoff.judge(Duration::from_nanos(*nanos), Duration::from_nanos(50), trips);
                backoff.adapt(true);
            }
            backoff.is_wanted()
        };
        assert!(is_wanted_after(&[150, 9000, 150, 150, 150].repeat(20), 3));
        assert!(!is_wanted_after(&[300; 3], 3) && !is_wanted_after(&[150; 3], 1));
    }
}
