//! A device's place on a fabric, as far as that can be told without sending a packet.

use std::net::Ipv6Addr;

use rucx_ucs::cost::Bandwidth;
use rucx_ucs::{Result, Status};
use serde::{Deserialize, Serialize};

/// A partition key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition(pub u16);

impl Partition {
    const FULL_MEMBER: u16 = 0x8000;

    /// Which partition it is. No partition has the number 0.
    pub(crate) fn number(self) -> u16 {
        self.0 & !Partition::FULL_MEMBER
    }

    pub(crate) fn is_full_member(self) -> bool {
        self.0 & Partition::FULL_MEMBER != 0
    }
}

/// What a peer must know of a device's port in order to choose one of its own for it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FabricPort {
    /// Whether it is on Ethernet, and not on InfiniBand.
    pub is_roce: bool,
    /// Its GID.
    pub address: Ipv6Addr,
    /// How many leading bits of that name its subnet, if that is known.
    pub subnet_bits: Option<u8>,
    /// `None` if a connection manager will choose it.
    pub partition: Option<Partition>,
    /// What its link carries.
    pub bandwidth: Bandwidth,
}

impl FabricPort {
    fn kind(&self) -> &'static str {
        match (self.is_roce, self.address.to_ipv4_mapped()) {
            (false, _) => "InfiniBand",
            (true, Some(_)) => "RoCE over IPv4",
            (true, None) => "RoCE over IPv6",
        }
    }

    /// Fails if no cabling could let the two talk.
    pub fn check_match(&self, theirs: &FabricPort) -> Result<()> {
        let cause = match self.partition.zip(theirs.partition) {
            _ if self.kind() != theirs.kind() => format!(
                "our port uses {} and the peer's {} (see UCX_IB_GID_INDEX)",
                self.kind(),
                theirs.kind()
            ),
            Some((ours, theirs)) if ours.number() != theirs.number() => format!(
                "our port is in partition {:#06x} and the peer's in {:#06x} (see UCX_IB_PKEY)",
                ours.0, theirs.0
            ),
            Some((ours, theirs)) if !ours.is_full_member() && !theirs.is_full_member() => {
                format!("both ports are limited members of partition {:#06x} (see UCX_IB_PKEY)", ours.0)
            }
            _ => return Ok(()),
        };
        Err(Status::Unreachable.because(cause))
    }

    /// Whether `theirs` is known to be in this port's subnet, so that no router is needed.
    pub fn shares_subnet_with(&self, theirs: &FabricPort) -> bool {
        let common = (self.address.to_bits() ^ theirs.address.to_bits()).leading_zeros();
        self.subnet_bits.is_some_and(|bits| common >= bits.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ports_match_in_one_partition_of_which_either_is_a_full_member() {
        let port = |key| FabricPort {
            is_roce: false,
            address: Ipv6Addr::LOCALHOST,
            subnet_bits: None,
            partition: Some(Partition(key)),
            bandwidth: Bandwidth(1.0),
        };
        let keys = [(0x8001, 0x8001), (0x8001, 1), (1, 0x8001), (1, 1), (0x8001, 0xffff)];
        let matches = keys.map(|(ours, theirs)| port(ours).check_match(&port(theirs)).is_ok());
        assert_eq!(matches, [true, true, true, false, false]);
    }
}
