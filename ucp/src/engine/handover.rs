//! Moving announced data to a worker that has no receive for it yet, so that its send can end.
//!
//! The sender asks for that, and pays with credit, when a flush or a close waits for the send, or when the send was
//! announced only for want of credit. The receiver fetches the data as any receive would, and keeps it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};

use super::block::Block;
use super::buffer::{Buffer, Bytes};
use super::credit::{Need, OVERHEAD, Verdict};
use super::ledger::Place;
use super::peer::PeerId;
use super::rendezvous::Announcement;
use super::request::{Job, Owner, Request, Stage};
use super::tables::{Map, no_memory};
use super::tag::{Body, ON_HEAP};
use super::types::{Cookie, RequestId, SendMode, Tag};
use super::wire::{Message, violation};
use super::{Core, try_push};

/// A receive that is about to be posted spares a copy, so it is given this long.
const GRACE: Duration = Duration::from_millis(2);

/// Our sends that one peer is to take in. Those that have ended or moved on are skipped.
#[derive(Default)]
pub(crate) struct Handovers {
    /// With the time from which each is due.
    fresh: VecDeque<(RequestId, Instant)>,
    /// The peer had no room for these. They are kept by the number of bits in their lengths, and until it has room
    /// it is offered only the first of the shortest.
    refused: BTreeMap<u32, VecDeque<RequestId>>,
}

impl Handovers {
    /// The send that must move before one of `length` can.
    pub fn first_like(&self, length: usize) -> Option<RequestId> {
        self.refused.get(&length.max(1).ilog2())?.front().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.refused.is_empty()
    }
}

/// One peer's sends that we have taken in, or could.
#[derive(Default)]
pub(crate) struct Intakes {
    taken: Map<RequestId, Intake>,
    /// Active messages whose data has been neither fetched nor declined.
    pub undecided: HashMap<RequestId, Announcement>,
}

struct Intake {
    data: Block,
    state: State,
}

enum State {
    Arriving,
    /// Still arriving, and then to go to this receive, or to nobody.
    Spoken(Option<RequestId>),
    Ended(Result<()>),
}

impl Core {
    /// Has an unmatched send move to the receiver's worker soon.
    pub(super) fn hand_over_soon(&mut self, id: RequestId) {
        let Some(&Request { peer: peer_id, ref job, stage: Stage::Unmatched(_), .. }) = self.requests.get(id)
        else {
            return;
        };
        if matches!(job, Job::TagSend { mode: SendMode::Synchronous, .. }) {
            return self.set_aside(id);
        }
        let Some(peer) = self.peers.get_mut(peer_id) else { return };
        match try_push(&mut peer.handovers.fresh, (id, Instant::now() + GRACE)) {
            Ok(()) => self.tend(peer_id),
            Err(error) => self.doom(peer_id, error),
        }
    }

    /// The same, once the peer has the room that it has just refused.
    pub(super) fn hand_over_later(&mut self, peer_id: PeerId, id: RequestId) {
        let (Some(peer), Some(request)) = (self.peers.get_mut(peer_id), self.requests.get_mut(id)) else {
            return;
        };
        request.is_wanted = true;
        if !matches!(request.job, Job::TagSend { mode: SendMode::Synchronous, .. })
            && let Err(error) =
                try_push(peer.handovers.refused.entry(request.end.max(1).ilog2()).or_default(), id)
        {
            return self.doom(peer_id, error);
        }
        self.set_aside(id);
        self.tend(peer_id);
    }

    /// Lets flushes pass a send that waits for the peer's program, if ours will hear of its end anyway.
    pub(super) fn set_aside(&mut self, id: RequestId) {
        let may_pass =
            |request: &Request| request.owner == Owner::Program && request.links.place == Place::Open;
        if self.requests.get(id).is_some_and(may_pass) {
            self.move_to(id, Place::Stalled);
        }
    }

    pub(super) fn hand_over_due(&mut self, id: PeerId) {
        if self.peers.get(id).is_some_and(|peer| !peer.handovers.is_empty()) {
            self.tend_handovers(id, Instant::now());
        }
    }

    pub(super) fn tend_handovers(&mut self, peer: PeerId, now: Instant) -> Option<()> {
        while let Some(shortest) = self.peers.get_mut(peer)?.handovers.refused.first_entry() {
            let Some(&id) = shortest.get().front() else {
                shortest.remove();
                continue;
            };
            if self.ask_to_take_in(peer, id) != Verdict::Granted {
                break;
            }
            self.peers.get_mut(peer)?.handovers.refused.first_entry()?.get_mut().pop_front();
        }
        while let Some(&(id, _)) =
            self.peers.get(peer)?.handovers.fresh.front().filter(|(_, due)| *due <= now)
        {
            let verdict =
                Some(self.ask_to_take_in(peer, id)).filter(|verdict| *verdict != Verdict::Pending)?;
            self.peers.get_mut(peer)?.handovers.fresh.pop_front();
            if verdict == Verdict::Refused {
                self.hand_over_later(peer, id);
            }
        }
        Some(())
    }

