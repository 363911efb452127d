//! Messages that need a receive: tagged and untagged.

use std::fmt;

use rucx_ucs::Result;

use super::buffer::{Sink, Source, zeroed};
use super::driver::Inside;
use super::endpoint::Endpoint;
use super::envelope::{Envelope, Selector};
use super::issue::{self, Incoming, Outgoing};
use super::mode::{Mode, Single};
use super::next::{Arrival, Next};
use super::op::{Receive, Transfer};
use super::request::Request;
use super::scope;
use super::wakers::Topic;
use super::worker::Worker;
use crate::raw::{Label, MessageId, SendMode, Tag};

/// Sends. One endpoint's messages are matched in the order sent, whatever their sizes.
impl<M: Mode> Endpoint<M> {
    /// Sends `data`. Ends when the buffer is free again, which for a large message is after it has matched.
    #[inline]
    pub fn send<B: Source>(&self, tag: Tag, data: B) -> Request<Transfer<B>, M> {
        issue::send(&self.worker.driver, self.id, Outgoing::Tagged(tag, SendMode::Standard), data)
    }

    /// Sends `data`. Ends only after a receive has matched it, so it can be cancelled until then.
    #[inline]
    pub fn send_sync<B: Source>(&self, tag: Tag, data: B) -> Request<Transfer<B>, M> {
        issue::send(&self.worker.driver, self.id, Outgoing::Tagged(tag, SendMode::Synchronous), data)
    }

    /// [`send`](Endpoint::send)s to [`Worker::recv_untagged`]. No tagged receive or probe sees the message.
    #[inline]
    pub fn send_untagged<B: Source>(&self, data: B) -> Request<Transfer<B>, M> {
        self.send_labelled(Label::UNTAGGED, data)
    }

    /// [`send`](Endpoint::send)s with or without a tag, and with or without remote data for its [`Envelope`].
    #[inline]
    pub fn send_labelled<B: Source>(&self, label: Label, data: B) -> Request<Transfer<B>, M> {
        issue::send(&self.worker.driver, self.id, label.into(), data)
    }

    /// [`send`](Endpoint::send)s a borrowed slice and waits.
    #[inline]
    pub fn send_blocking(&self, tag: Tag, data: &[u8]) -> Result<()> {
        let call = Outgoing::Tagged(tag, SendMode::Standard);
        scope::send_blocking::<M>(&self.worker.driver, self.id, call, data)
    }
}

/// Receives. A message goes to the earliest receive that accepts it.
impl<M: Mode> Worker<M> {
    /// Receives a message from any peer. One that is too long fails with `Status::MessageTruncated`.
    #[inline]
    pub fn recv<B: Sink>(&self, selector: impl Into<Selector>, into: B) -> Request<Receive<B>, M> {
        issue::receive(&self.driver, Incoming::Tagged(selector.into()), into)
    }

    /// [`recv`](Worker::recv)s the next message that has no tag.
    #[inline]
    pub fn recv_untagged<B: Sink>(&self, into: B) -> Request<Receive<B>, M> {
        issue::receive(&self.driver, Incoming::Untagged, into)
    }

    /// [`recv`](Worker::recv)s into a borrowed slice and waits.
    #[inline]
    pub fn recv_blocking(&self, selector: impl Into<Selector>, into: &mut [u8]) -> Result<Envelope> {
        let call = Incoming::Tagged(selector.into());
        Ok(scope::receive_blocking::<Receive<_>, M>(&self.driver, call, into)?.0)
    }

    /// The envelope of the message that a receive would get. The message stays where it is.
    pub fn probe(&self, selector: impl Into<Selector>) -> Next<'_, Envelope, M> {
        Next::new(self, selector.into())
    }

    /// Sets aside the message that a receive would get, so that no other can.
    pub fn claim(&self, selector: impl Into<Selector>) -> Next<'_, Claimed<M>, M> {
        Next::new(self, selector.into())
    }
}

/// A message set aside by [`Worker::claim`]. Dropping it discards the message.
///
/// ```
/// use rucx_ucp::{Context, Selector, Tag};
///
/// let worker = Context::new()?.worker()?;
/// worker.connect(worker.address())?.send_blocking(Tag(9), b"of any length")?;
///
/// let (envelope, bytes) = worker.claim(Selector::ANY).wait().recv_to_vec().wait()?;
/// assert_eq!((envelope.tag, &bytes[..]), (Tag(9), &b"of any length"[..]));
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
pub struct Claimed<M: Mode = Single> {
    worker: Worker<M>,
    envelope: Envelope,
    message: MessageId,
    received: bool,
}

impl<M: Mode> Claimed<M> {
    /// Its tag and length.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Receives it.
    pub fn recv<B: Sink>(mut self, into: B) -> Request<Receive<B>, M> {
        self.received = true;
        issue::receive(&self.worker.driver, Incoming::Claimed(self.message), into)
    }

    /// Receives it into a new vector of its length.
    pub fn recv_to_vec(self) -> Request<Receive<Vec<u8>>, M> {
        match zeroed(self.envelope.length) {
            Ok(room) => self.recv(room),
            Err(error) => Request::ended(Receive(Vec::new()), error.into()),
        }
    }
}

impl<M: Mode> Drop for Claimed<M> {
    fn drop(&mut self) {
        if !self.received {
            issue::discard::<M>(&self.worker.driver, self.message);
        }
    }
}

impl<M: Mode> fmt::Debug for Claimed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claimed").field(&self.envelope).finish()
    }
}

impl<M: Mode> Arrival<M> for Envelope {
    type Key = Selector;

    fn topic(_: Selector) -> Topic {
        Topic::Anything
    }

    fn take(_: &Worker<M>, inside: &Inside<'_>, selector: Selector) -> Option<Envelope> {
        let probed = inside.raw.tag_probe(selector.tag, selector.mask, false)?;
        Some(Envelope { tag: probed.tag, length: probed.length, data: probed.data })
    }
}

impl<M: Mode> Arrival<M> for Claimed<M> {
    type Key = Selector;

    fn topic(_: Selector) -> Topic {
        Topic::Anything
    }

    fn take(worker: &Worker<M>, inside: &Inside<'_>, selector: Selector) -> Option<Claimed<M>> {
        let probed = inside.raw.tag_probe(selector.tag, selector.mask, true)?;
        let envelope = Envelope { tag: probed.tag, length: probed.length, data: probed.data };
        Some(Claimed { worker: worker.clone(), envelope, message: probed.message?, received: false })
    }
}
