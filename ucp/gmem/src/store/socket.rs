//! Where a store is, and the settings of a connection to it.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use rucx_ucp::raw::{is_partitioned, keep_alive};
use rucx_ucs::{Result, Status};
use rustix::io::Errno;

/// A host that answers nothing for this long is lost.
const SILENCE: Duration = Duration::from_secs(60);
/// How often [`check_host`] is due.
pub(super) const INSPECTION: Duration = Duration::from_secs(5);

/// The addresses of `tcp://host:port`. There is at least one.
pub(crate) fn resolve(url: &str) -> Result<Vec<SocketAddr>> {
    let is_whole = |place: &&str| {
        place.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
    };
    let malformed = || Status::InvalidParam.because(format!("{url:?} is not of the form tcp://host:port"));
    let place = url.strip_prefix("tcp://").filter(is_whole).ok_or_else(malformed)?;
    let unknown = |cause: &str| Status::InvalidAddr.because(format!("cannot resolve {url}: {cause}"));
    let found: Vec<_> = place.to_socket_addrs().map_err(|error| unknown(&error.to_string()))?.collect();
    if found.is_empty() { Err(unknown("it has no address")) } else { Ok(found) }
}

/// Only a host's kernel is judged, so that a rank which is merely stopped stays a member.
pub(super) fn tune(stream: &TcpStream) {
    let _ = stream.set_nodelay(true);
    keep_alive(stream, SILENCE);
}

/// Finds what keep-alive does not: a host that is lost while data waits for it.
pub(super) fn check_host(stream: &TcpStream) -> io::Result<()> {
    if is_partitioned(stream, SILENCE) { Err(Errno::TIMEDOUT.into()) } else { Ok(()) }
}

/// Reads past the stream's timeout, for as long as the other host answers.
pub(super) struct KeepaliveReader<'a>(pub &'a TcpStream);

impl Read for KeepaliveReader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => check_host(self.0)?,
                other => return other,
            }
        }
    }
}
