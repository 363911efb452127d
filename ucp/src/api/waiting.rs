//! Ways to wait other than the default, and progress with nobody waiting.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rucx_ucs::fork::{Epoch, Fd};
use rucx_ucs::futex::{Condvar, Mutex};
use rucx_ucs::{Error, Result};
use rustix::event::{EventfdFlags, eventfd};

use super::mode::Multi;
use super::wakers::Topic;
use super::worker::Worker;
use crate::raw::sleep_on;

/// How [`Next::wait_by`](crate::Next::wait_by) passes the time.
#[derive(Clone, Copy, Debug)]
pub enum WaitBy<'a> {
    /// It progresses the worker, and never sleeps.
    Polling,
    /// It only looks, and leaves the work to an [`AutoProgress`].
    Looking,
    /// It spins briefly and then sleeps, as [`Next::wait`](crate::Next::wait) does.
    Blocking,
    /// It sleeps on this descriptor.
    Descriptor(&'a Descriptor),
    /// It sleeps on this condition variable.
    Condition(&'a Condition),
}

fn check<F: Future + Unpin>(awaited: &mut F, waker: Waker) -> Option<F::Output> {
    match Pin::new(awaited).poll(&mut task::Context::from_waker(&waker)) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// A file descriptor that turns readable when something that it has checked is worth checking again.
///
/// One serves any number of requests, queues and counters, of any workers.
///
/// ```
/// use rucx_ucp::{Context, Descriptor, Tag};
///
/// let (worker, descriptor) = (Context::new()?.worker()?, Descriptor::new()?);
/// let mut receive = worker.recv(Tag(1), vec![0u8; 5]);
/// assert!(descriptor.check(&mut receive).is_none());
///
/// worker.connect(worker.address())?.inject(Tag(1), b"hello")?;
/// let (_, bytes) = loop {
///     descriptor.sleep(None); // or `poll` it among your own, and then `reset` it
///     if let Some(received) = descriptor.check(&mut receive) {
///         break received?;
///     }
/// };
/// assert_eq!(bytes, b"hello");
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
pub struct Descriptor(Arc<Event>);

struct Event(Fd);

impl Wake for Event {
    fn wake(self: Arc<Self>) {
        // It fails only if the count is full, and then the descriptor is readable.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl Descriptor {
    /// One that is not readable.
    pub fn new() -> Result<Descriptor> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Descriptor(Arc::new(Event(Fd::new(made.map_err(|error| Error::os("create an eventfd", error))?)))))
    }

    /// Progresses a [`Request`](crate::Request) or a [`Next`](crate::Next), and gives its output if it has one.
    /// If not, keep it: the descriptor speaks for it only while it exists.
    pub fn check<F: Future + Unpin>(&self, awaited: &mut F) -> Option<F::Output> {
        check(awaited, self.0.clone().into())
    }

    /// Makes it unreadable. Check everything again afterwards.
    pub fn reset(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }

    /// Sleeps until it is readable or `deadline` passes, and resets it.
    pub fn sleep(&self, deadline: Option<Instant>) {
        sleep_on(&[self], deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())));
        self.reset();
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Descriptor").field(&self.as_fd()).finish()
    }
}

/// A condition variable with its mutex, used as a [`Descriptor`] is. Clones are the same one, so other threads
/// can [`notify`](Condition::notify) it of their own events.
#[derive(Clone, Debug, Default)]
pub struct Condition(Arc<Flag>);

#[derive(Debug, Default)]
struct Flag {
    is_raised: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        *self.is_raised.lock() = true;
        self.changed.notify_all();
    }
}

impl Condition {
    /// As [`Descriptor::check`].
    pub fn check<F: Future + Unpin>(&self, awaited: &mut F) -> Option<F::Output> {
        check(awaited, self.0.clone().into())
    }

    /// Ends the present sleep, or else the next.
    pub fn notify(&self) {
        self.0.clone().wake();
    }

    /// Sleeps until it is notified or `deadline` passes. It is for one thread at a time.
    pub fn sleep(&self, deadline: Option<Instant>) {
        let patience = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let mut is_raised = self.0.is_raised.lock();
        self.0.changed.wait_while(&mut is_raised, |is_raised| !is_raised, patience);
        *is_raised = false;
    }
}

/// A thread that progresses a worker, so that its requests end, its queues fill and its counters count while the
/// program only looks. It sleeps when the worker is idle, and ends when this is dropped.
#[derive(Debug)]
#[must_use = "the progress stops when it is dropped"]
pub struct AutoProgress {
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    epoch: Epoch,
}

impl Worker<Multi> {
    /// Starts automatic progress.
    pub fn auto_progress(&self) -> Result<AutoProgress> {
        let is_over = Arc::new(AtomicBool::new(false));
        let (worker, flag) = (self.clone(), is_over.clone());
        let progress =
            move || _ = worker.driver.block(Topic::Anything, None, |_| flag.load(Acquire).then_some(()));
        let thread = thread::Builder::new().name("rucx-progress".into()).spawn(progress);
        let thread = thread.map_err(|error| Error::os("start a thread", error))?;
        Ok(AutoProgress { is_over, thread: Some(thread), epoch: Epoch::now() })
    }
}

impl Drop for AutoProgress {
    fn drop(&mut self) {
        self.is_over.store(true, Release);
        match self.thread.take() {
            Some(thread) if self.epoch.is_current() => {
                thread.thread().unpark();
                let _ = thread.join();
            }
            // A forked child has no such thread.
            thread => std::mem::forget(thread),
        }
    }
}
