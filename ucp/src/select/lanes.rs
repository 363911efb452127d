//! What the cost model knows of the lanes to one peer.

use std::sync::Arc;

use rucx_ucs::cost::{Cost, Seconds};
use rucx_uct::{GpuDistance, IfaceAttr, PciAddress, PciDistance, Reach};

use super::key::{GpuNumber, Registration};

/// A hit in the registration cache, most of which is asking the kernel whether an unmap is under way.
const HIT: Cost = Cost::fixed(Seconds::nanos(450.0));
/// What a protocol does about a control message, at its two ends.
const HANDLING: Seconds = Seconds::nanos(150.0);

#[derive(Clone, PartialEq)]
pub(crate) struct LaneModel {
    /// Such as `shm/memory`.
    pub name: String,
    pub attr: IfaceAttr,
    /// Its domain's, and whether that has a working cache.
    pub reg_cost: Cost,
    pub is_cached: bool,
    /// Its number among the connection's rails, if it is one.
    pub rail: Option<u8>,
    /// Its device's. All the devices that have any list the same GPUs.
    pub gpu_distances: Option<Arc<[GpuDistance]>>,
}

impl LaneModel {
    pub fn distance_from(&self, gpu: GpuNumber) -> PciDistance {
        let known = gpu.index().and_then(|index| self.gpu_distances.as_ref()?.get(index));
        known.map(|it| it.distance).unwrap_or_default()
    }

    /// Whether the way to that GPU slows its device down, so that staging may be quicker.
    pub fn is_far_from(&self, gpu: GpuNumber) -> bool {
        self.distance_from(gpu).bandwidth.is_some()
    }

    /// Its device's read or write of registered memory, which may be that GPU's.
    pub fn transferring(&self, gpu: GpuNumber) -> Option<Cost> {
        Some(self.distance_from(gpu).add_to(self.attr.transfers?.pinned.cost))
    }

    /// What one use of a buffer is expected to pay.
    pub fn registering(&self, registration: Registration) -> Cost {
        match registration {
            Registration::Given => Cost::FREE,
            _ if !self.is_cached || registration == Registration::Uncached => self.reg_cost,
            _ => self.looking_up(registration),
        }
    }

    /// The same, if there were a cache.
    pub fn looking_up(&self, registration: Registration) -> Cost {
        self.reg_cost * registration.miss_rate() + HIT
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct GpuModel {
    /// A copy between a GPU and pinned memory.
    pub staging: Cost,
    /// Copies through a mapping of the peer's memory, or why there are none.
    pub ipc: Result<LaneModel, String>,
    /// Why no RDMA device of ours reaches a GPU's memory, if none does.
    pub direct: Result<(), String>,
}

/// Peers with equal lanes share their tables.
#[derive(Clone, PartialEq)]
pub(crate) struct LaneSet {
    pub messages: LaneModel,
    /// Copies between the two processes, or why nothing does.
    pub copier: Result<LaneModel, String>,
    /// The devices that reach the peer's registered memory, if the first of them also carries the messages.
    pub rails: Vec<LaneModel>,
    /// Set if this host has a driver for GPUs.
    pub gpu: Option<GpuModel>,
    pub same_host: bool,
}

impl LaneSet {
    /// One control message.
    pub fn trip(&self) -> Cost {
        let attr = &self.messages.attr;
        Cost::fixed(attr.latency) + Cost::fixed(attr.overhead) + Cost::fixed(HANDLING)
    }

    pub fn ipc(&self) -> Result<&LaneModel, &str> {
        self.gpu.as_ref().ok_or("there is no CUDA driver")?.ipc.as_ref().map_err(String::as_str)
    }

    pub fn gpu_direct(&self) -> Result<(), &str> {
        self.gpu.as_ref().ok_or("there is no CUDA driver")?.direct.as_ref().map_err(String::as_str).copied()
    }

    /// The GPU at an `address`, which is asked for only if the rails know of any.
    pub fn gpu_at(&self, address: impl FnOnce() -> Option<PciAddress>) -> GpuNumber {
        let known = self.rails.iter().find_map(|rail| rail.gpu_distances.as_ref());
        let index = known.and_then(|all| address().and_then(|gpu| all.iter().position(|it| it.gpu == gpu)));
        index.map_or(GpuNumber::NONE, GpuNumber::of)
    }

    /// Whether long data can come both by direct copies and through shared memory.
    pub fn races(&self) -> bool {
        self.copier.is_ok() && self.rails.is_empty() && self.messages.attr.reach == Reach::Machine
    }

    /// Whether registering the host's memory costs anything on any of them.
    pub fn registers(&self) -> bool {
        [&self.messages]
            .into_iter()
            .chain(&self.copier)
            .chain(&self.rails)
            .any(|lane| lane.reg_cost != Cost::FREE)
    }
}
