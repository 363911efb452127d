//! Where a one-sided operation goes.

use rucx_ucs::Result;

use super::driver::Inside;
use crate::raw::{Access, EndpointId, Outcome, RemoteAddress, RemoteKey, Started};

/// Somewhere in a peer's region.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub key: &'a RemoteKey,
    pub offset: usize,
}

impl Place<'_> {
    #[inline]
    pub fn address(&self) -> RemoteAddress {
        // No region reaches the last address, so an offset that overflows is refused like any other.
        RemoteAddress(self.key.address().0.saturating_add(self.offset as u64))
    }

    /// Starts an operation on `length` bytes here, and then a notice of it if the key asks for one.
    #[inline(always)]
    pub fn start(
        self,
        inside: &Inside<'_>,
        to: EndpointId,
        (length, access): (usize, Access),
        start: impl FnOnce(RemoteAddress) -> Result<Started>,
    ) -> Result<Started> {
        if !self.key.is_counted() {
            return start(self.address());
        }
        let started = start(self.address())?;
        if !matches!(started, Started::Done(Outcome { error: Some(_), .. })) {
            inside.start_detached(|user_data| {
                inside.raw.give_notice(to, self.address(), self.key, length, access, user_data)
            });
        }
        Ok(started)
    }
}
