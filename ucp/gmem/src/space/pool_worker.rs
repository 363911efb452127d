//! The worker of one membership of a pool or a segment, and the count of what it has under way.
//!
//! Each membership has its own, so that its peers see it end even with no store, and so that a failure of its
//! connections touches no other pool.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use rucx_ucp::raw::{Context, Entered, Event, Started, ThreadMode, UserData, Worker};
use rucx_ucs::futex::Mutex;
use rucx_ucs::{Error, Result};
use slotmap::{Key, KeyData, SlotMap, new_key_type};

const SPIN: Duration = Duration::from_micros(100);
/// Another thread may take a sleeper's completion, and then nothing wakes it.
const NAP: Duration = Duration::from_millis(1);

new_key_type! {
    /// Names some operations that are waited for together.
    pub(super) struct BatchId;
}

#[derive(Default)]
struct Batch {
    pending: usize,
    error: Option<Error>,
}

pub(super) struct PoolWorker {
    pub raw: Worker,
    /// How long operations may make no headway.
    pub patience: Duration,
    batches: Mutex<SlotMap<BatchId, Batch>>,
}

impl PoolWorker {
    pub fn new(context: &Context, name: &str, patience: Duration) -> Result<PoolWorker> {
        // SAFETY: in this mode any thread may use it at any time.
        let raw = unsafe { Worker::new(context, ThreadMode::Multi, Some(name)) }?;
        Ok(PoolWorker { raw, patience, batches: Mutex::default() })
    }

    pub fn open(&self) -> BatchId {
        self.batches.lock().insert(Batch::default())
    }

    /// Starts an operation, and counts it unless it ends at once.
    pub fn issue(
        &self,
        batch_id: BatchId,
        start: impl FnOnce(&Entered<'_>, UserData) -> Result<Started>,
    ) -> Result<()> {
        // Held until it is counted, so that no other thread takes its completion first.
        let entered = self.raw.enter();
        match start(&entered, UserData(batch_id.data().as_ffi() as usize))? {
            Started::Done(outcome) => outcome.error.map_or(Ok(()), Err),
            Started::Pending(_) => {
                self.batches.lock().get_mut(batch_id).into_iter().for_each(|batch| batch.pending += 1);
                Ok(())
            }
        }
    }

    pub fn pending(&self, batch_id: BatchId) -> usize {
        self.batches.lock().get(batch_id).map_or(0, |batch| batch.pending)
    }

    /// The first failure among a batch's operations, which have all ended.
    pub fn close(&self, batch_id: BatchId) -> Result<()> {
        self.batches.lock().remove(batch_id).and_then(|batch| batch.error).map_or(Ok(()), Err)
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
                let _ = self.raw.wait(Some(now + NAP));
            }
        }
        true
    }

    pub fn progress(&self) -> bool {
        let mut entered = self.raw.enter();
        let progress = entered.progress();
        let mut work = progress.work();
        if progress.is_idle() {
            drop(entered);
            work += self.raw.idle();
            entered = self.raw.enter();
        }
        while let Some((event, charge)) = entered.next_event() {
            if !charge.is_none() {
                entered.discharge(charge);
            }
            if let Event::Completed(UserData(batch_id), outcome) = event
                && let Some(batch) = self.batches.lock().get_mut(KeyData::from_ffi(batch_id as u64).into())
            {
                batch.pending -= 1;
                batch.error = batch.error.take().or(outcome.error);
            }
        }
        work != 0
    }
}
