//! Bytes that stay where they are, and whose allocation can fail.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use rucx_ucs::{Result, Status};
use rucx_uct::{Bytes, BytesMut, Mapping, Span};

pub(super) const ALIGN: usize = 16;
/// Set in the length of a block that is from a pool, not from the heap.
const POOLED: usize = 1 << (usize::BITS - 1);

/// Bytes that rucx allocated, aligned to 16.
pub struct HeapBuf {
    start: NonNull<u8>,
    len_and_kind: usize,
}

// SAFETY: a block owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for HeapBuf {}
// SAFETY: as above.
unsafe impl Sync for HeapBuf {}

impl HeapBuf {
    /// `len` zero bytes.
    pub fn new(len: usize) -> Result<HeapBuf> {
        HeapBuf::allocate(len, alloc::alloc_zeroed)
    }

    /// Room for a payload. It holds whatever the heap did, so it must be filled before it is read or handed on.
    #[inline(always)]
    pub(crate) fn unfilled(len: usize) -> Result<HeapBuf> {
        HeapBuf::allocate(len, alloc::alloc)
    }

    #[inline(always)]
    pub(crate) fn copy_of(bytes: Bytes<'_>) -> Result<HeapBuf> {
        let mut copy = HeapBuf::unfilled(bytes.len())?;
        copy.room().copy_from(bytes);
        Ok(copy)
    }

    /// `len` bytes of a slab, with a reference to that in the [`ALIGN`] bytes at `at`, just before them.
    ///
    /// # Safety
    /// `at` must be aligned, and the slab must have that room, which nothing else uses.
    pub(super) unsafe fn cut_from(slab: &Arc<Mapping>, at: usize, len: usize) -> Option<HeapBuf> {
        let room = slab.span().skip(at);
        let start = NonNull::new(room.skip(ALIGN).start())?;
        // SAFETY: the caller's promise.
        unsafe { room.start().cast::<Arc<Mapping>>().write(slab.clone()) };
        Some(HeapBuf { start, len_and_kind: len | POOLED })
    }

    #[inline(always)]
    fn allocate(len: usize, by: unsafe fn(Layout) -> *mut u8) -> Result<HeapBuf> {
        if len == 0 {
            return Ok(HeapBuf::default());
        }
        // For less than its alignment, the allocator takes a slower path.
        let layout = Layout::from_size_align(len.max(ALIGN), ALIGN).map_err(|_| Status::NoMemory)?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { by(layout) }).ok_or(Status::NoMemory)?;
        Ok(HeapBuf { start, len_and_kind: len })
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> Span {
        Span::new(self.start.as_ptr(), self.len_and_kind & !POOLED)
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> Bytes<'_> {
        // SAFETY: they are ours.
        unsafe { Bytes::new(self.span()) }
    }

    #[inline(always)]
    pub(crate) fn room(&mut self) -> BytesMut<'_> {
        // SAFETY: they are ours, and nothing else borrows them.
        unsafe { BytesMut::new(self.span()) }
    }
}

/// A few bytes in place, where a [`HeapBuf`] would cost more to allocate than they do to copy.
#[derive(Clone, Copy)]
pub(crate) struct InlineBytes<const N: usize> {
    bytes: [u8; N],
    len: u8,
}

impl<const N: usize> InlineBytes<N> {
    pub const NONE: InlineBytes<N> = InlineBytes { bytes: [0; N], len: 0 };

    /// Takes as many of `source` as fit.
    #[inline(always)]
    pub fn fill(&mut self, source: Bytes<'_>) {
        self.len = source.len().min(N) as u8;
        BytesMut::of(&mut self.bytes).copy_from(source);
    }

    #[inline(always)]
    pub fn bytes(&self) -> Bytes<'_> {
        Bytes::of(&self.bytes).take(self.len.into())
    }
}

impl Default for HeapBuf {
    #[inline(always)]
    fn default() -> HeapBuf {
        HeapBuf { start: NonNull::<u128>::dangling().cast(), len_and_kind: 0 }
    }
}

impl Deref for HeapBuf {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are ours, and written: see `unfilled`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.span().len()) }
    }
}

impl DerefMut for HeapBuf {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.span().len()) }
    }
}

impl AsRef<[u8]> for HeapBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for HeapBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HeapBuf({} bytes)", self.len())
    }
}

impl Drop for HeapBuf {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it is freed where it came from, and this is the layout that `allocate` made.
        unsafe {
            match self.len_and_kind {
                0 => {}
                POOLED.. => leave_slab(self.start),
                len => alloc::dealloc(
                    self.start.as_ptr(),
                    Layout::from_size_align_unchecked(len.max(ALIGN), ALIGN),
                ),
            }
        }
    }
}

/// # Safety
/// `start` must be that of a buffer from [`HeapBuf::cut_from`], which is not used again.
#[inline(never)]
unsafe fn leave_slab(start: NonNull<u8>) {
    // SAFETY: `cut_from` put it there.
    drop(unsafe { start.sub(ALIGN).cast::<Arc<Mapping>>().read() });
}
