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
use socket2::{Domain, SockAddr, Socket, Type};

use super::routes::MAX_LINKS;
use super::{Step, Wireup, descriptors, frame};
use crate::engine::Core;
use crate::engine::address::{Address, Contents, Profile, Secret};
use crate::engine::context::Context;
use crate::engine::slab::{Id, Slab};
use crate::engine::types::{ListenerId, WorkerId};

/// How long a stranger has to say who it is.
const INTRODUCTION: Duration = Duration::from_secs(5);
/// With more strangers than this, the one that has been silent the longest is dropped.
const MAX_STRANGERS: usize = 256;
/// How long a door stays shut when there is no descriptor for a connection.
const PAUSE: Duration = Duration::from_millis(100);
/// How long a door lets nobody in, for want of descriptors, before clients are turned away.
const STARVATION: Duration = Duration::from_secs(5);
/// The descriptors that a worker's own door leaves free, for the segments that come with a `Hello`.
const OWN_HEADROOM: usize = 4;
/// Those that a listener leaves free: each client that it lets in may need a second socket for a while.
const LISTENER_HEADROOM: usize = 16;
/// How many callers are let in before other work has its turn.
const BATCH: usize = 64;

pub(crate) struct Door {
    socket: Fd<Socket>,
    /// Whether it is a listener of the program's, rather than the worker's own.
    pub is_public: bool,
    /// Since when somebody has waited and nobody has been let in.
    starved_since: Option<Instant>,
    has_complained: bool,
}

/// A non-blocking, close-on-exec stream socket.
pub(crate) fn socket(domain: Domain) -> io::Result<Socket> {
    Socket::new(domain, Type::STREAM.nonblocking(), None)
}

/// An abstract name, so that nothing outlives the process.
pub(crate) fn unix_address(worker: WorkerId) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0rucx.worker.{:016x}", worker.0))
}

pub(crate) fn bind(at: &SockAddr) -> io::Result<Socket> {
    let socket = socket(at.domain())?;
    if at.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // A port that a server has just left is otherwise taken for a minute. Both the old socket and the new must
    // allow that, but one that does so too early may be given a port that another is about to listen on.
    socket.set_reuse_address(at.as_socket().is_some_and(|at| at.port() != 0))?;
    socket.bind(at)?;
    socket.set_reuse_address(true)?;
    socket.listen(i32::MAX)?;
    Ok(socket)
}

pub(crate) fn add(
    doors: &mut Slab<ListenerId, Door>,
    events: &Registrar,
    socket: Socket,
    is_public: bool,
) -> Result<ListenerId> {
    doors.reserve()?;
    let socket = Fd::new(socket);
    events.add(&socket, Token(doors.next_slot().into()), Interest::Read)?;
    Ok(doors.insert(Door { socket, is_public, starved_since: None, has_complained: false }))
}

