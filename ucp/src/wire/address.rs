//! What a peer needs to reach a worker.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_ucs::identity::{Identity, Place};
use serde::{Deserialize, Serialize};

use super::container::Container;
use super::ports::Ports;
use crate::types::{ContextId, WorkerId};

/// MPICH cannot pass on a longer one.
pub(crate) const ADDRESS: Container = Container { magic: *b"rxAD", what: "the worker address", limit: 4096 };

/// Proves that its bearer was given the address.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Secret(pub u64);

/// Who a worker is.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub worker: WorkerId,
    pub context: ContextId,
    pub identity: Identity,
    pub place: Place,
    pub transports: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Contents {
    pub profile: Profile,
    pub secret: Secret,
    /// Where it accepts TCP connections, if it does.
    pub port: Option<u16>,
    pub hosts: Vec<IpAddr>,
    /// Further addresses, which may carry a fabric's handshake but no data.
    pub handshake_hosts: Vec<IpAddr>,
    pub ports: Ports,
}

/// How to reach a worker. Whoever has it can connect, so treat it as a secret.
#[derive(Clone)]
pub struct Address(Arc<(Contents, Vec<u8>)>);

impl Address {
    /// Leaves out the last hosts if there is no room for all.
    pub(crate) fn new(mut contents: Contents) -> Result<Address> {
        loop {
            match ADDRESS.close(&contents) {
                Ok(bytes) => return Ok(Address(Arc::new((contents, bytes)))),
                Err(_) if !contents.handshake_hosts.is_empty() => {
                    contents.handshake_hosts.truncate(contents.handshake_hosts.len() * 7 / 8)
                }
                Err(error) if contents.hosts.is_empty() => return Err(error),
                Err(_) => contents.hosts.truncate(contents.hosts.len() * 7 / 8),
            }
        }
    }

    /// The address as at most 4096 bytes, to pass to a peer by any means.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.1.clone()
    }

    /// Reads what [`Address::to_bytes`] gave. Damaged bytes are refused.
    pub fn from_bytes(bytes: &[u8]) -> Result<Address> {
        Address::new(ADDRESS.open(bytes)?)
    }

    /// The worker that it belongs to.
    pub fn worker_id(&self) -> WorkerId {
        self.contents().profile.worker
    }

    pub(crate) fn contents(&self) -> &Contents {
        &self.0.0
    }
}

impl PartialEq for Address {
    fn eq(&self, other: &Address) -> bool {
        self.0.1 == other.0.1
    }
}

impl Eq for Address {}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({})", self.contents().profile.identity)
    }
}
