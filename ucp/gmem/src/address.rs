//! Global addresses, and which rank's memory each one names.

use std::ops::Add;
use std::{fmt, ptr};

use crate::Rank;
use crate::ids::SpaceId;

/// No process has memory at an address with this bit, so a global address is never taken for a private one.
const GLOBAL: usize = 1 << 62;
/// Room for the most ranks at the longest stride.
const RANGE: usize = 1 << 52;
const _: () = assert!(crate::limits::RANKS * crate::limits::STRIDE < RANGE);

/// Names the same byte in every rank. Adding a number of bytes gives a later one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GlobalAddress(pub u64);

impl GlobalAddress {
    /// The address as C has it. Only a host segment's may be dereferenced.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0 as usize)
    }
}

impl Add<usize> for GlobalAddress {
    type Output = GlobalAddress;

    #[inline]
    fn add(self, bytes: usize) -> GlobalAddress {
        GlobalAddress(self.0.saturating_add(bytes as u64))
    }
}

impl fmt::Debug for GlobalAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Which memory a rank contributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Memory {
    /// The host's.
    Host,
    /// A GPU's: in the calling thread's CUDA context or, if it has none, on the first device.
    Device,
}

impl Memory {
    pub(crate) const ALL: [Memory; 2] = [Memory::Host, Memory::Device];
}

/// `host` or `device`.
impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Memory::Host { "host" } else { "device" })
    }
}

/// Where a global address leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The rank that owns it.
    pub rank: Rank,
    /// In which of that rank's shares it lies.
    pub memory: Memory,
    /// How far into the share, in bytes.
    pub offset: usize,
}

/// The addresses of a pool or a segment. The arrays go by [`Memory`].
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub bases: [usize; 2],
    pub strides: [usize; 2],
    pub ranks: usize,
}

impl Layout {
    /// At addresses that depend only on the id, so that ranks agree without asking each other.
    pub fn unmapped(id: SpaceId, strides: [usize; 2], ranks: usize) -> Layout {
        let kind = usize::from(matches!(id, SpaceId::Segment(_)));
        let first = (kind * crate::limits::IDS + id.kind_and_number().1 as usize) * Memory::ALL.len();
        Layout { bases: Memory::ALL.map(|memory| GLOBAL + (first + memory as usize) * RANGE), strides, ranks }
    }

    pub fn address(&self, memory: Memory, Rank(rank): Rank) -> Option<GlobalAddress> {
        let (base, stride, rank) =
            (self.bases[memory as usize], self.strides[memory as usize], rank as usize);
        (stride > 0 && rank < self.ranks).then(|| GlobalAddress((base + rank * stride) as u64))
    }

    #[inline(always)]
    pub fn locate(&self, address: usize) -> Option<Location> {
        self.locate_in(Memory::Host, address).or_else(|| self.locate_in(Memory::Device, address))
    }

    #[inline(always)]
    pub fn locate_in(&self, memory: Memory, address: usize) -> Option<Location> {
        let (offset, stride) =
            (address.wrapping_sub(self.bases[memory as usize]), self.strides[memory as usize]);
        (offset < stride * self.ranks).then(|| Location {
            rank: Rank((offset / stride) as u32),
            memory,
            offset: offset % stride,
        })
    }
}

/// Whether a process can have `len` bytes of its own there.
#[inline(always)]
pub(crate) fn can_be_private(address: usize, len: usize) -> bool {
    address != 0 && address.saturating_add(len) <= GLOBAL
}
