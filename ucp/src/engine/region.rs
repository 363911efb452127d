//! Memory that peers may reach, and the table in which a target checks their requests.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::{RwLock, RwLockReadGuard};
use rucx_ucs::tsan::Checking;
use rucx_ucs::{Error, Result, Status, identity};
use rucx_uct::gpu::{self, Pinnable};
use rucx_uct::{Allocation, Domain, DomainFlags, Mapping, MemoryType, Placement, Span};
use rustix::mm::{Advice, madvise};
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::device::pin_region;
use super::gpu::{GpuPart, GpuRegion};
use super::key::{PackedKey, SEAL};
use super::memory::{Access, Bounds};

/// Names a region. It is random, so that it cannot be guessed and is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RegionId(#[serde(with = "postcard::fixint::le")] pub(crate) u64);

/// Memory that rucx allocated.
pub(crate) enum Backing {
    /// By this transport's domain, so that its peers can map it.
    Shared(&'static str, Box<dyn Allocation>),
    Private(Mapping),
    Gpu(gpu::Memory),
}

impl Backing {
    pub fn span(&self) -> Span {
        match self {
            Backing::Shared(_, allocation) => allocation.span(),
            Backing::Private(mapping) => mapping.span(),
            Backing::Gpu(memory) => memory.span(),
        }
    }
}

pub(crate) struct Entry {
    pub memory: Span,
    pub bounds: Bounds,
    /// Set if the processor cannot touch the memory.
    pub gpu: Option<Box<GpuRegion>>,
    _pinnable: Option<Pinnable>,
    /// Declared, and so dropped, last.
    pub backing: Option<Arc<Backing>>,
}

impl Entry {
    /// Lets `change` run atomics on the `len` bytes at `offset` of the memory that it is given.
    #[inline(always)]
    pub fn update<T>(&self, offset: usize, len: usize, change: impl FnOnce(Span) -> T) -> Result<T> {
        match &self.gpu {
            Some(gpu) => gpu.update(offset, len, change),
            None => Ok(change(self.memory)),
        }
    }
}

/// A context's regions. The memory of one stays valid for as long as the table is being read.
#[derive(Default)]
pub(crate) struct Regions(RwLock<BTreeMap<RegionId, Entry>>);

impl Regions {
    #[inline]
    pub fn read(&self) -> Table<'_> {
        Table { entries: self.0.read(), _checking: Checking::off() }
    }

    fn change<T>(&self, change: impl FnOnce(&mut BTreeMap<RegionId, Entry>) -> T) -> T {
        let _checking = Checking::off();
        change(&mut self.0.write())
    }
}

/// The table, while it is being read. What is done to the regions meanwhile is a peer's doing, like a device's, and
/// programs order it by means that ThreadSanitizer cannot see.
pub(crate) struct Table<'a> {
    entries: RwLockReadGuard<'a, BTreeMap<RegionId, Entry>>,
    _checking: Checking,
}

impl Deref for Table<'_> {
    type Target = BTreeMap<RegionId, Entry>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

#[cold]
pub(super) fn stale_key() -> Error {
    Status::InvalidParam.because("the remote key is stale, or belongs to another peer")
}

/// Memory that peers may reach. Dropping it revokes its keys, and frees it if rucx allocated it.
pub struct Region {
    context: Context,
    id: RegionId,
    memory: Span,
    memory_type: MemoryType,
    is_allocated: bool,
    packed_key: Vec<u8>,
    _pins: Vec<rucx_uct::registration::Region>,
}

impl Context {
    /// Lets peers reach the caller's memory, which may be a GPU's.
    ///
    /// # Safety
    /// `memory` must stay valid, and writable if `access` lets peers write, until the region is dropped.
    pub unsafe fn map(&self, memory: Span, access: Access) -> Result<Region> {
        self.add_region(memory, access, None)
    }

    /// Allocates zeroed memory, which peers on this host reach by loads and stores. With `fixed`, it is
    /// placed at that page boundary, where nothing may be mapped.
    pub fn allocate(&self, len: usize, fixed: Option<*mut u8>, access: Access) -> Result<Region> {
        self.allocate_at(len, fixed.map_or(Placement::ANYWHERE, Placement::at), access)
    }

    /// [`Context::allocate`], at the page of `hint` if there is room there, and otherwise anywhere.
    pub fn allocate_near(&self, hint: *mut u8, len: usize, access: Access) -> Result<Region> {
        self.allocate_at(len, Placement::near(hint), access)
    }

    /// [`Context::allocate`], replacing whatever is mapped at `place`.
    ///
    /// # Safety
    /// Nothing may still be using those pages.
    pub unsafe fn allocate_over(&self, place: Span, access: Access) -> Result<Region> {
        // SAFETY: the caller's promise.
        self.allocate_at(place.len(), unsafe { Placement::over(place.start()) }, access)
    }

    /// [`Context::allocate`], of any kind of memory. A GPU's comes from the calling thread's CUDA context or, if it
    /// has none, from the first device.
    pub fn allocate_on(&self, kind: MemoryType, len: usize, access: Access) -> Result<Region> {
        if kind == MemoryType::Host {
            return self.allocate(len, None, access);
        }
        let memory = gpu::Memory::new(kind, len)?;
        self.add_region(memory.span(), access, Some(Arc::new(Backing::Gpu(memory))))
    }

