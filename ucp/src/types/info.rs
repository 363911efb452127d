//! What a query tells of an endpoint.

use std::fmt;
use std::net::SocketAddr;

use rucx_ucs::Error;
use rucx_ucs::identity::Identity;
use serde::{Deserialize, Serialize};

/// A way to move one operation's data, by its name in tables and counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Protocol(&'static str);

impl Protocol {
    pub(crate) const fn named(name: &'static str) -> Protocol {
        Protocol(name)
    }

    /// Such as `inline` or `rendezvous-get`.
    pub fn name(self) -> &'static str {
        self.0
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

/// A transport on a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Resource {
    /// Such as `tcp`.
    pub transport: String,
    /// Such as `eth0`.
    pub device: String,
    /// The position of its memory domain among the context's.
    pub domain: usize,
}

/// `tcp/eth0`.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport, self.device)
    }
}

/// An endpoint as it is now.
#[derive(Clone, Debug)]
pub struct EndpointInfo {
    /// Its name.
    pub name: String,
    /// Who is at the other end, once that is known.
    pub peer: Option<Identity>,
    /// Why it has failed, if it has.
    pub error: Option<Error>,
    /// What carries its traffic, once it has connected. The first carries the messages.
    pub lanes: Vec<Resource>,
    /// Our address and the peer's, if it was made through a listener.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    /// What it has sent, for each protocol that it has used.
    pub traffic: Vec<Traffic>,
}

/// What an endpoint has sent by one protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Traffic {
    /// The protocol.
    pub protocol: Protocol,
    /// How many operations.
    pub messages: u64,
    /// Their data.
    pub bytes: u64,
}

/// Why a transport does not carry a peer's traffic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rejection {
    pub transport: String,
    pub reason: String,
}
