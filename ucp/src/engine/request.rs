//! Operations under way, and their ends.

use std::mem;

use rucx_ucs::clock::Stamp;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::RemoteAddress;

use super::Core;
use super::array::Array;
use super::block::Block;
use super::blocks::Checkpoint;
use super::buffer::Buffer;
use super::completions::Completion;
use super::key::RemoteKey;
use super::labelled::Departure;
use super::ledger::{Links, Place};
use super::memory::Atomic;
use super::notice::Notice;
use super::peer::PeerId;
use super::rendezvous::Transfer;
use super::transfer::Share;
use super::types::{
    AmDelivery, Cookie, EndpointId, Issued, Label, Outcome, RequestId, SendMode, Tag, TagMask,
};
use super::wire::AmLabel;

/// What a request is for.
pub(crate) enum Job {
    TagSend {
        tag: Tag,
        mode: SendMode,
    },
    /// Once matched, `tag` and `length` are the message's.
    TagReceive {
        tag: Tag,
        mask: TagMask,
        length: usize,
    },
    LabelledSend {
        label: Label,
        departure: Departure,
    },
    /// An untagged receive, or a tagged one that has matched a message with remote data.
    LabelledReceive {
        label: Label,
        length: usize,
    },
    AmSend {
        label: AmLabel,
        delivery: AmDelivery,
        header: Block,
    },
    AmFetch {
        length: usize,
    },
    /// Receives the peer's announced `send` into memory of the worker's own.
    TakeIn {
        send: RequestId,
    },
    StreamSend,
    StreamReceive {
        granule: usize,
    },
    Put {
        key: RemoteKey,
        at: RemoteAddress,
    },
    Get {
        key: RemoteKey,
        at: RemoteAddress,
        asked: usize,
    },
    Atomic {
        key: RemoteKey,
        at: RemoteAddress,
        atomic: Atomic,
    },
    Array {
        key: RemoteKey,
        at: RemoteAddress,
        array: Array,
        inputs: Block,
    },
    /// A put, if it has a buffer, and then a notice.
    Notice {
        key: RemoteKey,
        at: RemoteAddress,
        notice: Notice,
    },
    Checkpoint(Checkpoint),
    /// Of one endpoint or one peer, perhaps as part of a `FlushAll`.
    Flush {
        whole: Option<RequestId>,
    },
    FlushAll {
        left: usize,
        error: Option<Error>,
    },
    Close,
}

impl Job {
    /// The tag under which a send that needs a receive waits at its peer.
    pub fn sent_tag(&self) -> Option<Tag> {
        match self {
            Job::TagSend { tag, .. } => Some(*tag),
            Job::LabelledSend { label, .. } => Some(label.tag.unwrap_or_default()),
            _ => None,
        }
    }
}

/// What a request is waiting for.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    /// Its turn, the connection, room or credit.
    Queued,
    /// Room for the rest of its last message.
    Sending,
    /// The transport to let its last bytes go.
    Held,
    /// A receive at the peer.
    Unmatched(Option<Share>),
    /// Chunks to be copied, by either side.
    Copying(Transfer),
    /// Room to send the data that the receiver has asked for.
    Pipelined { receive: RequestId },
    /// The peer's answer.
    Asked,
    /// A message that matches.
    Posted,
    /// Data. `confirm` is a synchronous send, to be told when it is all here.
    Arriving { confirm: Option<RequestId> },
}

/// Who looks after a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The program, which will learn how it ends.
    Program,
    /// Nobody, though its buffer is the program's.
    Nobody,
    /// Nobody, and its buffer lasts for as long as the process.
    Library,
    /// The same, and the program has been told that it is sent, so that no close cancels it.
    Promised,
    /// The worker. Its end is no event.
    Worker,
}

