//! The shared word from which a sender and a receiver claim the chunks of one large message.
//!
//! It holds a generation, how many chunks each side has claimed, and who is copying. The sender owns it, and
//! revokes the transfer by moving to the next generation. Whoever stops copying last tells the other.
//!
//! For a message or a get, one worker of a pair always starts at the front, and the other at the back. Each part of a
//! buffer that is used again is then copied by the same core as before, and need not be taken from the other's cache.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::sync::AtomicU64;
use super::word::Word;

const SENDER: u64 = 1;
const RECEIVER: u64 = 2;
/// No more chunks may be claimed: a copy was refused, or one side is leaving.
const STOPPED: u64 = 4;
const MOST_CHUNKS: usize = (1 << 18) - 1;
const GENERATION_SHIFT: u32 = 40;
const GENERATIONS: u32 = 1 << 24;

/// Short enough that neither side waits long for the other's last chunk, or spends long in one call.
const LONGEST_CHUNK: usize = 512 << 10;
/// A GPU is about a hundred times as fast, and takes longer to start.
const LONGEST_GPU_CHUNK: usize = 64 << 20;
const PAGE: usize = 4096;

/// One of the two processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Copier {
    Sender,
    Receiver,
}

impl Copier {
    fn bit(self) -> u64 {
        if self == Copier::Sender { SENDER } else { RECEIVER }
    }

    /// Where the word counts its chunks.
    fn shift(self) -> u32 {
        if self == Copier::Sender { 21 } else { 3 }
    }

    fn claimed(self, value: u64) -> usize {
        (value >> self.shift()) as usize & MOST_CHUNKS
    }
}

/// How a message is cut. Both sides work that out from the same two facts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunks {
    pub length: usize,
    /// Whether only one side copies.
    pub alone: bool,
    /// Whether a GPU copies. One side then does so alone.
    pub by_gpu: bool,
}

impl Chunks {
    pub const fn new(length: usize, alone: bool) -> Chunks {
        Chunks { length, alone, by_gpu: false }
    }

    /// In a burst, the other side has the next message to copy.
    fn size(self, in_burst: bool) -> usize {
        let share = if self.alone || in_burst { self.length } else { self.length.div_ceil(2) };
        let longest = if self.by_gpu { LONGEST_GPU_CHUNK } else { LONGEST_CHUNK };
        share.clamp(PAGE, longest).max(self.length.div_ceil(MOST_CHUNKS)).next_multiple_of(PAGE)
    }
}

/// How a transfer stands once a chunk has been copied.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// There are chunks left, or the other side is still copying.
    Open,
    /// Every chunk is in place, and the other side must be told.
    Complete,
    /// Nobody is copying and nobody will, and the other side must be told.
    Stopped,
    /// The sender has taken its buffer back, perhaps during the copy.
    Revoked,
}

/// What a GPU can do with a sender's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GpuUse {
    None,
    /// The receiver's can read it, and nothing else can: it is device memory.
    Read,
    /// The sender's can write it into the receiver's device memory.
    Write,
}

/// One transfer's use of one of the sender's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClaimWord {
    generation: u32,
    pub index: u16,
    /// Whether the sender can copy.
    pub helps: bool,
    pub gpu: GpuUse,
    /// Whether the sender has other sends open.
    pub in_burst: bool,
    /// Who starts at the front.
    pub in_front: Copier,
}

impl ClaimWord {
    /// Starts a transfer on a word that no other is using.
    pub fn open(word: &AtomicU64, index: u16, helps: bool) -> ClaimWord {
        let generation = ClaimWord::close(word);
        ClaimWord { generation, index, helps, gpu: GpuUse::None, in_burst: false, in_front: Copier::Receiver }
    }

    pub fn with(self, gpu: GpuUse, in_burst: bool, in_front: Copier) -> ClaimWord {
        ClaimWord { gpu, in_burst, in_front, ..self }
    }

    /// Ends whatever transfer the word was for.
    pub fn close(word: &AtomicU64) -> u32 {
        let generation = ((word.load(Acquire) >> GENERATION_SHIFT) as u32 + 1) % GENERATIONS;
        word.swap(u64::from(generation) << GENERATION_SHIFT, AcqRel);
        generation
    }

