//! A ring of variable-length records, from one producer to one consumer in another process.
//!
//! A record takes whole cells. Its first word is written last and carries the number of its lap, so a
//! short message and the news of it cross between cores as one line. This file has the algorithm
//! alone; [`Cells`] is the storage.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::AtomicU64;

/// Half a cache line, so that two of the shortest records make one trip between the cores.
pub(super) const CELL: usize = 32;
/// The consumer is looking at these many from the head, and would take them straight back.
const WATCHED: usize = 2;
/// Three cache lines: see `claim_ahead`.
const LONGEST_CLAIMED: usize = 6;

// A record's first word: its user's label in 32 bits, the lap in 22, its length in cells in 8, and two flags.
const LAP: u64 = 1 << 32;
const LAP_MASK: u64 = ONE_CELL - LAP;
const CELLS_SHIFT: u32 = 54;
const ONE_CELL: u64 = 1 << CELLS_SHIFT;
const WRAP: u64 = 1 << 62;
const WRITTEN: u64 = 1 << 63;

/// A count of cells since the ring was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position(pub u64);

/// The memory of a ring, zeroed at first.
pub(super) trait Cells {
    /// How many cells there are, an even number up to 510.
    const COUNT: usize;

    fn first_word(&self, cell: usize) -> &AtomicU64;

    /// Clears the first word of every other cell of `cells`, which lie in the ring.
    fn clear_lines(&self, cells: std::ops::Range<usize>) {
        cells.step_by(2).for_each(|cell| self.first_word(cell).store(0, Relaxed));
    }

    /// Starts the trip of a cell's line to this core.
    fn prefetch_write(&self, _cell: usize) {}

    /// The same, but the other core may keep its copy.
    fn prefetch_read(&self, _cell: usize) {}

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

