//! Operations under way, and their ends.

use std::mem;

use rucx_ucs::clock::Stamp;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::RemoteAddress;

use super::Core;
use super::array::Array;
use super::block::Block;
use super::buffer::Buffer;
use super::completions::Completion;
use super::endpoint::Channel;
use super::key::RemoteKey;
use super::labelled::Departure;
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
    StreamSend {
        channel: Channel,
    },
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
    /// Of one peer, perhaps as part of a `FlushAll`.
    Flush {
        whole: Option<RequestId>,
    },
    FlushAll {
        left: usize,
        error: Option<Error>,
    },
    Close {
        channel: Channel,
    },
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

pub(crate) struct Request {
    pub cookie: Cookie,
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
        if let Some(Request { job, buffer, cookie, .. }) = self.requests.get(id)
            && (matches!(job, Job::TagSend { .. })
                || matches!(job, Job::AmSend { header, .. } if header.is_empty()))
            && buffer.extra.is_none()
        {
            self.completed.push_success(id, *cookie, Tag::default(), buffer.len());
            return self.requests.recycle(id);
        }
        self.end(id, None);
    }

    /// Ends a request in whatever stage it is.
    #[cold]
    pub(super) fn abort(&mut self, id: RequestId, error: Error) {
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
        let Some(mut request) = self.requests.remove(id) else { return };
        let error = error.or(request.buffer.settle().err());
        let mut outcome = Outcome { error, length: request.buffer.len(), ..Outcome::default() };
        match request.job {
            Job::TagReceive { tag, length, .. } => (outcome.tag, outcome.length) = (tag, length),
            Job::LabelledReceive { label, length } => {
                (outcome.tag, outcome.data, outcome.length) =
                    (label.tag.unwrap_or_default(), label.data, length)
            }
            Job::AmFetch { length } => outcome.length = length,
            Job::StreamReceive { .. } => outcome.length = request.done,
            Job::Flush { whole } => {
                outcome.error = outcome.error.or(self.take_fault(request.peer));
                if let Some(whole) = whole {
                    return self.end_part_of_flush(whole, outcome.error);
                }
            }
            Job::FlushAll { ref mut error, .. } => outcome.error = outcome.error.or(error.take()),
            // Closing towards a peer that has gone succeeds.
            Job::Close { .. } => outcome.error = self.take_fault(request.peer),
            _ => {}
        }
        if outcome.error.is_none() && outcome.length > request.buffer.len() {
            outcome.error = Some(Status::MessageTruncated.into());
        }
        if let Some(error) = &outcome.error {
            outcome.unhandled = self.is_unhandled(&request, error);
        }
        self.completed.push(Completion {
            id,
            cookie: request.cookie,
            outcome,
            extra: request.buffer.extra.take(),
        });
    }

    #[cold]
    fn is_unhandled(&self, request: &Request, error: &Error) -> bool {
        if matches!(error.status(), Status::Canceled | Status::MessageTruncated) {
            return false;
        }
        let handles =
            |id: &EndpointId| self.endpoints.get(*id).is_none_or(|endpoint| endpoint.handles_errors);
        match request.job {
            Job::TagReceive { .. } | Job::LabelledReceive { .. } | Job::AmFetch { .. } => {
                !self.peers.get(request.peer).is_some_and(|peer| peer.channels.values().any(handles))
            }
            // The end of a stream is no fault.
            Job::StreamReceive { .. } if error.status() == Status::NotConnected => false,
            // Declined by the receiver's handler, which is an answer and no fault.
            Job::AmSend { .. } if matches!(request.stage, Stage::Asked) => false,
            _ => !handles(&request.endpoint),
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
                Job::TagSend { .. } | Job::LabelledSend { .. } | Job::AmSend { .. } | Job::StreamSend { .. },
                Stage::Queued,
            ) if untouched => {}
            (Job::StreamReceive { .. }, _) if untouched => {}
            (job, Stage::Unmatched(_)) => {
                self.withdraw(request.peer, job.sent_tag()?, id);
                return None;
            }
            _ => return None,
        }
        self.abort(id, Status::Canceled.into());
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
