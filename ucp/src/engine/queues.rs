//! The operations that wait their turn to leave for one peer.
//!
//! They start in the order in which they were made, except that a class which is refused credit steps aside, so that
//! the others can pass. The queues may hold requests that have ended or moved on; those are skipped.

use std::collections::{HashMap, VecDeque};

use rucx_uct::RemoteAddress;

use super::budget::ByNeed;
use super::credit::{Need, Verdict};
use super::ledger::Place;
use super::peer::PeerId;
use super::rendezvous::Announcement;
use super::request::{Job, Request, Stage};
use super::service::Urgency;
use super::types::{Label, RequestId};
use super::{Core, try_push};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Of(RequestId),
    Fence,
}

#[derive(Default)]
pub(crate) struct Operations {
    queued: VecDeque<Turn>,
    stalled: ByNeed<VecDeque<RequestId>>,
    stalled_count: usize,
    /// The labels and lengths of sends that were aborted before their turn. A receive may be meant for each.
    aborted: HashMap<RequestId, (Label, usize)>,
}

impl Operations {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queued.len() | self.stalled_count == 0
    }

    /// The operation that must move before `job` can.
    pub fn first_like(&self, job: &Job) -> Option<RequestId> {
        self.stalled[job.class() as usize].front().copied()
    }

    /// The operation after `id`, if that is the first of its queue.
    pub fn second_after(&self, id: RequestId) -> Option<RequestId> {
        let stalled = &self.stalled[Need::OneSided as usize];
        let next = match (stalled.front() == Some(&id), self.queued.front() == Some(&Turn::Of(id))) {
            (true, _) => stalled.get(1).map(|id| Turn::Of(*id)).or(self.queued.front().copied()),
            (_, true) => self.queued.get(1).copied(),
            _ => None,
        };
        if let Turn::Of(next) = next? { Some(next) } else { None }
    }
}

impl Job {
    fn class(&self) -> Need {
        match self {
            Job::TagSend { .. } | Job::LabelledSend { .. } => Need::Tagged,
            Job::AmSend { .. } => Need::Active,
            Job::StreamSend => Need::Stream,
            _ => Need::OneSided,
        }
    }
}

impl Core {
    fn operations(&mut self, peer: PeerId) -> Option<&mut Operations> {
        self.peers.get_mut(peer).map(|peer| &mut peer.outbox.operations)
    }

    /// Makes sure that the next `enqueue` for this peer allocates nothing.
    pub(super) fn reserve_operation(&mut self, peer: PeerId) -> rucx_ucs::Result<()> {
        self.reserve_request()?;
        self.operations(peer).map_or(Ok(()), |operations| Ok(operations.queued.try_reserve(1)?))
    }

    /// Puts an operation behind its peer's others, and sends what can be sent.
    pub(super) fn enqueue(&mut self, request: Request) -> RequestId {
        let id = self.requests.insert(request);
        self.queue_up(id);
        id
    }

    /// The same, for a request that exists already.
    pub(super) fn queue_up(&mut self, id: RequestId) {
        let Some(peer_id) = self.requests.get(id).map(|request| request.peer) else { return };
        let Some(peer) = self.peers.get_mut(peer_id).filter(|peer| peer.error.is_none()) else {
            return self.abort(id, self.peer_error(peer_id));
        };
        peer.outbox.operations.queued.push_back(Turn::Of(id));
        peer.outbox.is_clear = false;
        let is_connected = peer.link.is_some();
        self.relink(id, Place::Open);
        self.note_unfenced(peer_id);
        if !is_connected {
            self.dial(peer_id);
        }
        self.pump(peer_id);
    }

    pub(super) fn enqueue_fence(&mut self, id: PeerId) {
        let Some(outbox) = self.peers.get_mut(id).map(|peer| &mut peer.outbox) else { return };
        outbox.is_clear = false;
        match try_push(&mut outbox.operations.queued, Turn::Fence) {
            Ok(()) => self.mark_busy(id, Urgency::Later),
            Err(error) => self.doom(id, error),
        }
    }

