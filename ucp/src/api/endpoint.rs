//! A worker's connection to one peer.

use std::{fmt, mem};

use rucx_ucs::{Error, Result};

use super::driver::Inside;
use super::mode::{Mode, Single};
use super::next::{Arrival, Next};
use super::op::Plain;
use super::request::{Request, StartOptions};
use super::wakers::Topic;
use super::worker::Worker;
use crate::raw::{Address, CloseMode, EndpointId, EndpointInfo, EndpointOptions, Entered};
use crate::select::Table;

/// Sends to one peer, and reaches into its regions.
///
/// Dropping it closes it in the background, as [`close`](Endpoint::close) would. If the peer is lost, every
/// operation that involves it fails with the cause, and other endpoints carry on.
///
/// ```
/// use rucx_ucp::{Context, Tag};
///
/// let context = Context::new()?;
/// let (here, there) = (context.worker()?, context.worker()?);
/// let endpoint = here.connect(there.address())?;
///
/// let receive = there.recv(Tag(1), vec![0f64; 3]);
/// let sent: Vec<f64> = endpoint.send(Tag(1), vec![1.0, 2.0, 3.0]).wait()?;
/// let (envelope, received) = receive.wait()?;
/// assert_eq!((envelope.length, received), (24, sent));
/// endpoint.close().wait()?;
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
pub struct Endpoint<M: Mode = Single> {
    pub(super) worker: Worker<M>,
    pub(super) id: EndpointId,
    closes_on_drop: bool,
}

impl<M: Mode> Worker<M> {
    /// An endpoint to the worker at `address`, which may be this one. It connects on first use.
    pub fn connect(&self, address: &Address) -> Result<Endpoint<M>> {
        self.connect_with(address, EndpointOptions::default())
    }

    /// As [`Worker::connect`], with options. Failures reach the caller whatever they say:
    /// [`handles_errors`](EndpointOptions::handles_errors) only makes it connect at once.
    pub fn connect_with(&self, address: &Address, options: EndpointOptions) -> Result<Endpoint<M>> {
        self.open(options, |raw, options| raw.connect(address, options))
    }

    pub(super) fn open(
        &self,
        options: EndpointOptions,
        open: impl FnOnce(&Entered<'_>, EndpointOptions) -> Result<EndpointId>,
    ) -> Result<Endpoint<M>> {
        let inside = self.driver.enter();
        let id = open(&inside.raw, options)?;
        inside.arrivals().owned.insert(id);
        self.driver.note_use();
        Ok(Endpoint { worker: self.clone(), id, closes_on_drop: true })
    }
}

impl<M: Mode> Endpoint<M> {
    /// A view of an endpoint that something else closes.
    pub(super) fn view(worker: &Worker<M>, id: EndpointId) -> Endpoint<M> {
        Endpoint { worker: worker.clone(), id, closes_on_drop: false }
    }

    /// The worker that it belongs to.
    pub fn worker(&self) -> &Worker<M> {
        &self.worker
    }

    /// Tells it from the worker's other endpoints.
    pub fn id(&self) -> EndpointId {
        self.id
    }

    /// Its peer, its lanes, and what it has sent by each protocol.
    pub fn info(&self) -> Result<EndpointInfo> {
        self.worker.driver.enter().raw.endpoint_info(self.id)
    }

    /// Connects it, if it has not connected yet, and blocks until it has. Operations need none of this.
    pub fn wait_connected(&self) -> Result<()> {
        let connected = self.worker.driver.raw.await_connection(self.id);
        self.worker.driver.note_use();
        connected
    }

    /// Which protocol each operation uses at each size, and why the others lost. Until it has
    /// [connected](Endpoint::wait_connected), they are for the transport that it will try first.
    pub fn protocols(&self) -> Result<Vec<Table>> {
        let known = self.worker.driver.enter().raw.protocols(self.id);
        self.worker.driver.note_use();
        known.map(|(_, tables)| tables)
    }

    /// Why the peer was lost, once it is. It connects, if it has not yet, to watch the peer.
    pub fn failure(&self) -> Next<'_, Error, M> {
        self.worker.driver.enter().raw.set_handles_errors(self.id, true);
        self.worker.driver.note_use();
        Next::new(&self.worker, self.id)
    }

    /// Ends when the puts, gets and atomics started so far have taken effect, and the sends have ended, received or not.
    /// It does not wait for a synchronous send to be matched, nor for long for a send that the peer has no room for.
    /// After [`dial`](Worker::dial) it waits for the server's answer.
    ///
    /// It fails if the peer has been lost, or if an operation has failed with no request to say so.
    pub fn flush(&self) -> Request<Plain, M> {
        self.worker.flush_of(Some(self.id))
    }

    /// Closes it once all that it was given has been sent. That fails if an operation has failed unseen, or if the
    /// peer has no room for a send for `UCX_LINGER`. Such a send then goes on only if its request has been kept.
    pub fn close(mut self) -> Request<Plain, M> {
        self.close_as(CloseMode::Flush)
    }

    /// Closes it now. Unfinished operations fail, and so do the receives that were meant for them.
    /// The request ends once no peer or device uses their buffers.
    pub fn abort(mut self) -> Request<Plain, M> {
        self.close_as(CloseMode::Force)
    }

    pub(super) fn close_as(&mut self, mode: CloseMode) -> Request<Plain, M> {
        Request::start(&self.worker.driver, Plain(()), StartOptions::default(), |inside, _, slot| {
            let user_data = slot.reserve()?;
            if mem::take(&mut self.closes_on_drop) {
                inside.arrivals().owned.remove(&self.id);
            }
            inside.raw.close(self.id, mode, user_data)
        })
    }
}

impl<M: Mode> Arrival<M> for Error {
    type Key = EndpointId;

    fn topic(_: EndpointId) -> Topic {
        Topic::Failure
    }

    fn take(_: &Worker<M>, inside: &Inside<'_>, endpoint: EndpointId) -> Option<Error> {
        inside.raw.endpoint_info(endpoint).map_or_else(Some, |info| info.error)
    }
}

impl<M: Mode> Drop for Endpoint<M> {
    #[inline]
    fn drop(&mut self) {
        if self.closes_on_drop {
            drop(self.close_as(CloseMode::Flush));
        }
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.worker.name()).field(&self.id).finish()
    }
}
