//! One word of a heap's table: which allocation has the slot, whether it is live, and how many mappings hold it.
//!
//! They share a word so that no peer can take hold of an allocation once its owner has revoked it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::AtomicU64;

/// The count of holds. Once full it stays so, since it is no longer exact.
const HOLDS: u64 = 0xffff;
const LIVE: u64 = HOLDS + 1;
const GENERATION_SHIFT: u32 = 17;

/// Tells an allocation from all others that have had its slot. It is the slot's word while that is live and not held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u64);

impl Generation {
    pub fn numbered(number: u64) -> Generation {
        Generation(number << GENERATION_SHIFT | LIVE)
    }

    pub fn number(self) -> u64 {
        self.0 >> GENERATION_SHIFT
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Slot<'a>(pub &'a AtomicU64);

impl Slot<'_> {
    /// Gives the slot to a new allocation, and forgets the holds on the last.
    pub fn open(self, generation: Generation) {
        self.0.swap(generation.0, Release);
    }

    pub fn revoke(self) {
        self.0.fetch_and(!LIVE, SeqCst);
    }

    /// Once this is false for a revoked allocation, no peer touches its pages again.
    pub fn is_held(self) -> bool {
        self.0.load(Acquire) & HOLDS != 0
    }

    #[inline(always)]
    pub fn is_live(self, generation: Generation) -> bool {
        self.0.load(Acquire) & !HOLDS == generation.0
    }

    /// Keeps the allocation's pages from being given to another, until `let_go`. False unless it is live.
    pub fn hold(self, generation: Generation) -> bool {
        let one_more =
            |word| (word & !HOLDS == generation.0).then(|| word + u64::from(word & HOLDS != HOLDS));
        self.0.fetch_update(Acquire, Relaxed, one_more).is_ok()
    }

    pub fn let_go(self, generation: Generation) {
        let is_counted = |word| word & !HOLDS | LIVE == generation.0 && (1..HOLDS).contains(&(word & HOLDS));
        let _ = self.0.fetch_update(Release, Relaxed, |word| is_counted(word).then(|| word - 1));
    }
}
