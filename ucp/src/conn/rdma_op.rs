//! One piece of work for a device.

use std::time::Instant;

use rucx_uct::Target;

use super::ifaces::Lane;
use super::link::RdmaOpId;
use crate::collections::Slab;
use crate::memory::DeviceWork;
use crate::types::{ConnId, EndpointId, ProtoId, RequestId};

/// Its protocol keeps its memory registered until it has ended.
#[derive(Clone, Copy)]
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
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Queued,
    Posted,
    /// Its request was aborted then, and waits for it.
    Awaited(Instant),
    /// Its lane has been cancelled, so that it uses no memory any more.
    Cancelled,
}

#[derive(Default)]
pub(crate) struct RdmaOps {
    pub(super) all: Slab<RdmaOpId, (RdmaOp, Progress)>,
    /// The connections with work that waits for room.
    pub(super) stalled: Vec<ConnId>,
}

impl RdmaOps {
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.all.is_empty()
    }
}
