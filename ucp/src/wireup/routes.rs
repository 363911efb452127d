//! The ways in which a peer might be reached, quickest first, and why the others cannot be.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use rucx_uct::{Network, Reach};

use crate::conn::Cx;
use crate::context;
use crate::types::{ConnId, IfaceId, Rejection};
use crate::wire::{Address, Contents, Profile};

/// A link-local address does not say which link it is on, so each of the peer's is tried on each of ours. Only the
/// first few count: the kernel lists cards before the hundreds of devices that containers may add.
pub(crate) const MAX_LINKS: usize = 8;

/// The socket that a handshake takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Via {
    Unix,
    Ip(SocketAddr),
    /// The one by which we called a listener.
    Call,
}

#[derive(Clone, Copy)]
pub(crate) struct Route {
    /// What would carry the messages.
    pub iface: IfaceId,
    pub via: Via,
    pub was_retried: bool,
    /// Whether descriptors are lent instead of passed.
    pub lends: bool,
}

/// Where a peer runs, as seen from here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Distance {
    Here,
    OtherNetworkNamespace,
    OtherHost,
}

/// Where this worker is, and how it is reached.
pub(crate) struct Site {
    pub context: Arc<context::Shared>,
    pub address: Address,
}

impl Site {
    pub(crate) fn distance(&self, peer: &Profile) -> Distance {
        // What is unknown is worth a try.
        let may_match = |ours: u64, theirs: u64| ours == theirs || ours == 0 || theirs == 0;
        let (ours, theirs) = (self.address.contents().profile.place, peer.place);
        match (may_match(ours.machine, theirs.machine), may_match(ours.network, theirs.network)) {
            (true, true) => Distance::Here,
            (true, false) => Distance::OtherNetworkNamespace,
            (false, _) => Distance::OtherHost,
        }
    }

    pub(crate) fn distance_of(&self, cx: &Cx, id: ConnId) -> Distance {
        cx.conns
            .get(id)
            .and_then(|conn| conn.profile.as_ref())
            .map_or(Distance::Here, |profile| self.distance(profile))
    }

    pub(crate) fn transport(&self, iface: IfaceId) -> &'static str {
        self.context.memory.domain(iface).component()
    }

    /// The interfaces that both sides have and that might reach the peer, quickest first; and why not the rest.
    pub(crate) fn survey(&self, cx: &Cx, peer: &Profile) -> (Vec<IfaceId>, Vec<Rejection>) {
        let rejection =
            |transport: &str, reason: String| Rejection { transport: transport.to_owned(), reason };
        let unavailable = cx.memory.missing_transports();
        let mut rejected: Vec<_> =
            unavailable.map(|u| rejection(u.component, u.reason.to_string())).collect();
        let mut usable = Vec::new();
        for iface in cx.memory.ifaces() {
            let transport = self.transport(iface);
            let reason = match (cx.ifaces.attr(iface).reach, self.distance(peer)) {
                (Reach::Worker, _) => continue,
                (Reach::Machine, Distance::OtherHost) => "the peer is on another host",
                (Reach::Machine, Distance::OtherNetworkNamespace) => {
                    "the peer is in another network namespace"
                }
                _ if !peer.transports.iter().any(|theirs| theirs == transport) => {
                    "the peer lacks it, or its UCX_TLS excludes it"
                }
                _ => {
                    usable.push(iface);
                    continue;
                }
            };
            rejected.push(rejection(transport, reason.to_owned()));
        }
        let time = |iface: &IfaceId| {
            let attr = cx.ifaces.attr(*iface);
            attr.latency.0 + attr.overhead.0
        };
        let speed = |iface: &IfaceId| cx.ifaces.attr(*iface).bandwidth.0;
        usable.sort_by(|a, b| time(a).total_cmp(&time(b)).then(speed(b).total_cmp(&speed(a))));
        rejected.dedup();
        (usable, rejected)
    }

    pub(crate) fn routes(&self, cx: &Cx, to: &Contents, has_call: bool) -> (VecDeque<Route>, Vec<Rejection>) {
        let ((usable, mut rejected), mut routes) = (self.survey(cx, &to.profile), VecDeque::new());
        let is_here = self.distance(&to.profile) == Distance::Here;
        let by_ip = |reach| match has_call {
            true => vec![Via::Call],
            false => self.sockets_of(to, reach, is_here).into_iter().map(Via::Ip).collect(),
        };
        for iface in usable.into_iter().filter(|iface| cx.ifaces.attr(*iface).carries_messages()) {
            let vias = match cx.ifaces.attr(iface).reach {
                Reach::Machine | Reach::Worker => vec![Via::Unix],
                Reach::Fabric if is_here && !has_call => vec![Via::Unix],
                reach @ (Reach::Fabric | Reach::Network) => by_ip(reach),
            };
            if vias.is_empty() {
                let reason =
                    "the peer has no address, among its UCX_NET_DEVICES, that is not also this host's".into();
                rejected.push(Rejection { transport: self.transport(iface).into(), reason });
            }
            routes.extend(vias.into_iter().map(|via| Route { iface, via, was_retried: false, lends: false }));
        }
        (routes, rejected)
    }

    /// Loopback within one host; then the peer's addresses, by the speed of our link to each and then by how like one
    /// of ours they are; and link-local last.
    fn sockets_of(&self, to: &Contents, reach: Reach, is_here: bool) -> Vec<SocketAddr> {
        let (Some(network), Some(port)) = (&self.context.network, to.port) else { return Vec::new() };
        // A fabric's socket carries no data, so it may take any device.
        let any_device = reach == Reach::Fabric;
        let hosts = to.hosts.iter().chain(to.handshake_hosts.iter().filter(|_| any_device)).copied();
        // A bridge or a container often has the same address on every host.
        let (local, mut routed): (Vec<_>, _) = hosts
            .filter(|host| network.device_of(*host).is_none())
            .partition(|host| Network::is_link_local(*host));
        let ours: Vec<_> =
            if any_device { network.all_addresses().collect() } else { network.addresses().collect() };
        let likeness = |host: &IpAddr| ours.iter().map(|ours| common_prefix(*ours, *host)).max();
        // Speed matters only for data, and only where loopback will not carry that.
        let speed = |host: &IpAddr| (!any_device && !is_here).then(|| network.speed_towards(*host)).flatten();
        routed.sort_by_cached_key(|host| Reverse((speed(host).map(|speed| speed.0 as u64), likeness(host))));
        let routed = network.loopbacks().take(is_here.into()).chain(routed);
        let mut sockets: Vec<_> = routed.map(|host| SocketAddr::new(host, port)).collect();
        for link in network.links(any_device).take(MAX_LINKS) {
            sockets.extend(local.iter().filter_map(|host| match *host {
                IpAddr::V6(host) => Some(SocketAddr::from(SocketAddrV6::new(host, port, 0, link.0))),
                IpAddr::V4(_) => None,
            }));
        }
        sockets
    }
}

/// The share of their leading bits that two addresses have in common, in 128ths.
fn common_prefix(a: IpAddr, b: IpAddr) -> u32 {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => 4 * (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => 0,
    }
}
