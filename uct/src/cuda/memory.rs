//! Telling a GPU's memory from the host's, and allocating it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_uint, c_void};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::Result;

use super::context::Gpu;
use super::driver::{Attribute, Code, ContextHandle, Driver, Ordinal, PORTABLE};
use super::queue::Queue;
use super::{loader, ordering};
use crate::types::{MemoryType, Span};

const HOST_MEMORY: u64 = 1;
const DEVICE_MEMORY: u64 = 2;
/// Managed memory that any stream may use.
const ATTACH_GLOBAL: c_uint = 1;

/// Whether this process, or the one that it was forked from, has met a GPU's memory.
static HAS_MET_ANY: AtomicBool = AtomicBool::new(false);

/// Tells an allocation from all others that its process has made, at that address or any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BufferId(pub u64);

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

/// What the driver knows of an address. All is zero for one that it does not know.
struct Answers {
    kind: u64,
    is_managed: bool,
    is_synchronous: bool,
    context: ContextHandle,
    ordinal: Ordinal,
    buffer: BufferId,
    allocation: Span,
}

fn ask(driver: &Driver, address: *mut u8) -> Result<Answers, Code> {
    use Attribute as A;
    const ASKED: [A; 8] = [
        A::MEMORY_TYPE,
        A::IS_MANAGED,
        A::SYNC_MEMOPS,
        A::CONTEXT,
        A::DEVICE_ORDINAL,
        A::BUFFER_ID,
        A::RANGE_START,
        A::RANGE_SIZE,
    ];
    // The driver runs only on little-endian machines, where a narrower answer fills the low end of its word.
    let mut words = [0u64; ASKED.len()];
    let places = words.each_mut().map(|word| ptr::from_mut(word).cast::<c_void>());
    // SAFETY: no answer is wider than its word, and any address may be asked about.
    let code =
        unsafe { (driver.get_attributes)(ASKED.len() as c_uint, ASKED.as_ptr(), places.as_ptr(), address) };
    let [kind, is_managed, is_synchronous, context, ordinal, buffer, start, len] = words;
    if code != Code::SUCCESS {
        return Err(code);
    }
    Ok(Answers {
        kind,
        is_managed: is_managed != 0,
        is_synchronous: is_synchronous != 0,
        context: ContextHandle(context as usize),
        ordinal: Ordinal(ordinal as c_int),
        buffer: BufferId(buffer),
        allocation: Span::new(ptr::with_exposed_provenance_mut(start as usize), len as usize),
    })
}

/// Where `memory` is, unless it is the host's.
#[inline(always)]
pub fn locate(memory: Span) -> Result<Option<Located>> {
    if loader::may_be_loaded() { look_up(memory) } else { Ok(None) }
}

#[inline(never)]
fn look_up(memory: Span) -> Result<Option<Located>> {
    let Some(driver) = loader::loaded().filter(|_| !memory.is_empty()) else { return Ok(None) };
    let found = match ask(driver, memory.start()) {
        Ok(found) if found.is_managed || found.kind == DEVICE_MEMORY => found,
        // It answers nothing before `cuInit`, in a forked child or at exit, though the host's memory must still move.
        Err(code) if HAS_MET_ANY.load(Relaxed) && !is_readable(memory.start()) => {
            return driver.check("identify a GPU's memory", code).map(|()| None);
        }
        _ => return Ok(None),
    };
    if !HAS_MET_ANY.load(Relaxed) {
        HAS_MET_ANY.store(true, Relaxed);
    }
    // Memory from a pool, or mapped by hand, belongs to no context.
    let gpu = match found.context == ContextHandle::default() {
        true => Gpu::primary(driver, found.ordinal)?,
        false => Gpu::of(driver, found.context)?,
    };
    if !found.is_synchronous {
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
    ask(driver, address).ok().filter(|it| it.kind == HOST_MEMORY).map(|it| it.allocation)
}

/// Whether all of `memory` lies in one such range.
pub(super) fn is_pinned(driver: &Driver, memory: Span) -> bool {
    pinned_range(driver, memory.start()).is_some_and(|range| range.covers(memory))
}

impl Gpu {
    /// What would copy the host's `memory`: [`Gpu::at_hand`] or, in a thread with none, the context that pinned it.
    pub fn for_host(memory: Span) -> Option<Gpu> {
        Gpu::at_hand().or_else(|| {
            let driver = loader::seen()?;
            let pinned =
                ask(driver, memory.start()).ok().filter(|it| it.context != ContextHandle::default())?;
            Gpu::of(driver, pinned.context).ok()
        })
    }
}

/// Memory that was allocated, mapped or pinned in a context, which the application may destroy first.
///
/// The handle of a destroyed context must not reach the driver, even in a question. So the address is asked about.
pub(super) struct Held {
    gpu: Gpu,
    pub span: Span,
    identity: Option<(u64, ContextHandle, BufferId)>,
}

impl Held {
    pub fn new(gpu: Gpu, span: Span) -> Held {
        Held { gpu, span, identity: Held::identify(gpu, span) }
    }

    fn identify(gpu: Gpu, span: Span) -> Option<(u64, ContextHandle, BufferId)> {
        ask(gpu.driver, span.start()).ok().map(|it| (it.kind, it.context, it.buffer))
    }

    /// False once it has gone with its context.
    pub fn exists(&self) -> bool {
        self.gpu.is_ours() && Held::identify(self.gpu, self.span) == self.identity
    }

    /// Lets `free` have its address, unless it has gone with its context.
    pub fn release(&self, free: impl FnOnce(&Driver, *mut u8) -> Code) {
        if self.exists() {
            self.gpu.release(|driver| free(driver, self.span.start()));
        }
    }
}

/// Memory from the driver, freed on drop: device, managed, or the host's and pinned.
pub struct Memory {
    kind: MemoryType,
    held: Held,
}

impl Memory {
    /// `len` zero bytes, in the context that [`Gpu::start`] gives.
    pub fn new(kind: MemoryType, len: usize) -> Result<Memory> {
        let (gpu, mut start) = (Gpu::start()?, ptr::null_mut());
        if len == 0 {
            return Ok(Memory { kind, held: Held::new(gpu, Span::EMPTY) });
        }
        // SAFETY: each writes only the pointer.
        gpu.run(&format!("allocate {len} bytes of {kind} memory"), |driver| unsafe {
            match kind {
                MemoryType::CudaManaged => (driver.allocate_managed)(&mut start, len, ATTACH_GLOBAL),
                MemoryType::Cuda => (driver.allocate)(&mut start, len),
                MemoryType::Host => (driver.host_allocate)(&mut start, len, PORTABLE),
            }
        })?;
        let memory = Memory { kind, held: Held::new(gpu, Span::new(start, len)) };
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
        self.held.span
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if !self.span().is_empty() {
            // SAFETY: the allocation is ours.
            self.held.release(|driver, start| unsafe {
                if self.kind == MemoryType::Host { (driver.host_free)(start) } else { (driver.free)(start) }
            });
        }
    }
}
