//! An open memory domain, and its directory `uct/component/<component>/memory_domain/<name>/` in the tree.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use rucx_ucs::Result;
use rucx_ucs::config::{Auto, Config, Family};
use rucx_ucs::cost::Seconds;
use rucx_ucs::rcache::Class;
use rucx_ucs::tree::snapshot::{Cache, Snapshot};
use rucx_ucs::tree::{self, Dir, Published, Source, escape, plain};

use super::component::{Component, GpuRole};
use super::gpu_pinner::GpuPinner;
use super::iface::Transport;
use super::memory_domain::{Allocation, DomainAttr, MemoryDomain};
use crate::registration::Registry;
use crate::sys::{Placement, Registrar};
use crate::types::{FabricPort, GpuDistance, IfaceAttr};

pub(crate) static REG_OVERHEAD: Family<Auto<Seconds>> = Family::new(
    "{}_REG_OVERHEAD",
    "auto",
    "The fixed part of a memory domain's registration cost, in place of the domain's own estimate.",
);
pub(crate) static REG_GROWTH: Family<Auto<Seconds>> = Family::new(
    "{}_REG_GROWTH",
    "auto",
    "What each byte adds to a memory domain's registration cost, in place of the domain's own estimate.",
);

/// Where the components stand in a process's tree.
pub const COMPONENTS_DIR: &str = "uct/component";

const QUERY_FAILED: &str = "<failed to query md attributes>";

type Show = fn(&DomainAttr) -> String;

const ATTRIBUTES: [(&str, Show); 9] = [
    ("capability/max_alloc", |attr| attr.max_alloc.to_string()),
    ("capability/max_reg", |attr| attr.max_reg.to_string()),
    ("capability/reg_mem_types", |attr| attr.reg_mem_types.bits().to_string()),
    ("capability/detect_mem_types", |attr| attr.detect_mem_types.bits().to_string()),
    ("capability/alloc_mem_types", |attr| attr.alloc_mem_types.bits().to_string()),
    ("capability/access_mem_types", |attr| attr.access_mem_types.bits().to_string()),
    ("rkey_packed_size", |attr| attr.rkey_packed_size.to_string()),
    ("reg_cost", |attr| attr.reg_cost.to_string()),
    ("local_cpus", |attr| {
        attr.local_cpus.iter().map(|near| if *near { "1" } else { "0" }).collect::<Vec<_>>().join(",")
    }),
];

/// An open memory domain, with the operator's overrides applied.
pub struct Domain {
    component: &'static dyn Component,
    inner: Arc<dyn MemoryDomain>,
    reg_overhead: Auto<Seconds>,
    reg_growth: Auto<Seconds>,
    published: OnceLock<Published>,
}

impl Domain {
    /// Wraps a domain that `component` opened.
    pub fn new(component: &'static dyn Component, inner: Arc<dyn MemoryDomain>, config: &Config) -> Domain {
        Domain {
            reg_overhead: config.get_for(&REG_OVERHEAD, inner.name()),
            reg_growth: config.get_for(&REG_GROWTH, inner.name()),
            component,
            inner,
            published: OnceLock::new(),
        }
    }

    /// The component's name, which is also its transport's.
    pub fn component(&self) -> &'static str {
        self.component.name()
    }

    /// See [`Component::gpu_role`].
    pub fn gpu_role(&self) -> Option<GpuRole> {
        self.component.gpu_role()
    }

    /// The domain's name.
    pub fn name(&self) -> &str {
        self.inner.name()
    }

    /// Asks the live domain.
    pub fn query(&self) -> Result<DomainAttr> {
        let mut attr = self.inner.query()?;
        if let Auto::Set(overhead) = self.reg_overhead {
            attr.reg_cost.fixed = overhead;
        }
        if let Auto::Set(growth) = self.reg_growth {
            attr.reg_cost.per_byte = growth;
        }
        Ok(attr)
    }

    /// See [`MemoryDomain::devices`].
    pub fn devices(&self) -> Vec<String> {
        self.inner.devices()
    }

    /// See [`MemoryDomain::iface_attr`].
    pub fn iface_attr(&self) -> IfaceAttr {
        self.inner.iface_attr()
    }

    /// See [`MemoryDomain::open_iface`].
    pub fn open_iface(&self, events: Registrar) -> Result<Transport> {
        self.inner.clone().open_iface(events)
    }

    /// See [`MemoryDomain::allocate`].
    pub fn allocate(&self, len: usize, placement: Placement) -> Result<Box<dyn Allocation>> {
        self.inner.clone().allocate(len, placement)
    }

    /// See [`MemoryDomain::gpu_pinner`].
    pub fn gpu_pinner(&self) -> Result<Arc<dyn GpuPinner>> {
        self.inner.gpu_pinner()
    }

    /// See [`MemoryDomain::gpu_distances`].
    pub fn gpu_distances(&self) -> Option<Arc<[GpuDistance]>> {
        self.inner.gpu_distances()
    }

    /// See [`MemoryDomain::registry`].
    pub fn registry(&self) -> Option<&Registry> {
        self.inner.registry()
    }

    /// See [`MemoryDomain::port`].
    pub fn port(&self) -> Option<FabricPort> {
        self.inner.port()
    }

    /// See [`MemoryDomain::is_port_down`].
    pub fn is_port_down(&self) -> bool {
        self.inner.is_port_down()
    }

    /// See [`MemoryDomain::unused_devices`].
    pub fn unused_devices(&self) -> &[String] {
        self.inner.unused_devices()
    }

    /// See [`MemoryDomain::has_address`].
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.inner.has_address(address)
    }

    /// See [`MemoryDomain::calibrate`]. Nothing is measured if the operator has given both terms.
    pub fn calibrate(&self) {
        if self.reg_overhead.given().and(self.reg_growth.given()).is_none() {
            self.inner.calibrate();
        }
    }

    /// See [`MemoryDomain::describe`].
    pub fn describe(&self, dir: &mut Dir) {
        self.inner.describe(dir);
    }

    /// Shows the domain in this process's tree for as long as it lives, and says where.
    pub fn publish(self: &Arc<Self>) -> &str {
        let path = || format!("{COMPONENTS_DIR}/{}/memory_domain/{}", self.component(), escape(self.name()));
        self.published.get_or_init(|| tree::publish(&path(), Arc::downgrade(self) as _)).path()
    }
}

impl Source for Domain {
    fn describe(&self, dir: &mut Dir) {
        let attr = self.query();
        for (path, show) in ATTRIBUTES {
            dir.file_with(path, || attr.as_ref().map_or_else(|_| QUERY_FAILED.into(), show));
        }
        for (flag, _) in attr.iter().flat_map(|attr| attr.flags.iter_names()) {
            dir.file(&format!("capability/flag/{}", flag.to_ascii_lowercase()), 1);
        }
        dir.file_with("devices", || plain(&self.devices().join(",")));
        if let Some(registry) = self.registry() {
            registry.describe(dir);
        }
        Domain::describe(self, dir);
    }

    fn summarize(&self, snapshot: &mut Snapshot) {
        let (Some(registry), Some(published)) = (self.registry(), self.published.get()) else { return };
        let [read_only, read_write] = Class::ALL.map(|class| registry.counters(class));
        let (all, mut cache) = (read_only + read_write, Cache::default());
        cache.domain = published.path().rsplit('/').next().unwrap_or_default().into();
        (cache.hits, cache.misses, cache.bytes) = (all.hits, all.misses, all.pinned_bytes as u64);
        (cache.evictions, cache.invalidations) = (all.evictions, all.invalidations);
        snapshot.caches.push(cache);
    }
}
