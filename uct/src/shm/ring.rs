//! A ring of variable-length records, from one producer to one consumer in another process.
//!
//! A record takes whole cells. Its first word is written last and carries its position, so a
//! short message and the news of it cross between cores as one line. This file has the algorithm
//! alone; [`Cells`] is the storage.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::AtomicU64;

/// Half a cache line, so that two of the shortest records make one trip between the cores.
pub(super) const CELL: usize = 32;
/// The consumer is looking at these many from the head, and would take them straight back.
const WATCHED: usize = 2;

/// The bits of a record's first word that are its user's: 24 to 53.
pub(super) const LABEL_SHIFT: u32 = 24;
const POSITION_MASK: u64 = (1 << LABEL_SHIFT) - 1;
const CELLS_SHIFT: u32 = 54;
const WRAP: u64 = 1 << 62;
const WRITTEN: u64 = 1 << 63;

/// A count of cells since the ring was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position(u64);

/// The memory of a ring, zeroed at first.
pub(super) trait Cells {
    /// How many cells there are, at most 512.
    const COUNT: usize;

    fn first_word(&self, cell: usize) -> &AtomicU64;

    /// Starts the trip of a cell's line to this core.
    fn summon(&self, _cell: usize) {}

    /// Where the consumer says how far it has read.
    fn tail(&self) -> &AtomicU64;
}

/// The peer has written something that no producer would.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Corrupt;

/// Which cells do not begin with a recent first word or zero, and so could pass for a new record.
#[derive(Default)]
struct Suspects([u64; 8]);

impl Suspects {
    #[inline(always)]
    fn take(&mut self, cell: usize) -> bool {
        let (word, bit) = (&mut self.0[cell / 64 % 8], 1 << (cell % 64));
        let suspect = *word & bit != 0;
        if suspect {
            *word &= !bit;
        }
        suspect
    }

    #[inline(always)]
    fn add(&mut self, cells: std::ops::Range<usize>) {
        let mut cell = cells.start;
        while cell < cells.end {
            let count = (64 - cell % 64).min(cells.end - cell);
            self.0[cell / 64 % 8] |= u64::MAX >> (64 - count) << (cell % 64);
            cell += count;
        }
    }
}

#[derive(Default)]
pub(super) struct Producer {
    head: u64,
    cell: usize,
    /// The consumer's tail when last read.
    tail: u64,
    suspects: Suspects,
    /// The end of what `claim_ahead` has taken.
    claimed: u64,
}

impl Producer {
    /// How long a record of `bytes` is. A longer one is padded so that the next starts a cache line.
    #[inline(always)]
    pub fn length_of(&self, bytes: usize) -> usize {
        if bytes <= CELL { 1 } else { (self.cell + bytes.div_ceil(CELL)).next_multiple_of(2) - self.cell }
    }

    /// Finds room for a record of `cells` cells (at most half of the ring), and gives its first cell.
    #[inline(always)]
    pub fn reserve<L: Cells>(&mut self, ring: &L, cells: usize) -> Option<usize> {
        let to_end = L::COUNT - self.cell;
        let skipped = if cells > to_end { to_end } else { 0 };
        // One cell stays free, for `advance` to clear.
        let end = self.head + (skipped + cells + 1) as u64;
        if end > self.tail + L::COUNT as u64 && end > self.consumed(ring).0 + L::COUNT as u64 {
            return None;
        }
        if skipped > 0 {
            self.advance(ring, skipped, WRAP);
        }
        Some(self.cell)
    }

    /// Makes the record just reserved visible, with `label` in its first word.
    #[inline(always)]
    pub fn publish<L: Cells>(&mut self, ring: &L, cells: usize, label: u32) {
        self.advance(ring, cells, u64::from(label) << LABEL_SHIFT);
    }