/// Opens the doors that a worker's transports need, and gives the address that leads to them.
pub(crate) fn open_own(
    context: &Context,
    doors: &mut Slab<ListenerId, Door>,
    events: &Registrar,
) -> Result<Address> {
    let has = |reach| context.domains().iter().any(|domain| domain.iface_attr().reach == reach);
    let profile = Profile {
        worker: WorkerId(identity::random()?),
        context: context.0.id,
        identity: Identity::ours().clone(),
        place: Place::here(),
        transports: context.domains().iter().map(|domain| domain.component().to_owned()).collect(),
    };
    if has(Reach::Machine) || has(Reach::Fabric) {
        let bound = unix_address(profile.worker).and_then(|at| bind(&at));
        add(doors, events, bound.map_err(|error| Error::os("listen on a Unix socket", error))?, false)?;
    }
    let (mut port, mut hosts, mut handshake_hosts) = (None, Vec::new(), Vec::new());
    if let Some(network) = &context.0.network {
        let socket = bind_in_range(context)?;
        port = socket.local_addr().ok().and_then(|at| at.as_socket()).map(|at| at.port());
        add(doors, events, socket, false)?;
        (hosts, handshake_hosts) = hosts_to_publish(network.addresses(), network.all_addresses(), has);
    }
    Address::new(Contents { profile, secret: Secret(identity::random()?), port, hosts, handshake_hosts })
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
    for port in context.0.tuning.ports.ports() {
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

impl Wireup {
    pub fn listeners(&self) -> impl Iterator<Item = (ListenerId, SocketAddr)> {
        let public = self.doors.iter().filter(|(_, door)| door.is_public);
        public.filter_map(|(id, door)| Some((id, door.socket.local_addr().ok()?.as_socket()?)))
    }

    pub fn is_listening(&self, listener: ListenerId) -> bool {
        self.doors.get(listener).is_some_and(|door| door.is_public)
    }

    pub(crate) fn close_door(&mut self, id: ListenerId) {
        self.doors.remove(id).into_iter().for_each(|door| self.door_events.remove(&door.socket));
        let came_by_it = |stranger: &_| {
            self.handshakes
                .get(*stranger)
                .is_some_and(|it| matches!(it.step, Step::Stranger { door } if door == id))
        };
        for stranger in self.handshakes.strangers().filter(came_by_it).collect::<Vec<_>>() {
            self.handshakes.remove(stranger);
        }
    }

    pub fn close_doors(&mut self) {
        let mut cursor = 0;
        while let Some(id) = self.doors.next_where(&mut cursor, |_| true) {
            self.close_door(id);
        }
        self.handshakes.remove_peerless();
    }

    pub(crate) fn reopen_doors(&mut self) {
        while let Some(id) = self.paused_doors.pop() {
            self.watch_door(id, Interest::Read);
        }
    }

    fn watch_door(&self, id: ListenerId, interest: Interest) {
        if let Some(door) = self.doors.get(id) {
            self.door_events.change(&door.socket, Token(id.slot().into()), interest);
        }
    }
}

impl Door {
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

impl Core {
    /// Lets in some of those who are waiting at a door, but leaves the descriptors that finish their handshakes.
    pub(crate) fn open_door(&mut self, id: ListenerId) {
        let headroom = if self.wireup.is_listening(id) { LISTENER_HEADROOM } else { OWN_HEADROOM };
        let room = descriptors::count_free(headroom + BATCH).saturating_sub(headroom);
        if room == 0 {
            return self.keep_waiting(id, Errno::MFILE.into());
        }
        for _ in 0..room {
            let Some(door) = self.wireup.doors.get_mut(id) else { return };
            let control = match door.accept() {
                Ok(Some(control)) => Arc::new(control),
                Ok(None) => return,
                Err(error) => return self.keep_waiting(id, error),
            };
            door.starved_since = None;
            self.make_room_for_stranger();
            match self.wireup.begin(control, Step::Stranger { door: id }, Some(Instant::now() + INTRODUCTION))
            {
                Ok(handshake) => self.shake(handshake),
                Err(error) => self.note_stray(&error),
            }
        }
    }

    /// Shuts a door for a while. A peer that has our address waits on, but a listener's client is refused at last.
    fn keep_waiting(&mut self, id: ListenerId, cause: io::Error) {
        let Some(door) = self.wireup.doors.get_mut(id) else { return };
        let (now, error) = (Instant::now(), Error::os("accept a connection", cause));
        if !std::mem::replace(&mut door.has_complained, true) {
            rucx_ucs::warn!("peers are kept waiting: {error}");
        }
        let patience = STARVATION.min(self.context.0.tuning.connect_timeout);
        let is_starved = now - *door.starved_since.get_or_insert(now) >= patience;
        if is_starved && door.is_public && door.turn_away(&error) {
            return;
        }
        if is_starved && !door.is_public {
            // They may hold the very descriptors that they are waiting for.
            self.withdraw_invitations(LISTENER_HEADROOM, &error);
        }
        self.wireup.watch_door(id, Interest::None);
        self.wireup.paused_doors.push(id);
        self.wireup.schedule(now + PAUSE);
    }

    fn make_room_for_stranger(&mut self) {
        let is_crowded = self.wireup.handshakes.strangers().len() >= MAX_STRANGERS;
        let oldest = self.wireup.handshakes.strangers().next().filter(|_| is_crowded);
        if let Some(oldest) = oldest {
            self.end_if_silent(oldest, Status::ExceedsLimit.because("too many connections are silent"));
        }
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
