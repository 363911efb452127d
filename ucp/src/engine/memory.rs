//! The rules of one-sided access, which initiator and target both apply, and the atomics themselves.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bitflags::bitflags;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{RemoteAddress, Span};

use super::buffer::{Buffer, Bytes};

bitflags! {
    /// What peers may do to a region. Atomics need both rights.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Get from it.
        const REMOTE_READ = 1;
        /// Put into it.
        const REMOTE_WRITE = 2;
    }
}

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

    /// Stores a fetched value, at any alignment.
    #[inline(always)]
    pub(crate) fn store(self, value: u64, into: &Buffer) {
        match self {
            AtomicWidth::Bits32 => into.write(0, Bytes::of(&(value as u32).to_ne_bytes())),
            AtomicWidth::Bits64 => into.write(0, Bytes::of(&value.to_ne_bytes())),
        }
    }
}

/// A region's addresses, as its owner sees them, and its rights.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub start: RemoteAddress,
    pub len: usize,
    pub access: Access,
}

impl Bounds {
    /// The offset of the `len` bytes at `at`, if a peer may do that to them.
    #[inline(always)]
    pub fn admit(&self, at: RemoteAddress, len: usize, needs: Access) -> Result<usize> {
        let offset = at.0.wrapping_sub(self.start.0) as usize;
        if offset <= self.len && len <= self.len - offset && self.access.contains(needs) {
            return Ok(offset);
        }
        Err(self.refusal(at, len, needs))
    }

    #[inline(always)]
    pub fn admit_atomic(&self, at: RemoteAddress, atomic: Atomic) -> Result<()> {
        let len = atomic.width.bytes();
        if at.0 & (len as u64 - 1) != 0 {
            return Err(misaligned(at, len));
        }
        // Open MPI ends a request-based put by adding zero to the aligned word around its target, which may
        // straddle the region's edge. That only reads.
        let only_reads = atomic.op == AtomicOp::Add && atomic.operand == 0;
        if only_reads && self.access == Access::all() && (0..len).any(|byte| self.holds(at.offset(byte))) {
            return Ok(());
        }
        self.admit(at, len, Access::all()).map(drop)
    }

    #[inline(always)]
    pub fn holds(&self, at: RemoteAddress) -> bool {
        at.0.wrapping_sub(self.start.0) < self.len as u64
    }

    /// Applies `atomic` to the word at `at` of the region mapped at `memory`, and gives its old value.
    ///
    /// # Safety
    /// `admit_atomic` must have passed, and `memory` be this region, equally aligned.
    #[inline(always)]
    pub unsafe fn apply(&self, memory: Span, at: RemoteAddress, atomic: Atomic) -> u64 {
        let word = memory.start().wrapping_add(at.0.wrapping_sub(self.start.0) as usize);
        macro_rules! apply {
            ($atomic:ty, $int:ty) => {{
                // SAFETY: the word is aligned and has a byte in the region, so its page is mapped.
                let (word, operand) = (unsafe { <$atomic>::from_ptr(word.cast()) }, atomic.operand as $int);
                let old = match atomic.op {
                    AtomicOp::Add => word.fetch_add(operand, SeqCst),
                    AtomicOp::And => word.fetch_and(operand, SeqCst),
                    AtomicOp::Or => word.fetch_or(operand, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                    AtomicOp::Swap => word.swap(operand, SeqCst),
                    AtomicOp::CompareSwap { expected } => word
                        .compare_exchange(expected as $int, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                };
                if self.holds(at) && self.holds(at.offset(size_of::<$int>() - 1)) {
                    u64::from(old)
                } else {
                    let inside =
                        std::array::from_fn(|byte| if self.holds(at.offset(byte)) { 0xff } else { 0 });
                    u64::from(old & <$int>::from_ne_bytes(inside))
                }
            }};
        }
        match atomic.width {
            AtomicWidth::Bits32 => apply!(AtomicU32, u32),
            AtomicWidth::Bits64 => apply!(AtomicU64, u64),
        }
    }

    #[cold]
    fn refusal(&self, at: RemoteAddress, len: usize, needs: Access) -> Error {
        if !self.access.contains(needs) {
            let missing = if (needs - self.access).contains(Access::REMOTE_WRITE) { "write" } else { "read" };
            return Status::InvalidParam.because(format!("the region does not let peers {missing} it"));
        }
        let (at, start, size) = (at.0, self.start.0, self.len);
        Status::OutOfRange.because(format!("{len} bytes at {at:#x} lie outside the {size} at {start:#x}"))
    }
}

#[cold]
pub(super) fn misaligned(at: RemoteAddress, len: usize) -> Error {
    Status::InvalidParam.because(format!("an atomic's address, {:#x}, is not a multiple of {len}", at.0))
}
