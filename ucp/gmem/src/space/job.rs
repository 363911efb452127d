//! Copies that have been started, and are waited for together.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucp::raw::{Access, Context, Data, Span};
use rucx_ucs::{Result, Status};

use super::carrier::Ticket;
use super::member::Member;
use super::peer::Peer;
use super::plan::{End, Remote, Step};

/// A copy goes in pieces, so that one which is merely long is seen to make headway.
const PIECE: usize = 16 << 20;
/// The buffer for a copy between two other hosts.
const RELAY: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Put,
    Get,
}

/// A job's dealings with one member, whose memory it keeps mapped.
struct Leg {
    member: Arc<Member>,
    ticket: Option<Ticket>,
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
                self.leg(owner);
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
                (End::There(to), End::There(from)) => self.relay(context, &to, &from, len),
            }
        }
    }

    fn leg(&mut self, member: &Arc<Member>) -> &mut Leg {
        let index = self.legs.iter().rposition(|leg| Arc::ptr_eq(&leg.member, member)).unwrap_or_else(|| {
            self.legs.push(Leg { member: member.clone(), ticket: None, needs_flush: false });
            self.legs.len() - 1
        });
        &mut self.legs[index]
    }

    /// # Safety
    /// `local` must stay valid until the job has finished.
    unsafe fn send(&mut self, way: Way, remote: &Remote, skip: usize, local: Span) -> Result<()> {
        let (leg, owner) = (self.leg(&remote.owner), &remote.owner);
        let peer = owner.peer().ok_or(Status::InvalidParam)?;
        let key = peer.keys[remote.memory as usize].as_ref().ok_or(Status::InvalidParam)?;
        let ticket = *leg.ticket.get_or_insert_with(|| peer.carrier.open());
        leg.needs_flush |= way == Way::Put;
        owner.judge((0..local.len()).step_by(PIECE).try_for_each(|done| {
            let (data, at) = (
                Data::Bytes(local.skip(done).take(PIECE)),
                key.address().offset(remote.offset + skip + done),
            );
            // SAFETY: the caller's promise.
            peer.carrier.issue(ticket, |entered, cookie| unsafe {
                match way {
                    Way::Put => entered.put(peer.endpoint()?, data, at, key, cookie),
                    Way::Get => entered.get(peer.endpoint()?, data, at, key, cookie),
                }
            })
        }))
    }

    /// A neighbour's device memory has addresses here. Anything else goes through a buffer, and is waited for.
    fn relay(&mut self, context: &Context, to: &Remote, from: &Remote, len: usize) -> Result<()> {
        for (way, near, far) in [(Way::Put, from, to), (Way::Get, to, from)] {
            if let Some(share) = near.owner.judge(near.owner.share_here(near.memory))? {
                self.leg(&near.owner);
                // SAFETY: the leg keeps the share mapped.
                return unsafe { self.send(way, far, 0, share.skip(near.offset).take(len)) };
            }
        }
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

    /// For a forked child, in which nothing is under way and nothing would ever end.
    pub fn abandon(&mut self) {
        std::mem::forget(std::mem::take(&mut self.legs));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl Leg {
    fn route(&self) -> Option<(&Peer, Ticket)> {
        self.member.peer().zip(self.ticket)
    }

    fn flush(&self) -> Result<()> {
        let Some((peer, ticket)) = self.route().filter(|_| self.needs_flush) else { return Ok(()) };
        peer.carrier.issue(ticket, |entered, cookie| entered.flush(Some(peer.endpoint()?), cookie))
    }

    fn wait(&self) -> Result<()> {
        let Some((peer, ticket)) = self.route() else { return Ok(()) };
        let (carrier, mut outcome) = (&peer.carrier, Ok(()));
        while let pending @ 1.. = carrier.pending(ticket) {
            // It may have left just before an operation began, too early for its departure to cancel that.
            let is_hopeless = || !self.member.is_present();
            if !carrier.drive(|| carrier.pending(ticket) < pending || is_hopeless()) {
                outcome =
                    Err(Status::TimedOut.because(format!("nothing has moved for {:?}", carrier.patience)));
            }
            if outcome.is_err() || is_hopeless() {
                peer.hang_up();
                carrier.drive(|| carrier.pending(ticket) == 0);
            }
        }
        outcome.and(carrier.close(ticket))
    }
}
