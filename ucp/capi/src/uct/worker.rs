//! Workers, which here only own interfaces.

use std::ffi::c_uint;

use super::abi::*;
use crate::abi::ucs_status_t;
use crate::boundary::{Object, Out, status};

/// cbindgen:ignore
#[repr(C)]
pub struct Worker {
    /// UCX's `uct_worker_progress` is compiled into programs, and calls the functions here up to the first NULL.
    progress_queue: Option<extern "C" fn()>,
}

object!(Worker, uct_worker, "the worker");

/// Makes a worker. `async_context` may be NULL, and any thread may use the worker, whatever the mode.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_create(
    _async_context: *mut ucs_async_context_t,
    _thread_mode: c_uint,
    worker_p: *mut uct_worker_h,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let worker_p = unsafe { Out::new(worker_p, "worker_p") };
    status(|| worker_p.map(|place| place.set(Worker { progress_queue: None }.into_handle())))
}

/// Frees a worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_destroy(worker: uct_worker_h) {
    // SAFETY: the caller's contract.
    drop(unsafe { Worker::take(worker) });
}
