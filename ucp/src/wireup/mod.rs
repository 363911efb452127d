//! Connecting to peers, without ever blocking.
//!
//! The dialer opens a socket and sends `Hello` with its offers for one set of lanes. The acceptor
//! answers `Welcome` with its own, and the interface that carries the messages takes over the socket.
//! On a Unix socket the offers have descriptors, so the dialer first knocks, and passes none to a peer
//! that is not reading.

mod accept;
mod acceptor;
mod descriptors;
mod dial;
mod forecast;
mod frame;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod handshakes;
pub(crate) mod lanes;
mod listener;
mod machine;
mod routes;

pub use self::listener::ConnectionRequest;
pub(crate) use self::machine::Wireup;
#[cfg(test)]
pub(crate) use self::routes::Distance;
