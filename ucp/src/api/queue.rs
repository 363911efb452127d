//! Completion queues: one place to wait for many requests, and for peers' puts.

use std::fmt;
use std::sync::Arc;

use rucx_ucs::futex::Mutex;
use rucx_ucs::{Error, Result};
use slotmap::SlotMap;

use super::driver::Inside;
use super::envelope::Envelope;
use super::failed::Failed;
use super::mode::{Mode, Single};
use super::next::{Arrival, Next};
use super::observers::{Ended, HeldId, QueueEntry, QueueId, Subscribers};
use super::op::{Operation, Plain, Receive, Transfer};
use super::request::Request;
use super::wakers::Topic;
use super::worker::Worker;
use crate::raw::RemoteAccess;

/// The caller's own name for a request in a [`CompletionQueue`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u64);

/// An entry of a [`CompletionQueue`] whose buffers are `B`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Completion<B> {
    /// A send, put, get or fetching atomic on an array has ended.
    Transferred(Token, B),
    /// A receive has ended.
    Received(Token, Envelope, B),
    /// A flush, a close or an atomic that fetches nothing has ended.
    Done(Token),
    /// A request has failed. This has its buffer, if it had one.
    Failed(Token, Error, Option<B>),
    /// A peer's put with remote data has landed.
    Put(RemoteAccess),
}

/// Holds requests, and gives each back as a [`Completion`], in the order in which they end.
///
/// Dropping it drops the requests. That cancels the receives among them, and puts back the messages of those whose
/// entries have not been taken.
///
/// ```
/// use rucx_ucp::{Completion, Context, Label, RemoteData, Token};
///
/// let worker = Context::new()?.worker()?;
/// let (endpoint, queue) = (worker.connect(worker.address())?, worker.completion_queue());
/// queue.add(Token(1), worker.recv_untagged(vec![0u8; 8]))?;
/// let label = Label { tag: None, data: Some(RemoteData(7)) };
/// queue.add_quietly(Token(2), endpoint.send_labelled(label, b"hello".to_vec()))?;
///
/// let Completion::Received(Token(1), envelope, bytes) = queue.next().wait() else { panic!() };
/// assert_eq!((envelope.data, &bytes[..envelope.length]), (Some(RemoteData(7)), &b"hello"[..]));
/// assert!(queue.next().now().is_none());
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
pub struct CompletionQueue<B: Send = Vec<u8>, M: Mode = Single> {
    worker: Worker<M>,
    holder: Arc<Holder<B, M>>,
}

pub struct Holder<B: Send, M: Mode> {
    id: QueueId,
    /// Locked only inside the worker, and never while a buffer is dropped.
    held: Mutex<SlotMap<HeldId, Named<B, M>>>,
}

type Named<B, M> = (Token, Held<B, M>);

pub enum Held<B: Send, M: Mode> {
    Transfer(Request<Transfer<B>, M>),
    Receive(Request<Receive<B>, M>),
    Plain(Request<Plain, M>),
}

/// A kind of request that a queue of `B` takes: [`Transfer<B>`], [`Receive<B>`] or [`Plain`].
pub trait Queued<B: Send>: Operation {
    #[doc(hidden)]
    fn hold<M: Mode>(request: Request<Self, M>) -> Held<B, M>;
}

macro_rules! queued {
    ($($variant:ident: $kind:ty),*) => {$(
        impl<B: Send> Queued<B> for $kind {
            fn hold<M: Mode>(request: Request<Self, M>) -> Held<B, M> {
                Held::$variant(request)
            }
        }
    )*};
}
queued!(Transfer: Transfer<B>, Receive: Receive<B>, Plain: Plain);

impl<B: Send, M: Mode> Held<B, M> {
    /// The request must have ended.
    fn into_completion(self, token: Token) -> Completion<B> {
        let failed = |failed: Failed<B>| Completion::Failed(token, failed.error, Some(failed.buffer));
        match self {
            Held::Transfer(request) => {
                request.wait().map_or_else(failed, |buffer| Completion::Transferred(token, buffer))
            }
            Held::Receive(request) => request
                .wait()
                .map_or_else(failed, |(envelope, buffer)| Completion::Received(token, envelope, buffer)),
            Held::Plain(request) => request
                .wait()
                .map_or_else(|error| Completion::Failed(token, error, None), |()| Completion::Done(token)),
        }
    }
}

