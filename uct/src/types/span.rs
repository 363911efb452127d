//! Memory named by pointer and length: a user's buffer, or bytes that a peer may be writing.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicU64;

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
        self.offset_of(inner).is_some()
    }

    /// Where `inner` starts, if so.
    #[inline]
    pub(crate) fn offset_of(self, inner: Span) -> Option<usize> {
        let offset = inner.start.addr().wrapping_sub(self.start.addr());
        self.part(offset, inner.len).map(|_| offset)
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
                copy(self.start, source.start, len);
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

/// Past this, glibc uses the processor's string copy. On AMD's, that is up to twenty times slower to a place less than a
/// line further into its page than the source is. One buffer that starts a page and one from `malloc` lie just so.
const PIECE: usize = 2 << 10;

/// As [`ptr::copy`].
#[inline(never)]
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { if len <= PIECE { ptr::copy(from, to, len) } else { copy_long(to, from, len) } }
}

#[inline(never)]
unsafe fn copy_long(to: *mut u8, from: *const u8, len: usize) {
    let ahead = to.addr().wrapping_sub(from.addr());
    // SAFETY: the caller's promise. Pieces are taken from the front only if `to` does not lie within the source.
    unsafe {
        if !(1..64).contains(&(ahead % 4096)) || ahead < len {
            return ptr::copy(from, to, len);
        }
        (0..len).step_by(PIECE).for_each(|at| ptr::copy(from.add(at), to.add(at), PIECE.min(len - at)));
    }
}

impl Default for Span {
    fn default() -> Span {
        Span::EMPTY
    }
}

/// Memory that is readable for `'a`. It need not hold still, since a peer may be writing it, so it is not a slice.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Bytes<'a>(Span, PhantomData<&'a [u8]>);

/// Memory that is writable and readable for `'a`. Others may be using it too, so it is not a slice.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct BytesMut<'a>(Span, PhantomData<&'a [u8]>);

macro_rules! views {
    ($($name:ident: $access:literal),*) => {$(
        impl<'a> $name<'a> {
            /// No bytes.
            pub const EMPTY: $name<'a> = $name(Span::EMPTY, PhantomData);

            /// The bytes of `span`.
            ///
            /// # Safety
            #[doc = concat!("They must be ", $access, " for as long as the result, or a part of it, is used.")]
            #[inline(always)]
            pub const unsafe fn new(span: Span) -> $name<'a> {
                $name(span, PhantomData)
            }

            /// Where they lie.
            #[inline(always)]
            pub fn span(self) -> Span {
                self.0
            }

            /// The number of bytes.
            #[inline(always)]
            pub fn len(self) -> usize {
                self.0.len
            }

            /// Whether there are no bytes.
            #[inline(always)]
            pub fn is_empty(self) -> bool {
                self.0.is_empty()
            }

            /// At most the first `len` bytes.
            #[inline(always)]
            pub fn take(self, len: usize) -> $name<'a> {
                $name(self.0.take(len), PhantomData)
            }

            /// What follows the first `len` bytes, if anything.
            #[inline(always)]
            pub fn skip(self, len: usize) -> $name<'a> {
                $name(self.0.skip(len), PhantomData)
            }

            /// The first byte, as a peer names it.
            #[inline(always)]
            pub fn address(self) -> RemoteAddress {
                self.0.address()
            }

            /// The bytes in all of `parts`.
            #[inline(always)]
            pub fn total(parts: &[$name<'_>]) -> usize {
                Span::total($name::spans(parts))
            }

            #[inline(always)]
            pub(crate) fn spans<'b>(parts: &'b [$name<'_>]) -> &'b [Span] {
                // SAFETY: the type is transparent.
                unsafe { std::slice::from_raw_parts(parts.as_ptr().cast(), parts.len()) }
            }
        }
    )*};
}

views!(Bytes: "readable", BytesMut: "readable and writable");

