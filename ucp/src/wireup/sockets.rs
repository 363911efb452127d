//! Opening, binding and connecting a socket, without blocking.

use std::io;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::Control;
use socket2::{Domain, SockAddr, Socket, Type};

/// A non-blocking, close-on-exec stream socket.
pub(crate) fn socket(domain: Domain) -> io::Result<Socket> {
    rucx_ucs::descriptors::with_room(|| Socket::new(domain, Type::STREAM.nonblocking(), None))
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

/// Starts to connect. `Status::Busy` means that a Unix socket's backlog is full.
pub(crate) fn start_connecting(socket: &Socket, to: &SockAddr) -> Result<()> {
    match socket.connect(to) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock && to.is_unix() => {
            Err(Status::Busy.because("its backlog is full"))
        }
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(connect_error(error)),
        _ => Ok(()),
    }
}

pub(crate) fn has_connected(control: &Control) -> Result<bool> {
    match control.socket().take_error() {
        Ok(None) => Ok(control.socket().peer_addr().is_ok()),
        Ok(Some(error)) | Err(error) => Err(connect_error(error)),
    }
}

/// A client expects to find no listener at times, and tells that from a host that cannot be reached.
fn connect_error(error: io::Error) -> Error {
    let is_refused = error.kind() == io::ErrorKind::ConnectionRefused;
    let error = Error::os("connect", error);
    if is_refused { Status::NotConnected.because(error.to_string()) } else { error }
}
