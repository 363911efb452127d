//! Mapped memory, private or shared through sealed memfds.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Once};

use rucx_ucs::fork::Fd;
use rucx_ucs::rcache::Extent;
use rucx_ucs::{Error, Result, Status};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::types::Span;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// Keeps `remap_file_pages` from bringing the pages in.
const NONBLOCK: usize = libc::MAP_NONBLOCK as usize;

/// Where a new mapping goes.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    address: *mut c_void,
    flags: MapFlags,
}

impl Placement {
    /// Wherever there is room.
    pub const ANYWHERE: Placement = Placement { address: ptr::null_mut(), flags: MapFlags::empty() };

    /// At the page of `address` if there is room there, and otherwise anywhere.
    pub fn near(address: *mut u8) -> Placement {
        Placement { address: address.cast(), flags: MapFlags::empty() }
    }

    /// At `address`, which must be free.
    pub fn at(address: *mut u8) -> Placement {
        Placement { address: address.cast(), flags: MapFlags::FIXED_NOREPLACE }
    }

    /// At `address`, replacing what is there.
    ///
    /// # Safety
    /// Nothing may still be using the range that will be mapped.
    pub unsafe fn over(address: *mut u8) -> Placement {
        Placement { address: address.cast(), flags: MapFlags::FIXED }
    }
}

/// The longest file that this process may make without getting SIGXFSZ.
pub(crate) fn file_size_limit() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Makes `len` bytes of zeroed memory to share. Only the pages that are touched exist.
pub(crate) fn create_segment(name: &str, len: u64) -> Result<Fd> {
    if len > file_size_limit() {
        let cause = format!("a shared segment of {len} bytes exceeds RLIMIT_FSIZE; raise it (ulimit -f)");
        return Err(Status::ExceedsLimit.because(cause));
    }
    let made = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).and_then(|fd| {
        let fd = Fd::new(fd);
        fs::ftruncate(&fd, len)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(fd)
    });
    made.map_err(|error| Error::os("create a shared segment", error))
}

/// The length of a peer's segment, which it can then not cut from under us.
pub(crate) fn sealed_len(segment: impl AsFd) -> Result<u64> {
    match (fs::fcntl_get_seals(&segment), fs::fstat(&segment)) {
        (Ok(seals), Ok(stat)) if seals.contains(SealFlags::SHRINK) => Ok(stat.st_size as u64),
        _ => Err(Status::ShmemSegment.because("the peer's segment is not a sealed memfd")),
    }
}

/// Tells the kernel whether `pages` will be needed soon.
pub(crate) fn advise(pages: Extent, are_needed: bool) -> rustix::io::Result<()> {
    let hint = if are_needed { Advice::WillNeed } else { Advice::Normal };
    // SAFETY: neither hint changes what the pages hold, and the kernel checks that they are mapped.
    unsafe { mm::madvise(ptr::without_provenance_mut(pages.start), pages.len, hint) }
}

/// Makes a mapping read-only for this process, and for others that would write to it by cross-memory attach.
pub(crate) fn forbid_writes(mapping: Span) -> rustix::io::Result<()> {
    // SAFETY: no byte changes, and a later write of ours would end the process and corrupt nothing.
    unsafe { mm::mprotect(mapping.start().cast(), mapping.len(), MprotectFlags::READ) }
}

/// How many children this process has forked. Each has the mappings of its time, for as long as it likes.
#[derive(Clone, Copy)]
pub(crate) struct Children(u64);

/// Counted before and after each fork, so that a mapping made in the middle of one is not missed.
static FORK_STEPS: AtomicU64 = AtomicU64::new(0);

impl Children {
    pub fn so_far() -> Children {
        extern "C" fn count() {
            FORK_STEPS.fetch_add(1, SeqCst);
        }
        static HANDLERS: Once = Once::new();
        // SAFETY: the handler only touches an atomic.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(count), Some(count), Some(count));
        });
        Children(FORK_STEPS.load(SeqCst))
    }

    /// Whether a fork has taken place since, or is under way. That holds in the child too.
    pub fn have_grown(self) -> bool {
        let steps = FORK_STEPS.load(SeqCst);
        steps != self.0 || steps % 2 == 1
    }
}

/// Readable and writable memory, unmapped on drop.
#[derive(Debug)]
pub struct Mapping(Span);

impl Mapping {
    /// Zeroed memory of this process alone.
    pub fn private(len: usize, placement: Placement) -> Result<Mapping> {
        let flags = MapFlags::PRIVATE | placement.flags;
        // SAFETY: only `Placement::over` replaces a mapping, and its caller answers for that.
        let start = unsafe { mm::mmap_anonymous(placement.address, len, READ_WRITE, flags) };
        Mapping::made(start, len, placement)
    }

