//! Copies that have been started, and are waited for together.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucp::raw::{Access, Context, Data, EndpointId, Span};
use rucx_ucs::{Result, Status};

use super::carrier::Ticket;
use super::member::Member;
use super::peer::Peer;
use super::plan::{End, Remote, Step};

/// A copy goes in pieces, so that one which is merely long is seen to make headway.
const PIECE: usize = 16 << 20;
/// The buffer for a copy of which neither end is mapped here.
const RELAY: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Put,
    Get,
}

/// A job's dealings with one member, whose memory it keeps mapped, on at most one endpoint.
struct Leg {
    member: Arc<Member>,
    /// A flush of a later endpoint would say nothing of the puts on this one.
    route: Option<(EndpointId, Ticket)>,
    needs_flush: bool,
}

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
        let fits = |leg: &Leg| Arc::ptr_eq(&leg.member, member) && leg.route.map(|route| route.0) == endpoint;
        let index = self.legs.iter().rposition(fits).unwrap_or_else(|| {
            self.legs.push(Leg { member: member.clone(), route: None, needs_flush: false });
            self.legs.len() - 1
        });
        &mut self.legs[index]
    }

    /// # Safety
    /// `local` must stay valid until the job has finished.
    unsafe fn send(&mut self, way: Way, remote: &Remote, skip: usize, local: Span) -> Result<()> {
        let owner = &remote.owner;
        let peer = owner.peer().ok_or(Status::InvalidParam)?;
        let key = peer.keys[remote.memory as usize].as_ref().ok_or(Status::InvalidParam)?;
        let endpoint = owner.judge(peer.endpoint())?;
        let leg = self.leg(owner, Some(endpoint));
        let (_, ticket) = *leg.route.get_or_insert_with(|| (endpoint, peer.carrier.open()));
        leg.needs_flush |= way == Way::Put;
        owner.judge((0..local.len()).step_by(PIECE).try_for_each(|done| {
            let (data, at) = (
                Data::Bytes(local.skip(done).take(PIECE)),
                key.address().offset(remote.offset + skip + done),
            );
            // SAFETY: the caller's promise.
            peer.carrier.issue(ticket, |entered, cookie| unsafe {
                match way {
                    Way::Put => entered.put(endpoint, data, at, key, cookie),
                    Way::Get => entered.get(endpoint, data, at, key, cookie),
                }
            })
        }))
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
        let flushes: Vec<_> = self.legs.iter().map(Leg::flush).collect();
        let ends: Vec<_> = self.legs.iter().zip(flushes).map(|(leg, flush)| leg.wait().and(flush)).collect();
        // Only now, since one member's memory may have been the buffer of a copy with another.
        std::mem::take(&mut self.legs).iter().zip(ends).try_for_each(|(leg, end)| leg.member.judge(end))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl Leg {
    fn route(&self) -> Option<(&Peer, (EndpointId, Ticket))> {
        self.member.peer().zip(self.route)
    }

    fn flush(&self) -> Result<()> {
        let Some((peer, (endpoint, ticket))) = self.route().filter(|_| self.needs_flush) else {
            return Ok(());
        };
        peer.carrier.issue(ticket, |entered, cookie| entered.flush(Some(endpoint), cookie))
    }

    fn wait(&self) -> Result<()> {
        let Some((peer, (endpoint, ticket))) = self.route() else { return Ok(()) };
        let (carrier, mut outcome) = (&peer.carrier, Ok(()));
        while let pending @ 1.. = carrier.pending(ticket) {
            // It may have left just before an operation began, too early for its departure to cancel that.
            let is_hopeless = || !self.member.is_present();
            if !carrier.drive(|| carrier.pending(ticket) < pending || is_hopeless()) {
                outcome =
                    Err(Status::TimedOut.because(format!("nothing has moved for {:?}", carrier.patience)));
            }
            if outcome.is_err() || is_hopeless() {
                peer.close(endpoint);
                carrier.drive(|| carrier.pending(ticket) == 0);
            }
        }
        outcome.and(carrier.close(ticket))
    }
}
