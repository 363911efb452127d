//! The rail that runs a device's atomics beside a lane of another transport, within one host.
//!
//! A rail outlives its queue pair, which one stale key ends, only if it has a socket on which to agree on the next. The
//! connection's own is read by the lane for messages, and a handshake may be unable to pass a descriptor. So the dialer
//! listens under a name that it offers, and the acceptor connects there before it says `Welcome`.

use std::io;
use std::sync::Arc;

use rucx_ucs::descriptors::with_room;
use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, Status, identity};
use rucx_uct::{Control, Offer, PeerToken};
use socket2::{Domain, SockAddr, Socket};

use super::frame::NamedOffer;
use super::sockets;
use crate::conn::{Cx, Lane};

/// It names no connection. The rail's end must not end one, whose last messages may still be waiting in the other lane.
pub(super) const TOKEN: PeerToken = PeerToken(0);
/// What the socket is called among the offers.
const NAME: &str = "rail-socket";

fn address(name: [u8; 8]) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0rucx.rail.{:016x}", u64::from_le_bytes(name)))
}

/// Where the dialer waits for its end of the socket.
pub(crate) struct Door(Fd<Socket>);

impl Door {
    pub fn open() -> Result<(Door, NamedOffer)> {
        let name = identity::random()?.to_le_bytes();
        let socket = address(name).and_then(|at| sockets::bind(&at));
        let door = Door(Fd::new(socket.map_err(|error| Error::os("listen on a Unix socket", error))?));
        Ok((door, (NAME.into(), Offer { bytes: name.into(), fds: Vec::new() })))
    }

    /// Gives the dialer's half its socket. If that fails, the acceptor's half ends as the socket closes.
    pub fn let_in(self, cx: &mut Cx, rail: Lane) -> Result<()> {
        loop {
            let accepted = with_room(|| self.0.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK));
            let control = Control::new(accepted.map_err(|error| Error::os("accept a connection", error))?.0);
            // Any user can connect to an abstract name.
            if control.credentials()?.same_user {
                return attach(cx, rail, control);
            }
        }
    }
}

/// Takes the dialer's offer of a door, or the acceptor's answer, out of the others.
pub(super) fn find_offer(offers: &mut Vec<NamedOffer>) -> Option<Offer> {
    let at = offers.iter().position(|(name, _)| name == NAME)?;
    Some(offers.remove(at).1)
}

/// Gives the acceptor's half its socket, and makes the answer that says so.
pub(super) fn call(cx: &mut Cx, rail: Lane, door: &Offer) -> Result<NamedOffer> {
    let name = door.bytes[..].try_into().map_err(|_| Status::InvalidParam)?;
    let opened = address(name).and_then(|to| Ok((Control::new(sockets::socket(Domain::UNIX)?), to)));
    let (control, to) = opened.map_err(|error| Error::os("open a socket", error))?;
    sockets::start_connecting(control.socket(), &to)?;
    if !control.credentials()?.same_user {
        return Err(Status::Unreachable.because("the peer belongs to another user"));
    }
    attach(cx, rail, control).map(|()| (NAME.into(), Offer { bytes: Vec::new(), fds: Vec::new() }))
}

/// Without a socket, the rail still serves until its queue pair fails.
pub(super) fn note_failure(error: &Error) {
    rucx_ucs::info!("a rail for atomics will not outlive its queue pair: {error}");
}

fn attach(cx: &mut Cx, rail: Lane, control: Control) -> Result<()> {
    let device = cx.ifaces.rma(rail.iface).ok_or(Status::Unsupported)?;
    device.carry_messages(rail.ep, &Arc::new(control)).map(drop)
}