impl<'a> Bytes<'a> {
    /// The bytes of a slice.
    #[inline(always)]
    pub fn of(bytes: &'a [u8]) -> Bytes<'a> {
        Bytes(Span::of(bytes), PhantomData)
    }
}

impl<'a> BytesMut<'a> {
    /// The bytes of a slice.
    #[inline(always)]
    pub fn of(bytes: &'a mut [u8]) -> BytesMut<'a> {
        BytesMut(Span::of_mut(bytes), PhantomData)
    }

    /// The bytes of words that are shared with a peer.
    #[inline(always)]
    pub(crate) fn of_words(words: &'a [AtomicU64]) -> BytesMut<'a> {
        BytesMut(Span::new(words.as_ptr().cast_mut().cast(), size_of_val(words)), PhantomData)
    }

    /// The same memory, for reading.
    #[inline(always)]
    pub fn bytes(self) -> Bytes<'a> {
        Bytes(self.0, PhantomData)
    }

    /// Copies as much of `source` as fits, and says how much that was.
    #[inline(always)]
    pub fn copy_from(self, source: Bytes<'_>) -> usize {
        // SAFETY: the two types say so.
        unsafe { self.0.copy_from(source.0) }
    }

    /// Fills `self` from `sources`, leaving out their first `skip` bytes, and says how much it copied.
    #[inline(always)]
    pub fn gather(self, sources: &[Bytes<'_>], skip: usize) -> usize {
        // SAFETY: the two types say so.
        unsafe { self.0.gather(Bytes::spans(sources), skip) }
    }
}

/// Appends as much of `parts` as `out` has spare capacity for, and says how much.
#[inline(always)]
pub(crate) fn append(out: &mut Vec<u8>, parts: &[Bytes<'_>]) -> usize {
    let spare = out.spare_capacity_mut();
    // SAFETY: the spare capacity is ours to write, and `gather` initialises the bytes that it counts.
    unsafe {
        let copied = BytesMut::new(Span::new(spare.as_mut_ptr().cast(), spare.len())).gather(parts, 0);
        out.set_len(out.len() + copied);
        copied
    }
}

/// Appends `words`, little-endian, and then `data`, if `out` has spare capacity for it all.
#[inline(always)]
pub(crate) fn append_whole(out: &mut Vec<u8>, words: [u64; 2], data: Bytes<'_>) -> bool {
    let (spare, front) = (out.spare_capacity_mut(), size_of_val(&words));
    if spare.len().checked_sub(front).is_none_or(|room| room < data.len()) {
        return false;
    }
    let start = spare.as_mut_ptr().cast::<u8>();
    // SAFETY: the spare capacity is ours to write, and long enough. Nothing reads it before the copies.
    unsafe {
        out.set_len(out.len() + front + data.len());
        start.cast::<[u64; 2]>().write_unaligned(words.map(u64::to_le));
        Span::new(start.add(front), data.len()).copy_from(data.0);
    }
    true
}

/// Copies from the memory of a peer that is this very process.
#[inline]
pub(crate) fn read_in_process(pieces: &[(BytesMut<'_>, RemoteAddress)]) {
    for (into, from) in pieces {
        // SAFETY: a peer is trusted for the addresses that it offers.
        unsafe { into.0.copy_from(Span::new(from.0 as *mut u8, into.len())) };
    }
}

/// Copies to the memory of a peer that is this very process.
#[inline]
pub(crate) fn write_in_process(pieces: &[(Bytes<'_>, RemoteAddress)]) {
    for (from, to) in pieces {
        // SAFETY: a peer is trusted for the addresses that it offers.
        unsafe { Span::new(to.0 as *mut u8, from.len()).copy_from(from.0) };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_copy_moves_the_same_bytes_wherever_its_ends_lie() {
        let bytes: Vec<u8> = (0..40_000u32).map(|at| (at % 251) as u8).collect();
        for len in [2048, 2049, 4096, 9001] {
            // With and without overlap, in both directions.
            for to in (0..=6).flat_map(|page| [0, 1, 16, 63, 64].map(|ahead| page * 4096 + ahead)) {
                let (mut copied, mut expected, from) = (bytes.clone(), bytes.clone(), 3 * 4096);
                let all = BytesMut::of(&mut copied);
                all.skip(to).copy_from(all.bytes().skip(from).take(len));
                expected.copy_within(from..from + len, to);
                assert!(copied == expected, "{len} bytes to {to}");
            }
        }
    }
}
