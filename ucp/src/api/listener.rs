//! Connecting by socket address, as client and server.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;

use rucx_ucs::Result;

use super::driver::Inside;
use super::endpoint::Endpoint;
use super::mode::{Mode, Single};
use super::next::{Arrival, Next};
use super::wakers::Topic;
use super::worker::Worker;
use crate::raw::{ConnectionRequest, EndpointOptions, ListenerId};

/// Takes connection requests at a socket address. Dropping it rejects those that still wait.
///
/// The socket only introduces the two workers: their data takes the best transport that they share.
///
/// ```
/// use rucx_ucp::{Context, Tag};
///
/// let context = Context::new()?;
/// let (client, server) = (context.worker()?, context.worker()?);
/// let listener = server.listen("127.0.0.1:0".parse()?)?;
///
/// let to_server = client.dial(listener.local_address())?;
/// let to_client = server.accept(listener.next_request().wait())?;
///
/// to_client.send_blocking(Tag(1), b"welcome")?;
/// assert_eq!(client.recv_blocking(Tag(1), &mut [0; 16])?.length, 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Listener<M: Mode = Single> {
    worker: Worker<M>,
    id: ListenerId,
    address: SocketAddr,
}

/// Connecting by socket address.
impl<M: Mode> Worker<M> {
    /// Listens at `address`. Port 0 picks a free one.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener<M>> {
        let inside = self.driver.enter();
        let (id, address) = inside.raw.listen(address)?;
        inside.arrivals().connections.insert(id, VecDeque::new());
        Ok(Listener { worker: self.clone(), id, address })
    }

    /// An endpoint to whoever accepts at `listener`. It can be used at once; if the client is rejected or
    /// nobody listens, its operations fail.
    pub fn dial(&self, listener: SocketAddr) -> Result<Endpoint<M>> {
        self.dial_with(listener, EndpointOptions::default())
    }

    /// As [`Worker::dial`], with options.
    pub fn dial_with(&self, listener: SocketAddr, options: EndpointOptions) -> Result<Endpoint<M>> {
        self.open(options, |raw, options| raw.connect_to_listener(listener, options))
    }

    /// An endpoint to the client that made `request`, which may have come to another worker's listener.
    pub fn accept(&self, request: ConnectionRequest) -> Result<Endpoint<M>> {
        self.accept_with(request, EndpointOptions::default())
    }

    /// As [`Worker::accept`], with options.
    pub fn accept_with(&self, request: ConnectionRequest, options: EndpointOptions) -> Result<Endpoint<M>> {
        self.open(options, |raw, options| raw.accept(request, options))
    }
}

impl<M: Mode> Listener<M> {
    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// The next client. Pass it to [`Worker::accept`], or drop it to reject it.
    pub fn next_request(&self) -> Next<'_, ConnectionRequest, M> {
        Next::new(&self.worker, self.id)
    }
}

impl<M: Mode> Arrival<M> for ConnectionRequest {
    type Key = ListenerId;

    fn topic(_: ListenerId) -> Topic {
        Topic::Connection
    }

    fn take(_: &Worker<M>, inside: &Inside<'_>, listener: ListenerId) -> Option<ConnectionRequest> {
        inside.arrivals().connections.get_mut(&listener)?.pop_front()
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        let inside = self.worker.driver.enter();
        inside.raw.stop_listening(self.id);
        let _rejected = inside.arrivals().connections.remove(&self.id);
    }
}

impl<M: Mode> fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}
