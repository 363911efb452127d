//! The memory domain of one RDMA device.

use std::net::IpAddr;
use std::sync::{Arc, Once, OnceLock};

use rucx_ucs::config::Config;
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::tree::Dir;
use rucx_ucs::{Error, Result, Status};

use super::device::{self, Device, UserPinner};
use super::events::Events;
use super::iface::VerbsIface;
use super::library::Cm;
use super::manager::Manager;
use super::port::mtu_bytes;
use super::settings::Tuning;
use super::tally::Tallies;
use crate::framing::MAX_PREAMBLE;
use crate::registration::{Policy, Registry, measure_cost};
use crate::{
    DomainAttr, DomainFlags, Endpoint, IfaceAttr, MemoryDomain, MemoryTypes, NET_DEVICES, Path, Reach,
    Registrar, Role, TransferAttr, Transport,
};

/// Stands until the device is first used. These are UCX's defaults.
const ESTIMATED_REG_COST: Cost = Cost { fixed: Seconds::nanos(16_000.0), per_byte: Seconds::nanos(0.06) };
const LATENCY: Seconds = Seconds::nanos(800.0);
const OVERHEAD: Seconds = Seconds::nanos(75.0);
/// The device fetches what is not inline: one more trip over the bus.
const FETCH: Seconds = Seconds::nanos(300.0);
const MEMCPY: Cost = Cost::new(Seconds(0.0), Bandwidth::gigabytes(12.0));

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

pub struct VerbsDomain {
    pub device: Arc<Device>,
    pub events: Arc<Events>,
    pub tallies: Tallies,
    /// How long a control connection may go unanswered. An idle queue pair never notices a lost host.
    pub partition_timeout: Seconds,
    registry: Registry,
    measured: OnceLock<Result<Cost>>,
    reported: Once,
}

impl VerbsDomain {
    fn new(device: Device, config: &Config) -> Result<VerbsDomain> {
        let device = Arc::new(device);
        let registry = Registry::new(Arc::new(UserPinner(device.clone())));
        registry.set_policy(Policy::from_config(config)?)?;
        Ok(VerbsDomain {
            device,
            events: Arc::default(),
            tallies: Tallies::default(),
            partition_timeout: config.get(&crate::tcp::PARTITION_TIMEOUT),
            registry,
            measured: OnceLock::new(),
            reported: Once::new(),
        })
    }

    /// Says once why a worker could not get its queues, since another transport may take over unnoticed.
    pub fn report_unusable(&self, error: &Error) {
        self.reported.call_once(|| rucx_ucs::warn!("not using {}: {error}", self.device.name));
    }

    /// The attributes of a connection whose work requests hold `inline` bytes.
    pub fn attr(&self, inline: usize, bandwidth: Bandwidth) -> IfaceAttr {
        let device = &self.device;
        let fetched = Cost::new(Seconds(OVERHEAD.0 + FETCH.0), bandwidth);
        let segments =
            Cost { fixed: Seconds(0.0), per_byte: Seconds(2.0 * OVERHEAD.0 / device.tuning.segment as f64) };
        let inline = inline.min(device.tuning.segment).checked_sub(MAX_PREAMBLE);
        IfaceAttr {
            inline: inline.map(|max| Path { max, cost: Cost::new(OVERHEAD, bandwidth) + MEMCPY * 2.0 }),
            copy: Some(Path::unlimited(fetched + segments + MEMCPY * 2.0)),
            transfers: Some(TransferAttr {
                pinned: Path { max: device.port.max_transfer, cost: fetched },
                copied: Path { max: device.tuning.segment, cost: fetched + segments + MEMCPY },
                max_pieces: device.max_pieces,
                atomics: device.atomics,
            }),
            ..IfaceAttr::new(Reach::Fabric, LATENCY, OVERHEAD, bandwidth)
        }
    }

    /// Marks the processors in the device's `local_cpulist`, such as `0-15,32-47`. A software device has none.
    fn nearby(&self, processors: usize) -> Option<Vec<bool>> {
        let list = std::fs::read_to_string(self.device.sysfs.join("device/local_cpulist")).ok()?;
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
        &self.device.name
    }

    fn query(&self) -> Result<DomainAttr> {
        use DomainFlags as F;
        let (host, mut flags) =
            (DomainAttr::host(), F::REG | F::NEED_MEMH | F::NEED_RKEY | F::ADVISE | F::INVALIDATE);
        flags.set(F::SOCKADDR, Cm::get().is_ok());
        Ok(DomainAttr {
            flags,
            max_reg: self.device.max_registration,
            reg_mem_types: MemoryTypes::HOST,
            rkey_packed_size: size_of::<u32>(),
            reg_cost: self.measured.get().and_then(|cost| cost.clone().ok()).unwrap_or(ESTIMATED_REG_COST),
            local_cpus: self.nearby(host.local_cpus.len()).unwrap_or_else(|| host.local_cpus.clone()),
            ..host
        })
    }

    fn devices(&self) -> Vec<String> {
        vec![self.device.port_name()]
    }

    fn iface_attr(&self) -> IfaceAttr {
        self.attr(self.device.tuning.inline, self.device.port.bandwidth)
    }

    fn open_iface(self: Arc<Self>, events: Registrar) -> Result<Transport> {
        Ok(Transport::Am(Box::new(VerbsIface::new(self, events))))
    }

    fn registry(&self) -> Option<&Registry> {
        Some(&self.registry)
    }

    fn has_address(&self, address: IpAddr) -> bool {
        Manager::new().is_ok_and(|manager| {
            manager.begin(&self.device, Endpoint::default(), Role::Dialer, address, address).is_ok()
        })
    }

    fn calibrate(&self) {
        self.measured.get_or_init(|| measure_cost(&*self.registry.pinner()));
    }

    fn describe(&self, dir: &mut Dir) {
        let port = &self.device.port;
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
        dir.dir("counters", |dir| self.tallies.describe(dir));
        self.events.describe(dir);
    }
}
