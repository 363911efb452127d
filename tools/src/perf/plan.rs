//! What one test does. The side that measures sends this to the side that responds.

use clap::ValueEnum;
use rucx_ucp::{MemoryType, Worker};
use rucx_ucs::config::Size;
use rucx_ucs::{Result, Status};
use serde::{Deserialize, Serialize};

pub const MOST_PIECES: usize = 1 << 16;
const LARGEST_MESSAGE: usize = 4 << 30;
const LARGEST_WINDOW: usize = 1 << 16;
const MOST_THREADS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// Tagged messages, latency
    TagLat,
    /// Tagged messages, bandwidth
    TagBw,
    /// Synchronous tagged messages, latency
    TagSyncLat,
    /// Synchronous tagged messages, bandwidth
    TagSyncBw,
    /// Put, latency
    UcpPutLat,
    /// Put, bandwidth
    UcpPutBw,
    /// Get
    UcpGet,
    /// Atomic add
    UcpAdd,
    /// Atomic fetch-and-add
    UcpFadd,
    /// Atomic swap
    UcpSwap,
    /// Atomic compare-and-swap
    UcpCswap,
    /// Streams, latency
    StreamLat,
    /// Streams, bandwidth
    StreamBw,
    /// Active messages, latency
    UcpAmLat,
    /// Active messages, bandwidth
    UcpAmBw,
}

/// Who does what in an iteration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    /// Each side sends, and waits for the other's message.
    PingPong,
    /// One side sends, and the other receives.
    OneWay,
    /// One side works on the other's memory.
    OneSided,
}

impl Test {
    pub fn pattern(self) -> Pattern {
        use Test::*;
        match self {
            TagLat | TagSyncLat | UcpPutLat | StreamLat | UcpAmLat => Pattern::PingPong,
            TagBw | TagSyncBw | StreamBw | UcpAmBw => Pattern::OneWay,
            UcpPutBw | UcpGet | UcpAdd | UcpFadd | UcpSwap | UcpCswap => Pattern::OneSided,
        }
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Test::UcpAdd | Test::UcpFadd | Test::UcpSwap | Test::UcpCswap)
    }

    pub fn needs_region(self) -> bool {
        self.pattern() == Pattern::OneSided || self == Test::UcpPutLat
    }

    /// `ucx_perftest`'s.
    pub fn usual_window(self) -> usize {
        if matches!(self, Test::TagBw | Test::TagSyncBw | Test::UcpPutBw | Test::UcpAmBw) { 32 } else { 1 }
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Layout {
    Contig,
    Iov,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Threading {
    Single,
    Serialized,
    Multi,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Waiting {
    Poll,
    Sleep,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum StreamReceive {
    Recv,
    RecvData,
}

/// The options that go to the other side as they are.
#[derive(Clone, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Method")]
pub struct Method {
    /// Threads on each side, each with a worker of its own
    #[arg(short = 'T', value_name = "COUNT", default_value_t = 1)]
    pub threads: usize,

    /// The workers' thread mode
    #[arg(short = 'M', value_name = "MODE", default_value = "single")]
    pub threading: Threading,

    /// How to wait
    #[arg(short = 'E', value_name = "HOW", default_value = "poll")]
    pub waiting: Waiting,

    /// Receive with a wildcard tag
    #[arg(short = 'C')]
    pub wildcard: bool,

    /// Probe for each tagged message first, so that it is unexpected
    #[arg(short = 'U')]
    pub unexpected: bool,

    /// Read streams into a buffer, or take the library's own
    #[arg(short = 'r', value_name = "HOW", default_value = "recv")]
    pub stream_receive: StreamReceive,

    /// An active message's header, beyond its size
    #[arg(short = 'H', value_name = "BYTES", default_value_t = 0)]
    pub am_header: usize,

    /// Copy each active message's body out
    #[arg(short = 'y')]
    pub am_copy: bool,

    /// Let the responder sleep through one-sided tests
    #[arg(short = 'o')]
    pub idle_responder: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub test: Test,
    /// The sizes that add up to one message.
    pub pieces: Vec<usize>,
    /// How many operations may be unfinished.
    pub window: usize,
    pub send_layout: Layout,
    pub receive_layout: Layout,
    /// That of the buffers with which operations are started, a get's included.
    pub send_memory: MemoryType,
    /// That of receives and regions.
    pub receive_memory: MemoryType,
    pub method: Method,
}

pub struct Shape {
    pub pieces: Vec<usize>,
    pub memory: MemoryType,
}

impl Plan {
    pub fn size(&self) -> usize {
        self.pieces.iter().fold(0, |sum, piece| sum.saturating_add(*piece))
    }

    /// If so, the host's buffers are pinned ones.
    pub fn uses_gpu(&self) -> bool {
        [self.send_memory, self.receive_memory] != [MemoryType::Host; 2]
    }

    /// What each buffer of this layout is made of.
    pub fn shape(&self, layout: Layout, memory: MemoryType) -> Shape {
        Shape { pieces: if layout == Layout::Iov { self.pieces.clone() } else { vec![self.size()] }, memory }
    }

    /// Both sides ask, since a plan may come over the network.
    pub fn check(&self) -> Result<()> {
        let (size, test, method) = (self.size(), self.test, &self.method);
        let needs_bytes = matches!(test, Test::UcpPutLat | Test::StreamLat | Test::StreamBw);
        let fault = if size > LARGEST_MESSAGE {
            format!("-s: a message may have at most {}", Size(LARGEST_MESSAGE as u64))
        } else if !(1..=MOST_PIECES).contains(&self.pieces.len()) {
            format!("-s: a message has from 1 to {MOST_PIECES} pieces")
        } else if test.is_atomic() && size != 4 && size != 8 {
            format!("-s: {} works on 4 or 8 bytes, not {size}", test.name())
        } else if needs_bytes && size == 0 {
            format!("-s: {} needs at least one byte", test.name())
        } else if !(1..=LARGEST_WINDOW).contains(&self.window) {
            format!("-O: at most {LARGEST_WINDOW} operations may be unfinished")
        } else if !(1..=MOST_THREADS).contains(&method.threads) {
            format!("-T: there may be from 1 to {MOST_THREADS} threads")
        } else if method.am_header > Worker::MAX_AM_HEADER {
            format!("-H: a header may have at most {} bytes", Worker::MAX_AM_HEADER)
        } else {
            return Ok(());
        };
        Err(Status::InvalidParam.because(fault))
    }
}