    #[inline(always)]
    fn advance<L: Cells>(&mut self, ring: &L, cells: usize, bits: u64) {
        let (first, end) = (self.cell, self.cell + cells);
        let next = if end == L::COUNT { 0 } else { end };
        self.suspects.add(first + 1..end);
        // The consumer looks there next. A stream of one-cell records never pays for this store.
        if self.suspects.take(next) {
            ring.first_word(next).store(0, Relaxed);
        }
        let word = WRITTEN | bits | (cells as u64) << CELLS_SHIFT | self.head & POSITION_MASK;
        ring.first_word(first).store(word, Release);
        self.head += cells as u64;
        self.cell = next;
    }

    /// Takes the next free cache lines away from the consumer's core, several at once, unless there are enough
    /// for another record of `cells`. Done one by one, as records are written, each would cost a whole trip.
    #[inline(always)]
    pub fn claim_ahead<L: Cells>(&mut self, ring: &L, cells: usize) {
        if self.claimed < self.head + (cells + WATCHED) as u64 {
            self.claim_batch(ring, cells);
        }
    }

    #[inline(never)]
    fn claim_batch<L: Cells>(&mut self, ring: &L, record: usize) {
        let cells = record.max(L::COUNT / 12);
        let start = self.claimed.max(self.head + WATCHED as u64).next_multiple_of(2);
        let end = (self.head + (WATCHED + cells) as u64).max(start + cells as u64 / 2);
        if end > self.tail + L::COUNT as u64 {
            self.consumed(ring);
        }
        self.claimed = end.min(self.tail + L::COUNT as u64).max(start);
        for position in (start..self.claimed).step_by(2) {
            let cell = (position % L::COUNT as u64) as usize;
            // After each long record, so many stores would hold up the next.
            if record > WATCHED { ring.summon(cell) } else { ring.first_word(cell).store(0, Relaxed) }
        }
    }

    /// The word that the consumer is watching.
    #[inline(always)]
    pub fn next_word<'a, L: Cells>(&self, ring: &'a L) -> &'a AtomicU64 {
        ring.first_word(self.cell)
    }

    /// The end of the last record published.
    pub fn head(&self) -> Position {
        Position(self.head)
    }

    /// How far the consumer had read when last asked.
    pub fn last_consumed(&self) -> Position {
        Position(self.tail)
    }

    /// Asks how far the consumer has read.
    pub fn consumed<L: Cells>(&mut self, ring: &L) -> Position {
        self.tail = self.peek_consumed(ring).0;
        Position(self.tail)
    }

    /// The same, but `last_consumed` stays as it is.
    pub fn peek_consumed<L: Cells>(&self, ring: &L) -> Position {
        Position(ring.tail().load(Acquire).clamp(self.tail, self.head))
    }
}

/// Where a record lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Record {
    pub cell: usize,
    pub cells: usize,
    pub label: u32,
}

/// The first word of a record that has not been taken.
pub(super) struct Seen(u64);

#[inline(always)]
fn label_in(word: u64) -> u32 {
    (word >> LABEL_SHIFT) as u32 & ((1 << (CELLS_SHIFT - LABEL_SHIFT)) - 1)
}

#[derive(Clone, Default)]
pub(super) struct Consumer {
    position: u64,
    cell: usize,
    released: u64,
}

impl Consumer {
    #[inline(always)]
    fn written_word<L: Cells>(&self, ring: &L) -> Option<u64> {
        let word = ring.first_word(self.cell).load(Acquire);
        (word & (WRITTEN | POSITION_MASK) == WRITTEN | self.position & POSITION_MASK).then_some(word)
    }

    #[inline(always)]
    pub fn peek<L: Cells>(&self, ring: &L) -> Option<Seen> {
        self.written_word(ring).map(Seen)
    }

