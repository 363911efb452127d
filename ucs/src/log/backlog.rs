//! Messages that cannot be emitted where they are made, and the thread that emits them.
//!
//! The thread that made one is no place for it even once the lock is free. An owner is then in the middle of a
//! call, with its operation not yet recorded and its turn among threads still taken, and the service thread has
//! other workers to serve. On a thread of its own, a subscriber is one more user of the library.

use std::cell::Cell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem;
use std::time::Duration;

use super::record::Record;
use crate::fork::PerProcess;
use crate::futex::Condvar;
use crate::sync::{Mutex, MutexGuard};
use crate::{lock_list, sys, thread};

/// Bounds the memory that an output which is stuck can cost.
const MOST_RECORDS: usize = 1 << 16;
/// How long a call waits for its messages to come out, and how long a process that is ending does.
const PATIENCE: Duration = Duration::from_millis(100);
const LAST_PATIENCE: Duration = Duration::from_secs(2);

static BACKLOG: PerProcess<Backlog> = PerProcess::new(Backlog::default);

thread_local! {
    static DEFERRALS: Cell<u32> = const { Cell::new(0) };
    /// `Some` if this thread has queued records since it last handed over, with the last that it awaits.
    static QUEUED: Cell<Option<Count>> = const { Cell::new(None) };
}

/// A number of records since the process began.
type Count = u64;

#[derive(Default)]
struct Backlog {
    state: Mutex<State>,
    filled: Condvar,
    advanced: Condvar,
}

#[derive(Default)]
struct State {
    records: VecDeque<Record>,
    queued: Count,
    emitted: Count,
    dropped: usize,
    has_thread: bool,
    /// A wait has run out, and nobody waits again until the thread has caught up.
    is_stuck: bool,
    is_ending: bool,
}

/// While it lives, this thread's messages join the backlog.
pub struct Deferral(PhantomData<*const ()>);

impl Deferral {
    /// Begins one. They nest.
    pub fn begin() -> Deferral {
        DEFERRALS.set(DEFERRALS.get() + 1);
        Deferral(PhantomData)
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        DEFERRALS.set(DEFERRALS.get() - 1);
        if QUEUED.get().is_some() {
            hand_over();
        }
    }
}

pub(super) fn submit(record: Record) {
    if !lock_list::note_logging() && DEFERRALS.get() == 0 {
        return record.emit();
    }
    finish_at_end();
    let mut state = BACKLOG.get().state.lock();
    if state.records.len() == MOST_RECORDS {
        state.dropped += 1;
        return;
    }
    state.queued += 1;
    QUEUED.set(Some(if record.is_awaited() { state.queued } else { QUEUED.get().unwrap_or(0) }));
    state.records.push_back(record);
}

/// Has the backlog emitted, and waits briefly for this thread's part. It is for one that has just released a lock.
pub fn hand_over() {
    BACKLOG.get().drain_to(QUEUED.take().unwrap_or(0));
}

/// Not by `atexit`: the handlers and destructors that destroy workers may log.
pub(super) fn finish_at_end() {
    sys::call_at_end(finish);
}

/// Waits for the whole backlog, and has every later message waited for too.
pub(super) fn finish() {
    let backlog = BACKLOG.get();
    let mut state = backlog.state.lock();
    (state.is_ending, state.is_stuck) = (true, false);
    drop(state);
    backlog.drain_to(0);
}

impl Backlog {
    fn drain_to(&'static self, awaited: Count) {
        let mut state = self.state.lock();
        if !state.has_thread && !state.records.is_empty() {
            state.has_thread = thread::spawn("rucx-log", || self.run()).is_ok();
        }
        if !state.has_thread {
            let records = mem::take(&mut state.records);
            state.emitted = state.queued;
            drop(state);
            return records.into_iter().for_each(Record::print);
        }
        self.filled.notify_all();
        let (awaited, patience) =
            if state.is_ending { (state.queued, LAST_PATIENCE) } else { (awaited, PATIENCE) };
        let is_due = |state: &State| !state.is_stuck && state.emitted < awaited;
        self.advanced.wait_while(&mut state, is_due, Some(patience));
        state.is_stuck |= state.emitted < awaited;
    }

    fn run(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(record) = state.records.pop_front() {
                MutexGuard::unlocked(&mut state, || record.emit());
                state.emitted += 1;
                self.advanced.notify_all();
            } else if state.dropped > 0 {
                let dropped = mem::take(&mut state.dropped);
                MutexGuard::unlocked(&mut state, || warn_of_dropped(dropped));
            } else {
                state.is_stuck = false;
                self.filled.wait_while(&mut state, |state| state.records.is_empty(), None);
            }
        }
    }
}

fn warn_of_dropped(count: usize) {
    let message = format!("dropped {count} messages, because the log was not being read");
    if let Some(record) = Record::new(tracing::Level::WARN, message, |message| tracing::warn!("{message}")) {
        record.emit();
    }
}
