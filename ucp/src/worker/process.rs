//! What concerns all of a process's workers: its exit, and its idle mappings of GPU memory.
#![allow(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::Duration;

use rucx_ucs::fork::PerProcess;
use rucx_ucs::sync::Mutex;
use rucx_ucs::tsan::Checking;

use super::shared::Shared;
use super::shutdown;
use crate::conn::QueuedEvent;

/// For how long an exiting process waits for another thread to leave a worker.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(2);
/// An owner that is inside the library for longer is reminded next time.
const PATIENCE_TO_REMIND: Duration = Duration::from_millis(2);

static WORKERS: PerProcess<Mutex<Vec<Weak<Shared>>>> = PerProcess::new(Mutex::default);

/// Not `atexit`: this must follow every handler and destructor that may still use a worker.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    let workers =
        WORKERS.get().try_lock_for(PATIENCE_AT_EXIT).map(|workers| workers.clone()).unwrap_or_default();
    for worker in workers.iter().filter_map(Weak::upgrade) {
        let lock = || worker.lock_remote(PATIENCE_AT_EXIT);
        let dropped = lock().map(|mut driver| shutdown::drop_programs_buffers(&mut driver));
        if dropped
            .and_then(|()| {
                shutdown::shut_down(&worker.poller, |step| lock().map(|mut driver| step(&mut driver)))
            })
            .is_none()
        {
            rucx_ucs::warn!(
                "the process is exiting during a call on worker {}, so what that has yet to send is lost",
                worker.name
            );
        }
    }
}

/// Has `worker` linger if the process exits before it is destroyed.
pub(crate) fn enlist(worker: &Arc<Shared>) {
    // This frees what is left of other threads' workers, which only their reference counts order.
    let (mut workers, _checking) = (WORKERS.get().lock(), Checking::off());
    workers.retain(|worker| worker.strong_count() > 0);
    workers.push(Arc::downgrade(worker));
    std::hint::black_box(&AT_EXIT);
}

/// Gives each worker an event, so that progress has nothing more to look at and a sleeper wakes.
pub(crate) fn remind_of_idle_mappings() {
    let workers = WORKERS.get().lock().clone();
    for worker in workers.iter().filter_map(Weak::upgrade) {
        let Some(mut driver) = worker.lock_remote(PATIENCE_TO_REMIND) else { continue };
        let cx = &mut driver.state.cx;
        if !cx.is_shut_down
            && !cx.events.has(|event| matches!(event, QueuedEvent::IdleMappings))
            && cx.events.push(QueuedEvent::IdleMappings).is_ok()
        {
            driver.wakeup.wake_if_armed();
        }
    }
}
