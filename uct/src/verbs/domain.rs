//! The memory domain of one RDMA device.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use rucx_ucs::config::Config;
use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::tree::Dir;
use rucx_ucs::{Result, Status};

use super::adapter::Adapter;
use super::device::{self, Device, UserPinner};
use super::gpu_direct::GpuDirect;
use super::iface::VerbsIface;
use super::library::Cm;
use super::manager::Manager;
use super::port::mtu_bytes;
use super::settings::Tuning;
use crate::api::{DomainAttr, DomainFlags, GpuPinner, MemoryDomain, MemoryTypes, Transport};
use crate::registration::{Policy, Registry, measure_cost};
use crate::sys::socket::PARTITION_TIMEOUT;
use crate::sys::{NET_DEVICES, Registrar};
use crate::types::{Endpoint, IfaceAttr, Role};

/// Stands until the device is first used. These are UCX's defaults.
const ESTIMATED_REG_COST: Cost = Cost { fixed: Seconds::nanos(16_000.0), per_byte: Seconds::nanos(0.06) };

pub fn open_all(config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
    let (mut domains, mut reasons) = (Vec::<Arc<dyn MemoryDomain>>::new(), Vec::new());
    for device in device::open_all(&config.get(&NET_DEVICES), Tuning::read(config))? {
        match device {
            Ok(device) => domains.push(Arc::new(VerbsDomain::new(device, config)?)),
            Err(reason) => {
                rucx_ucs::debug!("not using {reason}");
                reasons.push(reason.to_string());
            }
        }
    }
    domains.sort_by(|one, other| one.name().cmp(other.name()));
    match (&domains[..], &reasons[..]) {
        ([], []) => Err(Status::NoDevice.because("this host has no RDMA device")),
        ([], _) => Err(Status::NoDevice.because(reasons.join("; "))),
        _ => Ok(domains),
    }
}

struct VerbsDomain {
    adapter: Arc<Adapter>,
    gpu_direct: Arc<GpuDirect>,
    registry: Registry,
    measured: OnceLock<Result<Cost>>,
}

impl VerbsDomain {
    fn new(device: Device, config: &Config) -> Result<VerbsDomain> {
        let device = Arc::new(device);
        let registry = Registry::new(Arc::new(UserPinner(device.clone())));
        registry.set_policy(Policy::from_config(config)?)?;
        let gpu_direct = GpuDirect::new(device.clone(), config);
        let adapter = Arc::new(Adapter::new(device, config.get(&PARTITION_TIMEOUT)));
        Ok(VerbsDomain { adapter, gpu_direct, registry, measured: OnceLock::new() })
    }

    /// Marks the processors in the device's `local_cpulist`, such as `0-15,32-47`. A software device has none.
    fn nearby(&self, processors: usize) -> Option<Vec<bool>> {
        let list =
            std::fs::read_to_string(self.adapter.device.context.sysfs.join("device/local_cpulist")).ok()?;
        let mut nearby = vec![false; processors];
        for range in list.trim().split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            nearby.get_mut(first.parse().ok()?..=last.parse().ok()?)?.fill(true);
        }
        Some(nearby)
    }
}

impl MemoryDomain for VerbsDomain {
    fn name(&self) -> &str {
        &self.adapter.device.name
    }

    fn query(&self) -> Result<DomainAttr> {
        use DomainFlags as F;
        let (host, mut flags) =
            (DomainAttr::host(), F::REG | F::NEED_MEMH | F::NEED_RKEY | F::ADVISE | F::INVALIDATE);
        flags.set(F::SOCKADDR, Cm::get().is_ok());
        Ok(DomainAttr {
            flags,
            max_reg: self.adapter.device.max_registration,
            reg_mem_types: MemoryTypes::HOST,
            rkey_packed_size: size_of::<u32>(),
            reg_cost: self.measured.get().and_then(|cost| cost.clone().ok()).unwrap_or(ESTIMATED_REG_COST),
            local_cpus: self.nearby(host.local_cpus.len()).unwrap_or_else(|| host.local_cpus.clone()),
            ..host
        })
    }

    fn devices(&self) -> Vec<String> {
        vec![self.adapter.device.port_name()]
    }

    fn iface_attr(&self) -> IfaceAttr {
        self.adapter.typical_attr()
    }

    fn open_iface(self: Arc<Self>, events: Registrar) -> Result<Transport> {
        Ok(Transport::Am(Box::new(VerbsIface::new(self.adapter.clone(), events))))
    }

    fn gpu_pinner(&self) -> Result<Arc<dyn GpuPinner>> {
        self.gpu_direct.pinner()
    }

    fn registry(&self) -> Option<&Registry> {
        Some(&self.registry)
    }

    fn has_address(&self, address: IpAddr) -> bool {
        Manager::new().is_ok_and(|manager| {
            manager.begin(&self.adapter.device, Endpoint::default(), Role::Dialer, address, address).is_ok()
        })
    }

    fn calibrate(&self) {
        self.measured.get_or_init(|| measure_cost(&*self.registry.pinner()));
    }

    fn describe(&self, dir: &mut Dir) {
        let port = &self.adapter.device.port;
        dir.file(
            "reg_cost_source",
            match self.measured.get() {
                None => "estimated".into(),
                Some(Ok(_)) => "measured".into(),
                Some(Err(error)) => format!("estimated: {error}"),
            },
        );
        dir.dir("port", |dir| {
            dir.file("number", port.number);
            dir.file("link_layer", if port.is_roce { "RoCE" } else { "InfiniBand" });
            dir.file("lid", port.lid);
            dir.file("gid", port.gid);
            dir.file("gid_index", port.gid_index);
            dir.file("mtu", mtu_bytes(port.mtu));
        });
        dir.dir("counters", |dir| self.adapter.counters.describe(dir));
        self.adapter.events.describe(dir);
        self.gpu_direct.describe(dir);
    }
}