    /// How many cells from `cell` on are surely not suspects.
    #[inline(always)]
    fn clear_from(&self, cell: usize) -> usize {
        let [low, high] = [0, 1].map(|word| u128::from(self.0[(cell / 64 + word) % 8]));
        (((high << 64 | low) >> (cell % 64)) as u64).trailing_zeros() as usize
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

/// A place in the ring.
#[derive(Clone, Copy)]
struct Cursor {
    cell: usize,
    /// The position of this lap's first cell.
    lap_start: u64,
    /// The first word, less its label, of a one-cell record in this lap.
    stamp: u64,
}

impl Default for Cursor {
    fn default() -> Cursor {
        Cursor { cell: 0, lap_start: 0, stamp: WRITTEN | ONE_CELL }
    }
}

impl Cursor {
    #[inline(always)]
    fn position(&self) -> u64 {
        self.lap_start + self.cell as u64
    }

    /// Moves from the end of a lap to the start of the next.
    #[inline(always)]
    fn wrap(&mut self) {
        let stamp = WRITTEN | ONE_CELL | (self.stamp + LAP) & LAP_MASK;
        *self = Cursor { cell: 0, lap_start: self.position(), stamp };
    }
}

#[derive(Default)]
pub(super) struct Producer {
    head: Cursor,
    /// Until the head reaches this cell, a one-cell record has room, does not wrap, is followed by no suspect, and
    /// leaves enough claimed. So it needs no other check.
    run_end: usize,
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
        let cell = self.head.cell;
        if bytes <= CELL { 1 } else { (cell + bytes.div_ceil(CELL)).next_multiple_of(2) - cell }
    }

    /// Publishes a one-cell record, whose body `fill` writes, if a run is open. Otherwise it does nothing.
    #[inline(always)]
    pub fn publish_in_run<L: Cells>(&mut self, ring: &L, label: u32, fill: impl FnOnce(usize)) -> bool {
        let cell = self.head.cell;
        if cell >= self.run_end || cell >= L::COUNT {
            return false;
        }
        let word = self.head.stamp | u64::from(label);
        self.head.cell = cell + 1;
        fill(cell);
        ring.first_word(cell).store(word, Release);
        true
    }

    /// Works out how many one-cell records can follow by `publish_in_run`.
    #[inline(always)]
    pub fn open_run<L: Cells>(&mut self) {
        let head = self.head;
        let end = (self.tail + L::COUNT as u64 - 1).min(self.claimed.saturating_sub(1 + WATCHED as u64));
        let unsuspected = head.cell + self.suspects.clear_from(head.cell + 1);
        self.run_end = (end.saturating_sub(head.lap_start) as usize).min(unsuspected).min(L::COUNT - 1);
    }

    /// Makes `publish_in_run` refuse, until the next `open_run`.
    pub fn end_run(&mut self) {
        self.run_end = 0;
    }

    /// Finds room for a record of `cells` cells (at most half of the ring), and gives its first cell.
    #[inline(always)]
    pub fn reserve<L: Cells>(&mut self, ring: &L, cells: usize) -> Option<usize> {
        let to_end = L::COUNT - self.head.cell;
        let skipped = if cells > to_end { to_end } else { 0 };
        // One cell stays free, for `advance` to clear.
        let end = self.head.position() + (skipped + cells + 1) as u64;
        if end > self.tail + L::COUNT as u64 && end > self.consumed(ring).0 + L::COUNT as u64 {
            return None;
        }
        if skipped > 0 {
            self.wrap(ring, skipped);
        }
        Some(self.head.cell)
    }

    #[cold]
    fn wrap<L: Cells>(&mut self, ring: &L, skipped: usize) {
        self.advance(ring, skipped, WRAP);
    }

    /// Makes the record just reserved visible, with `label` in its first word.
    #[inline(always)]
    pub fn publish<L: Cells>(&mut self, ring: &L, cells: usize, label: u32) {
        self.advance(ring, cells, label.into());
    }

    #[inline(always)]
    fn advance<L: Cells>(&mut self, ring: &L, cells: usize, bits: u64) {
        let (first, word) =
            (self.head.cell, self.head.stamp ^ ONE_CELL | (cells as u64) << CELLS_SHIFT | bits);
        self.head.cell += cells;
        if self.head.cell >= L::COUNT {
            self.head.wrap();
            self.end_run();
        }
        let next = self.head.cell;
        self.suspects.add(first + 1..first + cells);
        // The consumer looks there next. A stream of one-cell records never pays for this store.
        if self.suspects.take(next) {
            ring.first_word(next).store(0, Relaxed);
        }
        ring.first_word(first).store(word, Release);
    }

    /// Takes the next free cache lines away from the consumer's core, several at once, unless there are enough
    /// for another record of `cells`. Done one by one, as records are written, each would cost a whole trip.
    /// The lines of a long record travel together anyway, and the next one's would only delay them.
    #[inline(always)]
    pub fn claim_ahead<L: Cells>(&mut self, ring: &L, cells: usize) {
        // Records of several lines would use up the claim while the next is still on its way.
        let lead = cells + WATCHED + if cells > WATCHED { L::COUNT / 18 } else { 0 };
        if cells <= LONGEST_CLAIMED && self.claimed < self.head.position() + lead as u64 {
            self.claim_batch(ring, cells);
        }
    }

    #[inline(never)]
    fn claim_batch<L: Cells>(&mut self, ring: &L, record: usize) {
        let (cells, head) = (record.max(L::COUNT / 12), self.head.position());
        let start = (self.claimed.max(head + WATCHED as u64) + 1) & !1;
        let end = (head + (WATCHED + cells) as u64).max(start + cells as u64 / 2);
        if end > self.tail + L::COUNT as u64 {
            self.consumed(ring);
        }
        self.claimed = end.min(self.tail + L::COUNT as u64).max(start);
        let [first, end] = [start, self.claimed].map(|position| (position - self.head.lap_start) as usize);
        // After longer records, so many stores would hold up the next.
        if record <= WATCHED && end <= L::COUNT {
            ring.clear_lines(first.min(end)..end);
        } else {
            claim_lines(ring, first..end, record > WATCHED);
        }
    }

    /// Starts the trips of the next `cells`.
    #[inline(always)]
    pub fn fetch_ahead<L: Cells>(&self, ring: &L, cells: usize) {
        ring.prefetch_write(self.head.cell);
        each_line::<L>(self.head.cell + 2..self.head.cell + cells, |cell| ring.prefetch_write(cell));
    }

    /// The cell that the consumer watches once it has caught up.
    #[inline(always)]
    pub fn next_cell(&self) -> usize {
        self.head.cell
    }

    /// The end of the last record published.
    pub fn head(&self) -> Position {
        Position(self.head.position())
    }

    /// How far the consumer had read when last asked.
    pub fn last_consumed(&self) -> Position {
        Position(self.tail)
    }

    /// Asks how far the consumer has read.
    #[inline]
    pub fn consumed<L: Cells>(&mut self, ring: &L) -> Position {
        self.tail = self.peek_consumed(ring).0;
        Position(self.tail)
    }

    /// The same, but `last_consumed` stays as it is.
    #[inline]
    pub fn peek_consumed<L: Cells>(&self, ring: &L) -> Position {
        Position(ring.tail().load(Acquire).min(self.head.position()).max(self.tail))
    }
}

#[inline(never)]
fn claim_lines<L: Cells>(ring: &L, cells: std::ops::Range<usize>, only_prefetches: bool) {
    each_line::<L>(cells, |cell| match only_prefetches {
        true => ring.prefetch_write(cell),
        false => ring.first_word(cell).store(0, Relaxed),
    });
}

/// Gives `visit` a cell of each line. `cells` may reach into the next lap.
#[inline(always)]
fn each_line<L: Cells>(cells: std::ops::Range<usize>, visit: impl Fn(usize)) {
    let mut cell = cells.start % L::COUNT;
    for _ in 0..cells.len().div_ceil(2) {
        visit(cell);
        cell = if cell + 2 >= L::COUNT { 0 } else { cell + 2 };
    }
}

/// Where a record lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Record {
    pub cell: usize,
    pub cells: usize,
    pub label: u32,
}

