//! Connecting queue pairs outside the worker's lock.
//!
//! On RoCE the kernel first resolves the peer's address, and waits a second for that if its link is down. That is just
//! when a rail is being made anew.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use rucx_ucs::sync::Mutex;
use rucx_ucs::{Error, Result};

use super::address::Address;
use super::device::Device;
use super::events::Mailbox;
use super::queues::{QueuePair, Route};

/// The most threads of one interface. Each ends when nothing waits.
const THREADS: usize = 4;

type Outcome = Mutex<Option<Result<QueuePair>>>;

/// A queue pair that is being connected. Dropping this destroys it.
pub struct Connecting(Arc<Outcome>);

impl Connecting {
    pub fn take(&self) -> Option<Result<QueuePair>> {
        self.0.lock().take()
    }
}

struct Job {
    pair: QueuePair,
    ours: Address,
    theirs: Address,
    outcome: Weak<Outcome>,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
}

#[derive(Clone)]
pub struct Connector {
    queue: Arc<Mutex<Queue>>,
    device: Arc<Device>,
    mailbox: Arc<Mailbox>,
}

impl Connector {
    pub fn new(device: Arc<Device>, mailbox: Arc<Mailbox>) -> Connector {
        Connector { queue: Arc::default(), device, mailbox }
    }

    /// The endpoint in `ours` is called once there is an outcome.
    pub fn connect(&self, pair: QueuePair, ours: Address, theirs: Address) -> Result<Connecting> {
        let (mut queue, outcome) = (self.queue.lock(), Arc::default());
        queue.jobs.try_reserve(1)?;
        if queue.threads < THREADS {
            let connector = self.clone();
            match rucx_ucs::service::spawn("rucx-connect", move || connector.run()) {
                Ok(_) => queue.threads += 1,
                Err(error) if queue.threads == 0 => return Err(Error::os("start a thread", error)),
                Err(_) => {}
            }
        }
        queue.jobs.push_back(Job { pair, ours, theirs, outcome: Arc::downgrade(&outcome) });
        Ok(Connecting(outcome))
    }

    fn next(&self) -> Option<Job> {
        let mut queue = self.queue.lock();
        let job = queue.jobs.pop_front();
        queue.threads -= usize::from(job.is_none());
        job
    }

    fn run(&self) {
        while let Some(Job { mut pair, ours, theirs, outcome }) = self.next() {
            let Some(outcome) = outcome.upgrade() else { continue };
            let connected = Route::between(&self.device, &ours, &theirs)
                .and_then(|route| pair.connect(&self.device, route, &theirs));
            *outcome.lock() = Some(connected.map(|()| pair));
            self.mailbox.call(ours.endpoint());
        }
    }
}
