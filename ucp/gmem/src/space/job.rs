//! Copies that have been started, and are waited for together.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucp::raw::{Access, Context, EndpointId, Span};
use rucx_ucs::{Result, Status};

use super::leg::{Leg, Spot, Way};
use super::member::Member;
use super::plan::{End, Remote, Step};

/// The buffer for a copy of which neither end is mapped here.
const RELAY: usize = 4 << 20;

/// Dropping it waits too, so that no buffer is given back while it is in use.
#[derive(Default)]
pub(crate) struct Job {
    legs: Vec<Leg>,
}

impl Job {
    /// Copies within this process's addresses end before it returns.
    ///
    /// # Safety
    /// The private ends must stay valid until the job has finished.
    pub(super) unsafe fn start(&mut self, context: &Context, Step { to, from, len }: Step) -> Result<()> {
        for end in [&to, &from] {
            if let End::Here { owner: Some(owner), .. } = end {
                self.leg(owner, None);
            }
        }
        // SAFETY: the caller vouches for private ends, and the legs keep the shares mapped.
        unsafe {
            match (to, from) {
                (End::Here { span: to, is_host: true, .. }, End::Here { span: from, is_host: true, .. }) => {
                    to.copy_from(from);
                    Ok(())
                }
                (End::Here { span: to, .. }, End::Here { span: from, .. }) => context.copy(to, from),
                (End::There(to), End::Here { span, .. }) => self.send(Way::Put, &to, 0, span),
                (End::Here { span, .. }, End::There(from)) => self.send(Way::Get, &from, 0, span),
                (End::There(to), End::There(from)) => Job::relay(context, &to, &from, len),
            }
        }
    }

    fn leg(&mut self, member: &Arc<Member>, endpoint: Option<EndpointId>) -> &mut Leg {
        let fits = |leg: &Leg| Arc::ptr_eq(&leg.member, member) && leg.endpoint() == endpoint;
        let index = self.legs.iter().rposition(fits).unwrap_or_else(|| {
            self.legs.push(Leg::new(member.clone(), endpoint));
            self.legs.len() - 1
        });
        &mut self.legs[index]
    }

    /// # Safety
    /// `local` must stay valid until the job has finished.
    unsafe fn send(&mut self, way: Way, remote: &Remote, skip: usize, local: Span) -> Result<()> {
        let (owner, at) = (&remote.owner, Spot { memory: remote.memory, offset: remote.offset + skip });
        let endpoint = owner.judge(owner.peer().ok_or(Status::InvalidParam)?.endpoint())?;
        // SAFETY: the caller's promise.
        owner.judge(unsafe { self.leg(owner, Some(endpoint)).send(way, at, local) })
    }

    /// Sets going what has been started, as far as that takes little time.
    pub(super) fn advance(&mut self) {
        self.legs.iter_mut().for_each(Leg::advance);
    }

    /// Goes through a buffer, and waits. A neighbour's device memory has addresses here, but only ucp's own put and
    /// get keep its owner from freeing it in the middle of a copy.
    fn relay(context: &Context, to: &Remote, from: &Remote, len: usize) -> Result<()> {
        let buffer = context.allocate(len.min(RELAY), None, Access::empty())?;
        for done in (0..len).step_by(RELAY) {
            for (way, remote) in [(Way::Get, from), (Way::Put, to)] {
                let mut hop = Job::default();
                // SAFETY: the buffer outlives the hop.
                unsafe { hop.send(way, remote, done, buffer.span().take(len - done)) }.and(hop.finish())?;
            }
        }
        Ok(())
    }

    /// Waits until every copy has taken effect or failed, and gives the first failure.
    pub fn finish(&mut self) -> Result<()> {
        self.legs.iter_mut().for_each(Leg::flush);
        let ends: Vec<_> = self.legs.iter().map(Leg::wait).collect();
        // Only now, since one member's memory may have been the buffer of a copy with another.
        std::mem::take(&mut self.legs).iter().zip(ends).try_for_each(|(leg, end)| leg.member.judge(end))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
