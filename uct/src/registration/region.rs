//! A registered region: one caller's bounds and rights, over a pin that may be wider and shared.

use std::fmt;

use rucx_ucs::rcache::{Extent, Lease, Lookup, Revoked};
use rucx_ucs::{Error, Result};

use super::error::RegistrationError;
use super::pinner::CacheBackend;
use super::requested::Pieces;
use super::rights::{Access, Key};
use crate::sys::mapping::advise;
use crate::types::DeviceKeys;

/// Registered memory. Dropping it closes the registration.
pub struct Region {
    pub(super) extent: Extent,
    pub(super) access: Access,
    pub(super) backing: Backing,
}

pub(super) enum Backing {
    Leased(Lease<CacheBackend>),
    Requested(Box<Pieces>),
}

/// How part of a region is about to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// No special way.
    Normal,
    /// Soon: bring its pages in, and pin those that are not.
    WillNeed,
}

impl Region {
    /// The bytes that were registered.
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// What they may be used for.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The requested key, or else one made from the device's.
    pub fn key(&self) -> Key {
        match &self.backing {
            Backing::Leased(lease) => {
                Key(u64::from(lease.keys().remote) << 32 | u64::from(lease.keys().local))
            }
            Backing::Requested(pieces) => pieces.key(),
        }
    }

    /// The device's keys for using `part` with `access`, if this region's own bounds and rights allow that.
    #[inline]
    pub fn authorize(&self, part: Extent, access: Access) -> Result<DeviceKeys, RegistrationError> {
        self.check_bounds(part)?;
        if !self.access.contains(access) {
            return Err(RegistrationError::Denied(access - self.access));
        }
        match &self.backing {
            Backing::Leased(lease) => Ok(lease.keys()),
            Backing::Requested(pieces) => pieces.keys_of(part).ok_or(RegistrationError::Unbacked(part)),
        }
    }

    /// Whether [`Region::is_outdated`] would notice other pages behind it.
    pub fn is_watched(&self) -> bool {
        matches!(&self.backing, Backing::Leased(lease) if lease.lookup() != Lookup::Uncached)
    }

    /// Whether the cache has reason to think that other pages now lie behind it, as after an unmap.
    pub fn is_outdated(&self) -> bool {
        matches!(&self.backing, Backing::Leased(lease) if lease.is_outdated())
    }

    /// Pins the pages that are now behind each of `parts`. The key stays; the device's keys for those parts change.
    ///
    /// If any part fails, nothing changes.
    pub fn refresh(&self, parts: &[Extent]) -> Result<(), RegistrationError> {
        let Backing::Requested(pieces) = &self.backing else { return Err(RegistrationError::NotRefreshable) };
        if parts.is_empty() {
            return Err(RegistrationError::NoBuffers);
        }
        for part in parts {
            self.check_bounds(*part)?;
            if part.len == 0 {
                return Err(RegistrationError::EmptyBuffer);
            }
        }
        pieces.bind(parts)
    }

    /// Says how `part` is about to be used.
    pub fn advise(&self, part: Extent, advice: Advice) -> Result<(), RegistrationError> {
        self.check_bounds(part)?;
        let Some(pages) = part.pages().filter(|_| part.len > 0) else { return Ok(()) };
        advise(pages, advice == Advice::WillNeed).map_err(|error| {
            RegistrationError::Refused(Error::os(format_args!("advise on {part}"), error))
        })?;
        match &self.backing {
            Backing::Requested(pieces) if advice == Advice::WillNeed && pieces.keys_of(part).is_none() => {
                pieces.bind(&[part])
            }
            _ => Ok(()),
        }
    }

    /// Closes the region and makes the device refuse its keys, which a plain close leaves valid in the cache.
    pub fn invalidate(self) -> Invalidation {
        Invalidation(match self.backing {
            Backing::Leased(lease) => Some(lease.revoke()),
            Backing::Requested(_) => None,
        })
    }

    #[inline]
    fn check_bounds(&self, part: Extent) -> Result<(), RegistrationError> {
        if self.extent.covers(part) { Ok(()) } else { Err(RegistrationError::OutOfBounds(part)) }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({}, {}, key {})", self.extent, self.access, self.key())
    }
}

/// The outcome of [`Region::invalidate`].
pub struct Invalidation(Option<Revoked<CacheBackend>>);

impl Invalidation {
    /// Whether the keys are refused yet. They are once every region that shared them has been closed.
    pub fn is_complete(&self) -> bool {
        self.0.as_ref().is_none_or(Revoked::is_unpinned)
    }
}
