//! A cache's policy, and what it reports.

use super::Extent;
use crate::{Error, Result, Status};

/// Whether the device may write the memory. Each class has its own entries, limits and counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// The device only reads.
    ReadOnly,
    /// The device may write too.
    ReadWrite,
}

impl Class {
    /// Both classes.
    pub const ALL: [Class; 2] = [Class::ReadOnly, Class::ReadWrite];
}

/// How a cache learns that memory has been unmapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unmaps {
    /// From the kernel. Where it refuses, the cache works as with `Unknown`.
    Watched,
    /// From the memory's owner, who calls [`Cache::invalidate`](super::Cache::invalidate) before each unmap. Lookups make no system call.
    Reported,
    /// It does not, so every lease has a pin of its own, which ends with it.
    Unknown,
}

/// A cache's policy. The limits count the entries of one [`Class`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// How unmaps are noticed.
    pub unmaps: Unmaps,
    /// Keep an entry pinned after its last release.
    pub lazy: bool,
    /// Refuse to hold more entries than this.
    pub hard_limit: Option<usize>,
    /// Above this many entries, shed stale ones. With `usize::MAX`, the hard limit stands in for it.
    pub soft_limit: usize,
    /// Keep at most this many stale entries.
    pub stale_limit: usize,
    /// Above this many pinned bytes, shed stale entries.
    pub byte_limit: usize,
}

impl Default for Config {
    /// It keeps up to half of the host's memory. Those pages are mapped anyway, since an unmap drops their entries.
    fn default() -> Config {
        let host = rustix::system::sysinfo();
        Config {
            unmaps: Unmaps::Watched,
            lazy: true,
            hard_limit: None,
            soft_limit: usize::MAX,
            stale_limit: usize::MAX,
            byte_limit: (host.totalram as usize / 2).saturating_mul(host.mem_unit as usize),
        }
    }
}

impl Config {
    /// Refuses limits that contradict each other.
    pub fn validate(&self) -> Result<()> {
        match self.hard_limit {
            Some(hard) if (hard.saturating_add(1)..usize::MAX).contains(&self.soft_limit) => {
                Err(Status::InvalidParam.because(format!(
                    "the registration cache's hard limit ({hard}) is below its soft limit ({})",
                    self.soft_limit
                )))
            }
            _ => Ok(()),
        }
    }
}

/// What a cache holds now, and what it has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Entries that are referenced, retired and private ones included.
    pub in_use: usize,
    /// Entries that are pinned though nothing references them.
    pub stale: usize,
    /// The size of all entries together.
    pub pinned_bytes: usize,
    /// Requests served without pinning.
    pub hits: u64,
    /// Requests served by a new pin.
    pub misses: u64,
    /// The misses whose memory could not be watched.
    pub uncached: u64,
    /// Entries retired in favour of a wider one.
    pub merges: u64,
    /// Stale entries unpinned to keep within a limit.
    pub evictions: u64,
    /// Entries dropped from the lookup because of an unmap, a fork or a call.
    pub invalidations: u64,
    /// Requests that the backend refused.
    pub refusals: u64,
}

impl std::ops::Add for Counters {
    type Output = Counters;

    fn add(self, other: Counters) -> Counters {
        Counters {
            in_use: self.in_use + other.in_use,
            stale: self.stale + other.stale,
            pinned_bytes: self.pinned_bytes + other.pinned_bytes,
            hits: self.hits + other.hits,
            misses: self.misses + other.misses,
            uncached: self.uncached + other.uncached,
            merges: self.merges + other.merges,
            evictions: self.evictions + other.evictions,
            invalidations: self.invalidations + other.invalidations,
            refusals: self.refusals + other.refusals,
        }
    }
}

/// Where an entry is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum EntryState {
    /// Referenced, and found by lookups.
    InUse,
    /// Referenced, but lookups find the wider entry that replaced it.
    Retired,
    /// Referenced, but unwatched or invalidated: no lookup finds it.
    Private,
    /// Not referenced, and found by lookups.
    Stale,
}

/// One entry, as [`Cache::entries`](super::Cache::entries) lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EntryInfo {
    /// The pinned pages.
    pub extent: Extent,
    /// Which set it is in.
    pub class: Class,
    /// Where it is in its life.
    pub state: EntryState,
    /// Its leases, and the retired entries that keep it alive.
    pub references: u32,
}

/// `0x7f0000..0x7f2000 rw in_use 1`
impl std::fmt::Display for EntryInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let class = if self.class == Class::ReadOnly { "ro" } else { "rw" };
        let state = match self.state {
            EntryState::InUse => "in_use",
            EntryState::Retired => "retired",
            EntryState::Private => "private",
            EntryState::Stale => "stale",
        };
        write!(f, "{} {class} {state} {}", self.extent, self.references)
    }
}

/// Why a cache gave no lease.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// The extent is empty, or passes the end of the address space.
    BadExtent,
    /// As many entries as the hard limit are in use.
    HardLimit(usize),
    /// The backend would not pin.
    Backend(Error),
    /// The cache belongs to the process that this one was forked from.
    Inherited,
}
