//! The memory domain of one RDMA device.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use rucx_ucs::config::{Config, NameList, Value};
use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::tree::Dir;
use rucx_ucs::{Error, Result, Status};

use super::abi::ibv_port_state::IBV_PORT_ACTIVE;
use super::adapter::Adapter;
use super::device::{self, Device, UserPinner};
use super::gpu_direct::GpuDirect;
use super::iface::VerbsIface;
use super::keys::Copier;
use super::library::Cm;
use super::locality::Locality;
use super::manager::Manager;
use super::port::mtu_bytes;
use super::rehearsal::prove_count;
use super::settings::Tuning;
use super::topology;
use crate::api::{DomainAttr, DomainFlags, GpuPinner, MemoryDomain, MemoryTypes, Transport};
use crate::registration::{Policy, Registry, measure_cost};
use crate::sys::socket::PARTITION_TIMEOUT;
use crate::sys::{NET_DEVICES, Registrar};
use crate::types::{Endpoint, FabricPort, GpuDistance, IfaceAttr, Role};

/// Stands until the device is first used. These are UCX's defaults.
const ESTIMATED_REG_COST: Cost = Cost { fixed: Seconds::nanos(16_000.0), per_byte: Seconds::nanos(0.06) };

pub fn open_all(config: &Config, copier: Copier) -> Result<Vec<Arc<dyn MemoryDomain>>> {
    let allowed = config.get(&NET_DEVICES);
    let found =
        device::open_all(&allowed, Tuning::read(config), copier).map_err(|error| unseen(&allowed, error))?;
    let (mut devices, mut reasons, mut status) = (Vec::new(), Vec::new(), Status::NoDevice);
    for device in found {
        match device {
            Ok(device) => devices.push(device),
            Err(reason) => {
                rucx_ucs::debug!("not using {reason}");
                if reason.status() == Status::Unsupported {
                    status = Status::Unsupported;
                }
                reasons.push(reason.to_string());
            }
        }
    }
    devices.sort_by(|one, other| one.name.cmp(&other.name));
    match (&devices[..], &reasons[..]) {
        ([], []) if hardware(&allowed).is_empty() => {
            Err(Status::NoDevice.because("this host has no RDMA device"))
        }
        ([], []) => {
            let cause = "libibverbs finds no device; it needs the card's provider, and /dev/infiniband";
            Err(unseen(&allowed, Status::NoDevice.because(cause)))
        }
        ([], _) => Err(status.because(reasons.join("; "))),
        _ => {
            let unused: Arc<[String]> = reasons.into();
            let open = |device| Ok(Arc::new(VerbsDomain::new(device, unused.clone(), config)?) as _);
            devices.into_iter().map(open).collect()
        }
    }
}

/// The devices that the kernel has and `allowed` lets in.
fn hardware(allowed: &NameList) -> Vec<String> {
    let entries = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(|name| device::is_allowed(allowed, name, 1)).collect()
}

/// The error if libibverbs shows no device. That is a fault only where the kernel has one, as in many containers.
fn unseen(allowed: &NameList, error: Error) -> Error {
    match &hardware(allowed)[..] {
        [] => error,
        names => Status::Unsupported.because(format!("the kernel has {}, but {error}", names.join(", "))),
    }
}

struct VerbsDomain {
    adapter: Arc<Adapter>,
    gpu_direct: Arc<GpuDirect>,
    gpu_distances: Arc<[GpuDistance]>,
    registry: Registry,
    measured: OnceLock<Result<Cost>>,
    unused_devices: Arc<[String]>,
}

impl VerbsDomain {
    fn new(device: Device, unused_devices: Arc<[String]>, config: &Config) -> Result<VerbsDomain> {
        let device = Arc::new(device);
        let registry = Registry::new(Arc::new(UserPinner(device.clone())));
        registry.set_policy(Policy::from_config(config)?)?;
        let gpu_direct = GpuDirect::new(device.clone(), config);
        let gpu_distances = topology::gpu_distances(&device.context.sysfs).into();
        let adapter = Arc::new(Adapter::new(device, config.get(&PARTITION_TIMEOUT)));
        Ok(VerbsDomain {
            adapter,
            gpu_direct,
            gpu_distances,
            registry,
            measured: OnceLock::new(),
            unused_devices,
        })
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
            local_cpus: self
                .adapter
                .locality
                .as_ref()
                .map_or_else(|| host.local_cpus.clone(), Locality::nearby),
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
        // It waits for the device, so it is not left to the first connection, which is made under the worker's lock.
        let device = &self.adapter.device;
        device.count_proof.get_or_init(|| {
            prove_count(device).inspect_err(|why| {
                rucx_ucs::info!("puts to {} that a failover leaves in doubt will fail: {why}", device.name)
            })
        });
        Ok(Transport::Am(Box::new(VerbsIface::new(self.adapter.clone(), events))))
    }

    fn gpu_pinner(&self) -> Result<Arc<dyn GpuPinner>> {
        self.gpu_direct.pinner()
    }

    fn gpu_distances(&self) -> Option<Arc<[GpuDistance]>> {
        Some(self.gpu_distances.clone()).filter(|all| !all.is_empty())
    }

    fn registry(&self) -> Option<&Registry> {
        Some(&self.registry)
    }

    fn port(&self) -> Option<FabricPort> {
        Some(self.adapter.device.port.on_fabric())
    }

    fn is_port_down(&self) -> bool {
        self.adapter.device.port_now().is_ok_and(|port| port.state != IBV_PORT_ACTIVE)
    }

    fn unused_devices(&self) -> &[String] {
        &self.unused_devices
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
        dir.file(
            "packet_count",
            match self.adapter.device.count_proof.get() {
                None => "untried".into(),
                Some(Ok(())) => "proven".into(),
                Some(Err(why)) => format!("not trusted: {why}"),
            },
        );
        dir.dir("port", |dir| {
            dir.file("number", port.number);
            dir.file("link_layer", if port.is_roce { "RoCE" } else { "InfiniBand" });
            let device = &self.adapter.device;
            dir.file("lid", device.port_now().map_or(0, |now| now.lid));
            dir.file("gid", port.gid);
            dir.file(
                "gid_index",
                port.gid_index(&device.context).map_or("none".into(), |index| index.to_string()),
            );
            dir.file("partition", format_args!("{:#06x}", port.partition.0));
            dir.file("traffic_class", self.adapter.device.tuning.traffic_class.unwrap_or(port.traffic_class));
            dir.file("mtu", mtu_bytes(port.mtu));
        });
        dir.dir("counters", |dir| self.adapter.counters.describe(dir));
        self.adapter.events.describe(dir);
        self.gpu_direct.describe(dir);
        for GpuDistance { gpu, distance } in self.gpu_distances.iter() {
            dir.file(&format!("gpu_distance/{gpu}/latency"), distance.latency.print());
            if let Some(bandwidth) = distance.bandwidth {
                dir.file(&format!("gpu_distance/{gpu}/bandwidth"), bandwidth.print());
            }
        }
    }
}
