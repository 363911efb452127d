//! The rail that runs a device's atomics beside a lane of another transport, within one host.
//!
//! A rail outlives its queue pair, which one stale key ends, only if it has a socket on which to agree on the next. The
//! connection's own is read by the lane for messages. So the acceptor makes a pair, and passes one end with its `Welcome`.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rucx_ucs::descriptors::with_room;
use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Offer, PeerToken};
use socket2::{Domain, Socket, Type};

use super::frame::NamedOffer;
use crate::conn::{Cx, Lane};

/// It names no connection. The rail's end must not end one, whose last messages may still be waiting in the other lane.
pub(super) const TOKEN: PeerToken = PeerToken(0);
/// What the socket is called among the offers.
const NAME: &str = "rail-socket";

/// Gives the acceptor's half its socket, and makes the offer of the other end. Without one, the rail still serves until
/// its queue pair fails.
pub(super) fn open_socket(cx: &mut Cx, rail: Lane) -> Option<NamedOffer> {
    let opened = with_room(|| Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None))
        .map_err(|error| Error::os("open a socket", error))
        .and_then(|(ours, theirs)| attach(cx, rail, ours).map(|()| OwnedFd::from(theirs)));
    let theirs = opened
        .inspect_err(|error| rucx_ucs::info!("a rail for atomics will not outlive its queue pair: {error}"))
        .ok()?;
    Some((NAME.into(), Offer { bytes: Vec::new(), fds: vec![Arc::new(Fd::new(theirs))] }))
}

/// Takes that end out of the acceptor's offers.
pub(super) fn find_socket(offers: &mut Vec<NamedOffer>) -> Option<Arc<Fd>> {
    let at = offers.iter().position(|(name, _)| name == NAME)?;
    offers.remove(at).1.fds.pop()
}

/// Gives it to the dialer's half. If that fails, the acceptor's half ends as the socket closes.
pub(super) fn take_socket(cx: &mut Cx, rail: Lane, socket: &Fd) -> Result<()> {
    let socket = with_room(|| socket.as_fd().try_clone_to_owned());
    attach(cx, rail, socket.map_err(|error| Error::os("keep a socket", error))?.into())
}

fn attach(cx: &mut Cx, rail: Lane, socket: Socket) -> Result<()> {
    let device = cx.ifaces.rma(rail.iface).ok_or(Status::Unsupported)?;
    device.carry_messages(rail.ep, &Arc::new(Control::new(socket))).map(drop)
}