pub(crate) struct Request {
    pub cookie: Cookie,
    pub owner: Owner,
    pub links: Links,
    /// Whether a send is to reach the peer's worker even if no receive matches it.
    pub is_wanted: bool,
    /// Whether the peer has been asked not to read its buffer directly.
    pub is_unsharing: bool,
    /// Whether it belongs to a list of blocks. Its cookie is then that request's id, and its end is no event.
    pub is_part: bool,
    pub buffer: Buffer,
    pub job: Job,
    pub stage: Stage,
    /// The default, until a receive is matched.
    pub peer: PeerId,
    /// The default, for a tagged receive.
    pub endpoint: EndpointId,
    /// The bytes that have been sent or have arrived in messages, and how many will.
    pub done: usize,
    pub end: usize,
    pub since: Stamp,
}

impl Request {
    #[inline(always)]
    pub fn new(cookie: Cookie, buffer: Buffer, job: Job, peer: PeerId, endpoint: EndpointId) -> Request {
        let end = buffer.len() + if let Job::AmSend { header, .. } = &job { header.len() } else { 0 };
        Request {
            cookie,
            owner: if matches!(job, Job::TakeIn { .. }) { Owner::Worker } else { Owner::Program },
            links: Links::default(),
            is_wanted: false,
            is_unsharing: false,
            is_part: false,
            buffer,
            job,
            stage: Stage::Queued,
            peer,
            endpoint,
            done: 0,
            end,
            since: Stamp::now(),
        }
    }

    /// Whether it has something for its peer that the peer does not have yet.
    pub fn is_undelivered(&self) -> bool {
        matches!(self.links.place, Place::Open | Place::Stalled)
            && match self.job {
                Job::Get { .. } | Job::Checkpoint(_) | Job::Flush { .. } => false,
                Job::Atomic { .. } | Job::Array { .. } => self.end == 0,
                _ => true,
            }
    }
}

#[inline(always)]
pub(super) fn done(length: usize) -> Issued {
    Issued::Done(Outcome { length, ..Outcome::default() })
}

impl Core {
    /// Makes sure that one more request can be added, and can end, with no allocation.
    #[inline(always)]
    pub(super) fn reserve_request(&mut self) -> Result<()> {
        self.requests.reserve()?;
        self.completed.reserve(self.requests.len() + 1)
    }

    /// Ends a request that has done its work.
    #[inline]
    pub(super) fn complete(&mut self, id: RequestId) {
        // Gathered sends end by the thousand.
        if let Some(Request { job, buffer, cookie, links, endpoint, .. }) = self.requests.get(id)
            && (matches!(job, Job::TagSend { .. })
                || matches!(job, Job::AmSend { header, .. } if header.is_empty()))
            && buffer.extra.is_none()
        {
            self.completed.push_success(id, *cookie, Tag::default(), buffer.len());
            let ep = *endpoint;
            let was_awaited = links.place != Place::Nowhere && self.relink(id, Place::Nowhere);
            self.requests.recycle(id);
            if was_awaited {
                self.advance_endpoint(ep);
            }
            return;
        }
        self.end(id, None);
    }

    /// Ends a request in whatever stage it is. What was to receive a send fails too.
    #[cold]
    pub(super) fn abort(&mut self, id: RequestId, error: Error) {
        self.leave_gap(id);
        self.retract(id, error);
    }

    /// [`Core::abort`], but a send that has not begun is as if it had never been made.
    #[cold]
    pub(super) fn retract(&mut self, id: RequestId, error: Error) {
        let Some(&Request { stage, peer, ref job, .. }) = self.requests.get(id) else { return };
        match stage {
            Stage::Posted => match *job {
                Job::TagReceive { tag, mask, .. } => self.posted.remove(tag, mask, id),
                _ => self.labelled.remove_receive(id),
            },
            Stage::Unmatched(_) | Stage::Copying(_) | Stage::Pipelined { .. } => self.abandon_rendezvous(id),
            _ => {}
        }
        self.abandon_devices(id, peer);
        self.detach_from_outbox(peer, id);
        if let Some(notice) = self.notice_of(id) {
            self.end(notice, Some(error.clone()));
        }
        self.end(id, Some(error));
    }

