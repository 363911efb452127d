//! Workers, which here only own interfaces.

use std::ffi::c_uint;

use super::abi::*;
use crate::abi::ucs_status_t;
use crate::boundary::status;
use crate::convert::{boxed, hand_over};

/// cbindgen:ignore
#[repr(C)]
pub struct Worker {
    /// UCX's `uct_worker_progress` is compiled into programs, and calls the functions here up to the first NULL.
    progress_queue: Option<extern "C" fn()>,
}

/// Makes a worker. `async_context` may be NULL, and any thread may use the worker, whatever the mode.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_create(
    _async_context: *mut ucs_async_context_t,
    _thread_mode: c_uint,
    worker_p: *mut uct_worker_h,
) -> ucs_status_t {
    status(|| hand_over(worker_p, || Ok(boxed(Worker { progress_queue: None }))))
}

/// Frees a worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_destroy(worker: uct_worker_h) {
    if !worker.is_null() {
        drop(Box::from_raw(worker));
    }
}
