//! Where messages arrive, and what makes operations advance.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use rucx_ucs::Result;

use super::context::Context;
use super::driver::Driver;
use super::mode::{Mode, Single};
use super::op::Plain;
use super::request::{Request, StartOptions};
use crate::raw::{self, Address, Armed, EndpointId};

/// Receives messages, and advances the operations of its [`Endpoint`](crate::Endpoint)s.
///
/// Waiting for anything progresses the whole worker. Clones are the same worker. It shuts down when its last
/// clone, endpoint and request have gone, after giving queued data a bounded time to leave.
///
/// ```
/// use rucx_ucp::{Address, Context, Tag};
///
/// let context = Context::new()?;
/// let worker = context.worker()?;
/// let address = worker.address().to_bytes(); // reaches the peer by any means
///
/// let peer = std::thread::spawn(move || {
///     let endpoint = context.worker()?.connect(&Address::from_bytes(&address)?)?;
///     endpoint.send_blocking(Tag(7), b"hello")?;
///     endpoint.close().wait()
/// });
///
/// let mut room = [0; 64];
/// let envelope = worker.recv_blocking(Tag(7), &mut room)?;
/// assert_eq!(&room[..envelope.length], b"hello");
/// peer.join().unwrap()?;
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
pub struct Worker<M: Mode = Single> {
    pub(super) driver: M::Handle,
}

/// Workers.
impl Context {
    /// A worker for this thread alone.
    pub fn worker(&self) -> Result<Worker> {
        Ok(Worker { driver: Driver::start::<Single>(&self.raw, None)? })
    }

    /// A worker in the given thread mode, under a name that logs and the mounted tree show.
    pub fn worker_with<M: Mode>(&self, _mode: M, name: &str) -> Result<Worker<M>> {
        Ok(Worker { driver: Driver::start::<M>(&self.raw, Some(name))? })
    }
}

impl<M: Mode> Worker<M> {
    /// What a peer needs to [`connect`](Worker::connect) to this worker. Whoever has it can.
    pub fn address(&self) -> &Address {
        self.driver.raw.address()
    }

    /// Its name in logs and in the mounted tree.
    pub fn name(&self) -> &str {
        self.driver.raw.name()
    }

    /// The context that it was made from.
    pub fn context(&self) -> Context {
        Context { raw: self.driver.raw.context().clone() }
    }

    /// Moves what data can move without blocking. Gives zero if nothing happened.
    #[inline]
    pub fn progress(&self) -> usize {
        self.driver.progress(self.driver.enter()).1
    }

    /// Has each endpoint's earlier operations take effect, and its gets and atomics end, before its later ones start.
    pub fn fence(&self) {
        self.driver.enter().raw.fence();
    }

    /// [Flushes](crate::Endpoint::flush) every endpoint. It also fails, once, after any operation has failed unseen.
    pub fn flush(&self) -> Request<Plain, M> {
        self.flush_of(None)
    }

    pub(super) fn flush_of(&self, endpoint: Option<EndpointId>) -> Request<Plain, M> {
        Request::start(
            &self.driver,
            Plain(()),
            StartOptions::on(endpoint.unwrap_or_default()),
            |inside, _, slot| inside.raw.flush(endpoint, slot.reserve()?),
        )
    }

    /// Sleeps until [`progress`](Worker::progress) may have work, a [`Signal`] is raised or `deadline` passes.
    /// It is for the one thread that runs a progress loop of its own.
    pub fn wait_for_activity(&self, deadline: Option<Instant>) -> Result<()> {
        self.driver.wait_for_activity(deadline)
    }

    /// For an event loop of your own: turns readable when there is work, after [`arm`](Worker::arm) said yes.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.driver.raw.event_fd()
    }

    /// Prepares to sleep on [`event_fd`](Worker::event_fd). If it says [`Armed::Busy`], progress and ask again.
    pub fn arm(&self) -> Result<Armed> {
        self.driver.enter().arm()
    }

    /// A way for other threads to interrupt this worker's sleep, whatever its mode.
    pub fn signal(&self) -> Signal {
        Signal(Arc::downgrade(&self.driver.raw))
    }
}

impl<M: Mode> Clone for Worker<M> {
    #[inline]
    fn clone(&self) -> Self {
        Worker { driver: self.driver.clone() }
    }
}

impl<M: Mode> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.name()).finish()
    }
}

/// Ends a [`Worker::wait_for_activity`], or makes [`Worker::event_fd`] readable, from any thread.
#[derive(Clone, Debug)]
pub struct Signal(Weak<raw::Worker>);

impl Signal {
    /// Wakes the worker, or keeps it from its next sleep. Does nothing if the worker has gone.
    pub fn raise(&self) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |worker| worker.signal())
    }
}
