//! An interface's operations in UCX's terms, for the tree and for `uct_iface_query`.

use bitflags::bitflags;

use crate::{Coherence, IfaceAttr, MAX_IOV, Path, Reach};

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

/// What [`IfaceAttr::capabilities`] gives.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub flags: IfaceFlags,
    pub am: Limits,
    pub put: Limits,
    pub get: Limits,
}

impl IfaceAttr {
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
