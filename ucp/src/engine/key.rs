//! What a peer needs to reach a region.
#![allow(unsafe_code)]

use std::cmp::Ordering;
use std::fmt;
use std::sync::{Arc, OnceLock};

use rucx_ucs::Result;
use rucx_uct::gpu::Pinnable;
use rucx_uct::{Attachment, MemoryType, RemoteAddress};
use serde::{Deserialize, Serialize};

use super::context::ContextId;
use super::gpu::{GpuKey, GpuPart};
use super::memory::{Access, Bounds};
use super::region::{Backing, RegionId};
use super::seal::Seal;

/// Open MPI's dynamic windows have no room for a longer one.
pub(super) const SEAL: Seal = Seal { magic: *b"rxRK", what: "the remote key", limit: 1024 };

/// Its numbers have a fixed width, since programs take a peer's key to be as long as their own.
#[derive(Serialize, Deserialize)]
pub(super) struct PackedKey {
    pub context: ContextId,
    pub region: RegionId,
    #[serde(with = "postcard::fixint::le")]
    pub start: u64,
    #[serde(with = "postcard::fixint::le")]
    pub len: u64,
    pub access: u8,
    /// What each transport that can reach the memory by itself needs for that, by the transport's name.
    pub transports: Vec<(String, Vec<u8>)>,
    /// The one of those that runs every atomic, unless processors do. The two must never mix.
    pub atomics: Option<String>,
    pub is_counted: bool,
}

impl PackedKey {
    fn part_for(&self, transport: &str) -> Option<&[u8]> {
        self.transports.iter().find(|(name, _)| name == transport).map(|(_, bytes)| &bytes[..])
    }
}

pub(super) struct Key {
    pub bounds: Bounds,
    pub packed: PackedKey,
    pub gpu: Option<Box<GpuKey>>,
    /// Lets a GPU pin the mapping. Declared, and so dropped, before that.
    pub pinnable: OnceLock<Option<Pinnable>>,
    /// The owner's memory mapped here, or `None` if that was tried and failed.
    pub attachment: OnceLock<Option<Attachment>>,
    /// Keeps our own context's memory mapped once a pointer to it has been given out.
    pub own: OnceLock<Arc<Backing>>,
}

/// The right to put, get and run atomics in a peer's region, until the peer unmaps it.
#[derive(Clone)]
pub struct RemoteKey(pub(super) Arc<Key>);

impl RemoteKey {
    /// Reads a region's packed key. Damaged bytes are refused.
    pub fn unpack(bytes: &[u8]) -> Result<RemoteKey> {
        let packed: PackedKey = SEAL.open(bytes)?;
        let access = Access::from_bits_truncate(packed.access);
        let bounds = Bounds { start: RemoteAddress(packed.start), len: packed.len as usize, access };
        let gpu = packed.part_for(GpuPart::NAME).map(GpuKey::unpack).transpose()?;
        let (pinnable, attachment, own) = Default::default();
        Ok(RemoteKey(Arc::new(Key { bounds, packed, gpu, pinnable, attachment, own })))
    }

    /// [`RemoteKey::unpack`], with no length.
    ///
    /// # Safety
    /// `start` must point at a whole packed key, or at 10 bytes that do not begin one.
    pub unsafe fn unpack_unsized(start: *const u8) -> Result<RemoteKey> {
        // SAFETY: the caller's promise.
        RemoteKey::unpack(unsafe { SEAL.bytes_at(start) }?)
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
        self.0.gpu.as_ref().map_or(MemoryType::Host, |gpu| gpu.kind())
    }

    /// Whether the region's owner wants notice of each operation through this key.
    #[inline]
    pub fn is_counted(&self) -> bool {
        self.0.packed.is_counted
    }

    /// The part of the key that is `transport`'s own.
    pub(super) fn part_for(&self, transport: &str) -> Option<&[u8]> {
        self.0.packed.part_for(transport)
    }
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
