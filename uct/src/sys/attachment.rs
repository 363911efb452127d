//! A peer's allocation, mapped into this process.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rucx_ucs::Result;

use super::mapping::{Children, MappedWord, Mapping};
use super::slot::{Generation, Slot};
use crate::types::Span;

/// A peer's allocation, mapped here. The mapping outlives revocation, and then shows no allocation's memory.
pub struct Attachment {
    memory: Mapping,
    /// Declared, and so dropped, after the mapping.
    hold: Hold,
}

/// Keeps the owner from giving an allocation's offsets to another.
pub(crate) struct Hold {
    slot: MappedWord,
    generation: Generation,
    children: Children,
}

impl Hold {
    /// `None` unless word `index` of `table` is the slot of a live allocation of that generation.
    pub fn take(table: &Arc<Mapping>, index: usize, generation: Generation) -> Option<Hold> {
        let (slot, children) = (MappedWord::new(table, index)?, Children::so_far());
        Slot(slot.get()).hold(generation).then(|| Hold { slot, generation, children })
    }

    /// Maps the allocation, which lies at `offset` of the table's segment.
    pub fn attach(self, offset: u64, len: usize) -> Result<Attachment> {
        Ok(Attachment { memory: self.slot.mapping().further(offset, len)?, hold: self })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Parent and child both have the mapping, and neither knows when the other is done with it.
        if !self.children.have_grown() {
            Slot(self.slot.get()).let_go(self.generation);
        }
    }
}

impl Attachment {
    /// The memory, unless its owner has freed it. Ask before each access, and again after it, behind an acquire
    /// fence: only if the answer is the same did the access reach the allocation.
    #[inline(always)]
    pub fn span(&self) -> Option<Span> {
        if Slot(self.hold.slot.get()).is_live(self.hold.generation) {
            return Some(self.memory.span());
        }
        self.free_late_pages();
        None
    }

    /// The memory as words, unless its owner has freed it.
    pub(crate) fn words(&self) -> Option<&[AtomicU64]> {
        self.span().map(|_| self.memory.words())
    }

    /// An access that comes after the owner has freed the pages makes new ones, of which the owner knows nothing.
    #[cold]
    #[inline(never)]
    fn free_late_pages(&self) {
        self.memory.discard();
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if !Slot(self.hold.slot.get()).is_live(self.hold.generation) {
            self.free_late_pages();
        }
    }
}
