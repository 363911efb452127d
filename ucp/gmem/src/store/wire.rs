//! What a store and its clients say to each other, and how it is framed.

use std::time::Duration;

use rucx_ucs::{Error, Result, Status};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::secret::{Nonce, Proof};
use crate::ids::SpaceId;
use crate::limits::{self, check};
use crate::{Number, Rank};

/// Its last byte is the version.
pub(super) const MAGIC: [u8; 5] = *b"rxGM\x02";
pub(super) const MAX_GREETING: usize = 1024;
/// A compare-and-swap has two values.
pub(super) const MAX_REQUEST: usize = 2 * limits::VALUE + MAX_GREETING;
pub(super) const MAX_REPLY: usize = limits::RANKS * limits::CONTRIBUTION + MAX_GREETING;

/// Pairs a reply with its request, or a notice with its watch. The client chooses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CallId(pub u64);

/// Where a reply or a notice goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Caller {
    pub rank: Rank,
    pub call: CallId,
}

/// What precedes each body.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub call: CallId,
    pub len: usize,
}

impl Header {
    pub const LEN: usize = 12;

    pub fn to_bytes(self) -> [u8; Header::LEN] {
        let mut bytes = [0; Header::LEN];
        bytes[..8].copy_from_slice(&self.call.0.to_le_bytes());
        bytes[8..].copy_from_slice(&(self.len as u32).to_le_bytes());
        bytes
    }

    pub fn parse([call @ .., a, b, c, d]: [u8; Header::LEN], longest: usize) -> Result<Header> {
        let len = u32::from_le_bytes([a, b, c, d]) as usize;
        if len > longest {
            return Err(foreign());
        }
        Ok(Header { call: CallId(u64::from_le_bytes(call)), len })
    }
}

/// The store speaks first.
#[derive(Serialize, Deserialize)]
pub(super) struct Challenge {
    pub magic: [u8; 5],
    pub nonce: Nonce,
    pub store: StoreId,
}

/// Tells a store from a later one at the same address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StoreId(pub u64);

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub nonce: Nonce,
    pub proof: Proof,
    pub size: usize,
    pub rank: Option<Rank>,
    /// Whether the store runs in this client's process.
    pub is_host: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    pub proof: Proof,
    pub rank: Rank,
}

/// What can be watched.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Subject {
    Key(String),
    LostRanks,
    Exit,
    Members(SpaceId),
}

/// Who takes part in a collective.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Party {
    World,
    /// All ranks, apart from the program's own collectives.
    Creators(SpaceId),
    Subgroup(String),
}

/// One rank's part in a collective. A barrier's has no bytes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contribution {
    pub party: Party,
    pub size: usize,
    pub position: Rank,
    pub bytes: Vec<u8>,
    pub patience: Duration,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Set(String, Vec<u8>),
    Peek(String),
    Await(String, Duration),
    Add(String, i64),
    Append(String, Vec<u8>),
    CompareSwap {
        key: String,
        expected: Option<Vec<u8>>,
        new: Vec<u8>,
    },
    Remove(String),
    Watch(CallId, Subject),
    Unwatch(CallId),
    Gather(Contribution),
    TakeNumber {
        limit: usize,
    },
    ReleaseNumber(Number),
    Exit(i32),
    Enter {
        space: SpaceId,
        strides: [usize; 2],
        info: Vec<u8>,
    },
    Withdraw(SpaceId),
    /// Its reply follows every notice of what has happened so far.
    Sync,
}

impl Request {
    /// Both sides apply this: a client to refuse early, and the store because it trusts no client.
    pub fn check(&self) -> Result<()> {
        let (key, value) = (limits::check_key, limits::check_value);
        match self {
            Request::Set(name, bytes) | Request::Append(name, bytes) => key(name).and(value(bytes)),
            Request::Peek(name) | Request::Add(name, _) | Request::Remove(name) => key(name),
            Request::Watch(_, Subject::Key(name)) => key(name),
            Request::Await(name, patience) => key(name).and(limits::check_timeout(*patience)),
            Request::CompareSwap { key: name, expected, new } => {
                key(name).and(value(new)).and(expected.as_deref().map_or(Ok(()), value))
            }
            Request::Gather(Contribution { party, size, position, bytes, patience }) => {
                if let Party::Subgroup(name) = party {
                    check("the length of a subgroup's name", name.len(), 1..=limits::NAME)?;
                }
                limits::check_place(Some(*position), *size)?;
                check("a contribution's length", bytes.len(), 0..=limits::CONTRIBUTION)?;
                limits::check_timeout(*patience)
            }
            Request::TakeNumber { limit } => check("the limit of a number", *limit, 1..=limits::NUMBERS),
            Request::Enter { space, info, .. } => {
                space.check().and(check("a member's description", info.len(), 0..=limits::CARD))
            }
            _ => Ok(()),
        }
    }
}

/// A reply is a `Result` of this, and of what its request asks for.
#[derive(Serialize, Deserialize)]
struct Refusal {
    code: i8,
    cause: String,
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    // Only a sequence of unknown length can fail, and there is none.
    postcard::to_allocvec(value).unwrap_or_default()
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    postcard::from_bytes(body).map_err(|_| foreign())
}

pub(super) fn encode_reply<T: Serialize>(reply: Result<T>) -> Vec<u8> {
    encode(&reply.map_err(|error| Refusal { code: error.status() as i8, cause: error.to_string() }))
}

pub(super) fn decode_reply<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    decode::<Result<T, Refusal>>(body)?.map_err(|Refusal { code, cause }| {
        Status::from_code(code).unwrap_or(Status::Io).because(cause.replace(char::is_control, " "))
    })
}

pub(super) fn foreign() -> Error {
    Status::Rejected.because("the other side does not speak this version of the store's protocol")
}
