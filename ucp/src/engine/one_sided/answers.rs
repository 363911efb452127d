//! Which of our one-sided messages are known to have taken effect, and the answers that tell us.

use std::collections::VecDeque;
use std::mem;

use rucx_ucs::{Error, Result, Status};

use super::GET_PIECE;
use crate::engine::buffer::Bytes;
use crate::engine::channels::Channel;
use crate::engine::credit::OVERHEAD;
use crate::engine::device::Underway;
use crate::engine::inbox::Destination;
use crate::engine::peer::PeerId;
use crate::engine::request::{Job, Request};
use crate::engine::target::Aim;
use crate::engine::types::{EndpointId, RequestId};
use crate::engine::wire::{Message, violation};
use crate::engine::{Core, try_push};

/// The most that the answers which a target owes us can take of its memory.
pub(in crate::engine) const ANSWER_WINDOW: usize = 4 * (GET_PIECE + OVERHEAD);

struct Question {
    request: RequestId,
    length: usize,
    /// Its answer shows that this many of our messages have taken effect.
    confirms: u64,
    is_read: bool,
}

/// Our one-sided messages to one peer.
#[derive(Default)]
pub(crate) struct Remote {
    pub(in crate::engine) sent: u64,
    pub(in crate::engine) confirmed: u64,
    questions: VecDeque<Question>,
    /// Those of them that are gets or atomics.
    reads: usize,
    window_used: usize,
    /// The puts since the last flush, and whether that followed a single one.
    puts: u8,
    flushes_each_put: bool,
    pub(in crate::engine) underway: Underway,
}

impl Remote {
    /// Counts a put. True if a flush is likely to come next, so that one message should carry both.
    pub(super) fn foresees_flush(&mut self) -> bool {
        self.puts = self.puts.saturating_add(1);
        self.puts == 1 && self.flushes_each_put && self.questions.is_empty()
    }

    pub(in crate::engine) fn note_flush(&mut self) {
        if self.puts > 0 {
            self.flushes_each_put = mem::take(&mut self.puts) == 1;
        }
    }

    /// Has `flush` end with an answer that nothing else waits for, if that will confirm all that was sent.
    pub(in crate::engine) fn adopt_question(&mut self, flush: RequestId) -> bool {
        let is_spare =
            |last: &&mut Question| last.request == RequestId::default() && last.confirms == self.sent;
        self.questions.back_mut().filter(is_spare).map(|last| last.request = flush).is_some()
    }

    /// Notes that the first `count` messages have taken effect.
    pub(in crate::engine) fn confirm(&mut self, count: u64) {
        self.confirmed = self.confirmed.max(count.min(self.sent));
    }

    /// Whether a get or an atomic has yet to end.
    pub(in crate::engine) fn is_reading(&self) -> bool {
        self.reads > 0 || self.underway.is_reading()
    }

    /// Whether all that was sent is known to have taken effect.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.are_messages_settled() & (self.underway.all == 0)
    }

    #[inline(always)]
    pub fn are_messages_settled(&self) -> bool {
        self.sent == self.confirmed
    }
}

impl Core {
    /// Whether our one-sided messages are known to have taken effect. If not, the peer is asked.
    pub(in crate::engine) fn settle_messages(&mut self, peer: PeerId) -> bool {
        let unsettled =
            self.peers.get(peer).map(|peer| &peer.remote).filter(|remote| !remote.are_messages_settled());
        let Some(remote) = unsettled else { return true };
        if remote.questions.back().is_none_or(|question| question.confirms < remote.sent) {
            self.ask(peer, Message::Flush {}, RequestId::default(), 0);
        }
        false
    }

    /// How a refusal names an endpoint.
    pub(in crate::engine) fn origin(&self, ep: EndpointId) -> Channel {
        self.endpoints.get(ep).map(|endpoint| endpoint.listed_as).unwrap_or_default()
    }

    /// Counts a message that has no answer.
    #[inline]
    pub(in crate::engine) fn note_unconfirmed(&mut self, peer: PeerId, ep: EndpointId) {
        if let Some(remote) = self.peers.get_mut(peer).map(|peer| &mut peer.remote) {
            remote.sent += 1;
            self.endpoints.get_mut(ep).into_iter().for_each(|endpoint| endpoint.unconfirmed = remote.sent);
        }
    }

    /// Sends a message that the target answers with `length` bytes, unless it owes us too much already.
    pub(in crate::engine) fn ask(
        &mut self,
        id: PeerId,
        message: Message,
        request: RequestId,
        length: usize,
    ) -> Option<()> {
        self.await_answer(id, request, length).map(|()| self.post(id, message))
    }

    /// Accounts for such a message, which the caller then posts.
    pub(in crate::engine) fn await_answer(
        &mut self,
        id: PeerId,
        request: RequestId,
        length: usize,
    ) -> Option<()> {
        let remote = &mut self.peers.get_mut(id)?.remote;
        if remote.window_used + length + OVERHEAD > ANSWER_WINDOW {
            return None;
        }
        let is_read = self
            .requests
            .get(request)
            .is_some_and(|read| !matches!(read.job, Job::Flush { .. } | Job::Close));
        if let Err(error) =
            try_push(&mut remote.questions, Question { request, length, confirms: remote.sent + 1, is_read })
        {
            self.doom(id, error);
            return None;
        }
        remote.sent += 1;
        remote.reads += usize::from(is_read);
        remote.window_used += length + OVERHEAD;
        Some(())
    }

    pub(in crate::engine) fn on_answer(
        &mut self,
        id: PeerId,
        failure: Option<Status>,
        value: u64,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        let question = self.peers.get(id).and_then(|peer| peer.remote.questions.front());
        let fits = |question: &&Question| total == if failure.is_none() { question.length } else { 0 };
        let request =
            question.filter(fits).ok_or_else(|| violation("it gave an answer to no question"))?.request;
        match (failure, self.requests.get_mut(request)) {
            (Some(status), _) => self.abort(request, self.refusal(id, status)),
            (None, Some(Request { job: Job::Atomic { atomic, .. }, buffer, done, end, .. })) => {
                atomic.width.store(value, buffer);
                *done = *end;
            }
            (None, _) => {}
        }
        if total == 0 {
            self.end_answer(id);
            return Ok(());
        }
        self.flow(id, Destination::Answer(request), total, part)
    }

    pub(in crate::engine) fn end_answer(&mut self, id: PeerId) {
        let Some(remote) = self.peers.get_mut(id).map(|peer| &mut peer.remote) else { return };
        let Some(question) = remote.questions.pop_front() else { return };
        remote.window_used -= question.length + OVERHEAD;
        remote.reads -= usize::from(question.is_read);
        remote.confirm(question.confirms);
        self.end_receive_if_whole(question.request);
    }

    pub(in crate::engine) fn on_fault(&mut self, id: PeerId, failure: Option<Status>, (region, at, of): Aim) {
        let ep = self.peers.get(id).and_then(|peer| peer.channels.get(&of).copied()).unwrap_or_default();
        let refusal = self.refusal(id, failure.unwrap_or(Status::Io));
        if let Some(error) = self.refuse_block(id, (region, at), refusal) {
            self.keep_fault(ep, error);
        }
    }

    #[cold]
    fn refusal(&self, id: PeerId, status: Status) -> Error {
        let who = self.peers.get(id).map(ToString::to_string).unwrap_or_default();
        status.because(format!("{who} refused a one-sided operation: the key is stale, or does not allow it"))
    }
}
