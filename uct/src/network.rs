//! This host's IP addresses, as `UCX_NET_DEVICES` limits them.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fs, io, ptr};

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
    allowed: bool,
    /// Only a link-local address has one.
    scope: Option<Scope>,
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
        let (mut list, mut entries) = (ptr::null_mut(), Vec::new());
        // SAFETY: the list is libc's, valid until freed below, and each address is of the family it names.
        unsafe {
            if libc::getifaddrs(&mut list) != 0 {
                return Err(Error::os("list the network interfaces", io::Error::last_os_error()));
            }
            for interface in std::iter::successors(list.as_ref(), |interface| interface.ifa_next.as_ref()) {
                let raw = interface.ifa_addr;
                let (address, scope) = match raw.as_ref().map(|address| i32::from(address.sa_family)) {
                    Some(libc::AF_INET) => {
                        (IpAddr::from((*raw.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes()), None)
                    }
                    Some(libc::AF_INET6) => {
                        let v6 = *raw.cast::<libc::sockaddr_in6>();
                        (IpAddr::from(v6.sin6_addr.s6_addr), Some(Scope(v6.sin6_scope_id)))
                    }
                    _ => continue,
                };
                if interface.ifa_flags & libc::IFF_UP as u32 != 0 {
                    let device = CStr::from_ptr(interface.ifa_name).to_string_lossy().into_owned();
                    let scope = scope.filter(|_| Network::is_link_local(address));
                    entries.push(Entry { allowed: allowed.allows(&device, &[]), device, address, scope });
                }
            }
            libc::freeifaddrs(list);
        }
        Ok(Network(entries))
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

    /// The speed that a device reports, if it does.
    pub fn speed(device: &str) -> Option<Bandwidth> {
        let megabits: u32 =
            fs::read_to_string(format!("/sys/class/net/{device}/speed")).ok()?.trim().parse().ok()?;
        (megabits > 0).then(|| Bandwidth(f64::from(megabits) * 1e6 / 8.0))
    }
}