    /// Aborts every request that `wanted` picks.
    #[cold]
    pub(super) fn abort_all(&mut self, wanted: impl Fn(&Request) -> bool, error: &Error) {
        let mut cursor = 0;
        while let Some(id) = self.requests.next_where(&mut cursor, &wanted) {
            self.abort(id, error.clone());
        }
    }

    fn end(&mut self, id: RequestId, error: Option<Error>) {
        if error.is_some() {
            self.note_loss(id);
        }
        let was_awaited = self.relink(id, Place::Nowhere);
        let Some(mut request) = self.requests.remove(id) else { return };
        let error = error.or(request.buffer.settle().err());
        if request.is_part {
            if let Some(error) = error {
                self.fail_part(id, request.cookie, error);
            }
        } else if let Some(outcome) =
            self.outcome_of(&request, error).filter(|_| request.owner != Owner::Worker)
        {
            if let Some(error) = &outcome.error {
                self.note_failure(id, &request, error);
            }
            let (cookie, extra) = (request.cookie, request.buffer.extra.take());
            self.completed.push(Completion { id, cookie, outcome, extra });
        }
        if was_awaited {
            self.advance_endpoint(request.endpoint);
        }
    }

    /// `None` for a request that is only a part of something else.
    #[inline]
    fn outcome_of(&mut self, request: &Request, error: Option<Error>) -> Option<Outcome> {
        let mut outcome = Outcome { error, length: request.buffer.len(), ..Outcome::default() };
        match request.job {
            Job::TagReceive { tag, length, .. } => (outcome.tag, outcome.length) = (tag, length),
            Job::LabelledReceive { label, length } => {
                (outcome.tag, outcome.data, outcome.length) =
                    (label.tag.unwrap_or_default(), label.data, length)
            }
            Job::AmFetch { length } => outcome.length = length,
            Job::StreamReceive { .. } => outcome.length = request.done,
            Job::TakeIn { send } => {
                self.end_intake(request.peer, send, outcome.error);
                return None;
            }
            Job::Checkpoint(ref checkpoint) => {
                outcome.error = self.end_checkpoint(request, checkpoint, outcome.error)
            }
            Job::Flush { whole } => return self.end_flush(request, whole, outcome.error),
            Job::FlushAll { ref error, .. } => {
                let lost = self.lost.take_if(|_| request.owner == Owner::Program);
                return Some(Outcome { error: lost.or(outcome.error).or(error.clone()), ..outcome });
            }
            Job::Close => return Some(Outcome { error: self.end_close(request, outcome.error), ..outcome }),
            _ => {}
        }
        if outcome.error.is_none() && outcome.length > request.buffer.len() {
            outcome.error = Some(Status::MessageTruncated.into());
        }
        if let Some(error) = &outcome.error {
            outcome.unhandled = self.is_unhandled(request, error);
        }
        Some(outcome)
    }

    /// Accounts for a send that is about to fail as its peer, or this worker, goes.
    #[cold]
    fn note_loss(&mut self, id: RequestId) {
        let is_send = |request: &&Request| {
            request.is_undelivered()
                || matches!(request.stage, Stage::Held)
                    && !matches!(request.job, Job::Checkpoint(_) | Job::Flush { .. } | Job::Close)
        };
        let Some(request) = self.requests.get(id).filter(is_send) else { return };
        let Some(peer) = self.peers.get_mut(request.peer) else { return };
        if let Some(endpoint) = self.endpoints.get_mut(request.endpoint) {
            endpoint.has_lost |= peer.error.is_some();
        }
        if self.is_leaving && request.is_undelivered() {
            peer.dropped.messages += 1;
            peer.dropped.bytes += request.end as u64;
        }
    }

