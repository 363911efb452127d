//! Which offsets of a segment are free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Everything from `end` up is free, and so are the gaps below it.
pub(super) struct Extents {
    end: u64,
    limit: u64,
    /// Each gap's start and end. No two touch, and none reaches `end`.
    gaps: BTreeMap<u64, u64>,
    /// Each gap's length and start.
    by_length: BTreeSet<(u64, u64)>,
}

impl Extents {
    pub fn new(room: Range<u64>) -> Extents {
        Extents { end: room.start, limit: room.end, gaps: BTreeMap::new(), by_length: BTreeSet::new() }
    }

    /// Where all that is taken ends.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Takes `len` bytes, from the shortest gap that has them if any does.
    pub fn take(&mut self, len: u64) -> Option<Range<u64>> {
        let Some(&(gap_len, start)) = self.by_length.range((len, 0)..).next() else {
            let taken = self.end..self.end.checked_add(len).filter(|end| *end <= self.limit)?;
            self.end = taken.end;
            return Some(taken);
        };
        self.remove_gap(start);
        self.add_gap(start + len..start + gap_len);
        Some(start..start + len)
    }

    pub fn give_back(&mut self, mut extent: Range<u64>) {
        let before = self.gaps.range(..extent.start).next_back().filter(|(_, end)| **end == extent.start);
        if let Some((&start, _)) = before {
            self.remove_gap(start);
            extent.start = start;
        }
        extent.end = self.remove_gap(extent.end).unwrap_or(extent.end);
        if extent.end == self.end {
            self.end = extent.start;
        } else {
            self.add_gap(extent);
        }
    }

    fn add_gap(&mut self, gap: Range<u64>) {
        if !gap.is_empty() {
            self.gaps.insert(gap.start, gap.end);
            self.by_length.insert((gap.end - gap.start, gap.start));
        }
    }

    /// Gives the end of the gap that began at `start`.
    fn remove_gap(&mut self, start: u64) -> Option<u64> {
        let end = self.gaps.remove(&start)?;
        self.by_length.remove(&(end - start, start));
        Some(end)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        /// A step takes so many bytes or, with a length of 0 to 3, gives an extent back.
        #[test]
        fn nothing_is_given_twice_or_lost(steps in prop::collection::vec((0..12u64, 0..64usize), 0..300)) {
            const ROOM: Range<u64> = 10..150;
            let (mut extents, mut taken) = (Extents::new(ROOM), Vec::<Range<u64>>::new());
            for (len, which) in steps {
                if len < 4 && !taken.is_empty() {
                    extents.give_back(taken.swap_remove(which % taken.len()));
                    continue;
                }
                let len = len.max(1);
                let is_free = |start: u64| {
                    ROOM.start <= start
                        && start + len <= ROOM.end
                        && taken.iter().all(|other| other.end <= start || start + len <= other.start)
                };
                match extents.take(len) {
                    Some(extent) => {
                        prop_assert!(is_free(extent.start) && extent.end == extent.start + len);
                        taken.push(extent);
                    }
                    None => prop_assert!(!ROOM.into_iter().any(is_free)),
                }
            }
            taken.into_iter().for_each(|extent| extents.give_back(extent));
            prop_assert_eq!((extents.end(), extents.gaps.len(), extents.by_length.len()), (ROOM.start, 0, 0));
        }
    }
}