    fn owns(self, value: u64) -> bool {
        value >> GENERATION_SHIFT == u64::from(self.generation)
    }

    /// The next chunk for `copier`, by the word's `value`.
    fn next_chunk(self, copier: Copier, chunks: Chunks, value: u64) -> Option<Range<usize>> {
        let size = chunks.size(self.in_burst);
        let (count, own) = (chunks.length.div_ceil(size), copier.claimed(value));
        if Copier::Sender.claimed(value) + Copier::Receiver.claimed(value) >= count {
            return None;
        }
        let start = size * if copier == self.in_front { own } else { count - 1 - own };
        Some(start..start + size.min(chunks.length - start))
    }

    /// Takes the next chunk, unless there is none for `copier`.
    pub fn claim(self, word: &AtomicU64, copier: Copier, chunks: Chunks) -> Option<Range<usize>> {
        self.next_chunk(copier, chunks, self.take(word, copier, chunks)?)
    }

    /// The same, but both sides start at the front. What has been claimed is then always the start of the data.
    pub fn claim_in_order(self, word: &AtomicU64, copier: Copier, chunks: Chunks) -> Option<Range<usize>> {
        let (value, size) = (self.take(word, copier, chunks)?, chunks.size(self.in_burst));
        let start = size * (Copier::Sender.claimed(value) + Copier::Receiver.claimed(value));
        Some(start..start + size.min(chunks.length - start))
    }

    /// Whether `other` is still copying a chunk that it claimed, in order, before `ours`.
    pub fn is_held_before(
        self,
        word: &AtomicU64,
        other: Copier,
        chunks: Chunks,
        ours: &Range<usize>,
    ) -> bool {
        let value = word.load(Acquire);
        let claimed = Copier::Sender.claimed(value) + Copier::Receiver.claimed(value);
        self.owns(value) && value & other.bit() != 0 && claimed == ours.start / chunks.size(self.in_burst) + 1
    }

    /// The chunk before `chunk`. It is empty if that is the first.
    pub fn chunk_before(self, chunks: Chunks, chunk: &Range<usize>) -> Range<usize> {
        chunk.start.saturating_sub(chunks.size(self.in_burst))..chunk.start
    }

    /// Counts one more chunk for `copier`, and gives the word as it was before.
    fn take(self, word: &AtomicU64, copier: Copier, chunks: Chunks) -> Option<u64> {
        let has_next = |value| self.next_chunk(copier, chunks, value).is_some();
        let open = |value| self.owns(value) && value & STOPPED == 0 && has_next(value);
        let take = |value| open(value).then(|| (value + (1 << copier.shift())) | copier.bit());
        word.fetch_update(AcqRel, Acquire, take).ok()
    }

    /// Ends the copy of a claimed chunk.
    pub fn release(self, word: &AtomicU64, copier: Copier, chunks: Chunks, copied: bool) -> Standing {
        let after = |value: u64| value & !copier.bit() | if copied { 0 } else { STOPPED };
        match word.fetch_update(AcqRel, Acquire, |value| self.owns(value).then(|| after(value))).map(after) {
            Err(_) => Standing::Revoked,
            Ok(value) if value & (SENDER | RECEIVER) != 0 => Standing::Open,
            Ok(value) if value & STOPPED != 0 => Standing::Stopped,
            Ok(value) if self.next_chunk(copier, chunks, value).is_none() => Standing::Complete,
            Ok(_) => Standing::Open,
        }
    }

    /// Lets no more be claimed. True while the `other` side is still copying a chunk.
    pub fn stop(self, word: &AtomicU64, other: Copier) -> bool {
        let stopped = word.fetch_update(AcqRel, Acquire, |value| self.owns(value).then_some(value | STOPPED));
        stopped.is_ok_and(|value| value & other.bit() != 0)
    }
}

impl Word for Option<ClaimWord> {
    fn encode(self) -> u64 {
        self.map_or(0, |s| {
            u64::from(s.generation) << 32
                | u64::from(s.index) << 16
                | u64::from(s.in_front == Copier::Sender) << 5
                | u64::from(s.in_burst) << 4
                | (s.gpu as u64) << 2
                | u64::from(s.helps) << 1
                | 1
        })
    }

