//! Regions of memory that something else owns, such as a tensor.
#![allow(unsafe_code)]

use std::fmt;

use rucx_ucs::{Result, Status};

use super::blocks::Extent;
use super::context::Context;
use crate::raw::{self, Access, MemoryType, RegionId, Span};

/// A [`Region`](crate::Region) of the host's or a GPU's memory that the program has allocated by other means, and goes
/// on reaching by those.
///
/// Dropping it revokes the key, and returns once no peer can touch the memory.
pub struct ForeignRegion {
    // Declared, and so dropped, before the owner.
    raw: raw::Region,
    _owner: Box<dyn Send + Sync>,
}

/// Memory that something else owns.
impl Context {
    /// Makes a region of the `len` bytes at `start`, in place. It finds out by itself whether they are a GPU's.
    ///
    /// `owner` is dropped once nothing can touch the memory, so pass what keeps that allocated: a tensor, or a guard
    /// that frees it. A list of [`Blocks`](crate::Blocks) keeps its regions, even after its request has been dropped.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use std::sync::atomic::{AtomicU8, Ordering};
    /// use rucx_ucp::{Access, Context, RemoteKey};
    ///
    /// let tensor: Arc<[AtomicU8]> = (0..64).map(AtomicU8::new).collect();
    /// let (context, start) = (Context::new()?, tensor.as_ptr().cast_mut().cast());
    /// // SAFETY: the clone keeps the bytes, and they are read only after the put has landed.
    /// let region = unsafe { context.register_foreign(start, tensor.len(), Access::all(), tensor.clone()) }?;
    ///
    /// let worker = context.worker()?;
    /// let endpoint = worker.connect(worker.address())?;
    /// endpoint.put_blocking(&RemoteKey::unpack(&region.packed_key())?, 3, &[42])?;
    /// endpoint.flush().wait()?;
    /// assert_eq!(tensor[3].load(Ordering::Acquire), 42);
    /// # Ok::<(), rucx_ucp::Error>(())
    /// ```
    ///
    /// # Safety
    /// For as long as the region exists:
    /// - The bytes must stay allocated and readable, and be of one kind of memory. They must be writable too, unless
    ///   `access` lacks [`Access::REMOTE_WRITE`] and no [`get_blocks`](crate::Endpoint::get_blocks) fills them.
    /// - rucx, a peer or a device may read them, and write any value to them, at any time that `access` or a running
    ///   transfer allows. The program must see to it that it holds no `&mut` to bytes that are being read, and no
    ///   reference at all, other than to atomics, to bytes that are being written.
    pub unsafe fn register_foreign(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<ForeignRegion> {
        if start.is_null() && len > 0 {
            return Err(Status::InvalidAddr.because(format!("a region of {len} bytes cannot start at null")));
        }
        // SAFETY: the caller's promise.
        let raw = unsafe { self.raw.map(Span::new(start, len), access) }?;
        Ok(ForeignRegion { raw, _owner: Box::new(owner) })
    }
}

impl ForeignRegion {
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

    /// What kind of memory it was found to be.
    pub fn memory_type(&self) -> MemoryType {
        self.raw.memory_type()
    }
}

impl Extent for ForeignRegion {
    fn extent(&self) -> Span {
        self.raw.span()
    }
}

impl fmt::Debug for ForeignRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (memory, kind) = (self.raw.span(), self.memory_type());
        write!(f, "ForeignRegion({} bytes of {kind} memory at {:p})", memory.len(), memory.start())
    }
}