/// Why `take_in_run` took no record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Miss {
    /// There is none.
    Empty,
    /// Only `next` can tell.
    OutOfRun,
}

#[derive(Default)]
pub(super) struct Consumer {
    /// A run may leave it at the end of a lap, from where all else first moves it on.
    next: Cursor,
    /// Where `take_in_run` stops.
    run_end: usize,
    released: u64,
    /// The cells taken that did not start a record, so that a run need not count its own.
    extra_cells: u64,
}

impl Consumer {
    #[inline(always)]
    fn written_word<L: Cells>(&mut self, ring: &L) -> Option<u64> {
        if self.next.cell >= L::COUNT {
            self.next.wrap();
            self.end_run();
        }
        let word = ring.first_word(self.next.cell).load(Acquire);
        ((word ^ self.next.stamp) & (WRITTEN | LAP_MASK) == 0).then_some(word)
    }

    #[inline(always)]
    pub fn has_record<L: Cells>(&mut self, ring: &L) -> bool {
        self.written_word(ring).is_some()
    }

    /// Lets `take_in_run` go on until the lap ends, or `unreleased` cells are unreleased.
    #[inline(always)]
    pub fn open_run(&mut self, unreleased: usize) {
        self.run_end = (self.released + unreleased as u64).saturating_sub(self.next.lap_start) as usize;
    }

    #[inline(always)]
    pub fn end_run(&mut self) {
        self.run_end = 0;
    }

    /// True only if no record comes next.
    #[inline(always)]
    pub fn has_caught_up<L: Cells>(&self, ring: &L) -> bool {
        let Cursor { cell, stamp, .. } = self.next;
        cell < L::COUNT && (ring.first_word(cell).load(Acquire) ^ stamp) & (WRITTEN | LAP_MASK) != 0
    }

