//! Tables that a flood makes large. Their pages go back to the kernel when they are freed or outgrown, whereas the
//! program's allocator may keep them for ever.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::hash::RandomState;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator, Global};
use rustix::mm::{Advice, madvise};

/// Less is not worth a system call, and the allocator soon uses it again.
const LARGE: usize = 64 << 10;

pub(crate) type List<T> = allocator_api2::vec::Vec<T, Paged>;
pub(crate) type Map<K, V> = hashbrown::HashMap<K, V, RandomState, Paged>;

/// The program's allocator, less the pages of each large block that is freed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Paged;

// SAFETY: every block is `Global`'s.
unsafe impl Allocator for Paged {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        Global.allocate(layout)
    }

    /// The default would write the zeros, and so take the pages.
    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        Global.allocate_zeroed(layout)
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        let page = rustix::param::page_size();
        let skipped = start.align_offset(page);
        let whole = layout.size().saturating_sub(skipped) / page * page;
        // SAFETY: the caller gives up the block, and those pages lie within it.
        unsafe {
            if whole >= LARGE {
                let _ = madvise(start.add(skipped).as_ptr().cast(), whole, Advice::LinuxDontNeed);
            }
            Global.deallocate(start, layout);
        }
    }
}

pub(crate) fn no_memory<E>(_: E) -> rucx_ucs::Status {
    rucx_ucs::Status::NoMemory
}
