//! Notices from the store that wait for the program.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::futex::{Condvar, Mutex};
use rucx_ucs::{Error, Result, Status};

use super::client::{Client, Listener, Subscription};
use super::wire::{Subject, decode};
use crate::{Rank, limits};

const KEPT_NOTICES: usize = limits::RANKS;
const KEPT_BYTES: usize = 16 * limits::VALUE;

/// What has happened to a key, or which ranks were lost, oldest first.
///
/// It keeps the last 1024 notices that have not been taken, or as many as fit in 16 MiB.
pub struct Watch<T> {
    queue: Arc<Queue>,
    subscription: Subscription,
    item: PhantomData<fn() -> T>,
}

#[derive(Default)]
struct Queue {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

#[derive(Default)]
struct Waiting {
    notices: VecDeque<Vec<u8>>,
    bytes: usize,
    end: Option<Error>,
}

impl Waiting {
    fn pop(&mut self) -> Option<Vec<u8>> {
        self.notices.pop_front().inspect(|notice| self.bytes -= notice.len())
    }
}

impl Listener for Queue {
    fn on_notice(&self, notice: &[u8]) -> Result<()> {
        let mut waiting = self.waiting.lock();
        waiting.notices.push_back(notice.to_vec());
        waiting.bytes += notice.len();
        while waiting.notices.len() > KEPT_NOTICES || waiting.bytes > KEPT_BYTES {
            waiting.pop();
        }
        self.changed.notify_all();
        Ok(())
    }

    fn without_store(&self, why: &Error) {
        self.waiting.lock().end = Some(why.clone());
        self.changed.notify_all();
    }
}

impl<T> Watch<T> {
    pub(super) fn new(client: &Arc<Client>, subject: Subject) -> Result<Watch<T>> {
        let queue = Arc::new(Queue::default());
        Ok(Watch { subscription: client.watch(subject, queue.clone())?, queue, item: PhantomData })
    }

    fn next_notice(&self, timeout: Duration) -> Result<Vec<u8>> {
        self.subscription.client().check_ours().and(limits::check_timeout(timeout))?;
        let mut waiting = self.queue.waiting.lock();
        let is_quiet = |waiting: &Waiting| waiting.notices.is_empty() && waiting.end.is_none();
        self.queue.changed.wait_while(&mut waiting, is_quiet, Some(timeout));
        let quiet =
            || Status::TimedOut.because(format!("nothing that is watched happened within {timeout:?}"));
        waiting.pop().ok_or_else(|| waiting.end.clone().unwrap_or_else(quiet))
    }
}

impl Watch<Option<Vec<u8>>> {
    /// Waits for the key's next value, or for `None` if it was removed.
    pub fn next_value(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        decode(&self.next_notice(timeout)?)
    }
}

impl Watch<Rank> {
    /// Waits for the next rank to disconnect. By then it is no member of any pool.
    pub fn next_rank(&self, timeout: Duration) -> Result<Rank> {
        decode(&self.next_notice(timeout)?)
    }
}

impl<T> fmt::Debug for Watch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch").field(&self.subscription.client().url).finish()
    }
}
