//! A peer's region, and this process's mappings of it.
#![allow(unsafe_code)]

use std::cmp::Ordering;
use std::fmt;
use std::sync::atomic::{self, fence};
use std::sync::{Arc, OnceLock};

use rucx_ucs::sync::Mutex;
use rucx_ucs::{Result, Status};
use rucx_uct::gpu::{Export, Import, Pinnable};
use rucx_uct::{Attachment, Gate, MemoryType, RemoteAddress};

use super::domains::Memory;
use super::gpu_region::GpuPart;
use super::guests::Answer;
use super::table::Backing;
use crate::access::{Access, Bounds, Window, stale_key};
use crate::datatype::AnyBytes;
use crate::types::{ContextId, RegionId};
use crate::wire::{KEY, PackedKey};

/// Maps what a peer's domain allocated, given its part of a key.
type Attach<'a> = &'a dyn Fn(&[u8]) -> Result<Attachment>;

struct Key {
    bounds: Bounds,
    packed: PackedKey,
    gpu: Option<Box<GpuKey>>,
    /// Lets a GPU pin the mapping. Declared, and so dropped, before that.
    pinnable: OnceLock<Option<Pinnable>>,
    /// The owner's memory mapped here, or `None` if that was tried and failed.
    attachment: OnceLock<Option<Attachment>>,
    /// Keeps our own context's memory mapped once a pointer to it has been given out.
    own: OnceLock<Arc<Backing>>,
    answer: Mutex<Answer>,
}

/// The right to put, get and run atomics in a peer's region, until the peer unmaps it.
#[derive(Clone)]
pub struct RemoteKey(Arc<Key>);

impl RemoteKey {
    /// Reads a region's packed key. Damaged bytes are refused.
    pub fn unpack(bytes: &[u8]) -> Result<RemoteKey> {
        let packed: PackedKey = KEY.open(bytes)?;
        let access = Access::from_bits_truncate(packed.access);
        let bounds = Bounds { start: RemoteAddress(packed.start), len: packed.len as usize, access };
        let gpu = packed.part_for(GpuPart::NAME).map(GpuKey::unpack).transpose()?;
        let (pinnable, attachment, own, answer) = Default::default();
        Ok(RemoteKey(Arc::new(Key { bounds, packed, gpu, pinnable, attachment, own, answer })))
    }

    /// Where the region starts, in its owner's memory.
    #[inline]
    pub fn address(&self) -> RemoteAddress {
        self.0.bounds.start
    }

    /// The region's length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.bounds.len
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What kind of memory the region is.
    pub fn memory_type(&self) -> MemoryType {
        self.0.gpu.as_ref().map_or(MemoryType::Host, |gpu| gpu.part.kind)
    }

    /// Whether the region's owner wants notice of each operation through this key.
    #[inline]
    pub fn is_counted(&self) -> bool {
        self.0.packed.is_counted
    }

    #[inline(always)]
    pub(crate) fn bounds(&self) -> Bounds {
        self.0.bounds
    }

    pub(crate) fn region(&self) -> RegionId {
        self.0.packed.region
    }

    #[inline(always)]
    pub(crate) fn owner(&self) -> ContextId {
        self.0.packed.context
    }

    /// The label of the owner's device that runs every atomic, unless processors do.
    pub(crate) fn atomic_device(&self) -> Option<&str> {
        self.0.packed.atomics.as_deref()
    }

    /// The region's key on the owner's device with this label.
    pub(crate) fn device_key(&self, device: &str) -> Option<u32> {
        self.0.packed.part_for(device)?.first_chunk().copied().map(u32::from_le_bytes)
    }

    /// How many of the owner's devices are nearer to the region's GPU than this one.
    pub(crate) fn nearer_devices(&self, device: &str) -> Option<u8> {
        self.0.packed.part_for(device)?.get(size_of::<u32>()).copied()
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.0.gpu.is_some()
    }

    /// Whether we may copy the region by ourselves.
    pub(crate) fn answer(&self) -> Answer {
        let mut answer = self.0.answer.lock();
        if matches!(&*answer, Answer::Yes(permit) if !Gate::is_open(&permit.gate)) {
            *answer = Answer::Unknown;
        }
        answer.clone()
    }

    pub(crate) fn set_answer(&self, answer: Answer) {
        *self.0.answer.lock() = answer;
    }

    /// Whether the region is mapped here. The first call tries that, through the `transport` that `attach`es.
    pub(crate) fn map(&self, memory: &Memory, transport: &str, attach: Attach<'_>) -> bool {
        let map = || {
            let attached = attach(self.0.packed.part_for(transport)?);
            let attachment = attached
                .inspect_err(|error| rucx_ucs::info!("reaching a peer's region by messages: {error}"))
                .ok()?;
            let fits = attachment.span().is_none_or(|memory| memory.len() >= self.len());
            self.0.pinnable.get_or_init(|| memory.pinnable(attachment.span().filter(|_| fits)?));
            (fits && self.address().0.is_multiple_of(8)).then_some(attachment)
        };
        self.0.attachment.get_or_init(map).is_some()
    }

