//! The end of a worker's pool, where its user writes payloads that are then sent with no copy.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cache::CACHE_LINE;
use super::layout::{DRAFT, DRAFTS, FIRST_DRAFT, WorkerSegment};
use crate::types::{Bytes, Lender, Loan};

/// It is in use while anything but [`Drafts`] holds it: a loan, or a sender whose peer has yet to read it.
pub(super) struct Draft {
    ours: WorkerSegment,
    offset: usize,
}

impl Lender for Draft {
    fn memory(&self) -> Bytes<'_> {
        self.ours.pool().bytes().skip(self.offset).take(DRAFT)
    }
}

/// Loans go round all of their memory. A line that has left the peer's core is much the quicker to write.
///
/// The draft that was lent longest ago comes first. Each has the offset at which its last loan ended.
pub(super) struct Drafts(VecDeque<(Arc<Draft>, usize)>);

impl Drafts {
    pub fn new(ours: &WorkerSegment) -> Drafts {
        let draft = |index| Arc::new(Draft { ours: ours.clone(), offset: FIRST_DRAFT + index * DRAFT });
        Drafts((0..DRAFTS).map(|index| (draft(index), 0)).collect())
    }

    pub fn lend(&mut self, len: usize) -> Option<Loan> {
        let last_start = DRAFT.checked_sub(len)?;
        let free = self.0.iter_mut().position(|(draft, _)| Arc::get_mut(draft).is_some())?;
        let (draft, end) = self.0.remove(free)?;
        let start = if end <= last_start { end } else { 0 };
        self.0.push_back((draft.clone(), (start + len).next_multiple_of(CACHE_LINE)));
        Loan::new(draft.clone(), draft.memory().skip(start).take(len))
    }

    /// The one that `part` lies in.
    pub fn find(&self, part: Bytes<'_>) -> Option<&Arc<Draft>> {
        self.0.iter().map(|(draft, _)| draft).find(|draft| draft.memory().span().covers(part.span()))
    }
}