    /// Takes one step with the first operation that can. Anything but `Some(true)` ends the peer's turn.
    pub(super) fn start_next(&mut self, peer: PeerId) -> Option<bool> {
        if self.operations(peer)?.stalled_count > 0
            && Need::ALL.into_iter().any(|class| self.resume(peer, class) == Some(true))
        {
            return Some(true);
        }
        let state = self.peers.get_mut(peer).filter(|peer| peer.outbox.takes_control())?;
        let operations = &mut state.outbox.operations;
        let Turn::Of(first) = *operations.queued.front()? else {
            let is_passed = operations.stalled_count == 0 && !state.remote.is_reading();
            return is_passed.then(|| operations.queued.pop_front().is_some());
        };
        let class = match self.requests.get(first) {
            Some(Request { stage: Stage::Queued, job, .. }) => job.class(),
            None if !operations.aborted.is_empty() && operations.aborted.contains_key(&first) => Need::Tagged,
            _ => return operations.queued.pop_front().map(|_| true),
        };
        if !operations.stalled[class as usize].is_empty() {
            self.stall(peer, first, class);
            return Some(true);
        }
        let started = self.start(peer, first);
        if self.operations(peer)?.queued.front() == Some(&Turn::Of(first)) { started } else { Some(true) }
    }

    fn resume(&mut self, peer: PeerId, class: Need) -> Option<bool> {
        let state = self.peers.get_mut(peer).filter(|peer| peer.outbox.takes_control())?;
        let operations = &mut state.outbox.operations;
        let first = *operations.stalled[class as usize].front()?;
        let is_queued =
            self.requests.get(first).is_some_and(|request| matches!(request.stage, Stage::Queued));
        if is_queued || operations.aborted.contains_key(&first) {
            return self.start(peer, first);
        }
        operations.stalled[class as usize].pop_front();
        operations.stalled_count -= 1;
        Some(true)
    }

    fn start(&mut self, peer: PeerId, id: RequestId) -> Option<bool> {
        match self.requests.get(id).map(|request| &request.job) {
            Some(Job::TagSend { .. } | Job::LabelledSend { .. }) => self.start_tag_send(id),
            Some(Job::AmSend { .. }) => self.start_am_send(id),
            Some(Job::StreamSend) => self.start_stream_send(id),
            Some(Job::Notice { .. }) => self.start_notice(id),
            Some(Job::Checkpoint(_)) => self.start_confirmation(id),
            Some(_) => self.start_one_sided(id),
            // Its receive fails as it asks for the data, and so cannot get a later message.
            None => {
                let (label, length) = self.operations(peer)?.aborted.remove(&id)?;
                let what = Announcement { send: id, length, address: RemoteAddress::default(), share: None };
                self.post(peer, label.announce(what));
                Some(true)
            }
        }
    }

    /// `Some` once an operation has the credit for a message of `length`. If that is refused, it steps aside.
    pub(super) fn await_credit(
        &mut self,
        peer: PeerId,
        id: RequestId,
        length: usize,
        class: Need,
    ) -> Option<()> {
        let verdict = self.ask_credit(peer, length, class);
        if verdict == Verdict::Refused {
            self.stall(peer, id, class);
        }
        (verdict == Verdict::Granted).then_some(())
    }

    /// Moves the first queued operation to the end of its class's queue, unless it is there.
    pub(super) fn stall(&mut self, peer: PeerId, id: RequestId, class: Need) {
        let Some(operations) = self.operations(peer).filter(|all| all.queued.front() == Some(&Turn::Of(id)))
        else {
            return;
        };
        if let Err(error) = try_push(&mut operations.stalled[class as usize], id) {
            return self.doom(peer, error);
        }
        operations.queued.pop_front();
        operations.stalled_count += 1;
        // A put's request ends before it has landed, so only a flush can tell of that.
        if class != Need::OneSided {
            self.set_aside(id);
        }
    }

    /// Has the receiver learn of a gap, where a send is being aborted before it has all left.
    #[cold]
    pub(super) fn leave_gap(&mut self, id: RequestId) {
        let Some(request) = self.requests.get(id) else { return };
        let (peer_id, length) = (request.peer, request.buffer.len());
        let Some(peer) = self.peers.get_mut(peer_id).filter(|peer| peer.error.is_none()) else { return };
        let has_begun = !matches!(request.stage, Stage::Queued) || peer.outbox.is_sending(id);
        let label = match request.job {
            Job::TagSend { tag, .. } if !has_begun => tag.into(),
            Job::LabelledSend { label, .. } if !has_begun => label,
            Job::StreamSend if request.done < request.end => {
                if let Some(endpoint) = self.endpoints.get_mut(request.endpoint) {
                    endpoint.stream_cut = Some(endpoint.stream_cut.map_or(id, |cut| cut.min(id)));
                }
                return;
            }
            _ => return,
        };
        let aborted = &mut peer.outbox.operations.aborted;
        match aborted.try_reserve(1) {
            Ok(()) => _ = aborted.insert(id, (label, length)),
            Err(error) => self.doom(peer_id, error.into()),
        }
    }
}