    /// Takes the next record, if a run is open and the record is one cell with a label below `bound`.
    #[inline(always)]
    pub fn take_in_run<L: Cells>(&mut self, ring: &L, bound: u32) -> Result<Record, Miss> {
        look(ring, self.next, self.run_end, bound).inspect(|record| self.next.cell = record.cell + 1)
    }

    /// Takes such a record for each of `places` while there is one. Says how many, and why no more if there was room.
    ///
    /// Since their length is a constant, no look waits for the word before it, and their lines travel together.
    #[inline(always)]
    pub fn take_run<L: Cells, T>(
        &mut self,
        ring: &L,
        bound: u32,
        places: &mut [T],
        fill: impl Fn(&mut T, Record),
    ) -> (usize, Option<Miss>) {
        let (mut next, run_end, mut miss) = (self.next, self.run_end, None);
        for place in places {
            match look(ring, next, run_end, bound) {
                Ok(record) => fill(place, record),
                Err(why) => {
                    miss = Some(why);
                    break;
                }
            }
            next.cell += 1;
        }
        (next.cell - std::mem::replace(&mut self.next.cell, next.cell), miss)
    }

    /// Takes a record of any length for each of `places`, while the next has a label below `bound`, lies in this lap, and
    /// is one that `fill` accepts. Says how many. Whatever else comes is left for `next`, a corrupt record too.
    #[inline(always)]
    pub fn take_while<L: Cells, T>(
        &mut self,
        ring: &L,
        bound: u32,
        places: &mut [T],
        fill: impl Fn(&mut T, Record) -> bool,
    ) -> usize {
        let (mut cell, stamp, mut taken) = (self.next.cell, self.next.stamp ^ ONE_CELL, 0);
        while let (Some(place), true) = (places.get_mut(taken), cell < L::COUNT) {
            let word = ring.first_word(cell).load(Acquire) ^ stamp;
            // A flag or a lap that differs makes one of the two too large.
            let (cells, label) = ((word >> CELLS_SHIFT) as usize, word % ONE_CELL);
            let is_plain =
                label < bound.into() && (1..=(L::COUNT - cell).min(u8::MAX.into())).contains(&cells);
            if !(is_plain && fill(place, Record { cell, cells, label: label as u32 })) {
                break;
            }
            fetch_rest(ring, cell, cells);
            (cell, taken) = (cell + cells, taken + 1);
        }
        self.extra_cells += (cell - std::mem::replace(&mut self.next.cell, cell) - taken) as u64;
        taken
    }

    /// How many records have been taken.
    #[inline(always)]
    pub fn count(&self) -> u64 {
        self.next.position() - self.extra_cells
    }

    /// Takes the next record, which stays intact until `release`.
    #[inline(always)]
    pub fn next<L: Cells>(&mut self, ring: &L) -> Result<Option<Record>, Corrupt> {
        while let Some(word) = self.written_word(ring) {
            let (cell, cells) = (self.next.cell, usize::from((word >> CELLS_SHIFT) as u8));
            let wraps = word & WRAP != 0;
            if cells == 0 || cell + cells > L::COUNT || wraps && (cell == 0 || cell + cells != L::COUNT) {
                return Err(Corrupt);
            }
            self.next.cell += cells;
            self.extra_cells += (cells - usize::from(!wraps)) as u64;
            if !wraps {
                fetch_rest(ring, cell, cells);
                return Ok(Some(Record { cell, cells, label: word as u32 }));
            }
        }
        Ok(None)
    }

    /// Starts the trips of the next `cells`. Otherwise each record's would start only once the last had shown its length.
    #[inline(always)]
    pub fn fetch_ahead<L: Cells>(&self, ring: &L, cells: usize) {
        each_line::<L>(self.next.cell..self.next.cell + cells, |cell| ring.prefetch_read(cell));
    }

