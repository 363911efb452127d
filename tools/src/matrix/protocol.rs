//! What the coordinator of a run tells the two ends of a case, and what they answer.

use std::net::IpAddr;
use std::time::Duration;

use rucx_ucp::MemoryType;
use serde::{Deserialize, Serialize};

use super::case::{Case, CaseNumber};
use super::verdict::{Findings, Step};

/// Changes with the messages below, and with what the ends do for a case.
pub const VERSION: u32 = 3;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// A client's first words to a server. Answered by `Welcome`.
    Hello { version: u32 },
    /// Answered by `PeerInfo`.
    Start(Box<Job>),
    /// The other end's. Answered by `Done`.
    Connect(PeerInfo),
    /// Both ends are done, so the worker may go. Answered by `Released`.
    Release,
    /// Ends the process, in whatever state it is. Answered by `WasReset`, after all that it had said.
    Reset,
    /// A client's last words.
    Finish { has_failed: bool },
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Welcome,
    PeerInfo(PeerInfo),
    /// The case is still advancing.
    Alive,
    Done(Step<Findings>),
    Released,
    /// The process has ended, in this way.
    Crashed(String),
    WasReset,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Starts the operations.
    Client,
    Server,
    /// One worker, which sends to itself.
    Both,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub number: CaseNumber,
    pub case: Case,
    pub role: Role,
    /// As in `UCX_TLS`.
    pub transports: String,
    /// That of buffers and regions.
    pub memory: MemoryType,
    pub timeout: Duration,
    pub site: Site,
}

/// Where an end is. A server puts in its own.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Site {
    /// As in `UCX_NET_DEVICES`.
    pub devices: Option<String>,
    /// The address that a client calls from.
    pub source: Option<IpAddr>,
    /// Where a server listens for a connection, or where a client calls.
    pub host: String,
    /// A server takes any if there is none, and a client calls the one that it took.
    pub port: Option<u16>,
}

/// What an end needs to know of the other.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeerInfo {
    pub address: Vec<u8>,
    pub port: Option<u16>,
    pub key: Option<Vec<u8>>,
}
