//! Active messages: a header and a body, queued at the receiver by id, with no receive posted.

use std::sync::Arc;
use std::{fmt, mem};

use rucx_ucs::{Result, Status};

use super::arrivals::{Body, Head, Unfetched};
use super::buffer::{Sink, Source, scatter, zeroed};
use super::driver::Inside;
use super::endpoint::Endpoint;
use super::fetch::Fetch;
use super::issue::{self, Incoming, Outgoing};
use super::mode::{Mode, Single};
use super::next::{Arrival, Next};
use super::op::{Read, Transfer};
use super::request::Request;
use super::scope;
use super::unread::Origin;
use super::wakers::Topic;
use super::worker::Worker;
use crate::raw::{self, AmBody, AmId, AmOptions, Outcome};

/// Active messages.
impl<M: Mode> Endpoint<M> {
    /// Sends an active message. The header, of at most [`Worker::MAX_AM_HEADER`] bytes, is copied at once.
    #[inline]
    pub fn send_am<B: Source>(&self, id: AmId, header: &[u8], body: B) -> Request<Transfer<B>, M> {
        self.send_am_with(id, header, body, AmOptions::default())
    }

    /// As [`Endpoint::send_am`], with options.
    #[inline]
    pub fn send_am_with<B: Source>(
        &self,
        id: AmId,
        header: &[u8],
        body: B,
        options: AmOptions,
    ) -> Request<Transfer<B>, M> {
        issue::send(&self.worker.driver, self.id, Outgoing::ActiveMessage(id, header, options), body)
    }

    /// [`send_am`](Endpoint::send_am)s a borrowed slice and waits.
    #[inline]
    pub fn send_am_blocking(&self, id: AmId, header: &[u8], body: &[u8]) -> Result<()> {
        let call = Outgoing::ActiveMessage(id, header, AmOptions::default());
        scope::send_blocking::<M>(&self.worker.driver, self.id, call, body)
    }
}

impl Worker {
    /// The longest header of an active message, in bytes.
    pub const MAX_AM_HEADER: usize = raw::Worker::MAX_AM_HEADER;
}

/// Active messages.
impl<M: Mode> Worker<M> {
    /// The next active message with this id. Messages wait in order until they are taken, and count against
    /// `UCX_UNEXPECTED_BUDGET` meanwhile: past it, their sender waits, and so does all that it sends later.
    #[inline]
    pub fn next_am(&self, id: AmId) -> Next<'_, ActiveMessage<M>, M> {
        Next::new(self, id)
    }
}

/// An active message. A small body comes with it; a large one stays at the sender until it is fetched.
///
/// Dropping it discards the body, and the send succeeds. But a fetch that is dropped gives the body back, to be
/// fetched again; and if the message is dropped too, [`Worker::next_am`] gives it again, in its place.
///
/// ```
/// use rucx_ucp::{AmId, AmOptions, Context};
///
/// const ASK: AmId = AmId(1);
/// const ANSWER: AmId = AmId(2);
///
/// let context = Context::new()?;
/// let (client, server) = (context.worker()?, context.worker()?);
/// let endpoint = client.connect(server.address())?;
/// let options = AmOptions { reply: true, ..AmOptions::default() };
/// endpoint.send_am_with(ASK, b"shout", "hello", options).wait()?;
///
/// let mut question = server.next_am(ASK).wait();
/// assert_eq!(question.header(), b"shout");
/// let (_, text) = question.fetch_to_vec().wait()?;
/// question.reply_to().unwrap().send_am(ANSWER, &[], text.to_ascii_uppercase()).wait()?;
///
/// assert_eq!(client.next_am(ANSWER).wait().fetch_to_vec().wait()?.1, b"HELLO");
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
pub struct ActiveMessage<M: Mode = Single> {
    worker: Worker<M>,
    reply_to: Option<Endpoint<M>>,
    head: Head,
    /// `None` once fetched.
    body: Option<Body>,
    fetch: Option<Arc<Fetch>>,
}

impl<M: Mode> ActiveMessage<M> {
    /// The header.
    pub fn header(&self) -> &[u8] {
        &self.head.header
    }

    /// The body's length in bytes, wherever it is.
    pub fn body_len(&self) -> usize {
        self.head.body_len
    }

    /// The body, if it came with the message and has not been fetched.
    pub fn body(&self) -> Option<&[u8]> {
        match &self.body {
            Some(Body::Sent(AmBody::Arrived(block))) => Some(block),
            _ => None,
        }
    }

    /// An endpoint back to the sender, if it set [`AmOptions::reply`].
    pub fn reply_to(&self) -> Option<&Endpoint<M>> {
        self.reply_to.as_ref()
    }