    /// The domain that allocates what peers can map.
    pub(super) fn sharing_domain(&self) -> Option<&Arc<Domain>> {
        let shares = DomainFlags::ALLOC | DomainFlags::RKEY_PTR;
        self.domains().iter().find(|domain| domain.query().is_ok_and(|attr| attr.flags.contains(shares)))
    }

    fn allocate_at(&self, len: usize, placement: Placement, access: Access) -> Result<Region> {
        if len == 0 {
            return self.add_region(Span::EMPTY, access, None);
        }
        let backing = match self.sharing_domain().map(|domain| (domain, domain.allocate(len, placement))) {
            Some((_, Err(error))) if error.status() == Status::ExceedsLimit => {
                rucx_ucs::info!("peers will reach a region of {len} bytes by messages: {error}");
                Backing::Private(Mapping::private(len, placement)?)
            }
            Some((domain, allocation)) => Backing::Shared(domain.component(), allocation?),
            None => Backing::Private(Mapping::private(len, placement)?),
        };
        self.add_region(backing.span(), access, Some(Arc::new(backing)))
    }

    fn add_region(&self, memory: Span, access: Access, backing: Option<Arc<Backing>>) -> Result<Region> {
        self.check_ours()?;
        if memory.address().0.checked_add(memory.len() as u64).is_none() {
            return Err(Status::InvalidParam.because("the region runs past the end of memory"));
        }
        let id = RegionId(identity::random()?);
        let located = gpu::locate(memory)?;
        let pinned = if located.is_none() { pin_region(self, memory, access)? } else { Default::default() };
        let (mut transports, atomics, mut gpu) = (pinned.keys, pinned.atomics, None);
        if let Some(located) = located {
            // SAFETY: the entry holds it, and is dropped before the region's memory may go.
            let (region, part) = unsafe { GpuRegion::new(self, located, memory, backing.is_some()) }?;
            let part = postcard::to_allocvec(&part).map_err(|_| Status::NoMemory)?;
            transports.push((GpuPart::NAME.into(), part));
            gpu = region.map(Box::new);
        }
        // A peer that mapped it would run atomics on its processor.
        if let Some(Backing::Shared(name, allocation)) = backing.as_deref().filter(|_| atomics.is_none()) {
            transports.push(((*name).to_owned(), allocation.packed_key()));
        }
        let (start, len) = (memory.address(), memory.len());
        let key = PackedKey {
            context: self.0.id,
            region: id,
            start: start.0,
            len: len as u64,
            access: access.bits(),
            transports,
            atomics,
            is_counted: false,
        };
        let (packed_key, is_allocated) = (SEAL.close(&key)?, backing.is_some());
        let _pinnable = (is_allocated && located.is_none()).then(|| self.pinnable(memory)).flatten();
        let entry = Entry { memory, bounds: Bounds { start, len, access }, gpu, _pinnable, backing };
        self.0.regions.change(|table| table.insert(id, entry));
        let memory_type = located.map_or(MemoryType::Host, |located| located.kind);
        Ok(Region {
            context: self.clone(),
            id,
            memory,
            memory_type,
            is_allocated,
            packed_key,
            _pins: pinned.pins,
        })
    }
}

impl Region {
    /// The memory.
    pub fn span(&self) -> Span {
        self.memory
    }

    /// What kind of memory it is.
    pub fn memory_type(&self) -> MemoryType {
        self.memory_type
    }

    /// Tells it from all other regions.
    pub fn id(&self) -> RegionId {
        self.id
    }

    /// Whether rucx allocated it.
    pub fn is_allocated(&self) -> bool {
        self.is_allocated
    }

    /// What a peer unpacks to reach it: at most 1024 bytes.
    pub fn packed_key(&self) -> Vec<u8> {
        self.packed_key.clone()
    }

    /// The same, but [`RemoteKey::is_counted`](super::key::RemoteKey::is_counted) holds for it.
    pub fn counted_key(&self) -> Result<Vec<u8>> {
        SEAL.close(&PackedKey { is_counted: true, ..SEAL.open(&self.packed_key)? })
    }

    /// Tells the kernel that `part` will be used soon.
    pub fn will_need(&self, part: Span) -> Result<()> {
        let bounds = Bounds { start: self.memory.address(), len: self.memory.len(), access: Access::all() };
        bounds.admit(part.address(), part.len(), Access::empty())?;
        if self.memory_type != MemoryType::Host {
            return Ok(());
        }
        let before = part.start().addr() % rustix::param::page_size();
        let page = part.start().wrapping_sub(before).cast();
        // SAFETY: this advice changes no byte.
        unsafe { madvise(page, before + part.len(), Advice::WillNeed) }
            .map_err(|error| Error::os("advise the kernel", error))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        if self.context.check_ours().is_ok() {
            drop(self.context.0.regions.change(|table| table.remove(&self.id)));
        }
    }
}
