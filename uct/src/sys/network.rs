//! This host's IP addresses, as `UCX_NET_DEVICES` limits them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::OnceLock;
use std::{fs, io};

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use rucx_ucs::config::{Config, NameList, Setting};
use rucx_ucs::cost::Bandwidth;
use rucx_ucs::{Error, Result};

/// Which network devices may carry data.
pub static NET_DEVICES: Setting<NameList> = Setting::new(
    "NET_DEVICES",
    "all",
    "The network devices to use, such as eth0 or mlx5_0:1. TCP within one host always uses loopback.",
);

#[derive(Clone, Debug)]
struct Entry {
    device: String,
    address: IpAddr,
    netmask: Option<IpAddr>,
    allowed: bool,
    /// Only a link-local address has one.
    scope: Option<Scope>,
    /// Read on first use, since a card's driver may be slow to answer.
    speed: OnceLock<Option<Bandwidth>>,
}

impl Entry {
    fn is_on_link(&self, host: IpAddr) -> bool {
        match (self.address, self.netmask, host) {
            (IpAddr::V4(ours), Some(IpAddr::V4(mask)), IpAddr::V4(host)) => ours & mask == host & mask,
            (IpAddr::V6(ours), Some(IpAddr::V6(mask)), IpAddr::V6(host)) => ours & mask == host & mask,
            _ => false,
        }
    }
}

/// This host's number for the link on which a link-local address is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope(pub u32);

/// The addresses of the interfaces that were up at one moment.
#[derive(Clone, Debug)]
pub struct Network(Vec<Entry>);

impl Network {
    /// Asks the kernel, once, however many interfaces there are.
    pub fn scan(config: &Config) -> Result<Network> {
        let allowed = config.get(&NET_DEVICES);
        let list =
            getifaddrs().map_err(|error| Error::os("list the network interfaces", io::Error::from(error)))?;
        let entries = list.filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP)).filter_map(
            |interface| {
                let (raw, device) = (interface.address?, interface.interface_name);
                let (address, scope) = match raw.as_sockaddr_in6() {
                    Some(v6) => (v6.ip().into(), Some(Scope(v6.scope_id()))),
                    None => (raw.as_sockaddr_in()?.ip().into(), None),
                };
                let scope = scope.filter(|_| Network::is_link_local(address));
                let netmask = interface.netmask.and_then(|mask| match mask.as_sockaddr_in6() {
                    Some(v6) => Some(v6.ip().into()),
                    None => mask.as_sockaddr_in().map(|v4| v4.ip().into()),
                });
                // What a tunnel reports is made up.
                let is_tunnel = interface.flags.contains(InterfaceFlags::IFF_POINTOPOINT);
                let speed = if is_tunnel { OnceLock::from(None) } else { OnceLock::new() };
                Some(Entry { allowed: allowed.allows(&device, &[]), device, address, netmask, scope, speed })
            },
        );
        Ok(Network(entries.collect()))
    }

    /// The addresses of the allowed devices.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.0.iter().filter(|entry| entry.allowed).map(|entry| entry.address)
    }

    /// The addresses of all devices, for connections that carry no data.
    pub fn all_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.0.iter().map(|entry| entry.address)
    }

    /// Whether an address means something only together with a link.
    pub fn is_link_local(address: IpAddr) -> bool {
        matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
    }

    /// The links on which this host has a link-local address: those of the allowed devices, or of any.
    pub fn links(&self, any_device: bool) -> impl Iterator<Item = Scope> {
        self.0.iter().filter(move |entry| entry.allowed || any_device).filter_map(|entry| entry.scope)
    }

    /// The loopback addresses that work here.
    pub fn loopbacks(&self) -> impl Iterator<Item = IpAddr> {
        let candidates = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
        candidates.into_iter().filter(|address| self.device_of(*address).is_some())
    }

    /// The names of the allowed devices.
    pub fn devices(&self) -> Vec<String> {
        let mut names: Vec<_> = self.0.iter().filter(|e| e.allowed).map(|e| e.device.clone()).collect();
        names.sort();
        names.dedup();
        names
    }

    /// The names of all devices, once for each address.
    pub fn all_devices(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|entry| entry.device.as_str())
    }

    /// The device that has `address`.
    pub fn device_of(&self, address: IpAddr) -> Option<&str> {
        self.0.iter().find(|entry| entry.address == address).map(|entry| entry.device.as_str())
    }

    /// The speed of the allowed device in whose subnet `host` lies, if that reports one. A route through a gateway says
    /// nothing of whether the host can be reached, or how fast.
    pub fn speed_towards(&self, host: IpAddr) -> Option<Bandwidth> {
        // As the kernel does, it takes the first of the longest prefixes.
        let on_link = self.0.iter().rev().filter(|entry| entry.is_on_link(host));
        let entry = on_link.max_by_key(|entry| entry.netmask).filter(|entry| entry.allowed)?;
        *entry.speed.get_or_init(|| Network::speed(&entry.device))
    }

    /// The speed that a device reports, if it does.
    pub fn speed(device: &str) -> Option<Bandwidth> {
        let megabits: u32 =
            fs::read_to_string(format!("/sys/class/net/{device}/speed")).ok()?.trim().parse().ok()?;
        (megabits > 0).then(|| Bandwidth(f64::from(megabits) * 1e6 / 8.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_in_one_of_our_subnets_has_a_speed() {
        let entry = |address: &str, netmask: &str, speed| Entry {
            device: String::new(),
            address: address.parse().unwrap(),
            netmask: netmask.parse().ok(),
            allowed: true,
            scope: None,
            speed: Some(Bandwidth(speed)).into(),
        };
        let network = Network(vec![
            entry("192.0.2.1", "255.255.255.0", 1.0),
            entry("192.0.2.129", "255.255.255.128", 2.0),
            entry("2001:db8:1::1", "ffff:ffff:ffff::", 3.0),
        ]);
        let hosts = ["192.0.2.2", "192.0.2.130", "2001:db8:1::2", "198.51.100.1", "2001:db8:2::1"];
        let speeds = hosts.map(|host| network.speed_towards(host.parse().unwrap()).map(|speed| speed.0));
        assert_eq!(speeds, [Some(1.0), Some(2.0), Some(3.0), None, None]);
    }
}
