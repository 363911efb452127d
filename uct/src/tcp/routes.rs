//! What a connection costs, by the device that it takes.

use std::net::IpAddr;

use rucx_ucs::cost::{Bandwidth, Cost, Seconds};

use crate::sys::Network;
use crate::types::{IfaceAttr, Link, Path, Reach};

/// What the kernel's own copying and bookkeeping allow, however fast the wire is.
const STACK: Bandwidth = Bandwidth::gigabytes(4.5);
const MEMCPY: Bandwidth = Bandwidth::gigabytes(16.0);
/// The system call that a zero-copy send cannot share with its neighbours.
const SYSTEM_CALL: Seconds = Seconds::nanos(1100.0);
const BATCHING: Seconds = Seconds::nanos(50.0);

/// This host's network, and how long a peer may be silent on it.
pub(super) struct Routes {
    pub network: Network,
    pub partition_timeout: Seconds,
}

impl Routes {
    pub fn typical_attr() -> IfaceAttr {
        attr(Seconds::nanos(15_000.0), STACK)
    }

    /// The link of a connection whose local address is `local`.
    pub fn link(&self, local: IpAddr) -> Link {
        let device = self.network.device_of(local).unwrap_or("unknown").to_owned();
        if local.is_loopback() {
            return Link { device, attr: attr(Seconds::nanos(4_000.0), STACK) };
        }
        let wire = Network::speed(&device).filter(|wire| *wire < STACK).unwrap_or(STACK);
        Link { device, attr: attr(Seconds::nanos(15_000.0), wire) }
    }
}

fn attr(latency: Seconds, bandwidth: Bandwidth) -> IfaceAttr {
    let copy = Cost::new(BATCHING, bandwidth) + Cost::new(Seconds(0.0), MEMCPY);
    IfaceAttr {
        copy: Some(Path::unlimited(copy)),
        zero_copy: Some(Path::unlimited(Cost::new(SYSTEM_CALL, bandwidth))),
        ..IfaceAttr::new(Reach::Network, latency, BATCHING, bandwidth)
    }
}
