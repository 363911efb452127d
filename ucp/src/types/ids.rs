//! The names of things.

use serde::{Deserialize, Serialize};

use crate::collections::ids;

ids! {
    /// One of a worker's endpoints.
    pub struct EndpointId;
    /// An operation that has not ended. The default is no operation.
    pub struct RequestId;
    /// One of a worker's listeners.
    pub struct ListenerId;
    /// A message that has arrived and has not been received.
    pub struct MessageId;
    /// A connection, or a peer that has none yet.
    pub(crate) struct ConnId;
}

impl MessageId {
    /// The id as a number, which is at least 2^32.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The id that gave these bits. Any others name no message.
    pub fn from_bits(bits: u64) -> MessageId {
        MessageId(bits)
    }
}

/// A worker, among all that have ever run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerId(pub u64);

/// A context, among all that have ever run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ContextId(#[serde(with = "postcard::fixint::le")] pub u64);

/// Names a region. It is random, so that it cannot be guessed and is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RegionId(#[serde(with = "postcard::fixint::le")] pub(crate) u64);

/// One of a worker's interfaces, and so one of its context's domains.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct IfaceId(pub u8);

impl IfaceId {
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A file of `proto`, by its place in the table there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProtoId(pub u8);

/// The number that pairs endpoints: a worker's nth endpoint to a peer faces that peer's nth to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Channel(pub u32);

impl Channel {
    pub fn next(self) -> Channel {
        Channel(self.0.wrapping_add(1))
    }

    /// Its number once both sides have dropped their first `common`.
    pub fn less(self, common: Channel) -> Channel {
        Channel(self.0.saturating_sub(common.0))
    }
}

/// A message's place in the order of arrival, or a byte's in its stream. The first is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ordinal(pub(crate) u64);

impl Ordinal {
    /// That of nothing.
    pub const NONE: Ordinal = Ordinal(0);

    pub(crate) fn after(self, bytes: usize) -> Ordinal {
        Ordinal(self.0 + bytes as u64)
    }
}
