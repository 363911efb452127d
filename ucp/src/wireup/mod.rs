//! Connecting to peers, without ever blocking.
//!
//! The dialer opens a socket and sends `Hello` with its offers for one set of lanes. The acceptor
//! answers `Welcome` with its own, and the interface that carries the messages takes over the socket.
//! On a Unix socket the offers have descriptors, so the dialer first knocks, and passes none to a peer
//! that is not reading.
//!
//! A `Hello` for RDMA offers rails instead, and is answered by `Rails`. The dialer proves them and says `Proven`. If any
//! has passed, the acceptor says `Confirmed`; if none has, the dialer may say `Hello` again, for other devices or TCP.

mod accept;
mod acceptor;
mod comeback;
mod descriptors;
mod dial;
mod fallback;
mod forecast;
mod frame;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod handshakes;
pub(crate) mod lanes;
mod listener;
mod lone_rail;
mod machine;
mod pairing;
mod ports;
mod renewal;
mod routes;
mod shortage;
mod sockets;
mod trial;

pub use self::listener::ConnectionRequest;
pub(crate) use self::machine::Wireup;
#[cfg(test)]
pub(crate) use self::routes::Distance;
