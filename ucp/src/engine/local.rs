//! This process's own memory, of any kind: recognising it, copying it and keeping it registered.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::gpu::{self, Pinnable};
use rucx_uct::registration::Region;
use rucx_uct::{GpuRole, MemoryType, Span};

use super::calls::Entered;
use super::context::Context;
use super::types::RequestId;

/// Keeps a buffer registered, so that no transfer has to register it or stage it. Drop it before the buffer.
pub struct Pinned {
    _for_gpus: Option<Pinnable>,
    _for_devices: Vec<Region>,
}

#[inline]
fn kind_of(memory: Span) -> MemoryType {
    gpu::locate(memory).ok().flatten().map_or(MemoryType::Host, |located| located.kind)
}

impl Context {
    /// What kind of memory `memory` starts in. It costs next to nothing in a program that has not loaded CUDA.
    #[inline]
    pub fn memory_type(&self, memory: Span) -> MemoryType {
        kind_of(memory)
    }

    /// Copies as much of `from` as fits, between any kinds of memory, and returns once it is all there.
    ///
    /// # Safety
    /// `to` must be writable and `from` readable. They may overlap only if both are the host's.
    #[inline]
    pub unsafe fn copy(&self, to: Span, from: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { gpu::copy(to, from) }
    }

    /// Lets rucx pin a mapping of its own for GPUs, once that has become worth it.
    pub(super) fn pinnable(&self, memory: Span) -> Option<Pinnable> {
        self.gpu_domain(GpuRole::Copying).map(|domain| Pinnable::new(domain, memory))
    }
}

impl Entered<'_> {
    /// What kind of memory a pending request's buffer starts in.
    pub fn memory_type_of(&self, request: RequestId) -> MemoryType {
        let first =
            self.look(|core| core.requests.get(request)?.buffer.staged()?.parts(0..1).next()).flatten();
        first.map_or(MemoryType::Host, |(_, memory)| kind_of(memory))
    }

    /// Registers the host's `memory` with this worker's RDMA devices, and with the GPUs once the program uses
    /// one. Whichever refuses will copy instead. A GPU's own memory needs nothing.
    ///
    /// CUDA pins whole pages, and refuses a copy of the program's own that runs from pinned pages into others.
    ///
    /// # Safety
    /// `memory` must stay mapped and writable until the result is dropped.
    pub unsafe fn pin(&self, memory: Span) -> Result<Pinned> {
        if memory.is_empty() || gpu::locate(memory)?.is_some() {
            return Ok(Pinned { _for_gpus: None, _for_devices: Vec::new() });
        }
        let (context, _for_devices) =
            self.act(|core| Ok((core.context.clone(), core.pin_everywhere(memory))))?;
        let _for_gpus = context.gpu_domain(GpuRole::Copying).map(|domain| Pinnable::eager(domain, memory));
        Ok(Pinned { _for_gpus, _for_devices })
    }
}