    /// Sees to it that somebody hears of a failure.
    #[cold]
    fn note_failure(&mut self, id: RequestId, request: &Request, error: &Error) {
        let is_summary = matches!(request.job, Job::Flush { .. } | Job::FlushAll { .. } | Job::Close);
        match request.owner {
            _ if error.status() == Status::Canceled || matches!(request.job, Job::StreamReceive { .. }) => {}
            Owner::Program => {
                if self.completed.is_empty() {
                    self.untold = Default::default();
                }
                match self.untold.try_reserve(1) {
                    Ok(()) => _ = self.untold.insert(id, (request.endpoint, error.clone())),
                    Err(_) => self.keep_fault(request.endpoint, error.clone()),
                }
            }
            _ if is_summary => {}
            _ => self.keep_fault(request.endpoint, error.clone()),
        }
    }

    #[cold]
    fn is_unhandled(&self, request: &Request, error: &Error) -> bool {
        if matches!(error.status(), Status::Canceled | Status::MessageTruncated) {
            return false;
        }
        let trusts = |id: &EndpointId| self.endpoints.get(*id).is_some_and(|endpoint| endpoint.is_trusting());
        match request.job {
            Job::TagReceive { .. } | Job::LabelledReceive { .. } | Job::AmFetch { .. } => {
                self.peers.get(request.peer).is_some_and(|peer| peer.channels.values().any(trusts))
            }
            // The end of a stream is no fault.
            Job::StreamReceive { .. } if error.status() == Status::NotConnected => false,
            // Declined by the receiver's handler, which is an answer and no fault.
            Job::AmSend { .. } if matches!(request.stage, Stage::Asked) => false,
            _ => trusts(&request.endpoint),
        }
    }

    /// The request's completion, if it has just ended.
    #[inline(always)]
    pub(super) fn take_completion(&mut self, id: RequestId) -> Option<Completion> {
        if self.requests.get(id).is_some() {
            return None;
        }
        self.completed.remove(id)
    }

    /// What to tell the caller who has just started a request that has nothing to unpack.
    #[inline]
    pub(super) fn issued(&mut self, id: RequestId) -> Issued {
        self.issued_into(id, &mut Buffer::default())
    }

    /// The same for a receive. If it has ended, `buffer` gets back what must be unpacked.
    #[inline]
    pub(super) fn issued_into(&mut self, id: RequestId, buffer: &mut Buffer) -> Issued {
        let Some(completion) = self.take_completion(id) else { return Issued::Pending(id) };
        buffer.extra = completion.extra;
        Issued::Done(completion.outcome)
    }

    /// Withdraws a request if nothing has come of it yet. An announced send ends later, either way.
    pub(super) fn cancel(&mut self, id: RequestId) -> Option<Completion> {
        let request = self.requests.get(id)?;
        let untouched =
            request.done == 0 && !self.peers.get(request.peer).is_some_and(|p| p.outbox.is_sending(id));
        match (&request.job, request.stage) {
            (_, Stage::Posted) => {}
            (
                Job::TagSend { .. } | Job::LabelledSend { .. } | Job::AmSend { .. } | Job::StreamSend,
                Stage::Queued,
            ) if untouched => {}
            (Job::StreamReceive { .. }, _) if untouched => {}
            (job, Stage::Unmatched(_)) => {
                self.withdraw(request.peer, job.sent_tag()?, id);
                return None;
            }
            _ => return None,
        }
        self.retract(id, Status::Canceled.into());
        self.take_completion(id)
    }

    /// Starts a receive. `buffer` is left empty, unless that fails.
    #[inline(always)]
    pub(super) fn add_receive(&mut self, cookie: Cookie, buffer: &mut Buffer, job: Job) -> Result<RequestId> {
        self.reserve_request()?;
        let request = Request::new(cookie, mem::take(buffer), job, PeerId::default(), EndpointId::default());
        Ok(self.requests.insert(request))
    }
}
