//! Bringing the program's threads to close the idle mappings that only they may close.

use std::sync::Weak;
use std::time::Duration;

use rucx_uct::gpu;

use crate::engine::active::Parked;
use crate::engine::linger::WORKERS;

/// An owner that is inside the library for longer is reminded next time.
const PATIENCE: Duration = Duration::from_millis(2);

/// Gives each worker an event, so that progress has nothing more to look at and a sleeper wakes.
pub(super) fn remind_workers() {
    let workers = WORKERS.get().lock().clone();
    for worker in workers.iter().filter_map(Weak::upgrade) {
        if let Some(mut core) = worker.core.lock_remote(PATIENCE)
            && !core.is_shut_down
            && !core.events.iter().any(|event| matches!(event, Parked::IdleMappings))
            && core.events.try_reserve(1).is_ok()
        {
            core.events.push_back(Parked::IdleMappings);
            core.wake_sleeper();
        }
    }
}

/// What a waiting event that gave nothing calls for, once the worker's lock is released. It is no event to the caller.
#[cold]
pub(crate) fn close_idle_mappings<T>() -> Option<T> {
    gpu::close_idle_mappings();
    None
}
