//! Atomics on arrays.

use rucx_ucs::{Result, Status};
use rucx_uct::RemoteAddress;

use super::bounds::{Access, Bounds, misaligned};
use super::elements::{ArrayOp, Datatype};

/// An atomic on an array, less its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Array {
    /// What to do.
    pub op: ArrayOp,
    /// What to do it to.
    pub datatype: Datatype,
    /// The array's length in bytes.
    pub length: usize,
}

impl Array {
    /// The longest, in bytes: as much as a target holds for one answer.
    pub const MAX_LENGTH: usize = 128 << 10;

    pub(crate) fn check_length(self) -> Result<()> {
        let (length, size) = (self.length, self.datatype.size());
        if length > Array::MAX_LENGTH {
            let cause = format!("an atomic's array has {length} bytes; the limit is {}", Array::MAX_LENGTH);
            return Err(Status::ExceedsLimit.because(cause));
        }
        if !length.is_multiple_of(size) {
            return Err(
                Status::InvalidParam.because(format!("{length} bytes are not whole elements of {size}"))
            );
        }
        Ok(())
    }

    /// Its offset in the region, if a peer may run it at `at`.
    pub(crate) fn admit(self, bounds: Bounds, at: RemoteAddress) -> Result<usize> {
        self.check_length()?;
        if !at.0.is_multiple_of(self.datatype.size() as u64) {
            return Err(misaligned(at, self.datatype.size()));
        }
        bounds.admit(at, self.length, Access::all())
    }

    pub(crate) fn inputs_length(self) -> usize {
        self.length * self.op.inputs()
    }
}
