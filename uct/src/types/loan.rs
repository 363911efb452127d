//! A transport's own memory, in which its user reads or writes a payload.

use std::sync::Arc;

use super::span::Bytes;

/// A transport's memory, of which it uses no lent part again until this is dropped.
pub(crate) trait Lender: Send + Sync {
    fn memory(&self) -> Bytes<'_>;
}

/// What `Am::lend` and `Am::lend_room` give. It may outlive its endpoint and its interface, and any thread may drop it.
pub struct Loan {
    lender: Arc<dyn Lender>,
    offset: usize,
    len: usize,
}

impl Loan {
    /// `None` unless `part` lies in the lender's memory.
    pub(crate) fn new(lender: Arc<dyn Lender>, part: Bytes<'_>) -> Option<Loan> {
        let offset = lender.memory().span().offset_of(part.span())?;
        Some(Loan { lender, offset, len: part.len() })
    }

    /// The part. A peer that breaks the protocol can still write to it.
    pub fn bytes(&self) -> Bytes<'_> {
        self.lender.memory().skip(self.offset).take(self.len)
    }
}
