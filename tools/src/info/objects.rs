//! `rucx info -p`, `-w` and `-m`: makes a context, a worker or a region, and says what it is like.

use std::time::Instant;

use clap::ValueEnum;
use rucx_ucp::{Context, MemoryType, Resource};
use rucx_ucs::config::{Config, Size};
use rucx_ucs::{Result, Status};
use rucx_uct::Reach;

use super::facts::Facts;
use crate::region::AnyRegion;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Devices {
    All,
    Shm,
    Net,
    #[value(name = "self")]
    Own,
}

impl Devices {
    fn of(reach: Reach) -> Devices {
        match reach {
            Reach::Worker => Devices::Own,
            Reach::Machine => Devices::Shm,
            Reach::Network | Reach::Fabric => Devices::Net,
        }
    }
}

/// A context on those of the allowed transports that use such `devices`.
pub fn open(mut config: Config, devices: Devices) -> Result<Context> {
    if devices != Devices::All {
        let domains = rucx_uct::open_domains(&config).open;
        let wanted = domains.iter().filter(|domain| Devices::of(domain.iface_attr().reach) == devices);
        // The backslash keeps a name from being taken for an alias.
        let names: Vec<_> = wanted.map(|domain| format!("\\{}", domain.component())).collect();
        if names.is_empty() {
            return Err(
                Status::NoDevice.because("no transport of that kind is available; `rucx info -d` says why")
            );
        }
        config.set("TLS", &names.join(","))?;
    }
    Context::with_config(config)
}

pub fn context(context: &Context) -> Facts {
    Facts::default()
        .with("Context", context.name())
        .with("Memory domains", context.domains().iter().map(|domain| domain.name()).collect::<Vec<_>>())
        .with("Resources", names(&context.resources()))
}

pub fn worker(context: &Context) -> Result<Facts> {
    let start = Instant::now();
    let worker = context.worker()?;
    let taken = start.elapsed();
    Ok(Facts::default()
        .with("Worker", worker.name())
        .with("Address bytes", worker.address().to_bytes().len())
        .with("Creation microseconds", taken.as_micros() as u64))
}

pub fn memory(context: &Context, size: Size, kind: MemoryType) -> Result<Facts> {
    let region = AnyRegion::allocate(context, kind, size.bytes() as usize)?;
    Ok(Facts::default()
        .with("Allocated bytes", region.len())
        .with("Page size", rustix::param::page_size())
        .with("Remote key bytes", region.packed_key().len()))
}

/// Such as `tcp/lo`.
pub fn names(resources: &[Resource]) -> Vec<String> {
    resources.iter().map(|resource| format!("{}/{}", resource.transport, resource.device)).collect()
}
