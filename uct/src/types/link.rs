//! What two interfaces exchange in order to connect, and what comes of it.

use std::any::Any;
use std::sync::Arc;

use rucx_ucs::fork::Fd;

use super::attr::IfaceAttr;

/// One of an interface's endpoints. The interface owns them, since they share its buffers and polling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Endpoint(pub(crate) u32);

/// Which end of a control connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It opened the connection, and makes its offer first.
    Dialer,
    /// It accepted the connection.
    Acceptor,
}

/// What one end must tell the other for their endpoints to connect.
#[derive(Default)]
pub struct Offer {
    /// The transport's own data. What is received is not to be trusted.
    pub bytes: Vec<u8>,
    /// Descriptors to pass, for interfaces of `Reach::Machine`.
    pub fds: Vec<Arc<Fd>>,
}

/// A connected endpoint's view of its peer.
#[derive(Clone, Debug)]
pub struct Link {
    /// The device that the traffic takes.
    pub device: String,
    /// The interface's attributes as they hold for this peer.
    pub attr: IfaceAttr,
}

/// What the rails to one peer share, so that each can go on while its own link is down.
#[derive(Clone)]
pub struct Bond(pub(crate) Arc<dyn Any + Send + Sync>);

/// Names a connection at both of its ends, so that each can give it a new socket.
#[derive(Clone, Debug)]
pub struct SocketName(pub Vec<u8>);

/// A rail's place among those to one peer, which is the same at both ends. The first carries the messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RailIndex(pub u8);

/// How an endpoint's transfers fare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// As its attributes say.
    Sound,
    /// Its device does not reach the peer for now. They still end, but slowly and only with the peer's processor.
    Rerouted,
    /// They all fail.
    Ended,
}

/// Whose shared words are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Those that this end hands out.
    Ours,
    /// Those that the peer hands out.
    Theirs,
}
