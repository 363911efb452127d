//! Memory named by pointer and length: a user's buffer, or bytes that a peer may be writing.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::ptr;

/// A range of memory with no lifetime and no aliasing promise. Laid out like `struct iovec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is only an address; every access through it is `unsafe` and argues for itself.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Span = Span { start: ptr::null_mut(), len: 0 };

    /// `len` bytes from `start`.
    #[inline(always)]
    pub const fn new(start: *mut u8, len: usize) -> Span {
        Span { start, len }
    }

    /// The bytes of a slice, for reading.
    #[inline(always)]
    pub fn of(bytes: &[u8]) -> Span {
        Span::new(bytes.as_ptr().cast_mut(), bytes.len())
    }

    /// The bytes of a slice, for reading and writing.
    #[inline(always)]
    pub fn of_mut(bytes: &mut [u8]) -> Span {
        Span::new(bytes.as_mut_ptr(), bytes.len())
    }

    /// The first byte.
    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    /// The first byte, as a peer names it.
    #[inline(always)]
    pub fn address(self) -> RemoteAddress {
        RemoteAddress(self.start as u64)
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// At most the first `len` bytes.
    #[inline(always)]
    pub fn take(self, len: usize) -> Span {
        Span::new(self.start, self.len.min(len))
    }

    /// What follows the first `len` bytes, if anything.
    #[inline(always)]
    pub fn skip(self, len: usize) -> Span {
        let len = len.min(self.len);
        Span::new(self.start.wrapping_add(len), self.len - len)
    }

    /// Exactly `len` bytes at `offset`, if they lie inside.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Option<Span> {
        (offset <= self.len && len <= self.len - offset).then(|| self.skip(offset).take(len))
    }

    /// Whether all of `inner` lies inside.
    #[inline]
    pub fn covers(self, inner: Span) -> bool {
        self.part(inner.start.addr().wrapping_sub(self.start.addr()), inner.len).is_some()
    }

    /// The bytes in all of `spans`.
    #[inline(always)]
    pub fn total(spans: &[Span]) -> usize {
        spans.iter().fold(0, |sum, span| sum.saturating_add(span.len))
    }

    /// Copies as much of `source` as fits, and says how much that was.
    ///
    /// # Safety
    /// `self` must be writable and `source` readable.
    #[inline(always)]
    pub unsafe fn copy_from(self, source: Span) -> usize {
        let len = self.len.min(source.len);
        // SAFETY: both spans hold `len` bytes, and each arm stays within them.
        unsafe {
            // The commonest messages are a word or two, for which the call costs more than the copy.
            if (8..=16).contains(&len) {
                let head = source.start.cast::<u64>().read_unaligned();
                let tail = source.start.add(len - 8).cast::<u64>().read_unaligned();
                self.start.cast::<u64>().write_unaligned(head);
                self.start.add(len - 8).cast::<u64>().write_unaligned(tail);
            } else if len != 0 {
                ptr::copy(source.start, self.start, len);
            }
        }
        len
    }

    /// Fills `self` from `sources`, leaving out their first `skip` bytes, and says how much it copied.
    ///
    /// # Safety
    /// `self` must be writable and `sources` readable.
    #[inline(always)]
    pub unsafe fn gather(self, sources: &[Span], mut skip: usize) -> usize {
        let mut copied = 0;
        for source in sources {
            // SAFETY: these are parts of what the caller vouches for.
            copied += unsafe { self.skip(copied).copy_from(source.skip(skip)) };
            skip = skip.saturating_sub(source.len);
        }
        copied
    }
}

impl Default for Span {
    fn default() -> Span {
        Span::EMPTY
    }
}

/// A cache line that another core holds, and that this one is about to write.
#[derive(Clone, Copy, Debug)]
pub struct Line(NonZeroUsize);

impl Line {
    #[inline(always)]
    pub(crate) fn of<T>(place: &T) -> Line {
        Line(ptr::NonNull::from(place).addr())
    }

    #[inline(always)]
    pub(crate) fn at(start: Span) -> Line {
        Line(NonZeroUsize::new(start.start.addr()).unwrap_or(NonZeroUsize::MIN))
    }

    /// Starts its trip to this core, without waiting. That is harmless even once it is unmapped.
    #[inline(always)]
    pub fn summon(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes no memory and cannot fault.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) self.0.get(), options(nostack, preserves_flags, readonly));
        }
    }
}

/// An address in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RemoteAddress(pub u64);

impl RemoteAddress {
    /// The address `bytes` further on.
    #[inline(always)]
    pub fn offset(self, bytes: usize) -> RemoteAddress {
        RemoteAddress(self.0.wrapping_add(bytes as u64))
    }
}
