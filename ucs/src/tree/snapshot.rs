//! `snapshot.json`: one process at one moment, for tools to read now or later.
//!
//! Within one [`FORMAT`], fields are only added, and a reader supplies defaults for missing ones.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use super::inspection::{Communicator, Frame, Inspection, Membership, RankList, Thread};
use crate::cost::Seconds;
use crate::identity::{Identity, Rank};
use crate::log::Event;

/// The version of the format that this build writes and reads.
pub const FORMAT: u32 = 1;

/// How many of its oldest entries a [`Queue`] shows.
pub const QUEUE_ENTRIES: usize = 100;

/// How many of its unused endpoints a [`Worker`] lists. An MPI may make one for each rank of the job.
pub const UNUSED_ENDPOINTS: usize = 32;

/// A process at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// [`FORMAT`], as the writer knew it.
    pub format: u32,
    /// Who it is.
    pub process: Identity,
    /// When, in seconds since 1970 by its host's clock.
    pub time: Seconds,
    /// The version of rucx in it.
    #[serde(default)]
    pub version: String,
    /// The launch that it is part of.
    #[serde(default)]
    pub job: JobId,
    /// How many ranks the launcher started, if it said.
    #[serde(default)]
    pub ranks: Option<u32>,
    /// Its command line.
    #[serde(default)]
    pub command: Vec<String>,
    /// The MPI that it has loaded, which decides what its tags mean.
    #[serde(default)]
    pub mpi: Option<Mpi>,
    /// The processor time used by all its threads but the one that answers tools.
    #[serde(default)]
    pub cpu_time: Seconds,
    /// The processors that it may run on.
    #[serde(default)]
    pub cpus: Vec<usize>,
    /// `RLIMIT_MEMLOCK` in bytes, if there is a limit.
    #[serde(default)]
    pub memlock_limit: Option<u64>,
    /// The settings of its first context.
    #[serde(default)]
    pub config: Vec<ConfigValue>,
    /// What it logged lately.
    #[serde(default)]
    pub events: Vec<Event>,
    /// Its registration caches.
    #[serde(default)]
    pub caches: Vec<Cache>,
    /// Its workers.
    #[serde(default)]
    pub workers: Vec<Worker>,
    /// What a tool read out of it just before. The process itself leaves this out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inspection: Option<Inspection>,
}

impl Snapshot {
    /// A snapshot that holds nothing yet.
    pub fn new(process: Identity, time: Seconds) -> Snapshot {
        Snapshot {
            format: FORMAT,
            process,
            time,
            version: String::new(),
            job: JobId::default(),
            ranks: None,
            command: Vec::new(),
            mpi: None,
            cpu_time: Seconds::default(),
            cpus: Vec::new(),
            memlock_limit: None,
            config: Vec::new(),
            events: Vec::new(),
            caches: Vec::new(),
            workers: Vec::new(),
            inspection: None,
        }
    }

    /// The endpoints of all its workers.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.workers.iter().flat_map(|worker| &worker.endpoints)
    }
}

/// Equal for processes that one launcher started. A job on many hosts may have one for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u32);

/// An MPI whose tag layout is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mpi {
    /// MPICH, or a library with its ABI.
    Mpich,
    /// Open MPI.
    OpenMpi,
}

/// A setting in force.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigValue {
    /// The variable.
    pub name: String,
    /// Its value.
    pub value: String,
    /// Who set it.
    pub source: crate::config::Source,
}

/// A memory domain's cache of registrations.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Cache {
    /// The domain's directory name.
    pub domain: String,
    /// Lookups that found a registration.
    pub hits: u64,
    /// Lookups that had to register.
    pub misses: u64,
    /// Registrations dropped to stay within the limit.
    pub evictions: u64,
    /// Registrations dropped because their memory was unmapped.
    pub invalidations: u64,
    /// Bytes registered now.
    pub bytes: u64,
}

/// A worker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Worker {
    /// Its directory in the process's tree, which is unique there.
    pub path: String,
    /// True if the application was inside one long call, so that nothing below could be read.
    pub unavailable: bool,
    /// Calls to progress so far.
    pub progress_calls: u64,
    /// The time since the last of them, or since the worker was made.
    pub since_progress: Seconds,
    /// True if it is armed, to sleep until something happens.
    pub asleep: bool,
    /// True if it has had endpoints and closed them all, as MPICH 4 does in `MPI_Finalize`.
    pub finishing: bool,
    /// Changes whenever data moves, or a queue's length does. Only equality means anything.
    pub activity: u64,
    /// Receives that no message has matched.
    pub posted: Queue,
    /// Messages that no receive has matched.
    pub unexpected: Queue,
    /// Operations that have started and not finished.
    pub pending: Queue,
    /// Bytes held, by what holds them.
    pub memory: BTreeMap<String, u64>,
    /// What the endpoints that it has closed had sent, by protocol.
    pub sent_by_closed: BTreeMap<String, Traffic>,
    /// Its endpoints, but only the first [`UNUSED_ENDPOINTS`] of those that are unused.
    pub endpoints: Vec<Endpoint>,
    /// How many more are unused.
    pub unlisted_endpoints: u64,
    /// What its interfaces use, as `transport/device`.
    pub devices: Vec<String>,
    /// How long it has spun with nothing to do.
    pub waiting: Waiting,
}

