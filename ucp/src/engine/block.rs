//! Bytes that stay where they are, and whose allocation can fail.
#![allow(unsafe_code)]

mod pool;

use std::alloc::{self, Layout};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use rucx_ucs::{Result, Status};
use rucx_uct::Span;

pub(crate) use self::pool::Pool;
use super::Core;
use super::buffer::{Buffer, Bytes};

const ALIGN: usize = 16;
/// Set in the length of a block that is from a [`Pool`], not from the heap.
const POOLED: usize = 1 << (usize::BITS - 1);

/// Bytes that rucx allocated, aligned to 16.
pub struct Block {
    start: NonNull<u8>,
    len_and_kind: usize,
}

// SAFETY: a block owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// `len` zero bytes.
    pub fn new(len: usize) -> Result<Block> {
        Block::allocate(len, alloc::alloc_zeroed)
    }

    /// # Safety
    /// Every byte must be written, through [`Block::span`], before the block is read or leaves the engine.
    #[inline]
    pub(crate) unsafe fn unwritten(len: usize) -> Result<Block> {
        Block::allocate(len, alloc::alloc)
    }

    /// The bytes of `parts`, less the first `skip`.
    ///
    /// # Safety
    /// `parts` must be readable.
    #[inline]
    pub(crate) unsafe fn copy_of(parts: &[Span], skip: usize) -> Result<Block> {
        // SAFETY: `gather` writes all of it, from what the caller vouches for.
        unsafe {
            let block = Block::unwritten(Span::total(parts).saturating_sub(skip))?;
            block.span().gather(parts, skip);
            Ok(block)
        }
    }

    #[inline(always)]
    fn allocate(len: usize, by: unsafe fn(Layout) -> *mut u8) -> Result<Block> {
        if len == 0 {
            return Ok(Block::default());
        }
        // For less than its alignment, the allocator takes a slower path.
        let layout = Layout::from_size_align(len.max(ALIGN), ALIGN).map_err(|_| Status::NoMemory)?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { by(layout) }).ok_or(Status::NoMemory)?;
        Ok(Block { start, len_and_kind: len })
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> Span {
        Span::new(self.start.as_ptr(), self.len_and_kind & !POOLED)
    }

    /// The first `len` bytes that have been written to a sink.
    pub(super) fn copy_of_sink(sink: &Buffer, len: usize) -> Result<Block> {
        let block = Block::new(len)?;
        sink.settle()?;
        // SAFETY: the block is ours to write.
        unsafe { sink.copy_out(0, block.span()) }.map(|()| block)
    }
}

impl Core {
    /// Room for a payload of `len` bytes that must wait for the owner, of which `part` has come. The inbox fills it,
    /// unless that is all. It is from the heap until more than `on_heap` is buffered.
    #[inline(always)]
    pub(super) fn waiting_block(&mut self, len: usize, part: Bytes<'_>, on_heap: usize) -> Result<Block> {
        let (buffered, pool) = (self.budget.buffered, &mut self.unexpected.pool);
        // SAFETY: a payload is handed on only once all of it has landed, and `Bytes` are readable.
        unsafe {
            let pooled = if buffered > on_heap { pool.unwritten(len, buffered) } else { None };
            let block = pooled.map_or_else(|| Block::unwritten(len), Ok)?;
            if part.len() == len {
                block.span().copy_from(part.span());
            }
            Ok(block)
        }
    }
}

/// A few bytes in place, where a [`Block`] would cost more to allocate than they do to copy.
#[derive(Clone, Copy)]
pub(crate) struct Few<const N: usize> {
    bytes: [u8; N],
    len: u8,
}

impl<const N: usize> Few<N> {
    pub const NONE: Few<N> = Few { bytes: [0; N], len: 0 };

    /// Takes as many of `source` as fit.
    #[inline(always)]
    pub fn fill(&mut self, source: Bytes<'_>) {
        // SAFETY: the array is ours, and `Bytes` are readable.
        self.len = unsafe { Span::of_mut(&mut self.bytes).copy_from(source.span()) } as u8;
    }

    #[inline(always)]
    pub fn bytes(&self) -> Bytes<'_> {
        Bytes::of(&self.bytes).take(self.len.into())
    }
}

impl Default for Block {
    #[inline(always)]
    fn default() -> Block {
        Block { start: NonNull::<u128>::dangling().cast(), len_and_kind: 0 }
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are ours, and written: see `unwritten`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.span().len()) }
    }
}

impl DerefMut for Block {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.span().len()) }
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes)", self.len())
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it is freed where it came from, and this is the layout that `allocate` made.
        unsafe {
            match self.len_and_kind {
                0 => {}
                POOLED.. => pool::release(self.start),
                len => alloc::dealloc(
                    self.start.as_ptr(),
                    Layout::from_size_align_unchecked(len.max(ALIGN), ALIGN),
                ),
            }
        }
    }
}
