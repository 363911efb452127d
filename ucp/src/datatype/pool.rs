//! Memory for a flood of messages, mapped apart from the program's heap so that it can go back to the kernel.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use rucx_ucs::Result;
use rucx_uct::{Mapping, Placement};

use super::heap_buf::{ALIGN, HeapBuf};

/// A slab's length is a multiple of this.
const SLAB: usize = 1 << 20;
/// A pool no larger than this keeps its slabs, so that steady traffic takes no page faults.
const KEPT: usize = 6 * SLAB;
/// How many of the oldest slabs are looked at for a free one.
const LOOKS: usize = 4;

/// Slabs that are cut into blocks from front to back. Each block holds a reference to its slab, just before its bytes.
#[derive(Default)]
pub(crate) struct Pool {
    /// The oldest first. The last is being cut.
    slabs: VecDeque<Arc<Mapping>>,
    cut: usize,
    mapped: usize,
    /// Whether the end of a flood was still in use when slabs were last unmapped.
    trim_again: bool,
    /// With less than this buffered, it is worth looking for slabs to unmap.
    low_water: usize,
}

fn is_free(slab: &Arc<Mapping>) -> bool {
    Arc::strong_count(slab) == 1
}

impl Pool {
    /// [`HeapBuf::unfilled`] for a worker that has `buffered` so many bytes. It is from the heap up to `on_heap`.
    #[inline(always)]
    pub fn unfilled(&mut self, len: usize, buffered: usize, on_heap: usize) -> Result<HeapBuf> {
        let pooled = if buffered > on_heap { self.cut(len, buffered) } else { None };
        pooled.map_or_else(|| HeapBuf::unfilled(len), Ok)
    }

    /// `None` if the heap has to serve.
    #[inline(never)]
    fn cut(&mut self, len: usize, buffered: usize) -> Option<HeapBuf> {
        let needed = len.checked_next_multiple_of(ALIGN)?.checked_add(ALIGN)?;
        if self.slabs.back().is_none_or(|slab| slab.span().len() - self.cut < needed) {
            self.renew(needed, buffered)?;
        }
        let at = self.cut;
        self.cut += needed;
        // SAFETY: no buffer has this part of the slab, which is aligned and long enough.
        unsafe { HeapBuf::cut_from(self.slabs.back()?, at, len) }
    }

    /// Makes a free slab of at least `needed` bytes the last.
    fn renew(&mut self, needed: usize, buffered: usize) -> Option<()> {
        for _ in 0..LOOKS.min(self.slabs.len()) {
            self.slabs.rotate_left(1);
            let slab = self.slabs.back()?;
            if is_free(slab) && slab.span().len() >= needed {
                // Another thread may have dropped its last block.
                fence(Ordering::Acquire);
                self.cut = 0;
                return Some(());
            }
            self.cut = slab.span().len();
        }
        // One message that is never received holds its whole slab, whereas the heap uses the room around it.
        if self.mapped > buffered + buffered / 4 + 2 * SLAB {
            return None;
        }
        let len = needed.checked_next_multiple_of(SLAB)?;
        self.slabs.try_reserve(1).ok()?;
        self.slabs.push_back(Arc::new(Mapping::private(len, Placement::ANYWHERE).ok()?));
        (self.cut, self.mapped, self.trim_again) = (0, self.mapped + len, false);
        self.low_water = if self.mapped > KEPT { self.mapped / 4 } else { 0 };
        Some(())
    }

    /// Trims it each time what is `buffered` has halved, since a program may receive a flood with no progress call.
    #[inline(always)]
    pub fn trim_below(&mut self, buffered: usize) {
        if buffered < self.low_water {
            self.low_water = buffered / 2;
            self.trim();
        }
    }

    /// Has it keep no free slab, however small it is: the tail of a flood may have filled it again.
    pub fn trim_fully(&mut self) {
        self.trim_again = true;
    }

    /// Unmaps the free slabs once most of a flood has been received, and then the rest as they come free.
    #[inline(never)]
    pub fn trim(&mut self) {
        let total = |slabs: &VecDeque<Arc<Mapping>>, counts: fn(&Arc<Mapping>) -> bool| {
            slabs.iter().filter(|slab| counts(slab)).map(|slab| slab.span().len()).sum::<usize>()
        };
        if self.trim_again || self.mapped > KEPT && total(&self.slabs, is_free) >= self.mapped / 4 * 3 {
            let loses_last = self.slabs.back().is_some_and(is_free);
            let last = self.slabs.back().map(Arc::as_ptr).filter(|_| !loses_last);
            self.slabs.retain(|slab| !is_free(slab));
            if let Some(slab) = self.slabs.back().filter(|slab| last != Some(Arc::as_ptr(slab))) {
                self.cut = slab.span().len();
            }
            (self.mapped, self.trim_again) = (total(&self.slabs, |_| true), !self.slabs.is_empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(pool: &mut Pool, byte: u8, len: usize, buffered: usize) -> Option<HeapBuf> {
        let block = pool.cut(len, buffered)?;
        // SAFETY: the block is that long.
        unsafe { block.span().start().write_bytes(byte, len) };
        Some(block)
    }

    #[test]
    fn blocks_keep_their_bytes_whatever_comes_and_goes_around_them() {
        let (mut pool, mut random, mut held) = (Pool::default(), fastrand::Rng::with_seed(1), Vec::new());
        for step in 0..3000 {
            if held.is_empty() || random.u8(..4) < if step / 500 % 2 == 0 { 3 } else { 1 } {
                let (byte, len) = (random.u8(..), 1 + random.usize(..=2 * SLAB) / random.usize(1..40));
                held.push((byte, len, filled(&mut pool, byte, len, 1 << 30).unwrap()));
            } else {
                let (byte, len, block) = held.swap_remove(random.usize(..held.len()));
                assert!(*block == *vec![byte; len]);
                pool.trim();
            }
        }
    }

    #[test]
    fn a_flood_is_unmapped_and_steady_traffic_is_not() {
        let mut pool = Pool::default();
        // A burst that starts within a slab spans one more.
        for (count, slabs) in [(3000, 3), (3000, 4), (3000, 4), (3000, 4), (20_000, 0)] {
            let mut blocks: Vec<_> =
                (0..count).map(|n| filled(&mut pool, 1, 1000, 1000 * n).unwrap()).collect();
            while blocks.pop().is_some() {
                pool.trim();
            }
            assert_eq!(pool.mapped, slabs * SLAB);
        }
    }

    #[test]
    fn a_few_messages_that_stay_do_not_hold_a_slab_each() {
        let (mut pool, mut staying) = (Pool::default(), Vec::new());
        for number in 0..100_000 {
            staying.extend(filled(&mut pool, 1, 1000, SLAB).filter(|_| number % 500 == 0));
        }
        assert!(pool.mapped <= 4 * SLAB);
    }
}
