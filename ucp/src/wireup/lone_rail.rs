//! The rail that runs a device's atomics beside a lane of another transport, within one host.
//!
//! A rail outlives its queue pair, which one stale key ends, only if it has a socket on which to agree on the next. The
//! connection's own is read by the lane for messages, and a handshake may be unable to pass a descriptor. So the dialer
//! listens under a name that it offers. The acceptor connects there, and gives a password, before it says `Welcome`.

use std::io::{self, Read};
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

/// Unlike the name, it is not listed in `/proc`.
type Password = [u8; 8];

fn address(name: [u8; 8]) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0rucx.rail.{:016x}", u64::from_le_bytes(name)))
}

/// Where the dialer waits for its end of the socket.
pub(crate) struct Door(Fd<Socket>, Password);

impl Door {
    pub fn open() -> Result<(Door, NamedOffer)> {
        let (name, password) = (identity::random()?.to_le_bytes(), identity::random()?.to_le_bytes());
        let socket = address(name).and_then(|at| sockets::bind(&at));
        let socket = Fd::new(socket.map_err(|error| Error::os("listen on a Unix socket", error))?);
        let offer = Offer { bytes: [name, password].concat(), fds: Vec::new() };
        Ok((Door(socket, password), (NAME.into(), offer)))
    }

    /// Gives the dialer's half its socket. If that fails, the acceptor's half ends as the socket closes.
    pub fn let_in(self, cx: &mut Cx, rail: Lane) -> Result<()> {
        attach(cx, rail, self.accept()?)
    }

    fn accept(&self) -> Result<Control> {
        loop {
            let accepted = with_room(|| self.0.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK));
            let control = Control::new(accepted.map_err(|error| Error::os("accept a connection", error))?.0);
            // Any user can connect to an abstract name.
            let mut given = Password::default();
            if control.credentials()?.same_user
                && control.socket().read_exact(&mut given).is_ok()
                && given == self.1
            {
                return Ok(control);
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
    attach(cx, rail, connect(door)?).map(|()| (NAME.into(), Offer { bytes: Vec::new(), fds: Vec::new() }))
}

fn connect(door: &Offer) -> Result<Control> {
    let (&name, password) = door.bytes.split_first_chunk().ok_or(Status::InvalidParam)?;
    let opened = address(name).and_then(|to| Ok((Control::new(sockets::socket(Domain::UNIX)?), to)));
    let (control, to) = opened.map_err(|error| Error::os("open a socket", error))?;
    sockets::start_connecting(control.socket(), &to)?;
    if !control.credentials()?.same_user {
        return Err(Status::Unreachable.because("the peer belongs to another user"));
    }
    let sent = control.socket().send_with_flags(password, libc::MSG_NOSIGNAL);
    sent.map_err(|error| Error::os("send", error)).map(|_| control)
}

/// Without a socket, the rail still serves until its queue pair fails.
pub(super) fn note_failure(error: &Error) {
    rucx_ucs::info!("a rail for atomics will not outlive its queue pair: {error}");
}

fn attach(cx: &mut Cx, rail: Lane, control: Control) -> Result<()> {
    let device = cx.ifaces.rma(rail.iface).ok_or(Status::Unsupported)?;
    device.carry_messages(rail.ep, &Arc::new(control)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_that_knows_only_the_name_is_passed_over() {
        let (door, (_, offer)) = Door::open().unwrap();
        let with = |password: &[u8]| Offer { bytes: [&offer.bytes[..8], password].concat(), fds: Vec::new() };
        let strangers = [&[][..], &[0; 8]].map(|password| connect(&with(password)).unwrap());
        let peer = connect(&offer).unwrap();
        let _accepted = door.accept().unwrap();
        assert_eq!((strangers.map(|stranger| stranger.is_open()), peer.is_open()), ([false; 2], true));
    }
}
