//! Whether a peer's help with a copy is worth asking for.
//!
//! A helper can take longer over its chunk than we would have: its core may be far from the cache that has our buffer,
//! or may be taken from it. No estimate knows that, and it changes as threads move, so each copy is judged afterwards.

use std::time::{Duration, Instant};

/// For how many copies a peer is not asked after its first slow one, and at most.
const SHORTEST_REST: u8 = 4;
const LONGEST_REST: u8 = 128;

/// Our own part in one copy.
#[derive(Default)]
pub(super) struct Share {
    bytes: usize,
    spent: Duration,
    ended: Option<Instant>,
}

impl Share {
    pub fn add(&mut self, bytes: usize, began: Instant, ended: Instant) {
        *self = Share { bytes: self.bytes + bytes, spent: self.spent + (ended - began), ended: Some(ended) };
    }
}

/// What a peer's help has lately been worth.
#[derive(Default)]
pub(super) struct Helper {
    rest: u8,
    rest_left: u8,
}

impl Helper {
    /// Whether to ask for its help with the next copy.
    pub fn is_wanted(&mut self) -> bool {
        let is_wanted = self.rest_left == 0;
        self.rest_left = self.rest_left.saturating_sub(1);
        is_wanted
    }

    /// Judges a copy of `length` bytes that ends `now`, if both sides had a part in it.
    pub fn judge(&mut self, ours: &Share, length: usize, now: Instant) {
        let Some(ended) = ours.ended.filter(|_| ours.bytes < length) else { return };
        let saved = ours.spent.as_secs_f64() * (length - ours.bytes) as f64 / ours.bytes as f64;
        // What held the helper up holds the program up again, as it takes that part of its buffer back to our core.
        if 2.0 * (now - ended).as_secs_f64() > saved {
            self.rest = self.rest.saturating_mul(2).clamp(SHORTEST_REST, LONGEST_REST);
            self.rest_left = self.rest;
        } else {
            self.rest /= 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many copies go unaided after one in which we took 10 us over a third, and then waited.
    fn rest_after(helper: &mut Helper, waited: u64) -> usize {
        let (mut ours, began) = (Share::default(), Instant::now());
        let ended = began + Duration::from_micros(10);
        ours.add(100, began, ended);
        helper.judge(&ours, 300, ended + Duration::from_micros(waited));
        (0..).take_while(|_| !helper.is_wanted()).count()
    }

    #[test]
    fn a_helper_that_is_slower_than_doing_without_is_asked_ever_more_seldom_until_it_recovers() {
        let mut helper = Helper::default();
        assert_eq!(rest_after(&mut helper, 9), 0);
        assert_eq!([11; 7].map(|waited| rest_after(&mut helper, waited)), [4, 8, 16, 32, 64, 128, 128]);
        assert_eq!([9; 7].map(|waited| rest_after(&mut helper, waited)), [0; 7]);
        assert_eq!(rest_after(&mut helper, 11), 4);
    }
}
