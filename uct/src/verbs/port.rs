//! A port: its addresses, its packet size and its speed.

use std::net::Ipv6Addr;

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use rucx_ucs::cost::Bandwidth;
use rucx_ucs::{Result, Status};

use super::abi::*;
use super::context::Context;
use super::settings::{Mtu, Tuning};
use crate::types::{FabricPort, Partition};

/// `IBV_LINK_LAYER_ETHERNET`, which is in an enum that has no name.
const ETHERNET: u8 = 2;
/// `IBV_QPF_GRH_REQUIRED`, which is in another.
const NEEDS_HEADER: u8 = 1;
/// UCX's traffic class on RoCE v2, which is DSCP 26 with ECN. Switches are often lossless for it alone.
const ROCE_TRAFFIC_CLASS: u8 = 106;

pub struct Port {
    pub number: u8,
    pub is_roce: bool,
    pub gid: Ipv6Addr,
    /// Where that was in the port's table at first. See [`Port::gid_index`].
    first_gid_index: u8,
    is_v2: bool,
    subnet_bits: Option<u8>,
    /// Whether every packet must have a routing header, as on a virtual function.
    pub needs_header: bool,
    pub traffic_class: u8,
    pub partition: Partition,
    pub pkey_index: u16,
    pub mtu: ibv_mtu::Type,
    pub max_transfer: usize,
    pub bandwidth: Bandwidth,
}

impl Port {
    pub fn query(context: &Context, number: u8, tuning: &Tuning) -> Result<Port> {
        let unusable = |why: &str| Status::NoDevice.because(format!("port {number} {why}"));
        let port = context.port(number)?;
        if port.state != ibv_port_state::IBV_PORT_ACTIVE {
            return Err(unusable("is not active"));
        }
        let gid_at = |index: u8| context.gid(number, index).map(|gid| (index, gid));
        let is_roce = port.link_layer == ETHERNET;
        let read = |file: String| std::fs::read_to_string(context.sysfs.join(file)).unwrap_or_default();
        let is_v2 = |index| is_roce_v2(context, number, index) == Some(true);
        let (gid_index, gid) = match tuning.gid_index {
            Some(index) => {
                gid_at(index).ok_or_else(|| unusable(&format!("has no address at UCX_IB_GID_INDEX={index}")))
            }
            None if is_roce => best_gid(gid_indices(&port).filter_map(gid_at), is_v2)
                .ok_or_else(|| unusable("has no address")),
            None => gid_at(0).ok_or_else(|| unusable("has no address")),
        }?;
        let partitions =
            (0..port.pkey_tbl_len).map(|index| (index, Partition(context.partition_key(number, index))));
        let (pkey_index, partition) = best_partition(partitions, tuning.pkey.map(Partition))
            .ok_or_else(|| unusable("is in no partition that UCX_IB_PKEY allows"))?;
        let traffic_class = match is_roce && is_v2(gid_index) {
            true => global_class(&read(format!("tc/{number}/traffic_class"))).unwrap_or(ROCE_TRAFFIC_CLASS),
            false => 0,
        };
        let mtu =
            if tuning.mtu == Mtu::OfPort { port.active_mtu } else { port.active_mtu.min(tuning.mtu as u32) };
        Ok(Port {
            number,
            is_roce,
            gid,
            first_gid_index: gid_index,
            is_v2: is_v2(gid_index),
            subnet_bits: if is_roce { netmask_bits(gid) } else { Some(64) },
            needs_header: is_roce || port.flags & NEEDS_HEADER != 0,
            traffic_class,
            partition,
            pkey_index,
            mtu,
            max_transfer: port.max_msg_sz as usize,
            bandwidth: payload_speed(port.active_width, port.active_speed, mtu_bytes(mtu), is_roce),
        })
    }

    /// Where its address is now. RoCE drops that when the link goes down, and it comes back in another slot if a
    /// queue pair still holds the old one.
    pub fn gid_index(&self, context: &Context) -> Result<u8> {
        let is_ours = |index: &u8| {
            context.gid(self.number, *index) == Some(self.gid)
                && is_roce_v2(context, self.number, *index).is_none_or(|is_v2| is_v2 == self.is_v2)
        };
        if !self.is_roce || is_ours(&self.first_gid_index) {
            return Ok(self.first_gid_index);
        }
        gid_indices(&context.port(self.number)?).find(is_ours).ok_or_else(|| {
            let lost = self.gid.to_canonical();
            Status::Unreachable.because(format!("port {} no longer has the address {lost}", self.number))
        })
    }

