//! `rucx info -d`: memory domains and their transports, and why any is unavailable.

use std::fmt::{self, Display};

use rucx_ucs::config::{Config, Size, Value, nearest};
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::{Result, Status};
use rucx_uct::{Domain, GpuDistance, IfaceAttr, Reach};
use serde::Serialize;

#[derive(Serialize)]
pub struct Domains {
    available: Vec<Available>,
    unavailable: Vec<Unavailable>,
}

#[derive(Serialize)]
struct Available {
    name: String,
    component: &'static str,
    flags: Vec<String>,
    max_alloc: Size,
    max_reg: Size,
    reg_mem_types: Vec<String>,
    detect_mem_types: Vec<String>,
    alloc_mem_types: Vec<String>,
    access_mem_types: Vec<String>,
    rkey_packed_size: usize,
    local_cpus: Vec<usize>,
    reg_cost: Cost,
    /// For a domain that pins: lazy, or eager with the reason.
    deregistration: Option<String>,
    devices: Vec<String>,
    transport: IfaceAttr,
    gpu_distances: Vec<GpuDistance>,
}

#[derive(Serialize)]
struct Unavailable {
    component: &'static str,
    reason: String,
}

impl Domains {
    /// Those of every transport, or only of those that `transport` names.
    pub fn query(config: &Config, transport: Option<&str>) -> Result<Domains> {
        let wanted = components_named(transport)?;
        let found = rucx_uct::open_domains(config);
        let mut domains = Domains { available: Vec::new(), unavailable: Vec::new() };
        let mut failures: Vec<_> =
            found.unavailable.into_iter().map(|it| (it.component, it.reason)).collect();
        for domain in found.open.iter().filter(|domain| wanted.contains(&domain.component())) {
            match Available::query(domain) {
                Ok(available) => domains.available.push(available),
                Err(error) => failures.push((domain.component(), error.context(domain.name()))),
            }
        }
        // Each of a component's domains lists the same devices.
        for same in found.open.chunk_by(|one, other| one.component() == other.component()) {
            let unused = same[0].unused_devices().iter();
            failures
                .extend(unused.map(|reason| (same[0].component(), Status::NoDevice.because(reason.clone()))));
        }
        for (component, reason) in failures.into_iter().filter(|(component, _)| wanted.contains(component)) {
            domains.unavailable.push(Unavailable { component, reason: reason.to_string() });
        }
        Ok(domains)
    }
}

fn components_named(transport: Option<&str>) -> Result<Vec<&'static str>> {
    let all = || rucx_uct::components().iter();
    let Some(transport) = transport else {
        return Ok(all().map(|component| component.name()).collect());
    };
    let named = all().filter(|component| {
        component.aliases().iter().chain([&component.name()]).any(|name| name.eq_ignore_ascii_case(transport))
    });
    let named: Vec<_> = named.map(|component| component.name()).collect();
    if named.is_empty() {
        let names: Vec<_> = all().map(|component| component.name()).collect();
        let advice = match nearest(transport, names.iter().copied()) {
            Some(name) => format!("did you mean {name}?"),
            None => format!("there are {}", names.join(", ")),
        };
        return Err(Status::NoDevice.because(format!("there is no transport {transport:?}; {advice}")));
    }
    Ok(named)
}

impl Available {
    fn query(domain: &Domain) -> Result<Available> {
        fn names<T>(flags: impl Iterator<Item = (&'static str, T)>) -> Vec<String> {
            flags.map(|(name, _)| name.to_lowercase()).collect()
        }
        domain.calibrate();
        let attr = domain.query()?;
        Ok(Available {
            name: domain.name().to_owned(),
            component: domain.component(),
            flags: names(attr.flags.iter_names()),
            max_alloc: Size(attr.max_alloc),
            max_reg: Size(attr.max_reg),
            reg_mem_types: names(attr.reg_mem_types.iter_names()),
            detect_mem_types: names(attr.detect_mem_types.iter_names()),
            alloc_mem_types: names(attr.alloc_mem_types.iter_names()),
            access_mem_types: names(attr.access_mem_types.iter_names()),
            rkey_packed_size: attr.rkey_packed_size,
            local_cpus: (0..attr.local_cpus.len()).filter(|&cpu| attr.local_cpus[cpu]).collect(),
            reg_cost: attr.reg_cost,
            deregistration: domain.registry().map(|registry| registry.policy().deregistration()),
            devices: domain.devices(),
            transport: domain.iface_attr(),
            gpu_distances: domain.gpu_distances().as_deref().unwrap_or_default().into(),
        })
    }
}

impl Display for Domains {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.available.iter().try_for_each(|domain| write!(f, "{domain}"))?;
        for Unavailable { component, reason } in &self.unavailable {
            writeln!(f, "#\n# Unavailable: {component}: {reason}")?;
        }
        Ok(())
    }
}

