//! The ways in which a peer might be reached, quickest first, and why the others cannot be.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use rucx_uct::Reach;

use crate::engine::Core;
use crate::engine::address::{Contents, Profile};
use crate::engine::context::missing_transports;
use crate::engine::peer::{IfaceId, Rejection};

/// The socket that a handshake takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Via {
    Unix,
    Ip(SocketAddr),
    /// The one by which we called a listener.
    Call,
}

#[derive(Clone, Copy)]
pub(super) struct Route {
    /// What would carry the messages.
    pub iface: IfaceId,
    pub via: Via,
    pub was_retried: bool,
}

/// Where a peer runs, as seen from here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Distance {
    Here,
    OtherNetworkNamespace,
    OtherHost,
}

impl Core {
    pub(super) fn distance(&self, peer: &Profile) -> Distance {
        // What is unknown is worth a try.
        let may_match = |ours: u64, theirs: u64| ours == theirs || ours == 0 || theirs == 0;
        let (ours, theirs) = (self.wireup.address.contents().profile.place, peer.place);
        match (may_match(ours.machine, theirs.machine), may_match(ours.network, theirs.network)) {
            (true, true) => Distance::Here,
            (true, false) => Distance::OtherNetworkNamespace,
            (false, _) => Distance::OtherHost,
        }
    }

    pub(in crate::engine) fn transport(&self, iface: IfaceId) -> &'static str {
        self.context.domains()[iface.index()].component()
    }

    /// The interfaces that both sides have and that might reach the peer, quickest first; and why not the rest.
    pub(super) fn survey(&self, peer: &Profile) -> (Vec<IfaceId>, Vec<Rejection>) {
        let rejection =
            |transport: &str, reason: String| Rejection { transport: transport.to_owned(), reason };
        let unavailable = missing_transports(&self.context.0.domains);
        let mut rejected: Vec<_> =
            unavailable.map(|u| rejection(u.component, u.reason.to_string())).collect();
        let mut usable = Vec::new();
        for iface in (0..self.ifaces.len() as u8).map(IfaceId) {
            let transport = self.transport(iface);
            let reason = match (self.ifaces[iface.index()].attr().reach, self.distance(peer)) {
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
            let attr = self.ifaces[iface.index()].attr();
            attr.latency.0 + attr.overhead.0
        };
        let speed = |iface: &IfaceId| self.ifaces[iface.index()].attr().bandwidth.0;
        usable.sort_by(|a, b| time(a).total_cmp(&time(b)).then(speed(b).total_cmp(&speed(a))));
        rejected.dedup();
        (usable, rejected)
    }

    pub(super) fn routes(&self, to: &Contents, has_call: bool) -> (VecDeque<Route>, Vec<Rejection>) {
        let ((usable, mut rejected), mut routes) = (self.survey(&to.profile), VecDeque::new());
        let is_here = self.distance(&to.profile) == Distance::Here;
        let by_ip =
            || if has_call { vec![Via::Call] } else { self.sockets_of(to, is_here).map(Via::Ip).collect() };
        for iface in usable.into_iter().filter(|iface| self.ifaces[iface.index()].attr().carries_messages()) {
            let vias = match self.ifaces[iface.index()].attr().reach {
                Reach::Machine | Reach::Worker => vec![Via::Unix],
                Reach::Fabric if is_here && !has_call => vec![Via::Unix],
                Reach::Fabric | Reach::Network => by_ip(),
            };
            if vias.is_empty() {
                let reason =
                    "the peer has no address, among its UCX_NET_DEVICES, that is not also this host's".into();
                rejected.push(Rejection { transport: self.transport(iface).into(), reason });
            }
            routes.extend(vias.into_iter().map(|via| Route { iface, via, was_retried: false }));
        }
        (routes, rejected)
    }

    /// Loopback within one host; then the peer's addresses, those most like one of ours first.
    fn sockets_of(&self, to: &Contents, is_here: bool) -> impl Iterator<Item = SocketAddr> {
        let mut hosts = Vec::new();
        if let Some(network) = &self.context.0.network {
            // A bridge or a container often has the same address on every host.
            hosts.extend(to.hosts.iter().filter(|host| network.device_of(**host).is_none()));
            let likeness = |host: &IpAddr| network.addresses().map(|ours| common_prefix(ours, *host)).max();
            hosts.sort_by_cached_key(|host| std::cmp::Reverse(likeness(host)));
            hosts.splice(..0, network.loopbacks().take(is_here.into()));
        }
        let port = to.port;
        hosts.into_iter().filter_map(move |host| Some(SocketAddr::new(host, port?)))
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
