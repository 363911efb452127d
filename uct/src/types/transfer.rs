//! Operations that a device carries out on a peer's registered memory, without the peer's processor.

use rucx_ucs::Result;

use super::span::{RemoteAddress, Span};

/// The keys by which a device knows pinned memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceKeys {
    /// Goes into this process's own work requests.
    pub local: u32,
    /// Goes into a peer's.
    pub remote: u32,
}

/// Local memory that is registered with the interface's domain.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// The bytes.
    pub span: Span,
    /// What `Region::authorize` gave for them.
    pub keys: DeviceKeys,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// Its address there.
    pub address: RemoteAddress,
    /// The peer's [`DeviceKeys::remote`], from the domain at the other end of this endpoint.
    pub key: u32,
}

/// What to do at a [`Target`].
#[derive(Clone, Copy, Debug)]
pub enum Work<'a> {
    /// Scatters one remote range into these pieces.
    Read(&'a [Piece]),
    /// Gathers these pieces into one remote range.
    Write(&'a [Piece]),
    /// Reads into unregistered memory, through the interface's own.
    ReadCopy(Span),
    /// Writes from unregistered memory, which is free again when the call returns.
    WriteCopy(&'a [Span]),
    /// Adds to an aligned 64-bit word.
    FetchAdd(u64),
    /// Replaces an aligned 64-bit word if it has the expected value.
    CompareSwap {
        /// What it must be.
        expected: u64,
        /// What it then becomes.
        new: u64,
    },
}

/// The protocol layer's name for a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferToken(pub u64);

/// Whether `Rma::post` took the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It did, and will report one [`Completion`].
    Yes,
    /// There is no room now.
    NoRoom,
}

/// The end of a transfer: the peer's memory has been read or written, or the device has let go of ours.
#[derive(Clone, Debug)]
pub struct Completion {
    /// Which transfer.
    pub token: TransferToken,
    /// The word's old value for an atomic, and otherwise 0.
    pub result: Result<u64>,
}