/// Completion queues.
impl<M: Mode> Worker<M> {
    /// A new queue, for requests whose buffers are `B`.
    pub fn completion_queue<B: Send>(&self) -> CompletionQueue<B, M> {
        let id = self.driver.enter().slots().observers.queues.insert(Ended::default());
        CompletionQueue { worker: self.clone(), holder: Arc::new(Holder { id, held: Mutex::default() }) }
    }
}

impl<B: Send, M: Mode> CompletionQueue<B, M> {
    /// Holds `request` until it ends. One that is refused, as another worker's running one is, is dropped.
    pub fn add<O: Queued<B>>(&self, token: Token, request: Request<O, M>) -> Result<()> {
        self.hold(token, request, false)
    }

    /// As [`add`](CompletionQueue::add), but only a failure gives an entry. After a success the buffer is dropped.
    pub fn add_quietly<O: Queued<B>>(&self, token: Token, request: Request<O, M>) -> Result<()> {
        self.hold(token, request, true)
    }

    /// From now on, also gives what [`Worker::next_put`] would. Those entries keep their own order only.
    pub fn take_puts(&self) {
        let inside = self.worker.driver.enter();
        inside.slots().observers.queues[self.holder.id].takes_puts = true;
        inside.wake_all();
    }

    /// The next entry.
    pub fn next(&self) -> Next<'_, Completion<B>, M> {
        Next::new(&self.worker, self.holder.clone())
    }

    /// How many requests are still running, or have an entry waiting.
    pub fn pending(&self) -> usize {
        let inside = self.worker.driver.enter();
        self.holder.drop_spent(&inside);
        self.holder.held.lock().len()
    }

    fn hold<O: Queued<B>>(&self, token: Token, request: Request<O, M>, is_quiet: bool) -> Result<()> {
        let (inside, Holder { id: queue, held }) = (self.worker.driver.enter(), &*self.holder);
        self.holder.drop_spent(&inside);
        request.check_reports_to(&inside)?;
        let mut held = held.lock();
        held.try_reserve(1)?;
        {
            // Ending a request must not fail.
            let ended = &mut inside.slots().observers.queues[*queue];
            ended.due.try_reserve(held.len() + 1)?;
            ended.spent.try_reserve(held.len() + 1)?;
        }
        held.insert_with_key(|held| {
            request.subscribe(
                &inside,
                Subscribers {
                    queue: Some(QueueEntry { queue: *queue, held, is_quiet }),
                    ..Subscribers::default()
                },
            );
            (token, O::hold(request))
        });
        drop(held);
        inside.wake_all();
        Ok(())
    }
}

impl<B: Send, M: Mode> Holder<B, M> {
    fn take(&self, inside: &Inside<'_>, pick: fn(&mut Ended) -> Option<HeldId>) -> Option<Named<B, M>> {
        let id = pick(&mut inside.slots().observers.queues[self.id])?;
        self.held.lock().remove(id)
    }

    fn drop_spent(&self, inside: &Inside<'_>) {
        while let Some((token, held)) = self.take(inside, |ended| ended.spent.pop()) {
            drop(held.into_completion(token));
        }
    }
}

impl<B: Send, M: Mode> Arrival<M> for Completion<B> {
    type Key = Arc<Holder<B, M>>;

    fn topic(_: Self::Key) -> Topic {
        Topic::Anything
    }

    fn take(worker: &Worker<M>, inside: &Inside<'_>, holder: Self::Key) -> Option<Completion<B>> {
        holder.drop_spent(inside);
        let is_puts_turn = {
            let ended = &mut inside.slots().observers.queues[holder.id];
            ended.is_puts_turn = ended.takes_puts && (!ended.is_puts_turn || ended.due.is_empty());
            ended.is_puts_turn
        };
        if is_puts_turn && let Some(put) = RemoteAccess::take(worker, inside, ()) {
            return Some(Completion::Put(put));
        }
        holder.take(inside, |ended| ended.due.pop_front()).map(|(token, held)| held.into_completion(token))
    }
}

impl<B: Send, M: Mode> Drop for CompletionQueue<B, M> {
    fn drop(&mut self) {
        let inside = self.worker.driver.enter();
        self.holder.drop_spent(&inside);
        inside.slots().observers.queues.remove(self.holder.id);
        let mut held = std::mem::take(&mut *self.holder.held.lock());
        // First, so that none of them takes what another puts back.
        for (_, held) in held.values_mut() {
            if let Held::Receive(request) = held {
                request.cancel();
            }
        }
    }
}

impl<B: Send, M: Mode> fmt::Debug for CompletionQueue<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("worker", &self.worker).finish_non_exhaustive()
    }
}
