//! `ep/<id>/` in a worker's directory.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;

use rucx_ucs::identity::Identity;
use rucx_ucs::tree::snapshot::{self, Rejection, State, Traffic, UNUSED_ENDPOINTS};
use rucx_ucs::tree::{Dir, plain};

use crate::conn::{Connection, Endpoint, endpoints};
use crate::select::Tables;
use crate::types::{ConnId, EndpointId};
use crate::worker::Driver;

/// What has a directory under `ep/`.
#[derive(Clone, Copy)]
enum Name {
    Endpoint(EndpointId),
    /// A peer that has called us, and to which the program has no endpoint.
    Caller(ConnId),
}

impl Name {
    const CALLER: &str = "from-";

    fn all(driver: &Driver) -> impl Iterator<Item = Name> {
        let callers = driver
            .state
            .cx
            .conns
            .iter()
            .filter(|(_, peer)| peer.endpoints().len() == 0 && peer.link.is_some());
        driver.state.cx.endpoints.ids().map(Name::Endpoint).chain(callers.map(|(id, _)| Name::Caller(id)))
    }

    fn parse(text: &str) -> Option<Name> {
        let (prefix, digits) = text.split_once("0x")?;
        let id = u64::from_str_radix(digits, 16).ok()?;
        Some(if prefix == Name::CALLER { Name::Caller(ConnId(id)) } else { Name::Endpoint(EndpointId(id)) })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Name::Endpoint(id) => write!(f, "{:#x}", id.0),
            Name::Caller(id) => write!(f, "{}{:#x}", Name::CALLER, id.0),
        }
    }
}

struct View<'a> {
    name: Name,
    endpoint: Option<&'a Endpoint>,
    peer: &'a Connection,
    state: State,
}

pub(super) fn describe_all(driver: &Driver, dir: &mut Dir) {
    // Going straight to the one that is asked for keeps a walk of many endpoints linear.
    let names: Vec<_> = match dir.focus().split('/').next() {
        None | Some("") => Name::all(driver).collect(),
        Some(name) => Name::parse(name).into_iter().collect(),
    };
    let mut printed = PrintedTables::default();
    for name in names {
        with_view(driver, name, |view| dir.dir(&name.to_string(), |dir| view.describe(dir, &mut printed)));
    }
}

/// Most endpoints share their tables, and printing those takes longer than all the rest of a description.
#[derive(Default)]
struct PrintedTables(HashMap<*const Tables, String>);

impl PrintedTables {
    fn of(&mut self, tables: &Tables) -> &str {
        self.0.entry(tables).or_insert_with(|| tables.all().iter().map(ToString::to_string).collect())
    }
}

/// With the number of unused ones that it leaves out.
pub(super) fn summarize_all(driver: &Driver) -> (Vec<snapshot::Endpoint>, u64) {
    let (mut listed, mut unused) = (Vec::new(), 0);
    for name in Name::all(driver) {
        let is_unused = View::of(driver, name).is_none_or(|view| view.state == State::Unused);
        unused += usize::from(is_unused);
        if !is_unused || unused <= UNUSED_ENDPOINTS {
            listed.extend(with_view(driver, name, |view| view.summarize()));
        }
    }
    (listed, unused.saturating_sub(UNUSED_ENDPOINTS) as u64)
}

fn with_view<T>(driver: &Driver, name: Name, look: impl FnOnce(View<'_>) -> T) -> Option<T> {
    match name {
        Name::Endpoint(id) if driver.state.cx.endpoints.is_dormant(id) => {
            let (endpoint, peer) = endpoints::preview(&driver.state.cx, id).ok()?;
            Some(look(View { name, endpoint: Some(&endpoint), peer: &peer, state: State::Unused }))
        }
        _ => View::of(driver, name).map(look),
    }
}

impl<'a> View<'a> {
    fn of(driver: &'a Driver, name: Name) -> Option<View<'a>> {
        let (endpoint, id) = match name {
            Name::Endpoint(id) => {
                driver.state.cx.endpoints.get(id).map(|endpoint| (Some(endpoint), endpoint.conn))?
            }
            Name::Caller(id) => (None, id),
        };
        let peer = driver.state.cx.conns.get(id)?;
        let state = match peer.error() {
            Some(_) if peer.ended_on_purpose() => State::Closed,
            Some(_) => State::Failed,
            None if peer.link.is_some() => State::Connected,
            None if driver.wireup.is_dialling(id) => State::Connecting,
            None => State::Unused,
        };
        Some(View { name, endpoint, peer, state })
    }

    fn identity(&self) -> Option<&'a Identity> {
        self.peer.profile.as_ref().map(|profile| &profile.identity)
    }

    fn describe(&self, dir: &mut Dir, printed: &mut PrintedTables) {
        let peer = self.peer;
        dir.file("peer_name", peer);
        dir.file("state", self.state);
        if let Some(endpoint) = self.endpoint {
            dir.file("error_mode", if endpoint.handles_errors { "peer" } else { "none" });
        }
        if let Some(local) = self.identity().filter(|peer| peer.host == Identity::ours().host) {
            dir.link_to_peer("peer", local);
        }
        if self.state == State::Unused {
            return;
        }
        if let Some(endpoint) = self.endpoint {
            dir.file_with("name", || plain(&endpoint.name));
            dir.file_with("sent", || {
                let traffic = endpoint.sent.traffic();
                lines(traffic.map(|t| format!("{} messages={} bytes={}", t.protocol, t.messages, t.bytes)))
            });
        }
        if let Some(error) = peer.error() {
            dir.file_with("error", || plain(&error.to_string()));
        }
        dir.file(
            "received",
            format_args!("messages={} bytes={}", peer.received.messages, peer.received.bytes),
        );
        dir.file_with("lanes", || lines(peer.lanes.iter().map(ToString::to_string)));
        dir.file_with("rejected", || {
            lines(peer.rejected.iter().map(|r| format!("{}: {}", r.transport, r.reason)))
        });
        if let Some(link) = &peer.link {
            dir.file_with("protocols", || printed.of(link.tables()));
        }
        if let Some((local, remote)) = peer.sockets {
            dir.dir("local_address", |dir| describe_socket(local, dir));
            dir.dir("remote_address", |dir| describe_socket(remote, dir));
        }
    }

    fn summarize(&self) -> snapshot::Endpoint {
        let (peer, mut summary) = (self.peer, snapshot::Endpoint::default());
        (summary.name, summary.peer, summary.state) =
            (self.name.to_string(), self.identity().cloned(), self.state);
        summary.error = peer.error().map(ToString::to_string);
        summary.received = Traffic { messages: peer.received.messages, bytes: peer.received.bytes };
        summary.is_refused = peer.credit.is_refused();
        summary.lanes = peer.lanes.iter().map(ToString::to_string).collect();
        let rejected = peer.rejected.iter().cloned();
        summary.rejected = rejected.map(|r| Rejection { transport: r.transport, reason: r.reason }).collect();
        for sent in self.endpoint.into_iter().flat_map(|endpoint| endpoint.sent.traffic()) {
            summary
                .sent
                .insert(sent.protocol.name().into(), Traffic { messages: sent.messages, bytes: sent.bytes });
        }
        summary
    }
}

fn describe_socket(address: SocketAddr, dir: &mut Dir) {
    let ip = address.ip().to_canonical();
    dir.file(if ip.is_ipv4() { "IPv4" } else { "IPv6" }, ip);
    dir.file("port", address.port());
}

fn lines(items: impl Iterator<Item = String>) -> String {
    items.map(|item| plain(&item) + "\n").collect()
}
