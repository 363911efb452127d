//! Where a store is, and the settings of a connection to it.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use rucx_ucs::{Result, Status};
use socket2::{SockRef, TcpKeepalive};

/// A host that answers nothing for this long is lost.
const SILENCE: Duration = Duration::from_secs(60);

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
    let (socket, pause) = (SockRef::from(stream), SILENCE / 6);
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause));
    let _ = socket.set_tcp_user_timeout(Some(SILENCE));
}
