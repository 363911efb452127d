//! A packet, in the protocol layer's terms.
#![allow(unsafe_code)]

use rucx_uct::{Bytes, Packet};

use crate::types::ConnId;

/// Each part is read from the packet only when it is needed, so that none takes up a register until then.
#[derive(Clone, Copy)]
pub(super) struct Arrival<'a>(pub &'a Packet);

impl<'a> Arrival<'a> {
    #[inline(always)]
    pub fn conn(self) -> ConnId {
        ConnId(self.0.peer.0)
    }

    #[inline(always)]
    pub fn part(self) -> Bytes<'a> {
        // SAFETY: it stays readable until the next poll, or until its own lane is closed; and after that it is not
        // looked at, since its connection has failed.
        unsafe { Bytes::new(self.0.part) }
    }
}
