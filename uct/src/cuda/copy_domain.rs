//! The `cuda_copy` component. Opening it neither loads the driver nor starts CUDA.

use std::sync::{Arc, OnceLock};

use rucx_ucs::config::{AnySetting, Config, Setting};
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::tree::Dir;
use rucx_ucs::{Result, Status};

use super::context::Gpu;
use super::pinning::HostPinner;
use super::{copy, loader};
use crate::api::{
    Cma, Component, DomainAttr, DomainFlags, GpuRole, Iface, Map, MemoryDomain, MemoryTypes, Rma, Transport,
};
use crate::registration::{Policy, Registry, Unmaps, measure_cost};
use crate::sys::{Control, Registrar};
use crate::types::{Endpoint, IfaceAttr, Link, Offer, PeerToken, Reach, Role};

static BANDWIDTH: Setting<Bandwidth> = Setting::new(
    "CUDA_COPY_BW",
    "24000MBps",
    "The cost model's estimate of how fast a GPU copies to and from the host's pinned memory.",
);
static SETTINGS: [&dyn AnySetting; 1] = [&BANDWIDTH];

/// Starting a copy, and hearing that it has ended.
pub(super) const COPY_OVERHEAD: Seconds = Seconds::nanos(6000.0);
/// Stands until the first choice between pinning and staging.
const ESTIMATED_REG_COST: Cost = Cost::new(Seconds::nanos(100_000.0), Bandwidth::gigabytes(4.0));

pub(crate) struct CudaCopy;

impl Component for CudaCopy {
    fn name(&self) -> &'static str {
        "cuda_copy"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["cuda"]
    }

    fn is_essential(&self) -> bool {
        true
    }

    fn gpu_role(&self) -> Option<GpuRole> {
        Some(GpuRole::Copying)
    }

    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        &SETTINGS
    }

    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        loader::look()?;
        // An entry lasts for as long as its memory's owner holds it, and no longer: see `pinning`.
        let (registry, mut policy) = (Registry::new(Arc::new(HostPinner)), Policy::default());
        (policy.cache.unmaps, policy.cache.lazy) = (Unmaps::Reported, false);
        registry.set_policy(policy)?;
        let attr = IfaceAttr::new(Reach::Worker, Seconds(0.0), COPY_OVERHEAD, config.get(&BANDWIDTH));
        Ok(vec![Arc::new(CopyDomain { attr, registry, measured: OnceLock::new() })])
    }
}

struct CopyDomain {
    attr: IfaceAttr,
    registry: Registry,
    /// The outer error says that there is no GPU to use.
    measured: OnceLock<Result<Result<Cost>>>,
}

impl MemoryDomain for CopyDomain {
    fn name(&self) -> &str {
        "cuda_copy"
    }

    fn query(&self) -> Result<DomainAttr> {
        let reg_cost = match self.measured.get() {
            Some(Err(_)) => return Ok(DomainAttr::host()),
            Some(Ok(Ok(cost))) => *cost,
            _ => ESTIMATED_REG_COST,
        };
        let gpus = MemoryTypes::CUDA | MemoryTypes::CUDA_MANAGED;
        Ok(DomainAttr {
            flags: DomainFlags::ALLOC | DomainFlags::REG,
            max_alloc: u64::MAX,
            max_reg: u64::MAX,
            reg_mem_types: MemoryTypes::HOST,
            detect_mem_types: gpus,
            alloc_mem_types: gpus,
            access_mem_types: gpus | MemoryTypes::HOST,
            reg_cost,
            ..DomainAttr::host()
        })
    }

    fn devices(&self) -> Vec<String> {
        vec!["cuda".into()]
    }

    fn iface_attr(&self) -> IfaceAttr {
        self.attr
    }

    fn open_iface(self: Arc<Self>, _: Registrar) -> Result<Transport> {
        Ok(Transport::Helper(Box::new(CopyIface(self.attr))))
    }

    fn registry(&self) -> Option<&Registry> {
        Some(&self.registry)
    }

    fn calibrate(&self) {
        self.measured.get_or_init(|| Gpu::start().map(|_| measure_cost(&HostPinner)));
    }

    fn describe(&self, dir: &mut Dir) {
        let source = match self.measured.get() {
            None => "estimated".into(),
            Some(Ok(Ok(_))) => "measured".into(),
            Some(Err(error) | Ok(Err(error))) => format!("estimated: {error}"),
        };
        dir.file("reg_cost_source", source);
        dir.dir("copies", copy::describe);
    }
}

/// It reaches no peer: its copies stay within the process.
struct CopyIface(IfaceAttr);

impl Iface for CopyIface {
    fn attr(&self) -> &IfaceAttr {
        &self.0
    }

    fn bytes_held(&self) -> usize {
        0
    }

    fn offer(&mut self, _: Role, _: PeerToken, _: Option<&Control>) -> Result<(Endpoint, Offer)> {
        Err(Status::Unsupported.into())
    }

    fn connect(&mut self, _: Endpoint, _: Offer, _: Option<&Arc<Control>>) -> Result<Link> {
        Err(Status::Unsupported.into())
    }

    fn close(&mut self, _: Endpoint) {}

    fn is_alive(&self, _: Endpoint) -> bool {
        true
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }

    fn map(&self) -> Option<&dyn Map> {
        None
    }

    fn cma(&mut self) -> Option<&mut dyn Cma> {
        None
    }
}
