//! The `tcp` component: messages over the control connection itself, IPv4 or IPv6.

mod iface;
mod input;
pub(crate) mod liveness;
mod output;

use std::net::IpAddr;
use std::sync::Arc;

use rucx_ucs::config::{AnySetting, Config, Setting};
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::tree::Dir;
use rucx_ucs::{Result, Status};

use crate::network::Network;
use crate::{Component, DomainAttr, IfaceAttr, Link, MemoryDomain, Path, Reach, Registrar, Transport};

pub(crate) static PARTITION_TIMEOUT: Setting<Seconds> = Setting::new(
    "TCP_PARTITION_TIMEOUT",
    "30s",
    "How long a peer's kernel may leave our packets unanswered before the peer counts as lost.",
);
static SETTINGS: [&dyn AnySetting; 1] = [&PARTITION_TIMEOUT];

/// What the kernel's own copying and bookkeeping allow, however fast the wire is.
const STACK: Bandwidth = Bandwidth::gigabytes(4.5);
const MEMCPY: Bandwidth = Bandwidth::gigabytes(16.0);
/// The system call that a zero-copy send cannot share with its neighbours.
const SYSTEM_CALL: Seconds = Seconds::nanos(1100.0);
const GATHERING: Seconds = Seconds::nanos(50.0);

pub(crate) struct Tcp;

impl Component for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        &SETTINGS
    }

    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        let network = Network::scan(config)?;
        if network.addresses().next().is_none() {
            return Err(
                Status::NoDevice.because("no interface that UCX_NET_DEVICES allows is up and has an address")
            );
        }
        Ok(vec![Arc::new(TcpDomain { network, partition_timeout: config.get(&PARTITION_TIMEOUT) })])
    }
}

struct TcpDomain {
    network: Network,
    partition_timeout: Seconds,
}

impl TcpDomain {
    /// The link of a connection whose local address is `local`.
    fn link(&self, local: IpAddr) -> Link {
        let device = self.network.device_of(local).unwrap_or("unknown").to_owned();
        if local.is_loopback() {
            return Link { device, attr: attr(Seconds::nanos(4_000.0), STACK) };
        }
        let wire = Network::speed(&device).filter(|wire| *wire < STACK).unwrap_or(STACK);
        Link { device, attr: attr(Seconds::nanos(15_000.0), wire) }
    }
}

fn attr(latency: Seconds, bandwidth: Bandwidth) -> IfaceAttr {
    let copy = Cost::new(GATHERING, bandwidth) + Cost::new(Seconds(0.0), MEMCPY);
    IfaceAttr {
        copy: Some(Path::unlimited(copy)),
        zero_copy: Some(Path::unlimited(Cost::new(SYSTEM_CALL, bandwidth))),
        ..IfaceAttr::new(Reach::Network, latency, GATHERING, bandwidth)
    }
}

impl MemoryDomain for TcpDomain {
    fn name(&self) -> &str {
        "tcp"
    }

    fn query(&self) -> Result<DomainAttr> {
        Ok(DomainAttr::host())
    }

    fn devices(&self) -> Vec<String> {
        self.network.devices()
    }

    fn iface_attr(&self) -> IfaceAttr {
        attr(Seconds::nanos(15_000.0), STACK)
    }

    fn open_iface(self: Arc<Self>, events: Registrar) -> Result<Transport> {
        Ok(Transport::Am(Box::new(iface::TcpIface::new(self, events))))
    }

    fn describe(&self, dir: &mut Dir) {
        let addresses: Vec<_> = self.network.addresses().map(|address| address.to_string()).collect();
        dir.file("addresses", addresses.join(","));
    }
}
