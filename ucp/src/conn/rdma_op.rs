//! One piece of work for a device.

use std::time::Instant;

use rucx_uct::Target;

use super::ifaces::Lane;
use super::link::RdmaOpId;
use crate::collections::Slab;
use crate::memory::{DeviceWork, Pin};
use crate::types::{ConnId, EndpointId, ProtoId, RequestId};

pub(crate) struct RdmaOp {
    pub by: ProtoId,
    pub conn: ConnId,
    /// Set for a one-sided operation, which keeps its place in the connection's order.
    pub endpoint: Option<EndpointId>,
    pub lane: Lane,
    pub work: DeviceWork,
    pub at: Target,
    /// Whose buffer it uses. The default, if the device has its own copy.
    pub request: RequestId,
    /// Held by the last that uses it, since a rail's work ends in order.
    pub _pin: Option<Pin>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Queued,
    Posted,
    /// Its request was aborted then, and waits for it.
    Awaited(Instant),
    /// Its lane has been cancelled, so that it uses no memory any more.
    Cancelled,
}

#[derive(Default)]
pub(crate) struct RdmaOps {
    pub(super) all: Slab<RdmaOpId, (RdmaOp, Status)>,
    /// The connections with work that waits for room.
    pub(super) stalled: Vec<ConnId>,
}

impl RdmaOps {
    #[inline(always)]
    pub fn is_idle(&self) -> bool { self.all.is_empty() }
}
