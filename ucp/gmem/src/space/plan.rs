//! A copy that has been checked, and whose memory lies at each of its ends.

use std::sync::Arc;

use rucx_ucp::raw::Span;

use super::member::Member;
use crate::Memory;

/// One end of a copy.
pub(super) enum End {
    /// At these addresses of this process: the caller's own, or a member's share.
    Here { span: Span, is_host: bool, owner: Option<Arc<Member>> },
    /// In a share that ucp must reach.
    There(Remote),
}

pub(super) struct Remote {
    pub owner: Arc<Member>,
    pub memory: Memory,
    pub offset: usize,
}

pub(super) struct Step {
    pub to: End,
    pub from: End,
    pub len: usize,
}
