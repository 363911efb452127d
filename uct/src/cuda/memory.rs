//! Telling a GPU's memory from the host's, and allocating it.
#![allow(unsafe_code)]

use std::ffi::{c_long, c_uint};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::Result;

use super::context::Gpu;
use super::driver::{BufferId, ContextHandle, DEVICE_MEMORY, Driver, IpcHandle, PORTABLE};
use super::queue::Queue;
use super::{loader, ordering, reservation};
use crate::types::{MemoryType, Span};

const HOST_MEMORY: u64 = 1;
/// Managed memory that any stream may use.
const ATTACH_GLOBAL: c_uint = 1;

/// Whether this process, or the one that it was forked from, has met a GPU's memory.
static HAS_MET_ANY: AtomicBool = AtomicBool::new(false);

/// Memory that a GPU's driver allocated.
#[derive(Clone, Copy)]
pub struct Located {
    /// Never [`MemoryType::Host`].
    pub kind: MemoryType,
    /// Where it was allocated.
    pub gpu: Gpu,
    /// All of the allocation, of which an application often hands out parts.
    pub(super) allocation: Span,
    pub(super) buffer: BufferId,
}

/// Where `memory` is, unless it is the host's.
#[inline(always)]
pub fn locate(memory: Span) -> Result<Option<Located>> {
    if loader::may_be_loaded() { look_up(memory) } else { Ok(None) }
}

#[inline(never)]
fn look_up(memory: Span) -> Result<Option<Located>> {
    let Some(driver) = loader::loaded().filter(|_| !memory.is_empty()) else { return Ok(None) };
    let found = match driver.ask(memory.start()) {
        Ok(found) if found.is_managed || found.kind == DEVICE_MEMORY => found,
        // `cuMemCreate` makes the host's memory too, and the program may let only a GPU reach that.
        Ok(found) if found.kind == HOST_MEMORY && !found.has_context() && !is_readable(memory.start()) => {
            found
        }
        // It answers nothing before `cuInit`, in a forked child or at exit, though the host's memory must still move.
        Err(code) if HAS_MET_ANY.load(Relaxed) && !is_readable(memory.start()) => {
            return driver.check("identify a GPU's memory", code).map(|()| None);
        }
        _ => return Ok(None),
    };
    if !HAS_MET_ANY.load(Relaxed) {
        HAS_MET_ANY.store(true, Relaxed);
    }
    let is_plain = found.is_synchronous && found.has_context();
    let borrower = if is_plain { None } else { reservation::user_of(memory.start().addr()) };
    let gpu = match borrower {
        Some(gpu) => gpu,
        None if found.kind == HOST_MEMORY && !found.has_context() => Gpu::start()?,
        // Memory from a pool, or mapped by hand, belongs to no context.
        None if !found.has_context() => Gpu::primary(driver, found.ordinal)?,
        None => Gpu::of(driver, found.context)?,
    };
    if !found.is_synchronous && borrower.is_none() {
        ordering::follow_copies(gpu, memory)?;
    }
    let kind = if found.is_managed { MemoryType::CudaManaged } else { MemoryType::Cuda };
    Ok(Some(Located { kind, gpu, allocation: found.allocation, buffer: found.buffer }))
}

/// Whether the processor can load from `address`. The kernel reads a signal mask before it refuses the command.
#[cold]
fn is_readable(address: *mut u8) -> bool {
    const NO_COMMAND: c_long = -1;
    let word = address.map_addr(|address| address & !7);
    // SAFETY: the call fails either way, and so changes nothing.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, NO_COMMAND, word, ptr::null_mut::<u64>(), size_of::<u64>())
    };
    std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// The range of the host's memory around `address` that the driver has pinned.
pub(super) fn pinned_range(driver: &Driver, address: *mut u8) -> Option<Span> {
    driver.ask(address).ok().filter(|it| it.kind == HOST_MEMORY).map(|it| it.allocation)
}

/// Whether all of `memory` lies in one such range.
pub(super) fn is_pinned(driver: &Driver, memory: Span) -> bool {
    pinned_range(driver, memory.start()).is_some_and(|range| range.covers(memory))
}

