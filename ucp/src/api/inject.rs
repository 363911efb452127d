//! Operations whose buffer is free on return, and which have no request.

use rucx_ucs::{Result, Status};

use super::array::{ArrayAtomic, Element};
use super::buffer::zeroed;
use super::driver::Backlog;
use super::endpoint::Endpoint;
use super::issue::{self, Outgoing};
use super::mode::Mode;
use super::op::Transfer;
use super::place::Place;
use super::request::Request;
use super::worker::Worker;
use crate::raw::{Label, RemoteData, RemoteKey};

/// The most of a worker's injected operations that may be waiting to leave.
const BACKLOG: usize = 1024;

struct Copy {
    bytes: Vec<u8>,
    _place: Backlog,
}

impl AsRef<[u8]> for Copy {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Worker {
    /// The most bytes that can be injected at once.
    pub const MAX_INJECT: usize = 4096;
}

/// Injected operations, of at most [`Worker::MAX_INJECT`] bytes. What cannot leave at once is copied, and keeps
/// its place among the endpoint's other operations. [`flush`](Endpoint::flush) waits for them as for any other, and
/// reports those that have failed.
///
/// With 1,024 copies waiting in the worker they fail with [`Status::NoResource`], having done nothing: progress and try again.
impl<M: Mode> Endpoint<M> {
    /// Sends a message.
    #[inline]
    pub fn inject(&self, label: impl Into<Label>, data: &[u8]) -> Result<()> {
        self.inject_bytes(Outgoing::Injected(label.into()), data)
    }

    /// [`put`](Endpoint::put)s, or with `remote` [`put_with_data`](Endpoint::put_with_data)s.
    #[inline]
    pub fn inject_put(
        &self,
        key: &RemoteKey,
        offset: usize,
        data: &[u8],
        remote: Option<RemoteData>,
    ) -> Result<()> {
        let place = Place { key, offset };
        self.inject_bytes(
            remote.map_or(Outgoing::Put(place), |remote| Outgoing::PutWithData(place, remote)),
            data,
        )
    }

    /// [`post_array`](Endpoint::post_array)s.
    pub fn inject_array<T: Element>(
        &self,
        key: &RemoteKey,
        offset: usize,
        atomic: ArrayAtomic<'_, T>,
    ) -> Result<()> {
        check_length(atomic.length())?;
        let operation = Transfer(self.place_in_backlog()?);
        abandon::<_, M>(issue::update_array(
            &self.worker.driver,
            self.id,
            Place { key, offset },
            atomic.gather(None),
            operation,
        ))
    }

    #[inline]
    fn inject_bytes(&self, call: Outgoing<'_>, data: &[u8]) -> Result<()> {
        check_length(data.len())?;
        if let Some(sent) = issue::send_without_request(&self.worker.driver, self.id, call, data) {
            return sent;
        }
        let mut copy = Copy { _place: self.place_in_backlog()?, bytes: zeroed(data.len())? };
        copy.bytes.copy_from_slice(data);
        abandon(issue::send::<_, M>(&self.worker.driver, self.id, call, Box::new(copy)))
    }

    fn place_in_backlog(&self) -> Result<Backlog> {
        let backlog = &self.worker.driver.backlog;
        if backlog.waiting() >= BACKLOG {
            return Err(
                Status::NoResource.because(format!("{BACKLOG} injected operations have yet to leave"))
            );
        }
        Ok(backlog.clone())
    }
}

#[inline]
fn check_length(length: usize) -> Result<()> {
    if length > Worker::MAX_INJECT {
        let cause = format!("cannot inject {length} bytes; the limit is {}", Worker::MAX_INJECT);
        return Err(Status::ExceedsLimit.because(cause));
    }
    Ok(())
}

/// Gives the error of a request that has failed already, and lets any other go on.
fn abandon<B: Send, M: Mode>(mut request: Request<Transfer<B>, M>) -> Result<()> {
    if request.is_ready() {
        request.wait()?;
    } else {
        request.leave_as_sent();
    }
    Ok(())
}