    fn decode(word: u64) -> Option<Self> {
        let gpu = *[GpuUse::None, GpuUse::Read, GpuUse::Write].get((word >> 2 & 3) as usize)?;
        let share = ClaimWord {
            generation: (word >> 32) as u32,
            index: (word >> 16) as u16,
            helps: word & 2 != 0,
            gpu,
            in_burst: word & 16 != 0,
            in_front: if word & 32 != 0 { Copier::Sender } else { Copier::Receiver },
        };
        Some((word & 1 != 0).then_some(share))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::Copier::{Receiver, Sender};
    use super::*;

    const TWO: Chunks = Chunks::new(10_000, false);

    #[test]
    fn chunks_that_are_claimed_in_order_leave_no_gap() {
        let (word, chunks) = (AtomicU64::default(), Chunks::new(4 * LONGEST_CHUNK + 77, false));
        let (claim, mut end) = (ClaimWord::open(&word, 0, true), 0);
        for copier in [Receiver, Sender, Sender, Receiver, Sender] {
            let chunk = claim.claim_in_order(&word, copier, chunks).unwrap();
            assert_eq!(std::mem::replace(&mut end, chunk.end), chunk.start);
            claim.release(&word, copier, chunks, true);
        }
        assert_eq!((end, claim.claim_in_order(&word, Sender, chunks)), (chunks.length, None));
    }

    #[test]
    fn the_last_to_stop_copying_hears_that_it_is_complete() {
        let word = AtomicU64::default();
        let share = ClaimWord::open(&word, 0, true);
        assert_eq!(share.claim(&word, Receiver, TWO), Some(0..8192));
        assert_eq!(share.claim(&word, Sender, TWO), Some(8192..10_000));
        assert_eq!(share.release(&word, Sender, TWO, true), Standing::Open);
        assert_eq!(share.claim(&word, Sender, TWO), None);
        assert_eq!(share.release(&word, Receiver, TWO, true), Standing::Complete);
    }

    #[test]
    fn the_two_sides_work_towards_each_other_and_leave_no_gap() {
        for length in [1, LONGEST_CHUNK + 1, 16 << 20, (128 << 30) + 1, 1 << 46] {
            for (senders_turn, in_front) in [(1, Receiver), (2, Sender), (7, Receiver), (usize::MAX, Sender)]
            {
                let (word, chunks) = (AtomicU64::default(), Chunks::new(length, false));
                let share = ClaimWord::open(&word, 0, true).with(GpuUse::None, false, in_front);
                assert_eq!(Word::decode(Some(share).encode()), Some(Some(share)));
                let mut left = 0..length;
                for turn in 1.. {
                    let copier = if turn % senders_turn == 0 { Sender } else { Receiver };
                    let chunk = share.claim(&word, copier, chunks).unwrap();
                    if copier == in_front {
                        assert_eq!(std::mem::replace(&mut left.start, chunk.end), chunk.start);
                    } else {
                        assert_eq!(std::mem::replace(&mut left.end, chunk.start), chunk.end);
                    }
                    if share.release(&word, copier, chunks, true) != Standing::Open {
                        break;
                    }
                }
                assert_eq!(left.start, left.end, "{length} B");
            }
        }
    }

    #[test]
    fn a_refused_copy_is_reported_only_once_the_other_side_has_stopped() {
        let word = AtomicU64::default();
        let share = ClaimWord::open(&word, 0, true);
        assert!(share.claim(&word, Receiver, TWO).and(share.claim(&word, Sender, TWO)).is_some());
        assert_eq!(share.release(&word, Receiver, TWO, false), Standing::Open);
        assert!(share.stop(&word, Sender));
        assert_eq!(share.release(&word, Sender, TWO, true), Standing::Stopped);
        assert!(!share.stop(&word, Sender));
    }

    #[test]
    fn a_copy_that_overlaps_a_revocation_does_not_count_nor_disturb_the_next_transfer() {
        let word = AtomicU64::default();
        let old = ClaimWord::open(&word, 0, true);
        assert!(old.claim(&word, Receiver, TWO).is_some());
        let new = ClaimWord::open(&word, 0, true);
        assert_eq!(old.release(&word, Receiver, TWO, false), Standing::Revoked);
        assert_eq!(old.claim(&word, Receiver, TWO), None);
        assert_eq!(new.claim(&word, Receiver, TWO), Some(0..8192));
    }
}