/// Memory that was allocated, mapped or pinned in a context, which the application may destroy first.
///
/// The handle of a destroyed context must not reach the driver, even in a question. So the address is asked about.
pub(super) struct Held {
    gpu: Gpu,
    pub span: Span,
    origin: Origin,
    identity: Option<(u64, ContextHandle, BufferId)>,
}

/// How memory came to be held, and so how it is let go of.
#[derive(Clone, Copy)]
enum Origin {
    Allocated(MemoryType),
    Mapped,
    Pinned,
}

impl Held {
    fn new(gpu: Gpu, span: Span, origin: Origin) -> Held {
        Held { gpu, span, origin, identity: Held::identify(gpu, span) }
    }

    /// Maps a peer's allocation, of which the peer says that it has `len` bytes.
    pub fn map(gpu: Gpu, handle: IpcHandle, len: usize) -> Result<Held> {
        const ENABLE_PEER_ACCESS: c_uint = 1;
        let mut start = ptr::null_mut();
        // SAFETY: the driver checks the handle, and writes only the pointer.
        gpu.run("map a peer's GPU memory", |driver| unsafe {
            (driver.ipc_open)(&mut start, handle, ENABLE_PEER_ACCESS)
        })?;
        Ok(Held::new(gpu, Span::new(start, len), Origin::Mapped))
    }

    /// Pins whole pages of the host's memory.
    pub fn pin(gpu: Gpu, pages: Span) -> Result<Held> {
        // SAFETY: the driver checks that the pages are mapped, and changes no byte.
        gpu.run("pin memory for a GPU", |driver| unsafe {
            (driver.host_register)(pages.start(), pages.len(), PORTABLE)
        })?;
        Ok(Held::new(gpu, pages, Origin::Pinned))
    }

    fn identify(gpu: Gpu, span: Span) -> Option<(u64, ContextHandle, BufferId)> {
        gpu.driver.ask(span.start()).ok().map(|it| (it.kind, it.context, it.buffer))
    }

    /// False once it has gone with its context.
    pub fn exists(&self) -> bool {
        self.gpu.is_ours() && Held::identify(self.gpu, self.span) == self.identity
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let start = self.span.start();
        if start.is_null() || !self.exists() {
            return;
        }
        // SAFETY: this is the address that was allocated, mapped or pinned, and it is ours.
        self.gpu.release(|driver| unsafe {
            match self.origin {
                Origin::Allocated(MemoryType::Host) => (driver.host_free)(start),
                Origin::Allocated(_) => (driver.free)(start),
                Origin::Mapped => (driver.ipc_close)(start),
                Origin::Pinned => (driver.host_unregister)(start),
            }
        });
    }
}

/// Memory from the driver, freed on drop: device, managed, or the host's and pinned.
pub struct Memory(Held);

impl Memory {
    /// `len` zero bytes, in the context that [`Gpu::start`] gives.
    pub fn new(kind: MemoryType, len: usize) -> Result<Memory> {
        let (gpu, mut start) = (Gpu::start()?, ptr::null_mut());
        if len == 0 {
            return Ok(Memory(Held::new(gpu, Span::EMPTY, Origin::Allocated(kind))));
        }
        // SAFETY: each writes only the pointer.
        gpu.run(&format!("allocate {len} bytes of {kind} memory"), |driver| unsafe {
            match kind {
                MemoryType::CudaManaged => (driver.allocate_managed)(&mut start, len, ATTACH_GLOBAL),
                MemoryType::Cuda => (driver.allocate)(&mut start, len),
                MemoryType::Host => (driver.host_allocate)(&mut start, len, PORTABLE),
            }
        })?;
        let memory = Memory(Held::new(gpu, Span::new(start, len), Origin::Allocated(kind)));
        let mut queue = Queue::take(gpu)?;
        // SAFETY: the memory is ours, and outlives the wait.
        unsafe {
            match kind {
                MemoryType::Host => start.write_bytes(0, len),
                _ => queue.clear(memory.span())?,
            }
        }
        queue.wait().map(|()| memory)
    }

    /// The memory.
    pub fn span(&self) -> Span {
        self.0.span
    }
}
