//! Choosing a protocol by cost.
//!
//! Each protocol turns what its lanes report into time as a function of size. The lowest of those
//! lines, size by size, is a [`Table`].

mod gpu;
mod models;
mod rails;
mod table;

use std::fmt;

use serde::Serialize;

pub(crate) use gpu::GpuModel;
pub(crate) use models::{LaneModel, Lanes, Tables};
pub use table::{Candidate, Range, Table};

/// A way to move one operation's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Protocol {
    /// At once, beside the header.
    Inline,
    /// At once, through the transport's buffers.
    Copy,
    /// At once, straight from the caller's buffer.
    ZeroCopy,
    /// Once matched, copied by the receiver.
    RendezvousGet,
    /// Once matched, copied by the sender.
    RendezvousPut,
    /// Once matched, copied by both at once.
    RendezvousBoth,
    /// Once matched, in messages.
    RendezvousPipeline,
    /// By loads and stores on the peer's memory.
    Mapped,
    /// Once matched, read by the receiver's devices from the sender's registered buffer.
    RendezvousRdma,
    /// By a device, through the transport's buffers.
    RdmaCopy,
    /// By a device, with the caller's buffer registered.
    RdmaZeroCopy,
    /// An atomic that the peer's device runs.
    RdmaAtomic,
    /// Once matched, copied by a GPU through a mapping of the peer's device memory.
    RendezvousIpc,
    /// By a GPU, through a mapping of the peer's device memory.
    Ipc,
}

impl Protocol {
    /// Every protocol, in the order of their discriminants.
    pub const ALL: &[Protocol] = {
        use Protocol::*;
        &[
            Inline,
            Copy,
            ZeroCopy,
            RendezvousGet,
            RendezvousPut,
            RendezvousBoth,
            RendezvousPipeline,
            Mapped,
            RendezvousRdma,
            RdmaCopy,
            RdmaZeroCopy,
            RdmaAtomic,
            RendezvousIpc,
            Ipc,
        ]
    };

    /// Its name in tables and counters.
    pub fn name(self) -> &'static str {
        match self {
            Protocol::Inline => "inline",
            Protocol::Copy => "copy",
            Protocol::ZeroCopy => "zero-copy",
            Protocol::RendezvousGet => "rendezvous-get",
            Protocol::RendezvousPut => "rendezvous-put",
            Protocol::RendezvousBoth => "rendezvous-both",
            Protocol::RendezvousPipeline => "rendezvous-pipeline",
            Protocol::Mapped => "mapped",
            Protocol::RendezvousRdma => "rendezvous-rdma",
            Protocol::RdmaCopy => "rdma-copy",
            Protocol::RdmaZeroCopy => "rdma-zero-copy",
            Protocol::RdmaAtomic => "rdma-atomic",
            Protocol::RendezvousIpc => "rendezvous-ipc",
            Protocol::Ipc => "ipc",
        }
    }

    /// How the transport is to carry it, if the data leaves at once in a message.
    #[inline(always)]
    pub(crate) fn method(self) -> Option<rucx_uct::Method> {
        match self {
            Protocol::Inline => Some(rucx_uct::Method::Inline),
            Protocol::Copy => Some(rucx_uct::Method::Copy),
            Protocol::ZeroCopy => Some(rucx_uct::Method::ZeroCopy),
            _ => None,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What a table is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Operation {
    /// A tagged send from one buffer. Generic datatypes are packed into one.
    Tag,
    /// A tagged send from several pieces.
    TagPieces,
    /// An active message from one buffer.
    ActiveMessage,
    /// An active message from several pieces.
    ActiveMessagePieces,
    /// Data that never waits for a receiver: a stream, or an active message that must arrive whole.
    Stream,
    /// Put, get and atomics on memory that the peer had rucx allocate.
    AllocatedMemory,
    /// Put, get and atomics on any other memory.
    RegisteredMemory,
    /// The receiver's choice of who copies in a rendezvous.
    Rendezvous,
    /// The same, when the sender cannot copy.
    RendezvousUnaided,
    /// A tagged send or an active message from a GPU's memory.
    GpuMessage,
    /// Put and get on a peer's device memory.
    GpuMemory,
    /// A tagged send from one buffer while others are open. It is judged by the processors' time, not by its delay.
    TagBurst,
}

impl Operation {
    /// The first operations on the host's memory, in the order of their discriminants.
    pub const ALL: [Operation; 9] = [
        Operation::Tag,
        Operation::TagPieces,
        Operation::ActiveMessage,
        Operation::ActiveMessagePieces,
        Operation::Stream,
        Operation::AllocatedMemory,
        Operation::RegisteredMemory,
        Operation::Rendezvous,
        Operation::RendezvousUnaided,
    ];

    /// Those on a GPU's, which come next.
    pub const ON_GPUS: &[Operation] = &[Operation::GpuMessage, Operation::GpuMemory];
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Operation::Tag => "tagged send",
            Operation::TagBurst => "tagged send, in a burst",
            Operation::TagPieces => "tagged send, in pieces",
            Operation::ActiveMessage => "active message",
            Operation::ActiveMessagePieces => "active message, in pieces",
            Operation::Stream => "stream send",
            Operation::AllocatedMemory => "put, get and atomics on allocated memory",
            Operation::RegisteredMemory => "put, get and atomics on registered memory",
            Operation::Rendezvous => "rendezvous receive",
            Operation::RendezvousUnaided => "rendezvous receive, when the sender cannot copy",
            Operation::GpuMessage => "tagged send or active message, from a GPU's memory",
            Operation::GpuMemory => "put and get on device memory",
        })
    }
}