    /// Takes the record just seen unless it is a wrap, if its label is as `wanted` in the bits of `mask`.
    #[inline(always)]
    pub fn take_labelled<L: Cells>(&mut self, Seen(word): Seen, wanted: u32, mask: u32) -> Option<Record> {
        if label_in(word) & mask != wanted {
            return None;
        }
        // With a constant length, the next look need not wait for this word to arrive.
        if word >> CELLS_SHIFT == WRITTEN >> CELLS_SHIFT | 1 {
            return Some(self.pass::<L>(1, word));
        }
        let cells = std::hint::black_box(usize::from((word >> CELLS_SHIFT) as u8));
        (word & WRAP == 0 && (1..=L::COUNT - self.cell).contains(&cells)).then(|| self.pass::<L>(cells, word))
    }

    #[inline(always)]
    fn pass<L: Cells>(&mut self, cells: usize, word: u64) -> Record {
        let cell = self.cell;
        self.position += cells as u64;
        self.cell = if cell + cells == L::COUNT { 0 } else { cell + cells };
        Record { cell, cells, label: label_in(word) }
    }

    /// Takes the next record, which stays intact until `release`.
    #[inline(always)]
    pub fn next<L: Cells>(&mut self, ring: &L) -> Result<Option<Record>, Corrupt> {
        while let Some(word) = self.written_word(ring) {
            let (cell, cells) = (self.cell, usize::from((word >> CELLS_SHIFT) as u8));
            let wraps = word & WRAP != 0;
            if cells == 0 || cell + cells > L::COUNT || wraps && (cell == 0 || cell + cells != L::COUNT) {
                return Err(Corrupt);
            }
            let record = self.pass::<L>(cells, word);
            if !wraps {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// How many cells have been taken but not released.
    #[inline(always)]
    pub fn unreleased(&self) -> usize {
        (self.position - self.released) as usize
    }

    /// Gives the cells taken so far back to the producer.
    pub fn release<L: Cells>(&mut self, ring: &L) {
        self.released = self.position;
        // Ordered before the caller's look at whether the producer sleeps.
        ring.tail().store(self.position, SeqCst);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    #[derive(Default)]
    struct Small([AtomicU64; 12], AtomicU64);

    impl Cells for Small {
        const COUNT: usize = 12;

        fn first_word(&self, cell: usize) -> &AtomicU64 {
            &self.0[cell]
        }

        fn tail(&self) -> &AtomicU64 {
            &self.1
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        /// Steps of 1 to 4 produce a record that long, 5 and 6 consume, and 7 releases.
        #[test]
        fn behaves_like_a_queue_though_payloads_mimic_records(steps in prop::collection::vec(1..8usize, 0..400)) {
            let (ring, mut producer, mut consumer) = (Small::default(), Producer::default(), Consumer::default());
            let mut model = VecDeque::new();
            for (label, step) in (0..).zip(steps) {
                match step {
                    1..=4 => match producer.reserve(&ring, step) {
                        Some(cell) => {
                            for offset in 1..step {
                                let next_lap = producer.head + (offset + Small::COUNT) as u64;
                                ring.0[cell + offset].store(WRITTEN | 1 << CELLS_SHIFT | next_lap, Relaxed);
                            }
                            producer.publish(&ring, step, label);
                            producer.claim_ahead(&ring, step);
                            model.push_back(Record { cell, cells: step, label });
                        }
                        None => prop_assert!(!model.is_empty() || consumer.unreleased() > 0),
                    },
                    5 => prop_assert_eq!(consumer.next(&ring), Ok(model.pop_front())),
                    6 => {
                        let taken = consumer.peek(&ring).and_then(|seen| consumer.take_labelled::<Small>(seen, 0, 0));
                        let taken = taken.or_else(|| consumer.next(&ring).unwrap());
                        prop_assert_eq!(taken, model.pop_front());
                    }
                    _ => consumer.release(&ring),
                }
            }
        }
    }

    #[test]
    fn a_record_past_the_end_is_corrupt() {
        let ring = Small::default();
        ring.0[0].store(WRITTEN | 13 << CELLS_SHIFT, Relaxed);
        assert_eq!(Consumer::default().next(&ring), Err(Corrupt));
    }
}
