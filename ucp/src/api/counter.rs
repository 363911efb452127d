//! Counting operations as they end: our own, and peers' on our regions.

use std::fmt;

use rucx_ucs::Result;

use super::driver::Inside;
use super::memory::Region;
use super::mode::{Mode, Single};
use super::next::{Arrival, Next};
use super::observers::{CounterId, Counts, Subscribers};
use super::op::Operation;
use super::request::Request;
use super::wakers::Topic;
use super::worker::Worker;
use crate::raw::{Access, RegionId};

/// Counts the requests that are [`counted_by`](Request::counted_by) it, and peers' operations on the regions that
/// it [`watch`](Counter::watch)es.
///
/// ```
/// use rucx_ucp::{Access, Context, RemoteKey};
///
/// let context = Context::new()?;
/// let (origin, target) = (context.worker()?, context.worker()?);
/// let region = context.allocate(64, Access::all())?;
/// let (started, landed) = (origin.counter(), target.counter());
/// landed.watch(&region, Access::REMOTE_WRITE);
///
/// let (endpoint, key) = (origin.connect(target.address())?, RemoteKey::unpack(&region.counted_key()?)?);
/// for offset in [0, 8, 16] {
///     drop(endpoint.put(&key, offset, "8 bytes!").counted_by(&started));
/// }
/// assert_eq!(started.reaches(3).wait()?, 3);
/// assert_eq!(landed.reaches(3).wait()?, 3);
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
pub struct Counter<M: Mode = Single> {
    worker: Worker<M>,
    id: CounterId,
}

/// Counters.
impl<M: Mode> Worker<M> {
    /// A new counter, at zero.
    pub fn counter(&self) -> Counter<M> {
        let id = self.driver.enter().slots().observers.counters.insert(Counts::default());
        Counter { worker: self.clone(), id }
    }
}

impl<M: Mode> Counter<M> {
    /// How many operations have succeeded. Only looks: [`Worker::progress`] brings more.
    pub fn successes(&self) -> u64 {
        self.with(|counts| counts.note_reading().successes)
    }

    /// How many have failed or been cancelled.
    pub fn failures(&self) -> u64 {
        self.with(|counts| counts.failures)
    }

    /// The number of successes, once that is at least `count`. If an operation has failed since a wait last said
    /// so, it gives that error instead.
    pub fn reaches(&self, count: u64) -> Next<'_, Result<u64>, M> {
        Next::new(&self.worker, (self.id, count))
    }

    /// From now on, counts the operations on `region` that do any of `access`, as they take effect: those through
    /// its [`counted_key`](Region::counted_key), and puts with remote data through any key. They must come over
    /// an endpoint to this counter's worker.
    pub fn watch(&self, region: &Region, access: Access) {
        self.watch_id(region.id(), access);
    }

    /// [`watch`](Counter::watch)es a region of any kind, such as a [`GpuRegion`](crate::GpuRegion).
    pub fn watch_id(&self, region: RegionId, access: Access) {
        self.with(|counts| *counts.regions.entry(region).or_insert(access) |= access);
    }

    /// Stops counting the operations on `region`.
    pub fn unwatch(&self, region: &Region) {
        self.unwatch_id(region.id());
    }

    /// The same, by its id.
    pub fn unwatch_id(&self, region: RegionId) {
        self.with(|counts| counts.regions.remove(&region));
    }

    fn with<T>(&self, call: impl FnOnce(&mut Counts) -> T) -> T {
        call(&mut self.worker.driver.enter().slots().observers.counters[self.id])
    }
}

impl<O: Operation, M: Mode> Request<O, M> {
    /// Has its end counted by `counter`, even if the request is dropped. Call it once for a request. A
    /// receive of another worker, or anything that is running there, counts as a failure at once. A receive that is
    /// dropped before the counter has told of it counts as cancelled.
    pub fn counted_by(mut self, counter: &Counter<M>) -> Self {
        let inside = counter.worker.driver.enter();
        let subscribers = Subscribers { counter: Some(counter.id), ..Subscribers::default() };
        match self.check_reports_to(&inside) {
            Ok(()) => {
                let receipt = self.keep_receipt(|| inside.slots().observers.receipt(counter.id));
                self.subscribe(&inside, Subscribers { receipt, ..subscribers });
            }
            Err(error) => inside.slots().observers.tell(subscribers, Some(&error)),
        }
        inside.wake_all();
        self
    }
}

impl<M: Mode> Arrival<M> for Result<u64> {
    type Key = (CounterId, u64);

    fn topic(_: Self::Key) -> Topic {
        Topic::Anything
    }

    fn take(_: &Worker<M>, inside: &Inside<'_>, (id, count): Self::Key) -> Option<Result<u64>> {
        let counts = &mut inside.slots().observers.counters[id];
        if let Some(error) = counts.unreported.take() {
            return Some(Err(error));
        }
        (counts.successes >= count).then(|| Ok(counts.note_reading().successes))
    }
}

impl<M: Mode> Drop for Counter<M> {
    fn drop(&mut self) {
        self.worker.driver.enter().slots().observers.counters.remove(self.id);
    }
}

impl<M: Mode> fmt::Debug for Counter<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (successes, failures) = self.with(|counts| (counts.successes, counts.failures));
        f.debug_struct("Counter").field("successes", &successes).field("failures", &failures).finish()
    }
}
