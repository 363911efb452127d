//! Atomics on one word.

/// An operation on one aligned word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    /// What to do.
    pub op: AtomicOp,
    /// The size of the word.
    pub width: AtomicWidth,
    /// What to combine it with, or replace it by.
    pub operand: u64,
}

/// What an [`Atomic`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// Adds, wrapping round.
    Add,
    /// Clears the bits that the operand lacks.
    And,
    /// Sets the operand's bits.
    Or,
    /// Flips the operand's bits.
    Xor,
    /// Stores the operand.
    Swap,
    /// Stores the operand if the word is as expected.
    CompareSwap {
        /// What the word must be.
        expected: u64,
    },
}

/// The size of an atomic word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicWidth {
    /// Four bytes.
    Bits32,
    /// Eight bytes.
    Bits64,
}

impl AtomicWidth {
    /// The size in bytes.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        match self {
            AtomicWidth::Bits32 => 4,
            AtomicWidth::Bits64 => 8,
        }
    }
}