    /// Whether a record seems to begin so many `cells`, less than a lap, after the next. It is only a hint.
    #[inline(always)]
    pub fn is_written_after<L: Cells>(&self, ring: &L, cells: usize) -> bool {
        let (lap, cell) = ((self.next.cell + cells) / L::COUNT, (self.next.cell + cells) % L::COUNT);
        let stamp = WRITTEN | (self.next.stamp + lap as u64 * LAP) & LAP_MASK;
        ring.first_word(cell).load(Relaxed) & (WRITTEN | LAP_MASK) == stamp
    }

    /// How many cells have been taken but not released.
    #[inline(always)]
    pub fn unreleased(&self) -> usize {
        (self.next.position() - self.released) as usize
    }

    /// Gives the cells taken so far back to the producer.
    pub fn release<L: Cells>(&mut self, ring: &L) {
        self.released = self.next.position();
        // Ordered before the caller's look at whether the producer sleeps.
        ring.tail().store(self.released, SeqCst);
    }

    pub fn released(&self) -> Position {
        Position(self.released)
    }
}

/// Has the other lines of a record travel together, and while it is being matched.
#[inline(always)]
fn fetch_rest<L: Cells>(ring: &L, cell: usize, cells: usize) {
    // Most have no more than two, for which a loop costs too much.
    ring.prefetch_read(cell + cells - 1);
    if cells > 4 {
        (cell + 2..cell + cells - 2).step_by(2).for_each(|cell| ring.prefetch_read(cell));
    }
}

#[inline(always)]
fn look<L: Cells>(
    ring: &L,
    Cursor { cell, stamp, .. }: Cursor,
    run_end: usize,
    bound: u32,
) -> Result<Record, Miss> {
    if cell >= run_end || cell >= L::COUNT {
        return Err(Miss::OutOfRun);
    }
    match ring.first_word(cell).load(Acquire) ^ stamp {
        label if label < bound.into() => Ok(Record { cell, cells: 1, label: label as u32 }),
        label if (label >> 32) as u32 & ((WRITTEN | LAP_MASK) >> 32) as u32 == 0 => Err(Miss::OutOfRun),
        _ => Err(Miss::Empty),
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
                    1 if producer.publish_in_run(&ring, label, |_| {}) => {
                        model.push_back(Record { cell: producer.next_cell() - 1, cells: 1, label });
                    }
                    1..=4 => match producer.reserve(&ring, step) {
                        Some(cell) => {
                            for offset in 1..step {
                                ring.0[cell + offset].store(producer.head.stamp + LAP, Relaxed);
                            }
                            producer.publish(&ring, step, label);
                            producer.claim_ahead(&ring, step + label as usize % 2 * 4);
                            producer.open_run::<Small>();
                            model.push_back(Record { cell, cells: step, label });
                        }
                        None => prop_assert!(!model.is_empty() || consumer.unreleased() > 0),
                    },
                    5 => {
                        let mut run = [None; 2];
                        let keep = |place: &mut _, record: Record| {
                            *place = Some(record);
                            record.cells != 3
                        };
                        let count = consumer.take_while(&ring, u32::MAX, &mut run[..label as usize % 3], keep);
                        prop_assert!(run[..count].iter().all(|record| *record == model.pop_front()));
                        prop_assert_eq!(consumer.next(&ring), Ok(model.pop_front()));
                    }
                    6 => {
                        let taken = match consumer.take_in_run(&ring, u32::MAX) {
                            Err(Miss::OutOfRun) => consumer.next(&ring).unwrap(),
                            taken => taken.ok(),
                        };
                        prop_assert_eq!(taken, model.pop_front());
                        consumer.open_run(8);
                        let mut run = [None; 2];
                        let (count, _) = consumer.take_run(&ring, u32::MAX, &mut run[..label as usize % 3], |place, record| *place = Some(record));
                        prop_assert!(run[..count].iter().all(|record| *record == model.pop_front()));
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
        assert_eq!(Consumer::default().take_while(&ring, u32::MAX, &mut [()], |_, _| true), 0);
        assert_eq!(Consumer::default().next(&ring), Err(Corrupt));
    }
}
