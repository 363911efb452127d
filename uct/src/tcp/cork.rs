//! Whether the kernel is to hold a message back for the next, when the caller waits for each send.
//!
//! Such a caller fills no batch. But the kernel takes a message in a third of the time if it need not send it yet, and the
//! send can end all the same. The price is that the last ones are late if the caller then goes away, so a balance is kept.

use std::time::{Duration, Instant};

/// A header and its data, or a question and its argument, are no stream yet.
const UNHELD: u8 = 1;
/// No message is held for more once the first has waited so long.
const LONGEST_HOLD: Duration = Duration::from_micros(50);
/// About what holding one message saves.
const SAVING: Duration = Duration::from_micros(3);
/// The service thread sends what is held by then. Any more is time for which the process had no core.
const LONGEST_DELAY: Duration = Duration::from_millis(1);
/// What has been saved pays for at most this much delay.
const ALLOWANCE: Duration = Duration::from_millis(4);
/// Past that, each send pays off so little that trying again costs a few hundredths of the time.
const FORGIVEN: Duration = Duration::from_nanos(200);

pub(super) struct Cork {
    /// How many sends have closely followed the first of their burst.
    followers: u8,
    since: Option<Instant>,
    /// The delays that savings have not made up for. Nothing is held while it is over the allowance.
    debt: Duration,
}

impl Default for Cork {
    fn default() -> Cork {
        Cork { followers: 0, since: None, debt: ALLOWANCE }
    }
}

impl Cork {
    /// Whether to hold a message. `follows` has the time, if it closely follows the last.
    pub fn holds(&mut self, follows: Option<Instant>) -> bool {
        self.followers = if follows.is_some() { self.followers.saturating_add(1) } else { 0 };
        let holds = follows
            .filter(|_| self.followers > UNHELD && self.debt <= ALLOWANCE)
            .is_some_and(|now| now - *self.since.get_or_insert(now) < LONGEST_HOLD);
        self.debt = self.debt.saturating_sub(if holds { SAVING } else { FORGIVEN });
        holds
    }

    pub fn is_holding(&self) -> bool {
        self.since.is_some()
    }

    /// Notes that whatever was held is about to leave. By the end of that call, the peer may have taken our core.
    pub fn release(&mut self, now: impl FnOnce() -> Instant) {
        if let Some(since) = self.since.take() {
            self.debt += (now() - since).saturating_sub(LONGEST_HOLD).min(LONGEST_DELAY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many are held of 1,000 bursts of `length` sends, 1 us apart, each of which is released `after` so many us.
    fn held(length: u64, after: u64) -> usize {
        let (mut cork, start) = (Cork::default(), Instant::now());
        let at = |micros| start + Duration::from_micros(micros);
        let burst = |_| {
            let held = (0..length).filter(|send| cork.holds((*send > 0).then(|| at(*send)))).count();
            cork.release(|| at(length + after));
            held
        };
        (0..1000).map(burst).sum()
    }

    #[test]
    fn a_caller_who_goes_away_after_each_burst_seldom_has_one_held() {
        assert_eq!([held(2, 1), held(20, 1)], [0, 18_000]);
        // It is tried again, but for under a hundredth of the sends.
        assert!((19..200).contains(&held(20, 900)));
    }

    #[test]
    fn a_steady_stream_does_not_keep_its_first_message_waiting() {
        let (mut cork, start) = (Cork::default(), Instant::now());
        let held = (0..20).filter(|send| cork.holds(Some(start + Duration::from_micros(10 * send))));
        assert!(held.eq(1..=5));
    }
}