    /// `len` bytes of a segment, from a page boundary.
    pub(crate) fn shared(
        segment: impl AsFd,
        offset: u64,
        len: usize,
        placement: Placement,
    ) -> Result<Mapping> {
        if sealed_len(&segment)? < offset.saturating_add(len as u64) {
            return Err(Status::ShmemSegment.because("the shared segment is too short"));
        }
        let flags = MapFlags::SHARED | placement.flags;
        // SAFETY: as in `private`. The seal keeps every page of the range backed.
        let start = unsafe { mm::mmap(placement.address, len, READ_WRITE, flags, segment, offset) };
        Mapping::made(start, len, placement)
    }

    /// Maps `len` bytes that lie `offset` further on in the same segment, with no descriptor at hand.
    pub(crate) fn further(&self, offset: u64, len: usize) -> Result<Mapping> {
        // Mapping what lies between costs address space, and the kernel logs the first use of the other way.
        const NEAR: u64 = 256 << 20;
        // A copy of a locked mapping would bring in every page that it spans.
        self.unlock();
        if offset > NEAR {
            let (mapping, page) = (self.again(len)?, rustix::param::page_size());
            let (start, whole) = (mapping.0.start(), len.next_multiple_of(page));
            // SAFETY: this changes only which pages the new mapping shows.
            let failed = unsafe {
                libc::syscall(
                    libc::SYS_remap_file_pages,
                    start,
                    whole,
                    0usize,
                    offset / page as u64,
                    NONBLOCK,
                )
            };
            if failed == 0 {
                return Ok(mapping);
            }
        }
        let mut longer = self.again((offset as usize).saturating_add(len))?;
        let _front = Mapping(longer.0.take(offset as usize));
        longer.0 = longer.0.skip(offset as usize);
        Ok(longer)
    }

    /// A second mapping, of `len` bytes, from the same place in the segment.
    fn again(&self, len: usize) -> Result<Mapping> {
        // SAFETY: an old length of zero leaves `self` as it is.
        let start = unsafe { mm::mremap(self.0.start().cast(), 0, len, MremapFlags::MAYMOVE) };
        Mapping::made(start, len, Placement::ANYWHERE)
    }

    /// Frees the pages of a shared mapping, for every process. They read as zeros afterwards.
    pub(crate) fn discard(&self) {
        self.unlock();
        // SAFETY: the range is ours, and shared memory is only ever seen as bytes that may change.
        let _ = unsafe { mm::madvise(self.0.start().cast(), self.0.len(), Advice::LinuxRemove) };
    }

    /// Undoes what `mlockall` has done to it.
    fn unlock(&self) {
        // SAFETY: the range is ours, and no byte changes.
        let _ = unsafe { mm::munlock(self.0.start().cast(), self.0.len()) };
    }

    fn made(start: rustix::io::Result<*mut c_void>, len: usize, placement: Placement) -> Result<Mapping> {
        // Linux before 4.17, and qemu-user, take any address for a hint.
        let is_exact = placement.flags.contains(MapFlags::FIXED_NOREPLACE);
        match start.map(|start| Mapping(Span::new(start.cast(), len))) {
            Ok(mapping) if !is_exact || mapping.0.start() == placement.address.cast() => Ok(mapping),
            Ok(_) | Err(rustix::io::Errno::EXIST) => {
                Err(Status::AlreadyExists.because("the address asked for is already mapped"))
            }
            Err(error) => Err(Error::os(format_args!("map {len} bytes"), error)),
        }
    }

    /// The memory.
    #[inline(always)]
    pub fn span(&self) -> Span {
        self.0
    }

    /// The memory as words that another process may be changing.
    #[inline(always)]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`; any bits make a valid word.
        unsafe { std::slice::from_raw_parts(self.0.start().cast(), self.0.len() / 8) }
    }
}

/// One word of a mapping, which it keeps.
pub(crate) struct MappedWord {
    word: &'static AtomicU64,
    mapping: Arc<Mapping>,
}

impl MappedWord {
    pub fn new(mapping: &Arc<Mapping>, index: usize) -> Option<MappedWord> {
        // SAFETY: the reference is lent out only for as long as `self`, which keeps the mapping.
        let word = unsafe { &*ptr::from_ref(mapping.words().get(index)?) };
        Some(MappedWord { word, mapping: mapping.clone() })
    }

    #[inline(always)]
    pub fn get(&self) -> &AtomicU64 {
        self.word
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // Through the C library, so that ThreadSanitizer forgets who used these addresses.
            // SAFETY: the range is ours, and what borrowed from it is gone.
            unsafe { libc::munmap(self.0.start().cast(), self.0.len()) };
        }
    }
}
