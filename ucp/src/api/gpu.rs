//! A GPU's memory, as a buffer and as a region.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use rucx_ucs::{Result, Status};

use super::blocks::Extent;
use super::buffer::{Stable, StableMut, zeroed};
use super::context::Context;
use super::failed::Failed;
use crate::raw::{self, Access, MemoryType, RegionId, Span, gpu};

/// Memory from a GPU's driver, which any operation takes as it takes a `Vec<u8>`. In an `Arc`, several sends share it.
///
/// rucx copies on streams of its own. Wait for the kernels that write a buffer before sending it.
///
/// ```no_run
/// use rucx_ucp::{Context, GpuBuffer, MemoryType, Tag};
///
/// let worker = Context::new()?.worker()?;
/// let mut data = GpuBuffer::new(MemoryType::Cuda, 5)?;
/// data.write(0, b"hello")?;
///
/// let receive = worker.recv(Tag(1), GpuBuffer::new(MemoryType::Cuda, 5)?);
/// worker.connect(worker.address())?.send(Tag(1), data).wait()?;
/// assert_eq!(receive.wait()?.1.to_vec()?, b"hello");
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
pub struct GpuBuffer {
    span: Span,
    kind: MemoryType,
    owner: Arc<dyn Send + Sync>,
}

impl GpuBuffer {
    /// `len` zero bytes, in this thread's CUDA context or, if it has none, on the first device.
    /// [`MemoryType::Host`] gives pinned memory, which a GPU copies with no staging.
    pub fn new(kind: MemoryType, len: usize) -> Result<GpuBuffer> {
        let memory = gpu::Memory::new(kind, len)?;
        Ok(GpuBuffer { span: memory.span(), kind, owner: Arc::new(memory) })
    }

    /// Memory that the program has allocated, such as a tensor's. `owner` is dropped with the buffer.
    ///
    /// # Safety
    /// The `len` bytes at `start` must stay allocated, and otherwise unused, for as long as `owner` lives.
    pub unsafe fn from_raw(
        start: *mut u8,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<GpuBuffer> {
        let located = if gpu::is_loaded() { gpu::locate(Span::new(start, 1))? } else { None };
        let located =
            located.ok_or_else(|| Status::InvalidAddr.because(format!("{start:p} is not a GPU's memory")))?;
        Ok(GpuBuffer { span: Span::new(start, len), kind: located.kind, owner: Arc::new(owner) })
    }

    /// Gives up the bytes from `offset` on, as a buffer of their own. The memory is freed with its last part.
    pub fn split_off(&mut self, offset: usize) -> Result<GpuBuffer> {
        let front = self.part(0, offset)?;
        let back = std::mem::replace(&mut self.span, front).skip(offset);
        Ok(GpuBuffer { span: back, kind: self.kind, owner: self.owner.clone() })
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.span.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }

    /// What kind of memory it is.
    pub fn memory_type(&self) -> MemoryType {
        self.kind
    }

    /// Its address, for kernels.
    pub fn as_ptr(&self) -> *mut u8 {
        self.span.start()
    }

    /// Copies the bytes at `offset` out.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: the part is the buffer's, and the slice is borrowed.
        unsafe { gpu::copy(Span::of_mut(into), self.part(offset, into.len())?) }
    }

    /// Copies `from` in at `offset`.
    pub fn write(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        self.store(offset, from)
    }

    /// A copy of all of it.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut copy = zeroed(self.len())?;
        self.read(0, &mut copy).map(|()| copy)
    }

    fn store(&self, offset: usize, from: &[u8]) -> Result<()> {
        // SAFETY: the part is the buffer's, to which no reference exists, and the slice is borrowed.
        unsafe { gpu::copy(self.part(offset, from.len())?, Span::of(from)) }
    }

    fn part(&self, offset: usize, len: usize) -> Result<Span> {
        self.span.part(offset, len).ok_or_else(|| {
            Status::OutOfRange
                .because(format!("{len} bytes at offset {offset} leave a buffer of {}", self.len()))
        })
    }
}

// SAFETY: the memory stays for as long as its owner. The raw layer recognises it.
unsafe impl Stable for GpuBuffer {
    fn span(&self) -> Span {
        self.span
    }
}

// SAFETY: as above; and only a region, which owns its buffer, writes through a shared reference.
unsafe impl Stable for Arc<GpuBuffer> {
    fn span(&self) -> Span {
        self.span
    }
}

// SAFETY: as above.
unsafe impl StableMut for GpuBuffer {
    fn span_mut(&mut self) -> Span {
        self.span
    }
}

impl fmt::Debug for GpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of {} memory at {:p}", self.len(), self.kind, self.as_ptr())
    }
}

/// A [`Region`](crate::Region) of a GPU's memory.
///
/// Dropping it revokes the key, and returns once no peer can touch the memory.
pub struct GpuRegion {
    // Declared, and so dropped, before the memory.
    raw: raw::Region,
    buffer: GpuBuffer,
}

/// A GPU's memory.
impl Context {
    /// The kinds of memory that this host has a driver for.
    pub fn memory_types(&self) -> &'static [MemoryType] {
        self.raw.memory_types()
    }

    /// Makes a region of `buffer`, in place. [`GpuRegion::into_buffer`] gives it back.
    ///
    /// Pinned host memory is refused, since threads could race on it: [`Context::allocate`] makes host regions.
    pub fn register_gpu(&self, buffer: GpuBuffer, access: Access) -> Result<GpuRegion, Failed<GpuBuffer>> {
        if buffer.kind == MemoryType::Host {
            let error = Status::InvalidParam.because("the buffer is host memory: use Context::allocate");
            return Err(Failed::new(error, buffer));
        }
        // SAFETY: the region owns the buffer, and frees it after revoking the key.
        match unsafe { self.raw.map(buffer.span, access) } {
            Ok(raw) => Ok(GpuRegion { raw, buffer }),
            Err(error) => Err(Failed::new(error, buffer)),
        }
    }
}

impl GpuRegion {
    /// As [`Region::packed_key`](crate::Region::packed_key).
    pub fn packed_key(&self) -> Vec<u8> {
        self.raw.packed_key()
    }

    /// As [`Region::counted_key`](crate::Region::counted_key).
    pub fn counted_key(&self) -> Result<Vec<u8>> {
        self.raw.counted_key()
    }

    /// What a [`RemoteAccess`](crate::RemoteAccess) calls it.
    pub fn id(&self) -> RegionId {
        self.raw.id()
    }

    /// The memory. A peer's write that overlaps a read in time may be seen in part.
    pub fn buffer(&self) -> &GpuBuffer {
        &self.buffer
    }

    /// Copies `from` in at `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.buffer.store(offset, from)
    }

    /// Revokes the key and gives the buffer back.
    pub fn into_buffer(self) -> GpuBuffer {
        drop(self.raw);
        self.buffer
    }
}

impl Extent for GpuRegion {
    fn extent(&self) -> Span {
        self.buffer.span
    }
}

impl fmt::Debug for GpuRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GpuRegion").field(&self.buffer).finish()
    }
}
