//! The socket over which two workers exchange offers, and by which each sees the other die.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rucx_ucs::config::Config;
use rucx_ucs::fork::Fd;
use rucx_ucs::identity::Pid;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Error, Result, Status, descriptors};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use socket2::Socket;

use super::knock::Knocker;
use super::socket::{PARTITION_TIMEOUT, caps_pauses, keep_alive, silence};

/// A connected, non-blocking stream socket, Unix or TCP.
#[derive(Debug)]
pub struct Control {
    socket: Fd<Socket>,
    knocker: Mutex<Knocker>,
}

/// Who is behind a Unix socket, in this process's namespaces.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// `None` if the process is not visible from here.
    pub pid: Option<Pid>,
    /// Whether it runs as our user.
    pub same_user: bool,
}

impl Control {
    /// Takes over a non-blocking, close-on-exec socket, whose number may change.
    pub fn new(socket: Socket) -> Control {
        Control { socket: Fd::new(descriptors::place(socket.into()).into()), knocker: Mutex::default() }
    }

    /// The socket itself.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Our address and the peer's, if this is an IP socket.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        let plain = |address: socket2::SockAddr| {
            let mut at = address.as_socket()?;
            // This keeps the scope of a link-local address.
            at.set_ip(at.ip().to_canonical());
            Some(at)
        };
        Some((plain(self.socket.local_addr().ok()?)?, plain(self.socket.peer_addr().ok()?)?))
    }

    /// Who made the other end of a Unix socket.
    pub fn credentials(&self) -> Result<Credentials> {
        // rustix cannot represent the pid 0 of another namespace.
        let peer = getsockopt(self, PeerCredentials)
            .map_err(|error| Error::os("read a socket's credentials", std::io::Error::from(error)))?;
        Ok(Credentials {
            pid: (peer.pid() > 0).then_some(Pid(peer.pid() as u32)),
            same_user: peer.uid() == rustix::process::geteuid().as_raw(),
        })
    }

    /// Makes a socket that waits for a handshake's answer fail if the peer's host is cut off meanwhile.
    pub fn watch_for_partition(&self, config: &Config) {
        if self.addresses().is_some_and(|(_, remote)| !remote.ip().is_loopback()) {
            let timeout = config.get(&PARTITION_TIMEOUT).duration();
            keep_alive(self, timeout);
            // A handshake never fills a window, so this cannot condemn a peer that is only stopped.
            let _ =
                self.socket.set_tcp_user_timeout(Some(timeout.min(Duration::from_millis(i32::MAX as u64))));
        }
    }

    /// Whether the peer's kernel has ignored us for `timeout`. It is to be asked every half second while data waits.
    pub(crate) fn is_cut_off(&self, timeout: Duration) -> bool {
        match silence(self) {
            None => false,
            Some(silence) if caps_pauses(self) => silence >= timeout,
            Some(silence) => self.knocker.lock().is_lost(silence, timeout, || self.addresses()),
        }
    }

    /// Whether the other end is still open.
    pub fn is_open(&self) -> bool {
        let mut watched = [PollFd::new(self, PollFlags::RDHUP)];
        !matches!(poll(&mut watched, Some(&Timespec::default())), Ok(1))
    }

    /// Makes the peer's end readable. If its buffer is full, it is readable already.
    #[cold]
    pub fn wake(&self) {
        let _ = rustix::net::send(self, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }

    /// Discards the bytes of [`Control::wake`]. An error means that the peer is gone.
    pub fn clear_wakes(&self) -> Result<()> {
        self.read(&mut [0; 256]).map(drop)
    }

    /// Takes the bytes that have come, if any, and says how many. An error means that the peer is gone.
    pub(crate) fn read(&self, into: &mut [u8]) -> Result<usize> {
        match rustix::net::recv(self, into, RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::CONNRESET) => Err(peer_gone()),
            Ok((len, _)) => Ok(len),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(error) => Err(Error::os("hear from the peer", error)),
        }
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The error for a connection that the other end has closed.
pub(crate) fn peer_gone() -> Error {
    Status::ConnectionReset.because("it has closed its connection or exited")
}
