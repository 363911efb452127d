//! Why a registration call failed.

use std::fmt;

use rucx_ucs::rcache::{Extent, Refusal};
use rucx_ucs::{Error, Status};

use super::rights::{Access, Key, MAX_BUFFERS};

/// Why a registration call failed. It converts into the library's general [`Error`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RegistrationError {
    /// The list of buffers is empty.
    NoBuffers,
    /// The list has this many buffers, which is more than [`MAX_BUFFERS`].
    TooManyBuffers(usize),
    /// These flags were set, and none is defined.
    UnknownFlags(u64),
    /// The offset was this instead of 0.
    Offset(u64),
    /// The buffer's address is null.
    NullBuffer,
    /// No access right was asked for.
    NoAccess,
    /// These bits of the access rights mean nothing.
    UnknownAccess(u32),
    /// The buffer has no bytes.
    EmptyBuffer,
    /// The buffer passes the end of the address space.
    AddressOverflow,
    /// The requested key is not below the limit.
    KeyRejected {
        /// What was requested.
        key: Key,
        /// The least key that is refused.
        limit: Key,
    },
    /// An open region has the requested key.
    KeyInUse(Key),
    /// As many entries as the cache's hard limit are in use.
    HardLimit(usize),
    /// The device or the kernel would not pin the memory.
    Refused(Error),
    /// Only a region with a requested key can be refreshed.
    NotRefreshable,
    /// These bytes are not all within the region.
    OutOfBounds(Extent),
    /// The region was registered without these rights.
    Denied(Access),
    /// These bytes of a region with a requested key are not within one pinned piece.
    Unbacked(Extent),
    /// The settings contradict each other.
    BadSettings(Error),
    /// The settings cannot change after the first registration.
    Frozen,
    /// This many regions are still open.
    Busy(usize),
    /// The registry belongs to the process that this one was forked from.
    Inherited,
}

impl RegistrationError {
    /// The general status that this failure is a case of.
    pub fn status(&self) -> Status {
        use RegistrationError::*;
        match self {
            TooManyBuffers(_) => Status::Unsupported,
            AddressOverflow | Unbacked(_) => Status::InvalidAddr,
            KeyRejected { .. } | OutOfBounds(_) => Status::OutOfRange,
            KeyInUse(_) => Status::AlreadyExists,
            HardLimit(_) => Status::ExceedsLimit,
            Refused(error) => error.status(),
            Denied(_) => Status::Rejected,
            Frozen | Busy(_) => Status::Busy,
            _ => Status::InvalidParam,
        }
    }
}

impl fmt::Display for RegistrationError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use RegistrationError::*;
        match self {
            NoBuffers => write!(f, "the list of buffers is empty"),
            TooManyBuffers(count) => {
                write!(f, "{count} buffers were given, and a region takes {MAX_BUFFERS}")
            }
            UnknownFlags(flags) => write!(f, "unknown registration flags {flags:#x}"),
            Offset(offset) => write!(f, "a region's offset must be 0, not {offset}"),
            NullBuffer => write!(f, "the buffer's address is null"),
            NoAccess => write!(f, "a region needs at least one access right"),
            UnknownAccess(bits) => write!(f, "unknown access rights {bits:#x}"),
            EmptyBuffer => write!(f, "the buffer's length is 0"),
            AddressOverflow => write!(f, "the buffer passes the end of the address space"),
            KeyRejected { key, limit } => write!(f, "the requested key {key} is not below {limit}"),
            KeyInUse(key) => write!(f, "an open region already has the key {key}"),
            HardLimit(limit) => write!(f, "{limit} registrations are in use; raise UCX_RCACHE_HARD_LIMIT"),
            Refused(error) | BadSettings(error) => error.fmt(f),
            NotRefreshable => write!(f, "only a region with a requested key can be refreshed"),
            OutOfBounds(extent) => write!(f, "{extent} is not within the region"),
            Denied(access) => write!(f, "the region was registered without {access}"),
            Unbacked(extent) => write!(f, "{extent} is not pinned in one piece; refresh it"),
            Frozen => write!(f, "the settings cannot change after the first registration"),
            Busy(count) => write!(f, "{count} registrations are still in use"),
            Inherited => write!(f, "memory cannot be registered through a domain from before a fork"),
        }
    }
}

impl std::error::Error for RegistrationError {}

impl From<RegistrationError> for Error {
    fn from(error: RegistrationError) -> Error {
        error.status().because(error.to_string())
    }
}

impl From<Refusal> for RegistrationError {
    fn from(refusal: Refusal) -> RegistrationError {
        match refusal {
            Refusal::HardLimit(limit) => RegistrationError::HardLimit(limit),
            Refusal::Backend(error) => RegistrationError::Refused(error),
            Refusal::Inherited => RegistrationError::Inherited,
            _ => RegistrationError::AddressOverflow,
        }
    }
}