    /// Moves the body into `into`, from wherever it is. That can be done once, unless the request is dropped.
    pub fn fetch<B: Sink>(&mut self, mut into: B) -> Request<Read<B>, M> {
        let (driver, length) = (&self.worker.driver, self.head.body_len);
        let ended =
            |into, error| Request::ended(Read(into), Outcome { error, length, ..Outcome::default() }.into());
        let Some(body) = self.body.take().or_else(|| self.fetch.as_ref()?.reclaim()) else {
            return ended(
                into,
                Some(Status::NoMessage.because("the active message's body has already been fetched")),
            );
        };
        let fetch = self.fetch.insert(Arc::default());
        let undo = issue::undo(Origin::Active(fetch.clone()), &into);
        let mut request = match body {
            Body::Sent(AmBody::Announced(body)) => {
                issue::receive_without_undo(driver, Incoming::Announced(body), into)
            }
            Body::Kept(message) => issue::receive_without_undo(driver, Incoming::Claimed(message), into),
            Body::Sent(AmBody::Arrived(ref block)) => {
                let error = match scatter(block, &mut into) {
                    Ok(copied) if copied == length => None,
                    Ok(room) => Some(Status::MessageTruncated.because(format!(
                        "an active message of {length} bytes does not fit a buffer of {room}"
                    ))),
                    Err(error) => Some(error),
                };
                fetch.keep_body(body);
                ended(into, error)
            }
        };
        request.set_undo(driver, undo);
        request
    }

    /// [`fetch`](ActiveMessage::fetch)es the body into a new vector of its length.
    pub fn fetch_to_vec(&mut self) -> Request<Read<Vec<u8>>, M> {
        match zeroed(self.head.body_len) {
            Ok(room) => self.fetch(room),
            Err(error) => Request::ended(Read(Vec::new()), error.into()),
        }
    }

    /// Discards it. If the body is still at the sender, the send fails with [`Status::Rejected`].
    pub fn reject(mut self) {
        if let Some(fetch) = self.fetch.take() {
            let _inside = self.worker.driver.enter();
            fetch.reject();
            self.body = fetch.reclaim();
        }
        self.decline(Some(Status::Rejected));
    }

    #[inline]
    fn decline(&mut self, status: Option<Status>) {
        match self.body.take() {
            Some(Body::Sent(AmBody::Announced(body))) => {
                self.worker.driver.enter().raw.am_decline(body, status);
                self.worker.driver.note_use();
            }
            Some(Body::Kept(message)) => issue::discard::<M>(&self.worker.driver, message),
            _ => {}
        }
    }
}

impl<M: Mode> Drop for ActiveMessage<M> {
    #[inline]
    fn drop(&mut self) {
        if let Some(fetch) = self.fetch.take() {
            fetch.keep_head(&self.worker.driver.enter(), mem::take(&mut self.head));
        }
        self.decline(None);
    }
}

impl<M: Mode> fmt::Debug for ActiveMessage<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ActiveMessage");
        fields.field("header", &self.header()).field("body_len", &self.head.body_len).finish_non_exhaustive()
    }
}

impl<M: Mode> Arrival<M> for ActiveMessage<M> {
    type Key = AmId;

    fn topic(id: AmId) -> Topic {
        Topic::ActiveMessage(id.0)
    }

    #[inline]
    fn take(worker: &Worker<M>, inside: &Inside<'_>, id: AmId) -> Option<Self> {
        let Unfetched(head, body) = take_unfetched(inside, id).or_else(|| take_new(inside, id))?;
        worker.driver.note_use();
        let reply_to = head.reply_to.map(|id| Endpoint::view(worker, id));
        Some(ActiveMessage { worker: worker.clone(), reply_to, head, body: Some(body), fetch: None })
    }
}

#[inline]
fn take_unfetched(inside: &Inside<'_>, AmId(id): AmId) -> Option<Unfetched> {
    let unfetched = &mut inside.arrivals().unfetched;
    let oldest = *unfetched.range((id, 0)..=(id, u64::MAX)).next()?.0;
    unfetched.remove(&oldest)
}

#[inline]
fn take_new(inside: &Inside<'_>, id: AmId) -> Option<Unfetched> {
    let mut arrivals = inside.arrivals();
    let (raw::ActiveMessage { reply_to, header, body, .. }, charge) =
        arrivals.messages.get_mut(&id.0)?.pop_front()?;
    arrivals.messages_taken += 1;
    let number = arrivals.messages_taken;
    drop(arrivals);
    inside.raw.discharge(charge);
    let body_len = match &body {
        AmBody::Arrived(block) => block.len(),
        AmBody::Announced(body) => body.len(),
    };
    Some(Unfetched(Head { id, number, reply_to, header, body_len }, Body::Sent(body)))
}
