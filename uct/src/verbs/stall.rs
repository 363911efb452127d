//! Noticing that a queue pair has stopped moving, long before its device gives up.
//!
//! A queue pair is only given up for a way that is known to work. So the peer is asked by the bypass first, and while
//! it does not answer, as when it is stopped or the only link is down, the device goes on trying.

use std::time::{Duration, Instant};

use crate::types::Seq;

/// A long transfer brings no completion until it has ended. It gets the time that it would take at this speed.
const SLOWEST_BYTES_A_SECOND: f64 = 4e6;
/// The longest that unsignalled requests stay at the end of an idle queue.
const LONGEST_TAIL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Moving,
    Marked,
    Asked,
    Answered,
    Confirming,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    Wait,
    /// Post an empty write. It brings a completion, and has the peer ask again for a packet that was lost.
    Mark,
    /// The same, and ask the peer by the bypass.
    Ask,
    Halt,
}

pub struct Stall {
    retired: Seq,
    step: Step,
    /// When that step was taken. Each has its own time, so that a pause of this process skips none.
    since: Instant,
}

impl Stall {
    pub fn new(retired: Seq, now: Instant) -> Stall {
        Stall { retired, step: Step::Moving, since: now }
    }

    /// Notes that the peer has answered by the bypass.
    pub fn note_answer(&mut self) {
        if self.step == Step::Asked {
            self.step = Step::Answered;
        }
    }

    /// Judges a queue that has requests. Only one that stands still is asked how many `bytes` it may be moving.
    pub fn look(
        &mut self,
        retired: Seq,
        bytes: impl Fn() -> usize,
        timeout: Duration,
        now: Instant,
    ) -> Remedy {
        if retired != self.retired {
            *self = Stall::new(retired, now);
        }
        let patience = || timeout / 4 + Duration::from_secs_f64(bytes() as f64 / SLOWEST_BYTES_A_SECOND);
        let (time, step, remedy) = match self.step {
            Step::Moving => (LONGEST_TAIL.min(timeout / 4), Step::Marked, Remedy::Mark),
            Step::Marked => (patience(), Step::Asked, Remedy::Ask),
            Step::Asked => return Remedy::Wait,
            Step::Answered => (Duration::ZERO, Step::Confirming, Remedy::Mark),
            Step::Confirming => (timeout / 2, Step::Confirming, Remedy::Halt),
        };
        if now.saturating_duration_since(self.since) < time {
            return Remedy::Wait;
        }
        (self.step, self.since) = (step, now);
        remedy
    }
}

#[cfg(test)]
mod tests {
    use super::Remedy::*;
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(2);

    #[test]
    fn a_queue_is_halted_only_if_it_still_stands_after_the_peer_has_answered() {
        let start = Instant::now();
        let mut stall = Stall::new(Seq(1), start);
        let look = |stall: &mut Stall, retired, millis| {
            stall.look(Seq(retired), || 0, TIMEOUT, start + Duration::from_millis(millis))
        };
        assert_eq!(
            [499, 500, 999, 1000, 60_000].map(|at| look(&mut stall, 1, at)),
            [Wait, Mark, Wait, Ask, Wait]
        );
        stall.note_answer();
        assert_eq!([60_000, 60_999, 61_000].map(|at| look(&mut stall, 1, at)), [Mark, Wait, Halt]);
        assert_eq!([62_000, 62_500].map(|at| look(&mut stall, 2, at)), [Wait, Mark]);
    }

    #[test]
    fn a_long_transfer_is_given_longer() {
        let start = Instant::now();
        let mut stall = Stall::new(Seq(0), start);
        let mut look =
            |seconds| stall.look(Seq(0), || 40_000_000, TIMEOUT, start + Duration::from_secs(seconds));
        assert_eq!([1, 11, 12].map(&mut look), [Mark, Wait, Ask]);
    }
}
