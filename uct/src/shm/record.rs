//! How a message lies in a ring's records.
//!
//! After its first word a record has the header's words, then either the payload, or the payload's
//! total length and the place of its next piece in the sender's staging pool. When the pool has no room that reading
//! would free, the piece follows in the record instead.

use super::layout::Channel;
use super::ring::{CELL, Cells};
use super::staging::SHORTEST_PIECE;
use crate::types::{Header, MAX_SHORT};

/// The longest payload that fits in a record.
pub(super) const MAX_INLINE: usize = MAX_SHORT;

/// The longest that, with a header of one word, fits in one cell.
pub(super) const MAX_IN_CELL: usize = CELL - 16;

/// How many cells such a message of any length takes, unpadded.
pub(super) const fn inline_cells(length: usize) -> usize {
    (CELL - MAX_IN_CELL + length).div_ceil(CELL)
}

/// Stands for the offset in the pool of a piece that follows in its record.
pub(super) const IN_RECORD: usize = 0xffff_ffff;

/// The consumer returns cells in batches, since each return moves a cache line between the cores.
pub(super) const RELEASE_BATCH: usize = 96;

const _: () = assert!(
    2 * ((8 * (3 + Header::MAX_WORDS) + SHORTEST_PIECE).div_ceil(CELL) + 1) + RELEASE_BATCH <= Channel::COUNT,
    "a record with a piece must fit whatever the consumer has yet to release"
);

/// A record's label: the kind in 8 bits, an inline length in 12, the count of header words in 3, and three flags.
///
/// The count's lowest bit is inverted. So the labels of the commonest messages are the smallest, and one comparison
/// recognises them.
#[derive(Clone, Copy)]
pub(super) struct Label(pub u32);

impl Label {
    const LENGTH_SHIFT: u32 = 8;
    const COUNT_SHIFT: u32 = 20;
    const STAGED: u32 = 1 << 23;
    const CONTINUES: u32 = 1 << 24;
    const URGENT: u32 = 1 << 25;

    /// Any label below this is that of a whole message in one cell, whose header has one word.
    pub const IN_CELL_BOUND: u32 = (MAX_IN_CELL as u32 + 1) << Label::LENGTH_SHIFT;

    /// The same for such a message of any length.
    pub const SHORT_BOUND: u32 = 1 << Label::COUNT_SHIFT;

    /// The label of a later piece.
    pub const MORE: Label = Label(Label::inline(0, 0, 0).0 | Label::STAGED | Label::CONTINUES);

    #[inline(always)]
    pub const fn inline(kind: u8, words: usize, len: usize) -> Label {
        Label(kind as u32 | (len as u32) << Label::LENGTH_SHIFT | (words as u32 ^ 1) << Label::COUNT_SHIFT)
    }

    /// The label of a first piece.
    #[inline(always)]
    pub fn staged(header: &Header) -> Label {
        Label(Label::inline(header.kind(), header.words().len(), 0).0 | Label::STAGED)
    }

    /// The same for a piece of a message that the sender wants released as soon as all of it has been read.
    #[inline(always)]
    pub fn urgent(self) -> Label {
        Label(self.0 | Label::URGENT)
    }

    #[inline(always)]
    pub fn is_urgent(self) -> bool {
        self.0 & Label::URGENT != 0
    }

    /// The header's words, the total and the label of a piece. `start` is set if it is a message's first.
    #[inline(always)]
    pub fn of_piece(start: Option<(&Header, usize)>) -> (&[u64], usize, Label) {
        start.map_or((&[], 0, Label::MORE), |(header, total)| (header.words(), total, Label::staged(header)))
    }

    #[inline(always)]
    pub fn kind(self) -> u8 {
        self.0 as u8
    }

    #[inline(always)]
    pub fn words(self) -> usize {
        (self.0 >> Label::COUNT_SHIFT ^ 1) as usize & Header::MAX_WORDS
    }

    #[inline(always)]
    pub fn inline_len(self) -> usize {
        ((self.0 % (1 << Label::COUNT_SHIFT)) >> Label::LENGTH_SHIFT) as usize
    }

    #[inline(always)]
    pub fn is_inline(self) -> bool {
        self.0 & (Label::STAGED | Label::CONTINUES) == 0
    }

    #[inline(always)]
    pub fn continues(self) -> bool {
        self.0 & Label::CONTINUES != 0
    }
}
