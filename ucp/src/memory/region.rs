//! Memory that peers may reach.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucs::cost::Cost;
use rucx_ucs::{Error, Result, Status, identity, memcheck};
use rucx_uct::registration::{self, Attributes};
use rucx_uct::{Domain, GpuRole, Mapping, MemoryType, Placement, Span, gpu};
use rustix::mm::{Advice, madvise};

use super::domains::Memory;
use super::gpu_region::{GpuPart, GpuRegion};
use super::table::{Backing, Entry};
use crate::access::{Access, Bounds};
use crate::datatype::{Memh, Tenure, extent, widest};
use crate::types::{IfaceId, RegionId};
use crate::wire::{KEY, PackedKey};

/// Memory that peers may reach. Dropping it revokes its keys, and frees it if rucx allocated it. That waits for a peer
/// which is in the middle of copying a chunk into it, unless that peer is stopped and the memory is the host's.
pub struct Region {
    context: Arc<Memory>,
    id: RegionId,
    memory: Span,
    memory_type: MemoryType,
    is_allocated: bool,
    packed_key: Vec<u8>,
    memh: Option<Memh>,
}

impl Region {
    pub(crate) fn allocate(
        context: &Arc<Memory>,
        len: usize,
        placement: Placement,
        access: Access,
    ) -> Result<Region> {
        if len == 0 {
            // SAFETY: there is no memory.
            return unsafe { Region::new(context, Span::EMPTY, access, None) };
        }
        let backing = match context.sharing_domain().map(|domain| (domain, domain.allocate(len, placement))) {
            Some((_, Err(error))) if error.status() == Status::ExceedsLimit => {
                rucx_ucs::info!("peers will reach a region of {len} bytes by messages: {error}");
                Backing::Private(Mapping::private(len, placement)?)
            }
            Some((domain, allocation)) => Backing::Shared(domain.component(), allocation?),
            None => Backing::Private(Mapping::private(len, placement)?),
        };
        Region::backed_by(context, backing, access)
    }

    /// # Safety
    /// `memory` must outlive the region, and allow what `access` does, unless it is the `backing`.
    pub(crate) unsafe fn new(
        context: &Arc<Memory>,
        memory: Span,
        access: Access,
        backing: Option<Arc<Backing>>,
    ) -> Result<Region> {
        context.check_ours()?;
        if memory.address().0.checked_add(memory.len() as u64).is_none() {
            return Err(Status::InvalidParam.because("the region runs past the end of memory"));
        }
        let id = RegionId(identity::random()?);
        let located = gpu::locate(memory)?;
        let pinned =
            if located.is_none() { pin_region(context, memory, access)? } else { Default::default() };
        let (mut transports, atomics, mut gpu) = (pinned.keys, pinned.atomics, None);
        if let Some(located) = located {
            let sharer = context.gpu_domain(GpuRole::Sharing).and(context.sharing_domain()).map(Arc::as_ref);
            // SAFETY: the entry holds it, and is dropped before the region's memory may go.
            let (mut region, part) = unsafe { GpuRegion::new(sharer, located, memory, backing.is_some()) }?;
            let keys = context.ifaces().filter_map(|iface| {
                let keys = region.as_mut()?.pin(&context.gpu_registrations, context.domain(iface), access)?;
                Some((keys, context.label(iface)))
            });
            transports.extend(
                keys.take(MAX_DEVICES).map(|(keys, label)| (label, keys.remote.to_le_bytes().into())),
            );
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
            context: context.id,
            region: id,
            start: start.0,
            len: len as u64,
            access: access.bits(),
            transports,
            atomics,
            is_counted: false,
        };
        let (packed_key, is_allocated) = (KEY.close(&key)?, backing.is_some());
        let _pinnable = (is_allocated && located.is_none()).then(|| context.pinnable(memory)).flatten();
        let bounds = Bounds { start, len, access };
        let entry = Entry { memory, bounds, gpu, guests: Default::default(), _pinnable, backing };
        context.regions.insert(id, entry);
        let memory_type = located.map_or(MemoryType::Host, |located| located.kind);
        let memh = (!pinned.pins.is_empty() || located.is_none() && context.domains().iter().any(registers))
            .then(|| Memh::new(memory, pinned.pins, is_allocated));
        if let Some(memh) = memh.as_ref().filter(|_| located.is_none() && context.domains().iter().any(pins))
        {
            let tenure = if is_allocated { Tenure::Assured } else { Tenure::Unknown };
            context.handles.insert(id, memory, memh.clone(), tenure);
        }
        Ok(Region { context: context.clone(), id, memory, memory_type, is_allocated, packed_key, memh })
    }

