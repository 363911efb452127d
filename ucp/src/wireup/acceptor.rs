//! The sockets on which a worker accepts connections: its own, and its listeners'.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::fork::Fd;
use rucx_ucs::identity::{self, Identity, Place};
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Interest, Network, Reach, Registrar, Token};
use rustix::io::Errno;
use socket2::{SockAddr, Socket};

use super::handshakes::{Handshakes, Step};
use super::routes::MAX_LINKS;
use super::shortage::Relief;
use super::sockets::bind;
use super::{descriptors, frame, ports};
use crate::collections::{Id, Slab};
use crate::conn::Cx;
use crate::context::Shared as Context;
use crate::types::{ListenerId, WorkerId};
use crate::wire::{Address, Contents, Profile, Secret};

/// How long a caller has to say who it is.
const INTRODUCTION: Duration = Duration::from_secs(5);
/// How long a socket is paused when there is no descriptor for a connection.
const PAUSE: Duration = Duration::from_millis(100);
/// How long a socket lets nobody in, for want of descriptors, before clients are turned away.
const STARVATION: Duration = Duration::from_secs(5);
/// The descriptors that a worker's own socket leaves free, for the segments that come with a `Hello`.
const OWN_HEADROOM: usize = 4;
/// Those that a listener leaves free: each client that it lets in may need a second socket for a while.
const LISTENER_HEADROOM: usize = 16;
/// How many callers are let in before other work has its turn.
const BATCH: usize = 64;
/// With more callers than this that have not said who they are, the one that has been silent the longest is dropped.
pub(super) const MAX_UNIDENTIFIED: usize = 256;

struct Listening {
    socket: Fd<Socket>,
    /// Whether it is a listener of the program's, rather than the worker's own.
    pub is_public: bool,
    /// Since when somebody has waited and nobody has been let in.
    starved_since: Option<Instant>,
    has_complained: bool,
}

/// An abstract name, so that nothing outlives the process.
pub(crate) fn unix_address(worker: WorkerId) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0rucx.worker.{:016x}", worker.0))
}

/// Opens the sockets that a worker's transports need, and gives the address that leads to them.
fn open_own(context: &Context, acceptor: &mut Acceptor) -> Result<Address> {
    let has = |reach| context.memory.domains().iter().any(|domain| domain.iface_attr().reach == reach);
    let profile = Profile {
        worker: WorkerId(identity::random()?),
        context: context.memory.id,
        identity: Identity::ours().clone(),
        place: Place::here(),
        transports: context.memory.domains().iter().map(|domain| domain.component().to_owned()).collect(),
    };
    if has(Reach::Machine) || has(Reach::Fabric) {
        let bound = unix_address(profile.worker).and_then(|at| bind(&at));
        acceptor.add(bound.map_err(|error| Error::os("listen on a Unix socket", error))?, false)?;
    }
    let (mut port, mut hosts, mut handshake_hosts) = (None, Vec::new(), Vec::new());
    if let Some(network) = &context.network {
        let socket = bind_in_range(context)?;
        port = socket.local_addr().ok().and_then(|at| at.as_socket()).map(|at| at.port());
        acceptor.add(socket, false)?;
        (hosts, handshake_hosts) = hosts_to_publish(network.addresses(), network.all_addresses(), has);
    }
    let ports = ports::survey(&context.memory, context.selector.tuning.max_rails);
    Address::new(Contents {
        profile,
        secret: Secret(identity::random()?),
        port,
        hosts,
        handshake_hosts,
        ports,
    })
}

/// The addresses that may carry data, and the further ones that a fabric's handshake may take.
fn hosts_to_publish(
    allowed: impl Iterator<Item = IpAddr>,
    all: impl Iterator<Item = IpAddr>,
    has: impl Fn(Reach) -> bool,
) -> (Vec<IpAddr>, Vec<IpAddr>) {
    let for_data = worth_dialling(allowed.filter(|_| has(Reach::Network)));
    let for_handshakes = worth_dialling(all.filter(|host| has(Reach::Fabric) && !for_data.contains(host)));
    (for_data, for_handshakes)
}

/// Those of our addresses that another host might reach, the link-local ones last.
fn worth_dialling(ours: impl Iterator<Item = IpAddr>) -> Vec<IpAddr> {
    let (local, routed): (Vec<_>, _) =
        ours.filter(|host| !host.is_loopback()).partition(|host| Network::is_link_local(*host));
    routed.into_iter().chain(local.into_iter().take(MAX_LINKS)).collect()
}

fn bind_in_range(context: &Context) -> Result<Socket> {
    for port in context.selector.tuning.ports.ports() {
        let bound = match bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into()) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into())
            }
            bound => bound,
        };
        match bound {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => return bound.map_err(|error| Error::os("listen on a TCP port", error)),
        }
    }
    Err(Status::Busy.because("every port of UCX_TCP_PORT_RANGE is taken; each worker needs one"))
}

pub(crate) struct Acceptor {
    sockets: Slab<ListenerId, Listening>,
    /// Those that are not watched just now, for want of descriptors.
    paused: Vec<ListenerId>,
    events: Registrar,
}

impl Acceptor {
    /// Gives the worker's address too.
    pub fn open(context: &Context, events: Registrar) -> Result<(Acceptor, Address)> {
        let mut acceptor = Acceptor { sockets: Slab::default(), paused: Vec::new(), events };
        open_own(context, &mut acceptor).map(|address| (acceptor, address))
    }

    pub fn add(&mut self, socket: Socket, is_public: bool) -> Result<ListenerId> {
        self.sockets.reserve()?;
        let socket = Fd::new(socket);
        self.events.add(&socket, Token(self.sockets.next_slot().into()), Interest::Read)?;
        Ok(self.sockets.insert(Listening { socket, is_public, starved_since: None, has_complained: false }))
    }

