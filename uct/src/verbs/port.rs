//! A port: its addresses, its packet size and its speed.

use std::net::Ipv6Addr;

use rucx_ucs::cost::Bandwidth;
use rucx_ucs::{Result, Status};

use super::abi::*;
use super::context::Context;
use super::settings::{Mtu, Tuning};

/// `IBV_LINK_LAYER_ETHERNET`, which is in an enum that has no name.
const ETHERNET: u8 = 2;
/// The bit of a partition key that marks a full member.
const FULL_MEMBER: u16 = 0x8000;

pub struct Port {
    pub number: u8,
    pub is_roce: bool,
    pub lid: u16,
    pub gid: Ipv6Addr,
    pub gid_index: u8,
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
        let (gid_index, gid) = match tuning.gid_index {
            Some(index) => {
                gid_at(index).ok_or_else(|| unusable(&format!("has no address at UCX_IB_GID_INDEX={index}")))
            }
            None if is_roce => {
                let table = (0..=u8::MAX).take(port.gid_tbl_len as usize).filter_map(gid_at);
                let kind = |index| {
                    std::fs::read_to_string(
                        context.sysfs.join(format!("ports/{number}/gid_attrs/types/{index}")),
                    )
                };
                best_gid(table, |index| kind(index).is_ok_and(|kind| kind.trim() == "RoCE v2"))
                    .ok_or_else(|| unusable("has no address"))
            }
            None => gid_at(0).ok_or_else(|| unusable("has no address")),
        }?;
        let is_our_partition = |&index: &u16| {
            let key = context.partition_key(number, index) & !FULL_MEMBER;
            key != 0 && tuning.pkey.is_none_or(|asked| asked & !FULL_MEMBER == key)
        };
        let pkey_index = (0..port.pkey_tbl_len)
            .find(is_our_partition)
            .ok_or_else(|| unusable("is in no partition that UCX_IB_PKEY allows"))?;
        let mtu =
            if tuning.mtu == Mtu::OfPort { port.active_mtu } else { port.active_mtu.min(tuning.mtu as u32) };
        Ok(Port {
            number,
            is_roce,
            lid: port.lid,
            gid,
            gid_index,
            pkey_index,
            mtu,
            max_transfer: port.max_msg_sz as usize,
            bandwidth: payload_speed(port.active_width, port.active_speed, mtu_bytes(mtu), is_roce),
        })
    }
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