    pub(crate) fn backed_by(context: &Arc<Memory>, backing: Backing, access: Access) -> Result<Region> {
        // SAFETY: the memory is the backing's.
        unsafe { Region::new(context, backing.span(), access, Some(Arc::new(backing))) }
    }

    /// What spares an operation on this memory its registration, unless no transport has any to spare.
    #[inline]
    pub fn memh(&self) -> Option<&Memh> {
        self.memh.as_ref()
    }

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
        self.memh.iter().for_each(Memh::note_key_out);
        self.packed_key.clone()
    }

    /// The same, but `RemoteKey::is_counted` holds for it.
    pub fn counted_key(&self) -> Result<Vec<u8>> {
        KEY.close(&PackedKey { is_counted: true, ..KEY.open(&self.packed_key())? })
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
            if let Some(memh) = &self.memh {
                self.context.handles.remove(self.id, self.memory);
                memh.close();
            }
            drop(self.context.regions.remove(self.id));
        }
    }
}

fn pins(domain: &Arc<Domain>) -> bool {
    domain.gpu_role().is_none() && domain.registry().is_some()
}

fn registers(domain: &Arc<Domain>) -> bool {
    pins(domain)
        || (domain.gpu_role().is_none() && domain.query().is_ok_and(|attr| attr.reg_cost != Cost::FREE))
}

/// A key has room for no more.
const MAX_DEVICES: usize = 12;

/// A region's registrations, and what they add to its key.
#[derive(Default)]
struct Pins {
    pins: Vec<(IfaceId, registration::Region)>,
    /// Each device's label and remote key.
    keys: Vec<(String, Vec<u8>)>,
    /// The label of the device that runs all its atomics, unless processors do.
    atomics: Option<String>,
}

/// Registers `memory` with every device that will have it. Peers on the others reach it by messages.
fn pin_region(context: &Memory, memory: Span, access: Access) -> Result<Pins> {
    let mut rights = registration::Access::empty();
    rights.set(registration::Access::REMOTE_READ, access.contains(Access::REMOTE_READ));
    rights.set(registration::Access::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE));
    let (mut pinned, buffers) = (Pins::default(), [extent(memory)]);
    if memory.is_empty() || rights.is_empty() {
        return Ok(pinned);
    }
    // Our own transfers use it too.
    let mut attributes = Attributes::new(&buffers, widest(rights));
    // A cached registration would let a stale key write to whatever has the memory next.
    attributes.unshared = true;
    let atomic_device = context.atomic_device.filter(|_| access == Access::all());
    let devices = context
        .domains()
        .iter()
        .enumerate()
        .filter(|(_, domain)| domain.gpu_role().is_none())
        .filter_map(|(index, domain)| Some((index, domain, domain.registry()?)));
    for (index, domain, registry) in devices.take(MAX_DEVICES) {
        let runs_atomics = atomic_device.is_some_and(|iface| iface.index() == index);
        match registry
            .register_with(&attributes)
            .and_then(|pin| Ok((pin.authorize(buffers[0], rights)?, pin)))
        {
            Ok((keys, pin)) => {
                pinned.pins.push((IfaceId(index as u8), pin));
                pinned.keys.push((context.label(IfaceId(index as u8)), keys.remote.to_le_bytes().into()));
                pinned.atomics = pinned.atomics.or(runs_atomics.then(|| context.label(IfaceId(index as u8))));
            }
            Err(error) if runs_atomics => {
                return Err(Status::because(error.status(), format!("UCX_ATOMIC_MODE=device: {error}")));
            }
            Err(error) => {
                rucx_ucs::debug!("peers on {} will reach a region by messages: {error}", domain.name())
            }
        }
    }
    // Nothing tells us when a device has applied a peer's put.
    if !pinned.pins.is_empty() && access.contains(Access::REMOTE_WRITE) {
        memcheck::mark_defined(memory.start(), memory.len());
    }
    Ok(pinned)
}
