//! An interface's operations in UCX's terms, for the tree and for `uct_iface_query`.

use bitflags::bitflags;

bitflags! {
    /// What an interface supports. The bits are those of UCX's `UCT_IFACE_FLAG_*`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct IfaceFlags: u64 {
        const AM_SHORT = 1 << 0;
        const AM_BCOPY = 1 << 1;
        const AM_ZCOPY = 1 << 2;
        const PUT_SHORT = 1 << 4;
        const PUT_BCOPY = 1 << 5;
        const PUT_ZCOPY = 1 << 6;
        const GET_SHORT = 1 << 8;
        const GET_BCOPY = 1 << 9;
        const GET_ZCOPY = 1 << 10;
        const ATOMIC_CPU = 1 << 30;
        const ATOMIC_DEVICE = 1 << 31;
        const ERRHANDLE_PEER_FAILURE = 1 << 38;
        const CONNECT_TO_EP = 1 << 41;
    }
}

/// The most bytes of one operation, by each method that it has.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// With the data in the call itself, or by loads and stores.
    pub short: Option<usize>,
    /// Through the interface's own buffers.
    pub bcopy: Option<usize>,
    /// From or to the caller's memory.
    pub zcopy: Option<usize>,
    /// The most pieces that the caller's memory may be in.
    pub iov: Option<usize>,
}

/// What `IfaceAttr::capabilities` gives.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub flags: IfaceFlags,
    pub am: Limits,
    pub put: Limits,
    pub get: Limits,
}
