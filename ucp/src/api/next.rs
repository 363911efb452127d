//! Waiting for something that no operation was started for.

use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Instant;

use super::driver::{Inside, Waiting};
use super::mode::{Mode, Single};
use super::waiting::WaitBy;
use super::wakers::Topic;
use super::worker::Worker;

/// Something that turns up at a worker.
pub trait Arrival<M: Mode>: Sized {
    /// Says which ones are wanted.
    type Key: Clone;

    fn topic(key: Self::Key) -> Topic;
    fn take(worker: &Worker<M>, inside: &Inside<'_>, key: Self::Key) -> Option<Self>;
}

/// The next `T` to turn up. [`wait`](Next::wait) for it, or `.await` it on any executor.
///
/// It takes nothing until it gives its output, so dropping it loses nothing.
#[must_use = "it does nothing until waited for"]
pub struct Next<'a, T: Arrival<M>, M: Mode = Single> {
    worker: &'a Worker<M>,
    key: T::Key,
    waiting: Waiting,
}

impl<'a, T: Arrival<M>, M: Mode> Next<'a, T, M> {
    pub(super) fn new(worker: &'a Worker<M>, key: T::Key) -> Self {
        Next { worker, key, waiting: Waiting::default() }
    }

    /// Takes one that is already here. Only looks: [`Worker::progress`] brings more.
    #[inline]
    pub fn now(self) -> Option<T> {
        T::take(self.worker, &self.worker.driver.enter(), self.key.clone())
    }

    /// Blocks until there is one: spins briefly, then sleeps.
    #[inline]
    pub fn wait(self) -> T {
        self.block(None).expect("only a deadline ends a wait empty-handed")
    }

    /// Blocks until there is one, or `deadline` passes.
    pub fn wait_until(self, deadline: Instant) -> Option<T> {
        self.block(Some(deadline))
    }

    /// As [`Next::wait_until`], in the given way.
    pub fn wait_by(mut self, way: WaitBy<'_>, deadline: Instant) -> Option<T> {
        loop {
            let found = match way {
                WaitBy::Blocking => return self.block(Some(deadline)),
                WaitBy::Descriptor(descriptor) => descriptor.check(&mut self),
                WaitBy::Condition(condition) => condition.check(&mut self),
                WaitBy::Polling | WaitBy::Looking => {
                    T::take(self.worker, &self.worker.driver.enter(), self.key.clone())
                }
            };
            if found.is_some() || Instant::now() >= deadline {
                return found;
            }
            match way {
                WaitBy::Descriptor(descriptor) => descriptor.sleep(Some(deadline)),
                WaitBy::Condition(condition) => condition.sleep(Some(deadline)),
                WaitBy::Looking => std::thread::yield_now(),
                WaitBy::Polling | WaitBy::Blocking => _ = self.worker.progress(),
            }
        }
    }

    #[inline]
    fn block(&self, deadline: Option<Instant>) -> Option<T> {
        self.worker.driver.block(T::topic(self.key.clone()), deadline, |inside| {
            T::take(self.worker, inside, self.key.clone())
        })
    }
}

impl<T: Arrival<M>, M: Mode> Future for Next<'_, T, M> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<T> {
        let Next { worker, key, waiting } = self.get_mut();
        worker.driver.poll(T::topic(key.clone()), waiting, context.waker(), |inside| {
            T::take(worker, inside, key.clone())
        })
    }
}

impl<T: Arrival<M>, M: Mode> Unpin for Next<'_, T, M> {}

impl<T: Arrival<M>, M: Mode> Drop for Next<'_, T, M> {
    #[inline]
    fn drop(&mut self) {
        self.worker.driver.stop_waiting(&mut self.waiting);
    }
}

impl<T: Arrival<M>, M: Mode> fmt::Debug for Next<'_, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").field("worker", self.worker).finish_non_exhaustive()
    }
}
