//! Messages whose receive was dropped, which wait for another.
//!
//! The owner copies such a message out of the dropped receive's buffer. If it is still arriving there, it takes its
//! place in the order at once, and a receive that matches it waits for the copy. It is charged to no peer: its sender
//! has had its credit back, and may have gone.

use rucx_ucs::{Result, Status};

use super::Core;
use super::active::Charge;
use super::block::Block;
use super::buffer::Bytes;
use super::calls::Entered;
use super::completions::Completion;
use super::matcher::Ordinal;
use super::peer::PeerId;
use super::request::Job;
use super::tag::Body;
use super::types::{Cookie, EndpointId, Event, Label, MessageId, RequestId, Tag};

/// Who has a message whose bytes are still arriving in a dropped receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Heir {
    Waiting(MessageId),
    Receive(RequestId),
}

/// Where a message goes back to.
#[derive(Clone, Copy)]
pub(crate) enum Home {
    /// The order of those that receives match.
    Queue(Label),
    /// As if a probe had claimed it.
    Aside,
}

/// What became of a receive that had begun.
pub(crate) enum Recalled {
    /// It has ended, and its completion says whether it has anything.
    Ended,
    /// It was waiting for another's copy, and has been cancelled. The message is back.
    Cancelled(MessageId),
    /// It goes on, and [`Entered::supply`] must be given what it brings. The message is back.
    Arriving(MessageId, Ordinal),
}

impl Core {
    /// Gives the message's id, unless a posted receive has taken it.
    fn put_back(
        &mut self,
        home: Home,
        ordinal: Ordinal,
        length: usize,
        data: Option<Result<Block>>,
    ) -> Result<MessageId> {
        self.labelled.heirs.try_reserve(1)?;
        let (is_arriving, body) = (data.is_none(), Body::Returned { length, data });
        let (tag, receive) = match home {
            Home::Queue(label) => (label.tag.unwrap_or_default(), self.take_receive(label)),
            Home::Aside => (Tag::default(), None),
        };
        if let Some(id) = receive {
            self.completed.set_ordinal(id, ordinal);
            self.receive_body(id, PeerId::default(), tag, MessageId::default(), body);
            return Ok(MessageId::default());
        }
        let keep = |core: &mut Core| core.unexpected.put_back(tag, ordinal, body.into());
        let message = match home {
            Home::Queue(label) => self.keep_labelled(label, keep)?,
            Home::Aside => keep(self).inspect(|message| self.unexpected.claim(*message))?,
        };
        if is_arriving {
            self.labelled.heirs.insert(ordinal, Heir::Waiting(message));
        }
        Ok(message)
    }

    /// Ends a receive that has matched a message that was put back, or has it wait for the bytes.
    pub(super) fn receive_returned(&mut self, id: RequestId, data: Option<Result<Block>>) {
        match data {
            Some(Ok(data)) => self.receive_whole(id, Bytes::of(&data)),
            Some(Err(error)) => self.abort(id, error),
            None => _ = self.labelled.heirs.insert(self.completed.ordinal(id), Heir::Receive(id)),
        }
    }

    fn recall(&mut self, id: RequestId, is_aside: bool) -> Result<Recalled> {
        let Some(request) = self.requests.get(id) else { return Ok(Recalled::Ended) };
        let (label, length) = match request.job {
            Job::TagReceive { tag, length, .. } => (tag.into(), length),
            Job::LabelledReceive { label, length } => (label, length),
            Job::AmFetch { length } => (Label::UNTAGGED, length),
            _ => {
                self.recall_reader(request.endpoint, id);
                return Ok(Recalled::Ended);
            }
        };
        let (home, ordinal) =
            (if is_aside { Home::Aside } else { Home::Queue(label) }, self.completed.ordinal(id));
        let is_heir = self.labelled.heirs.get(&ordinal) == Some(&Heir::Receive(id));
        let message = self.put_back(home, ordinal, length, None)?;
        if !is_heir {
            return Ok(Recalled::Arriving(message, ordinal));
        }
        self.completed.set_ordinal(id, Ordinal::NONE);
        self.abort(id, Status::Canceled.into());
        Ok(Recalled::Cancelled(message))
    }

    fn supply(&mut self, ordinal: Ordinal, bytes: Result<Block>) {
        match self.labelled.heirs.remove(&ordinal) {
            Some(Heir::Receive(id)) => self.receive_returned(id, Some(bytes)),
            Some(Heir::Waiting(message)) => {
                let body = self.unexpected.get_mut(message).map(|arrived| &mut arrived.body);
                if let Some(Body::Returned { data, .. }) = body {
                    *data = Some(bytes);
                }
            }
            None => {}
        }
    }
}

impl Entered<'_> {
    /// [`Entered::next_success`], with the ordinal of what a receive took.
    #[inline(always)]
    pub(crate) fn next_ordered_success(&self) -> Option<(Cookie, Tag, usize, Ordinal)> {
        self.look(
            #[inline(always)]
            |core| {
                let ordinal = core.completed.first_ordinal()?;
                core.completed.pop_success().map(|(cookie, tag, length)| (cookie, tag, length, ordinal))
            },
        )?
    }

    /// [`Entered::next_event`], likewise. An active message counts against the worker's budget until it is discharged.
    pub(crate) fn next_ordered_event(&self) -> Option<(Event, Option<Charge>, Ordinal)> {
        let pop = |core: &mut Core| Some((core.completed.first_ordinal()?, core.completed.pop()?));
        let (ended, others) = self.look(|core| (pop(core), !core.events.is_empty()))?;
        let Some((ordinal, Completion { cookie, mut outcome, extra, .. })) = ended else {
            let parked =
                others.then(|| self.look(Core::next_charged))??.or_else(super::gpu::close_idle_mappings);
            return parked.map(|(event, charge)| (event, charge, Ordinal::NONE));
        };
        extra.into_iter().for_each(|extra| extra.finish(&mut outcome));
        Some((Event::Completed(cookie, outcome), None, ordinal))
    }

    /// The ordinal of what the last receive took within the call that started it.
    #[inline(always)]
    pub(crate) fn ordinal_taken_at_once(&self) -> Ordinal {
        self.look(|core| core.completed.taken_at_once).unwrap_or_default()
    }

    /// Puts back the message of a receive that has ended, or the error for the next receive to report in its place.
    pub(crate) fn put_back(
        &self,
        home: Home,
        ordinal: Ordinal,
        length: usize,
        data: Result<Block>,
    ) -> Result<MessageId> {
        self.act(|core| core.put_back(home, ordinal, length, Some(data)))
    }

    /// Puts back what a read that has ended took from a stream. An error ends the stream there.
    pub(crate) fn put_back_bytes(&self, ep: EndpointId, ordinal: Ordinal, data: Result<Block>) -> Result<()> {
        self.act(|core| {
            core.return_to_stream(ep, ordinal, data);
            Ok(())
        })
    }

    /// Puts back what a receive that is past cancelling has matched or read so far.
    pub(crate) fn recall(&self, request: RequestId, is_aside: bool) -> Result<Recalled> {
        self.act(|core| core.recall(request, is_aside))
    }

    /// Gives a message that was [`Recalled::Arriving`] its bytes.
    pub(crate) fn supply(&self, ordinal: Ordinal, data: Result<Block>) {
        self.look(|core| {
            core.supply(ordinal, data);
            core.wake_sleeper();
        });
    }
}
