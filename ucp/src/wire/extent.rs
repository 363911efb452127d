//! What a get asks for.

use rucx_uct::RemoteAddress;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Some bytes of a region.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Extent {
    at: u64,
    length: u64,
}

impl Extent {
    /// The most in one message. So many still travel inline through shared memory.
    pub const MAX_COUNT: usize = 32;

    pub fn new(at: RemoteAddress, length: usize) -> Extent {
        Extent { at: at.0, length: length as u64 }
    }

    pub fn at(self) -> RemoteAddress {
        RemoteAddress(self.at)
    }

    pub fn length(self) -> usize {
        self.length as usize
    }
}
