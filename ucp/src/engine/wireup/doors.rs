//! The sockets on which a worker accepts connections: its own, and its listeners'.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::fork::Fd;
use rucx_ucs::identity::{self, Identity, Place};
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Interest, Reach, Registrar, Token};
use socket2::{Domain, SockAddr, Socket, Type};

use super::{Step, Wireup};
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

pub(super) struct Door {
    socket: Fd<Socket>,
    /// Whether it is a listener of the program's, rather than the worker's own.
    pub is_public: bool,
    is_paused: bool,
    has_complained: bool,
}

/// A non-blocking, close-on-exec stream socket.
pub(super) fn socket(domain: Domain) -> io::Result<Socket> {
    Socket::new(domain, Type::STREAM.nonblocking(), None)
}

/// An abstract name, so that nothing outlives the process.
pub(super) fn unix_address(worker: WorkerId) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0rucx.worker.{:016x}", worker.0))
}

pub(super) fn bind(at: &SockAddr) -> io::Result<Socket> {
    let socket = socket(at.domain())?;
    if at.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // A port that a server has just left is otherwise taken for a minute.
    if at.as_socket().is_some_and(|at| at.port() != 0) {
        socket.set_reuse_address(true)?;
    }
    socket.bind(at)?;
    socket.listen(i32::MAX)?;
    Ok(socket)
}

pub(super) fn add(
    doors: &mut Slab<ListenerId, Door>,
    events: &Registrar,
    socket: Socket,
    is_public: bool,
) -> Result<ListenerId> {
    doors.reserve()?;
    let socket = Fd::new(socket);
    events.add(&socket, Token(doors.next_slot().into()), Interest::Read)?;
    Ok(doors.insert(Door { socket, is_public, is_paused: false, has_complained: false }))
}

/// Opens the doors that a worker's transports need, and gives the address that leads to them.
pub(super) fn open_own(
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
    let (mut port, mut hosts) = (None, Vec::new());
    if let Some(network) = &context.0.network {
        let socket = bind_in_range(context)?;
        port = socket.local_addr().ok().and_then(|at| at.as_socket()).map(|at| at.port());
        add(doors, events, socket, false)?;
        // A fabric's handshake may take any route; only data is kept to the allowed devices.
        hosts = if has(Reach::Network) {
            network.addresses().collect()
        } else {
            network.all_addresses().collect()
        };
        hosts.retain(|host: &std::net::IpAddr| !host.is_loopback());
    }
    Address::new(Contents { profile, secret: Secret(identity::random()?), port, hosts })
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

    pub(super) fn close_door(&mut self, id: ListenerId) {
        self.doors.remove(id).into_iter().for_each(|door| self.door_events.remove(&door.socket));
        let mut cursor = 0;
        let came_by_it =
            |handshake: &super::Handshake| matches!(handshake.step, Step::Stranger { door } if door == id);
        while let Some(stranger) = self.handshakes.next_where(&mut cursor, came_by_it) {
            self.take(stranger);
        }
    }

    pub fn close_doors(&mut self) {
        while let Some(id) = self.doors.next_where(&mut 0, |_| true) {
            self.close_door(id);
        }
    }

    pub(super) fn reopen_doors(&mut self) {
        while let Some(id) = self.doors.next_where(&mut 0, |door| door.is_paused) {
            let Some(door) = self.doors.get_mut(id) else { break };
            door.is_paused = false;
            self.door_events.change(&door.socket, Token(id.slot().into()), Interest::Read);
        }
    }
}

impl Core {
    /// Lets in some of those who are waiting at a door.
    pub(super) fn open_door(&mut self, id: ListenerId) {
        for _ in 0..64 {
            let Some(door) = self.wireup.doors.get_mut(id) else { return };
            let control = match door.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, _)) => Arc::new(Control::new(socket)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    if !std::mem::replace(&mut door.has_complained, true) {
                        rucx_ucs::warn!(
                            "peers are kept waiting: {}",
                            Error::os("accept a connection", error)
                        );
                    }
                    door.is_paused = true;
                    self.wireup.door_events.change(&door.socket, Token(id.slot().into()), Interest::None);
                    return self.wireup.schedule(Instant::now() + PAUSE);
                }
            };
            self.make_room_for_stranger();
            match self.wireup.begin(control, Step::Stranger { door: id }, Some(Instant::now() + INTRODUCTION))
            {
                Ok(handshake) => self.shake(handshake),
                Err(error) => self.note_stray(&error),
            }
        }
    }

    fn make_room_for_stranger(&mut self) {
        let strangers =
            || self.wireup.handshakes.iter().filter(|(_, h)| matches!(h.step, Step::Stranger { .. }));
        if self.wireup.handshakes.len() >= MAX_STRANGERS && strangers().count() >= MAX_STRANGERS {
            let oldest = strangers().min_by_key(|(_, handshake)| handshake.deadline).map(|(id, _)| id);
            oldest.into_iter().for_each(|id| self.shake(id));
            if oldest.and_then(|id| self.wireup.take(id)).is_some() {
                self.note_stray(&Status::ExceedsLimit.because("too many connections are silent"));
            }
        }
    }
}