/// The time that a worker's owner has spent calling progress in vain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Waiting {
    /// The worker's age.
    pub over: Seconds,
    /// How much of that it has waited.
    pub total: Seconds,
    /// The part of about the last minute that it has waited, from 0 to 1.
    pub recent_share: f64,
    /// For how long its latest calls have found nothing.
    pub current: Seconds,
    /// What it has waited for most, and for how long. It is sampled, every few milliseconds of waiting.
    pub causes: Vec<(Awaited, Seconds)>,
    /// The same causes, each with its part of `recent_share`.
    pub recent_causes: Vec<(Awaited, f64)>,
}

/// What a worker has waited for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Awaited {
    /// A message that had not been sent.
    Sender {
        /// The communicator of the receive.
        communicator: Communicator,
        /// The sender's rank in it.
        source: Rank,
    },
    /// A peer that had yet to receive, or to answer.
    Peer(Identity),
    /// Data that was on its way from a peer.
    Transfer(Identity),
}

/// Totals of a queue, and the oldest [`QUEUE_ENTRIES`] of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Queue {
    /// Entries in all.
    pub count: u64,
    /// The sum of their sizes.
    pub bytes: u64,
    /// Oldest first.
    pub oldest: Vec<Entry>,
}

impl Queue {
    /// True if some entries are counted and not shown.
    pub fn is_cut(&self) -> bool {
        self.count > self.oldest.len() as u64
    }

    /// Adds an entry of `size` bytes to the totals.
    pub fn tally(&mut self, size: usize) {
        self.count += 1;
        self.bytes = self.bytes.saturating_add(size as u64);
    }
}

/// A line for each entry that is shown, and the totals if there are more.
impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.oldest.iter().try_for_each(|entry| writeln!(f, "{entry}"))?;
        if self.is_cut() {
            writeln!(
                f,
                "# the oldest {} of {}, which hold {} bytes",
                self.oldest.len(),
                self.count,
                self.bytes
            )?;
        }
        Ok(())
    }
}

/// An operation or a message in a [`Queue`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Entry {
    /// `send`, `receive`, `message`, `put` and so on.
    pub operation: String,
    /// The tag, if it has one.
    pub tag: Option<Bits>,
    /// The bits of the tag that a posted receive compares.
    pub mask: Option<Bits>,
    /// Bytes.
    pub size: u64,
    /// How long it has been there.
    pub age: Seconds,
    /// Where it goes or comes from. A posted receive names nobody.
    pub peer: Option<Identity>,
    /// How far it has got.
    pub stage: String,
}

/// `send tag=0x... size=4 age=1.200s stage=queued peer=rank 1 (node7:4242)`
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.operation)?;
        self.tag.iter().try_for_each(|tag| write!(f, " tag={tag}"))?;
        self.mask.iter().try_for_each(|mask| write!(f, " mask={mask}"))?;
        write!(f, " size={} age={:.3}s stage={}", self.size, self.age.0, self.stage)?;
        self.peer.iter().try_for_each(|peer| write!(f, " peer={peer}"))
    }
}

/// A tag or a mask. It is stored in hexadecimal, as many JSON readers lose bits beyond 53.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Bits(pub u64);

impl fmt::Display for Bits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

impl From<Bits> for String {
    fn from(bits: Bits) -> String {
        bits.to_string()
    }
}

impl TryFrom<String> for Bits {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Bits, Self::Error> {
        u64::from_str_radix(text.trim_start_matches("0x"), 16).map(Bits)
    }
}

/// A worker's connection to a peer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its directory name.
    pub name: String,
    /// The process at the other end, once known.
    pub peer: Option<Identity>,
    /// Whether it works.
    pub state: State,
    /// Why it last failed.
    pub error: Option<String>,
    /// What carries its traffic, as `transport/device`.
    pub lanes: Vec<String>,
    /// Transports that are not used.
    pub rejected: Vec<Rejection>,
    /// What it has sent, by protocol.
    pub sent: BTreeMap<String, Traffic>,
    /// What has come from the peer's worker, over this endpoint or another.
    pub received: Traffic,
    /// True while the peer refuses messages, because its budget for unexpected ones is spent.
    pub is_refused: bool,
}

impl Endpoint {
    /// What it has sent in all.
    pub fn total_sent(&self) -> Traffic {
        self.sent.values().copied().sum()
    }
}

/// The state of an [`Endpoint`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Nothing has needed a connection yet.
    #[default]
    Unused,
    /// Waiting for the peer's answer.
    Connecting,
    /// Working.
    Connected,
    /// The peer left in good order.
    Closed,
    /// The peer died, or cannot be reached.
    Failed,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            State::Unused => "unused",
            State::Connecting => "connecting",
            State::Connected => "connected",
            State::Closed => "closed",
            State::Failed => "failed",
        })
    }
}

/// A transport that an endpoint does not use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection {
    /// Its name.
    pub transport: String,
    /// Why not.
    pub reason: String,
}

/// A count of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// How many.
    pub messages: u64,
    /// Their payload.
    pub bytes: u64,
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Traffic>>(parts: I) -> Traffic {
        parts.fold(Traffic::default(), |sum, part| Traffic {
            messages: sum.messages.saturating_add(part.messages),
            bytes: sum.bytes.saturating_add(part.bytes),
        })
    }
}
