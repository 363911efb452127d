//! The worker of one stay in a pool or a segment, and the count of what it has under way.
//!
//! Each stay has its own, so that its peers see it end even with no store, and so that a failure of its
//! connections touches no other pool.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rucx_ucp::raw::{Context, Entered, Event, Started, ThreadMode, UserData, Worker};
use rucx_ucs::{Error, Result};
use slotmap::{Key, KeyData, SlotMap, new_key_type};

const SPIN: Duration = Duration::from_micros(100);
/// Another thread may take a sleeper's completion, and then nothing wakes it.
const NAP: Duration = Duration::from_millis(1);

new_key_type! {
    /// Names some operations that are waited for together.
    pub(super) struct Ticket;
}

#[derive(Default)]
struct Tally {
    pending: usize,
    error: Option<Error>,
}

pub(super) struct Carrier {
    pub worker: Worker,
    /// How long operations may make no headway.
    pub patience: Duration,
    tallies: Mutex<SlotMap<Ticket, Tally>>,
}

impl Carrier {
    pub fn new(context: &Context, name: &str, patience: Duration) -> Result<Carrier> {
        // SAFETY: in this mode any thread may use it at any time.
        let worker = unsafe { Worker::new(context, ThreadMode::Multi, Some(name)) }?;
        Ok(Carrier { worker, patience, tallies: Mutex::default() })
    }

    pub fn open(&self) -> Ticket {
        self.tallies.lock().insert(Tally::default())
    }

    /// Starts an operation, and counts it unless it ends at once.
    pub fn issue(
        &self,
        ticket: Ticket,
        start: impl FnOnce(&Entered<'_>, UserData) -> Result<Started>,
    ) -> Result<()> {
        // Held until it is counted, so that no other thread takes its completion first.
        let entered = self.worker.enter();
        match start(&entered, UserData(ticket.data().as_ffi() as usize))? {
            Started::Done(outcome) => outcome.error.map_or(Ok(()), Err),
            Started::Pending(_) => {
                self.tallies.lock().get_mut(ticket).into_iter().for_each(|tally| tally.pending += 1);
                Ok(())
            }
        }
    }

    pub fn pending(&self, ticket: Ticket) -> usize {
        self.tallies.lock().get(ticket).map_or(0, |tally| tally.pending)
    }

    /// The first failure among a ticket's operations, which have all ended.
    pub fn close(&self, ticket: Ticket) -> Result<()> {
        self.tallies.lock().remove(ticket).and_then(|tally| tally.error).map_or(Ok(()), Err)
    }

    /// Works until `is_done`, or for as long as its patience lasts. Says whether it was done.
    pub fn drive(&self, mut is_done: impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        let mut last_work = start;
        while !is_done() {
            let (has_worked, now) = (self.progress(), Instant::now());
            if now - start > self.patience {
                return is_done();
            } else if has_worked {
                last_work = now;
            } else if now - last_work > SPIN && !is_done() {
                let _ = self.worker.wait(Some(now + NAP));
            }
        }
        true
    }

    pub fn progress(&self) -> bool {
        let mut entered = self.worker.enter();
        let progress = entered.progress();
        let mut work = progress.work();
        if progress.is_idle() {
            drop(entered);
            work += self.worker.idle();
            entered = self.worker.enter();
        }
        while let Some((event, charge)) = entered.next_event() {
            if !charge.is_none() {
                entered.discharge(charge);
            }
            if let Event::Completed(UserData(ticket), outcome) = event
                && let Some(tally) = self.tallies.lock().get_mut(KeyData::from_ffi(ticket as u64).into())
            {
                tally.pending -= 1;
                tally.error = tally.error.take().or(outcome.error);
            }
        }
        work != 0
    }
}