    pub fn listeners(&self) -> impl Iterator<Item = (ListenerId, SocketAddr)> {
        let public = self.sockets.iter().filter(|(_, it)| it.is_public);
        public.filter_map(|(id, it)| Some((id, it.socket.local_addr().ok()?.as_socket()?)))
    }

    pub fn is_listening(&self, listener: ListenerId) -> bool {
        self.sockets.get(listener).is_some_and(|it| it.is_public)
    }

    pub fn close(&mut self, handshakes: &mut Handshakes, id: ListenerId) {
        if let Some(closed) = self.sockets.remove(id) {
            self.events.remove(&closed.socket);
        }
        let came_by_it = |caller: &_| {
            handshakes
                .get(*caller)
                .is_some_and(|it| matches!(it.step, Step::Unidentified { socket } if socket == id))
        };
        for caller in handshakes.unidentified().filter(came_by_it).collect::<Vec<_>>() {
            handshakes.remove(caller);
        }
    }

    pub fn close_all(&mut self, handshakes: &mut Handshakes) {
        let mut cursor = 0;
        while let Some(id) = self.sockets.next_where(&mut cursor, |_| true) {
            self.close(handshakes, id);
        }
        handshakes.remove_peerless();
    }

    pub fn resume(&mut self) {
        while let Some(id) = self.paused.pop() {
            self.watch(id, Interest::Read);
        }
    }

    fn watch(&self, id: ListenerId, interest: Interest) {
        if let Some(it) = self.sockets.get(id) {
            self.events.change(&it.socket, Token(id.slot().into()), interest);
        }
    }

    /// Lets in some of those who are waiting at a socket, but leaves the descriptors that finish their handshakes.
    pub fn accept(&mut self, cx: &mut Cx, handshakes: &mut Handshakes, token: Token, relief: Relief) {
        let Some((id, is_public)) = self.sockets.at(token.0 as u32).map(|(id, it)| (id, it.is_public)) else {
            return;
        };
        let headroom = if is_public { LISTENER_HEADROOM } else { OWN_HEADROOM };
        let wanted = MAX_UNIDENTIFIED.saturating_sub(handshakes.unidentified().len()).clamp(1, BATCH);
        let room = descriptors::count_free(headroom + wanted).saturating_sub(headroom);
        if room == 0 {
            return self.keep_waiting(cx, handshakes, id, (Errno::MFILE.into(), relief));
        }
        for _ in 0..room {
            let Some(listening) = self.sockets.get_mut(id) else { return };
            let control = match listening.accept() {
                Ok(Some(control)) => Arc::new(control),
                Ok(None) => return,
                Err(error) => return self.keep_waiting(cx, handshakes, id, (error, relief)),
            };
            listening.starved_since = None;
            let begun = handshakes.begin(
                control,
                Step::Unidentified { socket: id },
                Some(Instant::now() + INTRODUCTION),
            );
            begun.unwrap_or_else(|error| handshakes.note_stray(&error));
        }
    }

    /// Pauses a socket. A peer that has our address waits on, but a listener's client is refused at last.
    fn keep_waiting(
        &mut self,
        cx: &mut Cx,
        handshakes: &mut Handshakes,
        id: ListenerId,
        (cause, relief): (io::Error, Relief),
    ) {
        let Some(listening) = self.sockets.get_mut(id) else { return };
        let (now, error) = (Instant::now(), Error::os("accept a connection", cause));
        let is_starved =
            now - *listening.starved_since.get_or_insert(now) >= STARVATION.min(cx.tuning().connect_timeout);
        if (is_starved || relief != Relief::Soon) && !std::mem::replace(&mut listening.has_complained, true) {
            rucx_ucs::warn!("peers are kept waiting: {error}");
        }
        if is_starved && listening.is_public && listening.turn_away(&error) {
            return;
        }
        if is_starved && !listening.is_public {
            // Clients that were accepted and have yet to connect may hold the very descriptors that they wait for.
            for &client in handshakes.invitations().values().take(LISTENER_HEADROOM) {
                handshakes
                    .with(client)
                    .filter_map(|(id, _)| handshakes.get(id))
                    .for_each(|call| frame::refuse(&call.control, &error));
                cx.fail(client, error.clone());
            }
        }
        self.watch(id, Interest::None);
        self.paused.push(id);
        handshakes.schedule(now + PAUSE);
    }
}

impl Listening {
    /// The next of those who are waiting.
    fn accept(&self) -> io::Result<Option<Control>> {
        loop {
            match self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, _)) => return Ok(Some(Control::new(socket))),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Refuses some of those who are waiting. False if there is no descriptor even for that.
    fn turn_away(&mut self, error: &Error) -> bool {
        for _ in 0..BATCH {
            match self.accept() {
                Ok(Some(control)) => {
                    // Closing with the request unread would reset the connection, and might lose the answer.
                    let _ = frame::Reader::default().read(&control);
                    frame::refuse(&control, error);
                }
                Ok(None) => {
                    self.starved_since = None;
                    break;
                }
                Err(_) => return false,
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fabrics_handshake_may_take_a_device_that_is_not_allowed() {
        let all = ["127.0.0.1", "fe80::1", "192.0.2.1"].map(|host| host.parse::<IpAddr>().unwrap());
        let publish = |reaches: &[Reach]| {
            hosts_to_publish(all.into_iter().take(1), all.into_iter(), |reach| reaches.contains(&reach))
        };
        assert_eq!(publish(&[Reach::Fabric, Reach::Network]), (vec![], vec![all[2], all[1]]));
        assert_eq!(publish(&[Reach::Network]), (vec![], vec![]));
    }
}
