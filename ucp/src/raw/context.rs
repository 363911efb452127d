//! A context, and the memory that it maps.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucs::Result;
use rucx_ucs::config::Config;
use rucx_uct::{Domain, GpuRole, MemoryType, Placement, Span, gpu};

use crate::access::Access;
use crate::context::Shared;
use crate::memory::{Backing, Region, RemoteKey};
use crate::types::Resource;
use crate::wire::{ADDRESS, Address, Container, KEY};
use crate::worker;

/// The transports and memory of one user of rucx. Clones are the same context.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

impl Context {
    /// Opens the transports that `config` allows.
    pub fn new(config: Config, name: Option<&str>) -> Result<Context> {
        Shared::new(config, name, worker::remind_of_idle_mappings).map(Context)
    }

    /// Its name in logs and in the mounted tree.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Its memory domains.
    pub fn domains(&self) -> &[Arc<Domain>] {
        self.0.memory.domains()
    }

    /// Each of its transports on each of its devices.
    pub fn resources(&self) -> Vec<Resource> {
        let of = |(index, domain): (usize, &Arc<Domain>)| {
            let transport = domain.component();
            let resource = move |device| Resource { transport: transport.to_owned(), device, domain: index };
            domain.devices().into_iter().map(resource)
        };
        self.domains().iter().enumerate().flat_map(of).collect()
    }

    /// The kinds of memory that its operations take.
    pub fn memory_types(&self) -> &'static [MemoryType] {
        if self.0.memory.gpu_domain(GpuRole::Copying).is_some() {
            MemoryType::ALL
        } else {
            &[MemoryType::Host]
        }
    }

    /// Lets peers reach the caller's memory, which may be a GPU's.
    ///
    /// # Safety
    /// `memory` must stay valid, and writable if `access` lets peers write, until the region is dropped.
    pub unsafe fn map(&self, memory: Span, access: Access) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe { Region::new(&self.0.memory, memory, access, None) }
    }

    /// Allocates zeroed memory, which peers on this host reach by loads and stores. With `fixed`, it is
    /// placed at that page boundary, where nothing may be mapped.
    pub fn allocate(&self, len: usize, fixed: Option<*mut u8>, access: Access) -> Result<Region> {
        Region::allocate(&self.0.memory, len, fixed.map_or(Placement::ANYWHERE, Placement::at), access)
    }

    /// [`Context::allocate`], at the page of `hint` if there is room there, and otherwise anywhere.
    pub fn allocate_near(&self, hint: *mut u8, len: usize, access: Access) -> Result<Region> {
        Region::allocate(&self.0.memory, len, Placement::near(hint), access)
    }

    /// [`Context::allocate`], replacing whatever is mapped at `place`.
    ///
    /// # Safety
    /// Nothing may still be using those pages.
    pub unsafe fn allocate_over(&self, place: Span, access: Access) -> Result<Region> {
        // SAFETY: the caller's promise.
        Region::allocate(&self.0.memory, place.len(), unsafe { Placement::over(place.start()) }, access)
    }

    /// [`Context::allocate`], of any kind of memory. A GPU's comes from the calling thread's CUDA context or, if it
    /// has none, from the first device.
    pub fn allocate_on(&self, kind: MemoryType, len: usize, access: Access) -> Result<Region> {
        if kind == MemoryType::Host {
            return self.allocate(len, None, access);
        }
        Region::backed_by(&self.0.memory, Backing::Gpu(gpu::Memory::new(kind, len)?), access)
    }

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
}

#[inline]
pub(super) fn kind_of(memory: Span) -> MemoryType {
    gpu::locate(memory).ok().flatten().map_or(MemoryType::Host, |located| located.kind)
}

/// [`Address::from_bytes`], with no length.
///
/// # Safety
/// `start` must point at a whole address, or at 10 bytes that do not begin one.
pub unsafe fn address_at(start: *const u8) -> Result<Address> {
    // SAFETY: the caller's promise.
    Address::from_bytes(unsafe { bytes_at(&ADDRESS, start) }?)
}

/// [`RemoteKey::unpack`], with no length.
///
/// # Safety
/// `start` must point at a whole packed key, or at 10 bytes that do not begin one.
pub unsafe fn key_at(start: *const u8) -> Result<RemoteKey> {
    // SAFETY: the caller's promise.
    RemoteKey::unpack(unsafe { bytes_at(&KEY, start) }?)
}

unsafe fn bytes_at<'a>(kind: &Container, start: *const u8) -> Result<&'a [u8]> {
    // SAFETY: a head is readable, and if it is valid, as many bytes as it says.
    unsafe { Ok(std::slice::from_raw_parts(start, kind.length(&*start.cast())?)) }
}
