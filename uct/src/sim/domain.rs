//! A simulated memory domain.

use std::sync::Arc;

use rucx_ucs::config::Config;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Result, Status};

use super::iface::SimIface;
use super::spec::Spec;
use super::state::State;
use crate::api::{
    Allocation, Component, Domain, DomainAttr, DomainFlags, MemoryDomain, MemoryTypes, REG_GROWTH,
    REG_OVERHEAD, Transport,
};
use crate::registration::{Policy, Registry, Unmaps};
use crate::sys::{Placement, Registrar};
use crate::types::IfaceAttr;

struct Sim;

impl Component for Sim {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn open(&self, _: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        Err(Status::NoDevice.because("only a simulated network has such domains"))
    }
}

struct SimDomain {
    spec: Arc<Spec>,
    registry: Option<Registry>,
    state: Arc<Mutex<State>>,
}

pub(super) fn open(spec: Spec, state: &Arc<Mutex<State>>) -> Domain {
    let registry = spec.attr.transfers.map(|_| {
        let device = state.lock().device(&spec.name);
        let (registry, mut policy) = (Registry::new(Arc::new(device)), Policy::default());
        policy.cache.unmaps = if spec.caches { Unmaps::Reported } else { Unmaps::Unknown };
        registry.set_policy(policy).expect("a new registry takes the default limits");
        registry
    });
    let domain = SimDomain { spec: Arc::new(spec), registry, state: state.clone() };
    Domain::new(&Sim, Arc::new(domain), &Config::defaults(&[&REG_OVERHEAD, &REG_GROWTH]))
}

impl MemoryDomain for SimDomain {
    fn name(&self) -> &str {
        &self.spec.name
    }

    fn query(&self) -> Result<DomainAttr> {
        let (access_mem_types, reg_cost) = (MemoryTypes::HOST, self.spec.reg_cost);
        let mut plain =
            DomainAttr { access_mem_types, reg_cost, local_cpus: vec![true], ..DomainAttr::default() };
        if self.spec.attr.mapped.is_some() {
            (plain.flags, plain.alloc_mem_types, plain.max_alloc) =
                (DomainFlags::ALLOC | DomainFlags::RKEY_PTR, MemoryTypes::HOST, u64::MAX);
        }
        if self.registry.is_none() {
            return Ok(plain);
        }
        Ok(DomainAttr {
            flags: plain.flags
                | DomainFlags::REG
                | DomainFlags::NEED_MEMH
                | DomainFlags::NEED_RKEY
                | DomainFlags::INVALIDATE,
            max_reg: u64::MAX,
            reg_mem_types: MemoryTypes::HOST,
            rkey_packed_size: size_of::<u32>(),
            ..plain
        })
    }

    fn devices(&self) -> Vec<String> {
        vec![self.spec.name.clone()]
    }

    fn iface_attr(&self) -> IfaceAttr {
        self.spec.attr
    }

    fn open_iface(self: Arc<Self>, _: Registrar) -> Result<Transport> {
        let iface = Box::new(SimIface::new(self.spec.clone(), self.state.clone()));
        Ok(if self.spec.attr.carries_messages() { Transport::Am(iface) } else { Transport::Helper(iface) })
    }

    fn allocate(self: Arc<Self>, len: usize, placement: Placement) -> Result<Box<dyn Allocation>> {
        self.spec.attr.mapped.ok_or(Status::Unsupported)?;
        self.state.lock().allocations.allocate(len, placement)
    }

    fn registry(&self) -> Option<&Registry> {
        self.registry.as_ref()
    }
}
