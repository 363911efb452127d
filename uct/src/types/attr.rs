//! What an interface can do, and what that costs.

use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use serde::{Deserialize, Serialize};

use super::capabilities::{Capabilities, IfaceFlags, Limits};

/// The most spans that one call of an interface takes.
pub const MAX_IOV: usize = 16;
/// The most pieces in one copy between processes.
pub const MAX_CMA_IOV: usize = 128;

/// Which peers an interface can reach, and so which control connection it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// Its own worker, with no connection.
    Worker,
    /// This user's workers on this machine, through a Unix socket.
    Machine,
    /// Whatever an IP socket reaches.
    Network,
    /// Whatever its own fabric reaches, through either kind of socket.
    Fabric,
}

/// One way of moving bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Path {
    /// The largest payload that it takes.
    pub max: usize,
    /// Its time, beyond the interface's latency.
    pub cost: Cost,
}

impl Path {
    /// A path for any size.
    pub const fn unlimited(cost: Cost) -> Path {
        Path { max: usize::MAX, cost }
    }
}

/// What an interface can do and what that costs. An operation is present only if it works.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IfaceAttr {
    /// The peers within reach.
    pub reach: Reach,
    /// From a message leaving to its arrival.
    pub latency: Seconds,
    /// The part of that which is due to the way between a device and the processors of the thread that asked.
    /// `None` if it has no place in the machine.
    pub distance: Option<Seconds>,
    /// The processor time of the cheapest operation.
    pub overhead: Seconds,
    /// The speed of the fastest path.
    pub bandwidth: Bandwidth,
    /// Messages by `Method::Inline`.
    pub inline: Option<Path>,
    /// Messages by `Method::Copy`. Every interface that carries messages has it, for any size.
    pub copy: Option<Path>,
    /// Messages by `Method::ZeroCopy`.
    pub zero_copy: Option<Path>,
    /// How many bytes of messages it takes for a peer that reads none, if that is known.
    pub capacity: Option<usize>,
    /// `Cma::read`.
    pub read_peer: Option<Path>,
    /// `Cma::write`.
    pub write_peer: Option<Path>,
    /// Loads and stores after `Map::attach`.
    pub mapped: Option<Path>,
    /// `Rma::post`.
    pub transfers: Option<TransferAttr>,
    /// How many words of `Map::shared_words` each side of an endpoint has.
    pub shared_words: usize,
}

impl IfaceAttr {
    /// An interface with no operations yet.
    pub const fn new(reach: Reach, latency: Seconds, overhead: Seconds, bandwidth: Bandwidth) -> IfaceAttr {
        IfaceAttr {
            reach,
            latency,
            distance: None,
            overhead,
            bandwidth,
            inline: None,
            copy: None,
            zero_copy: None,
            capacity: None,
            read_peer: None,
            write_peer: None,
            mapped: None,
            transfers: None,
            shared_words: 0,
        }
    }

    /// Whether it can send and receive messages.
    pub fn carries_messages(&self) -> bool {
        self.copy.is_some()
    }

    /// Its flags, and the limits of its active messages, puts and gets, as UCX names them.
    pub fn capabilities(&self) -> Capabilities {
        let max = |path: Option<Path>| path.map(|path| path.max);
        let am = Limits {
            short: max(self.inline),
            bcopy: max(self.copy),
            zcopy: max(self.zero_copy),
            iov: self.carries_messages().then_some(MAX_IOV),
        };
        let [put, get] = [self.write_peer, self.read_peer].map(|direct| Limits {
            short: max(self.mapped),
            bcopy: max(self.transfers.map(|it| it.copied)),
            zcopy: max(direct.or(self.transfers.map(|it| it.pinned))),
            iov: direct.map(|_| 1).or(self.transfers.map(|it| it.max_pieces)),
        });
        let atomics = self.transfers.and_then(|it| it.atomics);
        let flags = [
            (IfaceFlags::AM_SHORT, am.short.is_some()),
            (IfaceFlags::AM_BCOPY, am.bcopy.is_some()),
            (IfaceFlags::AM_ZCOPY, am.zcopy.is_some()),
            (IfaceFlags::PUT_SHORT, put.short.is_some()),
            (IfaceFlags::PUT_BCOPY, put.bcopy.is_some()),
            (IfaceFlags::PUT_ZCOPY, put.zcopy.is_some()),
            (IfaceFlags::GET_SHORT, get.short.is_some()),
            (IfaceFlags::GET_BCOPY, get.bcopy.is_some()),
            (IfaceFlags::GET_ZCOPY, get.zcopy.is_some()),
            (IfaceFlags::ATOMIC_CPU, self.mapped.is_some() || atomics == Some(Coherence::Global)),
            (IfaceFlags::ATOMIC_DEVICE, atomics == Some(Coherence::Device)),
            (IfaceFlags::ERRHANDLE_PEER_FAILURE, self.reach != Reach::Worker),
            (IfaceFlags::CONNECT_TO_EP, true),
        ];
        let flags = flags.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag)).collect();
        Capabilities { flags, am, put, get }
    }
}

/// What `Rma::post` can do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransferAttr {
    /// `Work::Read` and `Work::Write`, without the cost of registering.
    pub pinned: Path,
    /// `Work::ReadCopy` and `Work::WriteCopy`.
    pub copied: Path,
    /// The most pieces in one list.
    pub max_pieces: usize,
    /// Whether it has `Work::FetchAdd` and `Work::CompareSwap`, and against whom they are atomic.
    pub atomics: Option<Coherence>,
}

/// Against whom a device's atomics are atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Coherence {
    /// Other operations through the same device.
    Device,
    /// Processors and other devices too.
    Global,
}
