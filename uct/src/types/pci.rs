//! Where devices lie on the PCI bus, and what that costs.

use std::fmt;

use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use serde::{Serialize, Serializer};

/// A device's address, which all its functions share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    pub(crate) domain: u32,
    pub(crate) bus: u8,
    pub(crate) device: u8,
}

impl PciAddress {
    /// Reads the kernel's name for one of its functions, such as `0000:17:00.0`.
    pub(crate) fn parse(name: &str) -> Option<PciAddress> {
        let ((domain, rest), hex) = (name.split_once(':')?, |digits| u8::from_str_radix(digits, 16).ok());
        let (bus, rest) = rest.split_once(':')?;
        let (domain, device) = (u32::from_str_radix(domain, 16).ok()?, hex(rest.split_once('.')?.0)?);
        Some(PciAddress { domain, bus: hex(bus)?, device })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}", self.domain, self.bus, self.device)
    }
}

impl Serialize for PciAddress {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// What the way between an RDMA device and a GPU adds to a transfer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct PciDistance {
    /// Beyond that of two devices on one switch.
    pub latency: Seconds,
    /// The most that the way carries, if it is narrower than the device's link may be.
    pub bandwidth: Option<Bandwidth>,
}

impl PciDistance {
    /// The cost of a transfer that takes this way.
    pub fn add_to(self, cost: Cost) -> Cost {
        let least = self.bandwidth.map_or(0.0, |bandwidth| 1.0 / bandwidth.0);
        Cost { fixed: Seconds(cost.fixed.0 + self.latency.0), per_byte: Seconds(cost.per_byte.0.max(least)) }
    }
}

/// How far one of the machine's GPUs is from an RDMA device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct GpuDistance {
    /// Which.
    pub gpu: PciAddress,
    /// How far.
    #[serde(flatten)]
    pub distance: PciDistance,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_name_of_a_function_is_an_address() {
        let names = ["0000:b7:1f.3", "10001:00:02.0", "pci0000:00", "mlx5_core.sf.2", "VMBUS:01", "module"];
        let read: Vec<_> = names.into_iter().filter_map(PciAddress::parse).map(|it| it.to_string()).collect();
        assert_eq!(read, ["0000:b7:1f", "10001:00:02"]);
    }
}
