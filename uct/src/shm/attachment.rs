//! A peer's allocation, mapped into this process.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rucx_ucs::Result;

use super::slot::{Generation, Slot};
use crate::Span;
use crate::mapping::{Children, Mapping};

/// A peer's allocation, mapped here. The mapping outlives revocation, and then shows no allocation's memory.
pub struct Attachment {
    memory: Mapping,
    /// Declared, and so dropped, after the mapping.
    hold: Hold,
}

/// Keeps the owner from giving an allocation's offsets to another.
pub(super) struct Hold {
    slot: Slot<'static>,
    generation: Generation,
    table: Arc<Mapping>,
    children: Children,
}

impl Hold {
    /// `None` unless word `index` of `table` is the slot of a live allocation of that generation.
    pub fn take(table: &Arc<Mapping>, index: usize, generation: Generation) -> Option<Hold> {
        // SAFETY: the reference never leaves the hold, which keeps the table mapped.
        let slot = Slot(unsafe { &*std::ptr::from_ref::<AtomicU64>(table.words().get(index)?) });
        let children = Children::so_far();
        slot.hold(generation).then(|| Hold { slot, generation, table: table.clone(), children })
    }

    /// Maps the allocation, which lies at `offset` of the table's segment.
    pub fn attach(self, offset: u64, len: usize) -> Result<Attachment> {
        Ok(Attachment { memory: self.table.further(offset, len)?, hold: self })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Parent and child both have the mapping, and neither knows when the other is done with it.
        if !self.children.have_grown() {
            self.slot.let_go(self.generation);
        }
    }
}

impl Attachment {
    /// The memory, unless its owner has freed it. Ask before each access, and again after it, behind an acquire
    /// fence: only if the answer is the same did the access reach the allocation.
    #[inline(always)]
    pub fn span(&self) -> Option<Span> {
        if self.hold.slot.is_live(self.hold.generation) {
            return Some(self.memory.span());
        }
        self.free_late_pages();
        None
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
        if !self.hold.slot.is_live(self.hold.generation) {
            self.free_late_pages();
        }
    }
}