    pub fn on_fabric(&self) -> FabricPort {
        FabricPort {
            is_roce: self.is_roce,
            address: self.gid,
            subnet_bits: self.subnet_bits,
            partition: Some(self.partition),
            bandwidth: self.bandwidth,
        }
    }
}

fn gid_indices(port: &ibv_port_attr) -> impl Iterator<Item = u8> {
    (0..=u8::MAX).take(port.gid_tbl_len as usize)
}

/// `None` if sysfs cannot be read, as for want of a descriptor.
fn is_roce_v2(context: &Context, port: u8, index: u8) -> Option<bool> {
    let kind = std::fs::read_to_string(context.sysfs.join(format!("ports/{port}/gid_attrs/types/{index}")));
    Some(kind.ok()?.trim() == "RoCE v2")
}

/// The first entry that makes the port a full member, or else the first. Two limited members cannot talk, and shared
/// fabrics make every host one of the default partition.
fn best_partition(
    table: impl Iterator<Item = (u16, Partition)>,
    asked: Option<Partition>,
) -> Option<(u16, Partition)> {
    let is_allowed = |key: Partition| key.number() != 0 && asked.is_none_or(|it| it.number() == key.number());
    let mut allowed = table.filter(|(_, key)| is_allowed(*key)).peekable();
    let first = allowed.peek().copied();
    allowed.find(|(_, key)| key.is_full_member()).or(first)
}

/// The class in a port's `traffic_class` file, which only NVIDIA's own driver has.
fn global_class(file: &str) -> Option<u8> {
    file.strip_prefix("Global tclass=")?.split_whitespace().next()?.parse().ok()
}

/// How many bits of a RoCE address the network device that has it takes for its subnet.
fn netmask_bits(gid: Ipv6Addr) -> Option<u8> {
    let as_gid = |address: SockaddrStorage| match address.as_sockaddr_in() {
        Some(v4) => Some(v4.ip().to_ipv6_mapped()),
        None => Some(address.as_sockaddr_in6()?.ip()),
    };
    let interface = getifaddrs().ok()?.find(|interface| interface.address.and_then(as_gid) == Some(gid))?;
    Some((u128::BITS - as_gid(interface.netmask?)?.to_bits().trailing_zeros()) as u8)
}

pub fn mtu_bytes(mtu: ibv_mtu::Type) -> usize {
    128 << mtu
}

/// The first of the addresses that reach furthest: routable RoCE v2 before v1, IPv4 before IPv6.
fn best_gid(
    table: impl Iterator<Item = (u8, Ipv6Addr)>,
    is_v2: impl Fn(u8) -> bool,
) -> Option<(u8, Ipv6Addr)> {
    let mut best = None;
    for (index, gid) in table {
        let rank = (is_v2(index), gid.to_ipv4_mapped().is_some(), !gid.is_unicast_link_local());
        if best.is_none_or(|(best, _)| rank > best) {
            best = Some((rank, (index, gid)));
        }
        if rank == (true, true, true) {
            break;
        }
    }
    best.map(|(_, entry)| entry)
}

/// What is left of the link's speed after line coding and packet headers.
fn payload_speed(width: u8, speed: u8, mtu: usize, is_roce: bool) -> Bandwidth {
    let lanes = match width {
        2 => 4.0,
        4 => 8.0,
        8 => 12.0,
        16 => 2.0,
        _ => 1.0,
    };
    let gigabits_per_lane = match speed {
        1 => 2.0,
        2 => 4.0,
        4 if !is_roce => 8.0,
        4 | 8 => 10.0,
        16 => 13.64,
        32 => 25.0,
        64 => 50.0,
        _ => 100.0,
    };
    let headers = if is_roce { 82.0 } else { 26.0 };
    Bandwidth::gigabytes(lanes * gigabits_per_lane / 8.0 * mtu as f64 / (mtu as f64 + headers))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_that_reaches_furthest_is_chosen() {
        let table =
            ["fe80::1", "fe80::1", "2001:db8::1", "2001:db8::1", "::ffff:192.0.2.1", "::ffff:192.0.2.1"];
        let best = |entries, is_v2: fn(u8) -> bool| {
            best_gid((0..entries).zip(table.map(|gid| gid.parse().unwrap())), is_v2).map(|(index, _)| index)
        };
        assert_eq!(
            [0, 2, 4, 6].map(|entries| best(entries, |index| index % 2 == 1)),
            [None, Some(1), Some(3), Some(5)]
        );
        assert_eq!(best(6, |_| false), Some(4));
    }

    #[test]
    fn four_ndr_lanes_carry_just_under_400_gigabits() {
        assert_eq!((payload_speed(2, 128, 4096, false).0 * 8e-9).round(), 397.0);
    }
}
