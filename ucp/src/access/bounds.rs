//! The rules of one-sided access, which initiator and target both apply.

use bitflags::bitflags;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::RemoteAddress;

use super::atomic::{Atomic, AtomicOp};
use crate::types::{RegionId, RemoteData};

bitflags! {
    /// What peers may do to a region. Atomics need both rights.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Get from it.
        const REMOTE_READ = 1;
        /// Put into it.
        const REMOTE_WRITE = 2;
    }
}

/// A peer's one-sided operation on one of our regions, which has taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteAccess {
    /// The region.
    pub region: RegionId,
    /// Where in it the operation began, in bytes.
    pub offset: usize,
    /// How many bytes it covered.
    pub length: usize,
    /// Whether it read them, wrote them or, as an atomic, did both.
    pub access: Access,
    /// What the peer sent with a put.
    pub data: Option<RemoteData>,
}

/// A region's addresses, as its owner sees them, and its rights.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub start: RemoteAddress,
    pub len: usize,
    pub access: Access,
}

impl Bounds {
    /// The offset of the `len` bytes at `at`, if a peer may do that to them.
    #[inline(always)]
    pub fn admit(&self, at: RemoteAddress, len: usize, needs: Access) -> Result<usize> {
        let offset = at.0.wrapping_sub(self.start.0) as usize;
        if offset <= self.len && len <= self.len - offset && self.access.contains(needs) {
            return Ok(offset);
        }
        Err(self.refusal(at, len, needs))
    }

    #[inline(always)]
    pub fn admit_atomic(&self, at: RemoteAddress, atomic: Atomic) -> Result<()> {
        let len = atomic.width.bytes();
        if at.0 & (len as u64 - 1) != 0 {
            return Err(misaligned(at, len));
        }
        // Open MPI ends a request-based put by adding zero to the aligned word around its target, which may
        // straddle the region's edge. That only reads.
        let only_reads = atomic.op == AtomicOp::Add && atomic.operand == 0;
        if only_reads && self.access == Access::all() && (0..len).any(|byte| self.holds(at.offset(byte))) {
            return Ok(());
        }
        self.admit(at, len, Access::all()).map(drop)
    }

    #[inline(always)]
    pub fn holds(&self, at: RemoteAddress) -> bool {
        at.0.wrapping_sub(self.start.0) < self.len as u64
    }

    #[cold]
    fn refusal(&self, at: RemoteAddress, len: usize, needs: Access) -> Error {
        if !self.access.contains(needs) {
            let missing = if (needs - self.access).contains(Access::REMOTE_WRITE) { "write" } else { "read" };
            return Status::InvalidParam.because(format!("the region does not let peers {missing} it"));
        }
        let (at, start, size) = (at.0, self.start.0, self.len);
        Status::OutOfRange.because(format!("{len} bytes at {at:#x} lie outside the {size} at {start:#x}"))
    }
}

#[cold]
pub(crate) fn misaligned(at: RemoteAddress, len: usize) -> Error {
    Status::InvalidParam.because(format!("an atomic's address, {:#x}, is not a multiple of {len}", at.0))
}

#[cold]
pub(crate) fn stale_key() -> Error {
    Status::InvalidParam.because("the remote key is stale, or belongs to another peer")
}

/// What a notice tells a region's owner, apart from where.
#[derive(Clone, Copy)]
pub(crate) struct Notice {
    pub length: usize,
    pub access: Access,
    pub data: Option<RemoteData>,
}
