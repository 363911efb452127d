//! What a caller asks of a registration.

use rucx_ucs::rcache::Extent;

use super::error::RegistrationError;
use super::rights::{Access, Key};

/// Everything that can be said about a registration.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attributes<'a> {
    /// The memory.
    pub buffers: &'a [Extent],
    /// What it may be used for.
    pub access: Access,
    /// The key to give the region, if the registry takes requested keys.
    pub requested_key: Key,
    /// Bypasses the cache, so that the keys are this region's alone and end with it.
    pub unshared: bool,
    /// Reserved, and must be 0: a peer addresses a region by its virtual addresses.
    pub offset: u64,
    /// Reserved, and must be 0.
    pub flags: u64,
}

impl<'a> Attributes<'a> {
    /// `buffers` with `access`, and a requested key of 0.
    pub fn new(buffers: &'a [Extent], access: Access) -> Attributes<'a> {
        Attributes { buffers, access, requested_key: Key(0), unshared: false, offset: 0, flags: 0 }
    }

    /// The same with another requested key.
    pub fn with_key(self, requested_key: Key) -> Attributes<'a> {
        Attributes { requested_key, ..self }
    }

    /// The buffer to register, or the first thing that is wrong.
    #[inline]
    pub(super) fn validate(&self) -> Result<Extent, RegistrationError> {
        use RegistrationError::*;
        let buffer = match self.buffers {
            [] => return Err(NoBuffers),
            [buffer] => *buffer,
            many => return Err(TooManyBuffers(many.len())),
        };
        match self.access.bits() & !Access::all().bits() {
            _ if self.flags != 0 => Err(UnknownFlags(self.flags)),
            _ if self.offset != 0 => Err(Offset(self.offset)),
            _ if buffer.start == 0 => Err(NullBuffer),
            _ if self.access.is_empty() => Err(NoAccess),
            unknown @ 1.. => Err(UnknownAccess(unknown)),
            _ if buffer.len == 0 => Err(EmptyBuffer),
            _ => Ok(buffer),
        }
    }
}
