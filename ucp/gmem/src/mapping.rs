//! The mappings that ucp does not make: a segment's range of addresses, and a caller's file.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::ptr;

use rucx_ucp::raw::Span;
use rucx_ucs::{Error, Result, Status};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

/// Unmapped on drop.
pub(crate) struct Mapping(Span);

impl Mapping {
    /// Claims addresses and no memory, from a multiple of `alignment`: near `hint` if there is room, or anywhere.
    pub fn reserve(hint: Option<usize>, len: usize, alignment: usize) -> Result<Mapping> {
        let whole = Mapping::claim(hint.unwrap_or(0), len + alignment, MapFlags::empty())?;
        let start = whole.0.start().addr();
        Ok(whole.split_at(start.next_multiple_of(alignment) - start).1.split_at(len).0)
    }

    /// Claims exactly these addresses, if they are free.
    pub fn reserve_at(start: usize, len: usize) -> Option<Mapping> {
        // An old kernel takes the address as a hint.
        Mapping::claim(start, len, MapFlags::FIXED_NOREPLACE)
            .ok()
            .filter(|made| made.0.start().addr() == start)
    }

    fn claim(wish: usize, len: usize, flags: MapFlags) -> Result<Mapping> {
        let flags = flags | MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: with neither caller's flags does it replace anything.
        let start =
            unsafe { mm::mmap_anonymous(ptr::without_provenance_mut(wish), len, ProtFlags::empty(), flags) }
                .map_err(|error| Error::os(format_args!("reserve {len} bytes of addresses"), error))?;
        // Programs make pointers into it from the segment's base.
        start.expose_provenance();
        Ok(Mapping(Span::new(start.cast(), len)))
    }

    pub fn file(file: impl AsFd, len: usize) -> Result<Mapping> {
        let failed = |error| Error::os("map the file for the host share", error);
        let size = rustix::fs::fstat(&file).map_err(failed)?.st_size;
        if (size as u64) < len as u64 {
            return Err(
                Status::InvalidParam.because(format!("the file has {size} bytes, and the host share {len}"))
            );
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: it replaces nothing.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }.map_err(failed)?;
        Ok(Mapping(Span::new(start.cast(), len)))
    }

    pub fn span(&self) -> Span {
        self.0
    }

    /// `offset` is a multiple of the page size.
    pub fn split_at(self, offset: usize) -> (Mapping, Mapping) {
        let whole = self.into_span();
        (Mapping(whole.take(offset)), Mapping(whole.skip(offset)))
    }

    /// Leaves the unmapping to somebody else.
    pub fn into_span(self) -> Span {
        std::mem::ManuallyDrop::new(self).0
    }

    /// Makes `place`, a part of this mapping, a second view of the pages at `shared`. It outlives the first.
    ///
    /// # Safety
    /// `shared` must be a shared mapping as long as `place`, and nothing may be using `place`.
    pub unsafe fn show(&self, place: Span, shared: Span) -> Result<()> {
        let (from, to) = (shared.start().cast(), place.start().cast());
        // SAFETY: an old length of zero leaves `shared` as it is, and the caller gives up `place`.
        unsafe { mm::mremap_fixed(from, 0, place.len(), MremapFlags::MAYMOVE, to) }
            .map(drop)
            .map_err(|error| Error::os("map a rank's part of the segment", error))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: the range is ours, and what borrowed from it is gone.
            let _ = unsafe { mm::munmap(self.0.start().cast(), self.0.len()) };
        }
    }
}
