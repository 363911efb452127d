//! A remote key, as it travels.

use serde::{Deserialize, Serialize};

use super::container::Container;
use crate::types::{ContextId, RegionId};

/// Open MPI's dynamic windows have no room for a longer one.
pub(crate) const KEY: Container = Container { magic: *b"rxRK", what: "the remote key", limit: 1024 };

/// Its numbers have a fixed width, since programs take a peer's key to be as long as their own.
#[derive(Serialize, Deserialize)]
pub(crate) struct PackedKey {
    pub context: ContextId,
    pub region: RegionId,
    #[serde(with = "postcard::fixint::le")]
    pub start: u64,
    #[serde(with = "postcard::fixint::le")]
    pub len: u64,
    pub access: u8,
    /// What each transport that can reach the memory by itself needs for that, by the transport's name.
    pub transports: Vec<(String, Vec<u8>)>,
    /// The one of those that runs every atomic, unless processors do. The two must never mix.
    pub atomics: Option<String>,
    pub is_counted: bool,
}

impl PackedKey {
    pub fn part_for(&self, transport: &str) -> Option<&[u8]> {
        self.transports.iter().find(|(name, _)| name == transport).map(|(_, bytes)| &bytes[..])
    }
}
