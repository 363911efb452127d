//! A context's memory domains, and the regions that it has on them.

use std::sync::Arc;

use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result, Status, identity};
use rucx_uct::gpu::{self, Pinnable};
use rucx_uct::{Domain, DomainFlags, Domains, GpuRole, Span, Unavailable};

use super::gpu_direct;
use super::handles::Handles;
use super::table::Regions;
use crate::tuning::AtomicMode;
use crate::types::{ContextId, IfaceId};

pub(crate) struct Memory {
    pub id: ContextId,
    pub regions: Regions,
    /// Of the regions that a device may register.
    pub(super) handles: Arc<Handles>,
    /// The device that runs the atomics on these regions, unless processors do.
    pub atomic_device: Option<IfaceId>,
    /// Brings the program's threads to close the idle mappings of GPU memory that only they may close.
    pub remind: fn(),
    pub(super) gpu_registrations: gpu::Registrations,
    domains: Domains,
    epoch: Epoch,
}

impl Memory {
    pub fn new(domains: Domains, atomics: AtomicMode, remind: fn()) -> Result<Memory> {
        let has_atomics =
            |domain: &Arc<Domain>| domain.iface_attr().transfers.is_some_and(|it| it.atomics.is_some());
        let atomic_device =
            domains.open.iter().position(has_atomics).filter(|_| atomics == AtomicMode::Device);
        let handles = Arc::<Handles>::default();
        for registry in domains.open.iter().filter_map(|domain| domain.registry()) {
            registry.add_holder(Arc::<Handles>::downgrade(&handles));
        }
        Ok(Memory {
            id: ContextId(identity::random()?),
            regions: Regions::default(),
            handles,
            atomic_device: atomic_device.map(|index| IfaceId(index as u8)),
            remind,
            gpu_registrations: Default::default(),
            domains,
            epoch: Epoch::now(),
        })
    }

    pub fn domains(&self) -> &[Arc<Domain>] {
        &self.domains.open
    }

    pub fn domain(&self, iface: IfaceId) -> &Domain {
        &self.domains.open[iface.index()]
    }

    pub fn ifaces(&self) -> impl Iterator<Item = IfaceId> + use<> {
        (0..self.domains.open.len() as u8).map(IfaceId)
    }

    /// The components that did not open, less those that would only have served GPUs.
    pub fn missing_transports(&self) -> impl Iterator<Item = &Unavailable> {
        let is_for_gpus =
            |name| rucx_uct::components().iter().any(|c| c.name() == name && c.gpu_role().is_some());
        self.domains.unavailable.iter().filter(move |missing| !is_for_gpus(missing.component))
    }

    pub fn gpu_domain(&self, role: GpuRole) -> Option<&Arc<Domain>> {
        self.domains().iter().find(|domain| domain.gpu_role() == Some(role))
    }

    /// Why no RDMA device reaches a GPU's memory, if none does.
    pub fn check_gpu_direct(&self) -> Result<()> {
        gpu_direct::check_any(
            self.domains().iter().map(Arc::as_ref).filter(|it| it.iface_attr().transfers.is_some()),
        )
    }

    /// The domain that allocates what peers can map.
    pub fn sharing_domain(&self) -> Option<&Arc<Domain>> {
        let shares = DomainFlags::ALLOC | DomainFlags::RKEY_PTR;
        self.domains().iter().find(|domain| domain.query().is_ok_and(|attr| attr.flags.contains(shares)))
    }

    /// Lets rucx pin a mapping of its own for GPUs, once that has become worth it.
    pub fn pinnable(&self, memory: Span) -> Option<Pinnable> {
        self.gpu_domain(GpuRole::Copying).map(|domain| Pinnable::new(domain, memory))
    }

    /// Names a transport in offers and keys; with the device, where a peer must know which of several it is.
    pub fn label(&self, iface: IfaceId) -> String {
        let domain = self.domain(iface);
        match domain.registry() {
            Some(_) => format!("{}/{}", domain.component(), domain.name()),
            None => domain.component().into(),
        }
    }

    pub fn check_ours(&self) -> Result<()> {
        if self.epoch.is_current() { Ok(()) } else { Err(inherited()) }
    }
}

#[cold]
pub(crate) fn inherited() -> Error {
    Status::NotConnected.because("this belongs to the parent process; make a new context after a fork")
}