    /// The region, if it is mapped here and its owner has not unmapped it.
    #[inline(always)]
    pub(crate) fn window(&self) -> Option<Window<'_>> {
        let memory = self.0.attachment.get()?.as_ref()?.span()?;
        // SAFETY: the key keeps it mapped, and `map` has checked its length and alignment.
        Some(unsafe { Window::new(memory, self.0.bounds) })
    }

    /// Whether the region outlived the access that has just been made. Its owner may unmap it at any moment.
    #[inline(always)]
    pub(crate) fn is_still_mapped(&self) -> bool {
        fence(atomic::Ordering::Acquire);
        self.window().is_some()
    }

    /// Where an address lies in this process: in the mapping, or in the region itself if that is `ours`.
    pub(crate) fn pointer(&self, at: RemoteAddress, ours: Option<&Memory>) -> Result<*mut u8> {
        let offset = self.0.bounds.admit(at, 1, Access::all())?;
        let memory = match (ours, self.0.attachment.get().and_then(Option::as_ref)) {
            (Some(memory), _) => {
                let backing =
                    memory.regions.backing(self.region())?.filter(|it| it.span().len() >= self.len());
                backing.map(|backing| self.0.own.get_or_init(|| backing).span())
            }
            (None, attachment) => attachment.map(|it| it.span().ok_or_else(stale_key)).transpose()?,
        };
        let unmapped =
            || Status::Unreachable.because("only memory that rucx allocated on this host can be mapped");
        Ok(memory.ok_or_else(unmapped)?.skip(offset).start())
    }

    /// What maps the region, if it is device memory that can be. `attach` maps its gate.
    pub(crate) fn export(&self, attach: Attach<'_>) -> Result<Option<&Export>> {
        let shared = self
            .0
            .gpu
            .as_ref()
            .and_then(|key| Some((key, key.export.as_ref()?, &key.part.shared.as_ref()?.1)));
        let Some((key, export, gate_key)) = shared else { return Ok(None) };
        match key.gate.get_or_init(|| attach(gate_key).ok().filter(|_| Gate::works_here())) {
            Some(gate) => gate.span().ok_or_else(stale_key).map(|_| Some(export)),
            None => Ok(None),
        }
    }

    /// Lets `copy` use the `len` bytes at `at` of an import, while its owner cannot free them.
    pub(crate) fn within_gate(
        &self,
        import: &Import,
        at: RemoteAddress,
        len: usize,
        copy: impl FnOnce(AnyBytes<'_>) -> Result<()>,
    ) -> Result<()> {
        let gate = self.0.gpu.as_ref().and_then(|key| key.gate.get()?.as_ref()).ok_or_else(stale_key)?;
        let _inside = import.enter(gate)?.ok_or_else(stale_key)?;
        copy(imported(import, at, len)?)
    }

    /// Where an address lies in an import, which the key then keeps.
    pub(crate) fn gpu_pointer(&self, import: Import, at: RemoteAddress) -> Result<*mut u8> {
        let key = self.0.gpu.as_ref().ok_or_else(stale_key)?;
        Ok(key.lent.get_or_init(|| import).part(at, 1)?.start())
    }
}

/// The `len` bytes that a peer has at `at` of its device memory.
pub(crate) fn imported(import: &Import, at: RemoteAddress, len: usize) -> Result<AnyBytes<'_>> {
    // SAFETY: the import keeps them mapped, for reading and writing.
    import.part(at, len).map(|part| unsafe { AnyBytes::new(part) })
}

/// Keys are equal if they are for the same region.
impl Ord for RemoteKey {
    fn cmp(&self, other: &RemoteKey) -> Ordering {
        let (ours, theirs) = (&self.0.packed, &other.0.packed);
        (ours.context, ours.region).cmp(&(theirs.context, theirs.region))
    }
}

impl PartialOrd for RemoteKey {
    fn partial_cmp(&self, other: &RemoteKey) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for RemoteKey {
    fn eq(&self, other: &RemoteKey) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for RemoteKey {}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({} bytes at {:#x})", self.len(), self.address().0)
    }
}

/// A key's hold on a GPU's memory.
struct GpuKey {
    part: GpuPart,
    export: Option<Export>,
    /// The gate's page, or `None` if mapping it was tried and failed.
    gate: OnceLock<Option<Attachment>>,
    /// Keeps the memory mapped once a pointer to it has been given out.
    lent: OnceLock<Import>,
}

impl GpuKey {
    fn unpack(bytes: &[u8]) -> Result<Box<GpuKey>> {
        let part: GpuPart = postcard::from_bytes(bytes)
            .map_err(|_| Status::InvalidParam.because("the remote key names an unknown kind of memory"))?;
        let export = part.shared.as_ref().and_then(|(export, _)| Export::from_bytes(export));
        Ok(Box::new(GpuKey { part, export, gate: OnceLock::new(), lent: OnceLock::new() }))
    }
}

impl Drop for GpuKey {
    fn drop(&mut self) {
        // A mapping would keep the memory on the device after its region has gone.
        self.export.iter().filter(|_| self.part.is_allocated).for_each(Export::forget);
    }
}
