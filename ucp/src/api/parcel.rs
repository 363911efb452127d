//! Moving a serialized worker to another thread.
#![allow(unsafe_code)]

use std::rc::Rc;

use rucx_ucs::Status;

use super::endpoint::Endpoint;
use super::failed::Failed;
use super::mode::Serialized;
use super::worker::Worker;

type Family = (Worker<Serialized>, Vec<Endpoint<Serialized>>);

/// A [`Serialized`] worker and all its endpoints, on their way to another thread.
///
/// ```
/// use rucx_ucp::{Context, Parcel, Serialized, Tag};
///
/// let worker = Context::new()?.worker_with(Serialized, "mover")?;
/// let endpoint = worker.connect(worker.address())?;
/// endpoint.send_blocking(Tag(1), b"hello")?;
///
/// let parcel = Parcel::new(worker, vec![endpoint])?;
/// let thread = std::thread::spawn(move || {
///     let (worker, _endpoints) = parcel.open();
///     worker.recv_blocking(Tag(1), &mut [0; 5])
/// });
/// assert_eq!(thread.join().unwrap()?.length, 5);
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
#[derive(Debug)]
pub struct Parcel(Family);

// SAFETY: `new` has checked that the parcel holds every clone of the `Rc`, and the driver is `Send`.
unsafe impl Send for Parcel {}

impl Parcel {
    /// Packs `worker` with its `endpoints`. Gives both back if anything else still refers to the worker.
    pub fn new(
        worker: Worker<Serialized>,
        endpoints: Vec<Endpoint<Serialized>>,
    ) -> Result<Parcel, Failed<Family>> {
        let error = if !endpoints.iter().all(|endpoint| Rc::ptr_eq(&endpoint.worker().driver, &worker.driver))
        {
            Status::InvalidParam.because("a parcel takes only the endpoints of its own worker")
        } else if Rc::strong_count(&worker.driver) != 1 + endpoints.len() {
            Status::Busy.because(
                "the worker cannot move: a clone of it, or one of its endpoints, listeners, messages or \
                 unfinished requests, would stay behind",
            )
        } else {
            return Ok(Parcel((worker, endpoints)));
        };
        Err(Failed::new(error, (worker, endpoints)))
    }

    /// Gives the worker and its endpoints to this thread.
    pub fn open(self) -> Family {
        self.0
    }
}
