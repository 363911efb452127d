//! Copies that have been started, and are waited for together.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucp::raw::{Access, Context, EndpointId, Span};
use rucx_ucs::{Result, Status};

use super::member::Member;
use super::member_ops::{MemberOps, Operation, Position};
use super::plan::{End, Remote, Step};

/// The buffer for a copy of which neither end is mapped here.
const RELAY: usize = 4 << 20;

/// Dropping it waits too, so that no buffer is given back while it is in use.
#[derive(Default)]
pub(crate) struct Job {
    by_member: Vec<MemberOps>,
}

impl Job {
    /// Copies within this process's addresses end before it returns.
    ///
    /// # Safety
    /// The private ends must stay valid until the job has finished.
    pub(super) unsafe fn start(&mut self, context: &Context, Step { to, from, len }: Step) -> Result<()> {
        for end in [&to, &from] {
            if let End::Here { owner: Some(owner), .. } = end {
                self.ops(owner, None);
            }
        }
        // SAFETY: the caller vouches for private ends, and the members' operations keep the shares mapped.
        unsafe {
            match (to, from) {
                (End::Here { span: to, is_host: true, .. }, End::Here { span: from, is_host: true, .. }) => {
                    to.copy_from(from);
                    Ok(())
                }
                (End::Here { span: to, .. }, End::Here { span: from, .. }) => context.copy(to, from),
                (End::There(to), End::Here { span, .. }) => self.send(Operation::Put, &to, 0, span),
                (End::Here { span, .. }, End::There(from)) => self.send(Operation::Get, &from, 0, span),
                (End::There(to), End::There(from)) => Job::relay(context, &to, &from, len),
            }
        }
    }

    fn ops(&mut self, member: &Arc<Member>, endpoint: Option<EndpointId>) -> &mut MemberOps {
        let fits = |ops: &MemberOps| Arc::ptr_eq(&ops.member, member) && ops.endpoint() == endpoint;
        let index = self.by_member.iter().rposition(fits).unwrap_or_else(|| {
            self.by_member.push(MemberOps::new(member.clone(), endpoint));
            self.by_member.len() - 1
        });
        &mut self.by_member[index]
    }

    /// # Safety
    /// `local` must stay valid until the job has finished.
    unsafe fn send(&mut self, way: Operation, remote: &Remote, skip: usize, local: Span) -> Result<()> {
        let (owner, at) = (&remote.owner, Position { memory: remote.memory, offset: remote.offset + skip });
        let endpoint = owner.check_alive(owner.peer().ok_or(Status::InvalidParam)?.endpoint())?;
        // SAFETY: the caller's promise.
        owner.check_alive(unsafe { self.ops(owner, Some(endpoint)).send(way, at, local) })
    }

    /// Sets going what has been started, as far as that takes little time.
    pub(super) fn advance(&mut self) {
        self.by_member.iter_mut().for_each(MemberOps::advance);
    }

    /// Goes through a buffer, and waits. A neighbour's device memory has addresses here, but only ucp's own put and
    /// get keep its owner from freeing it in the middle of a copy.
    fn relay(context: &Context, to: &Remote, from: &Remote, len: usize) -> Result<()> {
        let buffer = context.allocate(len.min(RELAY), None, Access::empty())?;
        for done in (0..len).step_by(RELAY) {
            for (way, remote) in [(Operation::Get, from), (Operation::Put, to)] {
                let mut hop = Job::default();
                // SAFETY: the buffer outlives the hop.
                unsafe { hop.send(way, remote, done, buffer.span().take(len - done)) }.and(hop.finish())?;
            }
        }
        Ok(())
    }

    /// Waits until every copy has taken effect or failed, and gives the first failure.
    pub fn finish(&mut self) -> Result<()> {
        self.by_member.iter_mut().for_each(MemberOps::flush);
        let ends: Vec<_> = self.by_member.iter().map(MemberOps::wait).collect();
        // Only now, since one member's memory may have been the buffer of a copy with another.
        std::mem::take(&mut self.by_member)
            .iter()
            .zip(ends)
            .try_for_each(|(ops, end)| ops.member.check_alive(end))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