fn speed(bandwidth: Bandwidth) -> String {
    format!("{:.0} MB/s", bandwidth.0 / f64::from(1 << 20))
}

impl Display for Available {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "#\n# Memory domain: {}\n#     Component: {}", self.name, self.component)?;
        row(f, "flags", list(&self.flags))?;
        for (action, limit, types) in [
            ("allocate", self.max_alloc, &self.alloc_mem_types),
            ("register", self.max_reg, &self.reg_mem_types),
        ] {
            if !types.is_empty() {
                row(f, action, format_args!("{}, {}", list(types), up_to(limit)))?;
            }
        }
        row(f, "registration cost", time(self.reg_cost))?;
        if let Some(deregistration) = &self.deregistration {
            row(f, "deregistration", deregistration)?;
        }
        row(f, "access", list(&self.access_mem_types))?;
        if !self.detect_mem_types.is_empty() {
            row(f, "detect", list(&self.detect_mem_types))?;
        }
        row(f, "remote key", format_args!("{} bytes", self.rkey_packed_size))?;

        // Scripts written for UCX look for a device after each transport.
        writeln!(f, "#")?;
        for device in &self.devices {
            writeln!(f, "#      Transport: {}\n#         Device: {device}", self.component)?;
        }
        let attr = &self.transport;
        let reach = match attr.reach {
            Reach::Worker => "its own worker",
            Reach::Machine => "this user's processes on this machine",
            Reach::Network => "any IP address",
            Reach::Fabric => "its own fabric",
        };
        row(f, "reaches", reach)?;
        row(f, "bandwidth", speed(attr.bandwidth))?;
        row(f, "latency", brief(attr.latency))?;
        if let Some(distance) = attr.distance {
            row(
                f,
                "distance",
                format_args!("{} of that latency, from this thread's processors", brief(distance)),
            )?;
        }
        for GpuDistance { gpu, distance } in &self.gpu_distances {
            let limit = distance.bandwidth.map(|most| format!(", and at most {}", speed(most)));
            row(
                f,
                &format!("GPU {gpu}"),
                format_args!("adds {}{}", brief(distance.latency), limit.unwrap_or_default()),
            )?;
        }
        row(f, "overhead", brief(attr.overhead))?;
        for (name, path) in [
            ("send inline", attr.inline),
            ("send by copy", attr.copy),
            ("send zero-copy", attr.zero_copy),
            ("read peer", attr.read_peer),
            ("write peer", attr.write_peer),
            ("map peer", attr.mapped),
            ("RDMA zero-copy", attr.transfers.map(|transfers| transfers.pinned)),
            ("RDMA by copy", attr.transfers.map(|transfers| transfers.copied)),
        ] {
            if let Some(path) = path {
                row(f, name, format_args!("{}, {}", up_to(Size(path.max as u64)), time(path.cost)))?;
            }
        }
        Ok(())
    }
}

fn row(f: &mut fmt::Formatter<'_>, name: &str, value: impl Display) -> fmt::Result {
    writeln!(f, "# {name:>20}: {value}")
}

fn list(names: &[String]) -> String {
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}

fn up_to(limit: Size) -> String {
    if limit == Size::INFINITE { "any size".to_owned() } else { format!("up to {limit}") }
}

fn time(cost: Cost) -> String {
    format!("{} + {} per byte", brief(cost.fixed), brief(cost.per_byte))
}

/// An estimate deserves three digits.
fn brief(time: Seconds) -> String {
    Seconds(format!("{:.2e}", time.0).parse().unwrap_or(time.0)).print()
}