    /// Also [`Verdict::Granted`] if there is nothing left to do.
    fn ask_to_take_in(&mut self, peer: PeerId, send: RequestId) -> Verdict {
        let Some(request @ Request { stage: Stage::Unmatched(_), .. }) = self.requests.get(send) else {
            return Verdict::Granted;
        };
        let (tag, length) = (request.job.sent_tag().unwrap_or_default(), request.buffer.len());
        let is_stalled = request.links.place == Place::Stalled;
        let verdict = self.ask_credit(peer, length, Need::Tagged);
        if let Some(state) = self.peers.get_mut(peer).filter(|_| verdict == Verdict::Granted) {
            state.credit.available -= length + OVERHEAD;
            self.post(peer, Message::TakeIn { tag, send, length });
            if is_stalled {
                self.relink(send, Place::Open);
            }
        }
        verdict
    }

    pub(super) fn on_take_in(&mut self, id: PeerId, tag: Tag, send: RequestId, length: usize) -> Result<()> {
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        self.budget.spend(&mut peer.account, length)?;
        self.served = true;
        let what = peer.intakes.undecided.get(&send).copied().or_else(|| {
            let message = self.waiting_from(id, tag, send)?;
            let Body::Announced(what) = self.unexpected.get(message)?.message.body else { return None };
            Some(what)
        });
        // With none, a receive has matched it meanwhile.
        if let Some(what) = what.filter(|_| !self.has_taken_in(id, send)) {
            if what.length != length {
                return Err(violation("it paid for another length than it had announced"));
            }
            self.take_in(id, what)?;
        }
        self.top_up(id);
        Ok(())
    }

    fn take_in(&mut self, id: PeerId, what: Announcement) -> Result<()> {
        let Announcement { send, length, .. } = what;
        let room = self.waiting_block(length, Bytes::of(&[]), ON_HEAP);
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        peer.intakes.taken.try_reserve(1).map_err(no_memory)?;
        let (data, state) = match room {
            Ok(data) => (data, State::Arriving),
            Err(error) => (Block::default(), State::Ended(Err(error))),
        };
        let (mut buffer, failure) = (
            Buffer::of(data.span()),
            if let State::Ended(Err(error)) = &state { Some(error.status()) } else { None },
        );
        let length = data.span().len();
        peer.intakes.taken.insert(send, Intake { data, state });
        self.budget.hold(&mut peer.account, length, Need::Tagged);
        if failure.is_some() {
            self.post(id, Message::Done { send, failure });
            return Ok(());
        }
        let receive = self.add_receive(Cookie::default(), &mut buffer, Job::TakeIn { send })?;
        if self.match_receive(receive, id, Tag::default(), length, Some(send)) {
            self.start_fetch(receive, what);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_taken_in(&self, peer: PeerId, send: RequestId) -> bool {
        let taken = self.peers.get(peer).map(|peer| &peer.intakes.taken);
        taken.is_some_and(|taken| !taken.is_empty() && taken.contains_key(&send))
    }

    /// Ends a peer's open send without its data, as a failure if there is a status.
    pub(super) fn decline(&mut self, peer: PeerId, send: RequestId, failure: Option<Status>) {
        match self.has_taken_in(peer, send) {
            true => self.claim_intake(peer, send, None),
            false => self.post(peer, Message::Done { send, failure }),
        }
    }

    /// Gives data that has been taken in to `receive`, or to nobody, now or once it is all here.
    #[cold]
    pub(super) fn claim_intake(&mut self, peer: PeerId, send: RequestId, receive: Option<RequestId>) {
        if let Some(request) = receive.and_then(|receive| self.requests.get_mut(receive)) {
            request.stage = Stage::Arriving { confirm: None };
        }
        self.settle_intake(peer, send, State::Spoken(receive));
    }

    pub(super) fn end_intake(&mut self, peer: PeerId, send: RequestId, error: Option<Error>) {
        self.settle_intake(peer, send, State::Ended(error.map_or(Ok(()), Err)));
    }

    /// Notes one of the two things that must happen to an intake, and ends it after the second.
    fn settle_intake(&mut self, id: PeerId, send: RequestId, news: State) -> Option<()> {
        let taken = &mut self.peers.get_mut(id)?.intakes.taken;
        let intake = taken.get_mut(&send)?;
        let (receive, result) = match (std::mem::replace(&mut intake.state, State::Arriving), news) {
            (State::Spoken(receive), State::Ended(result))
            | (State::Ended(result), State::Spoken(receive)) => (receive, result),
            (_, news) => {
                intake.state = news;
                return None;
            }
        };
        let Intake { data, .. } = taken.remove(&send)?;
        if taken.is_empty() {
            taken.shrink_to_fit();
        }
        match (receive.and_then(|receive| Some((receive, self.requests.get(receive)?))), result) {
            (Some((receive, request)), Ok(())) => {
                request.buffer.write(0, Bytes::of(&data));
                self.complete(receive);
            }
            (Some((receive, _)), Err(error)) => self.abort(receive, error),
            (None, _) => {}
        }
        self.release(id, data.span().len(), Need::Tagged);
        Some(())
    }
}
