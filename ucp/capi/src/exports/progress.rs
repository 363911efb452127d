//! Progress, and sleeping until there is some to make.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::AsRawFd;

use rucx_ucp::raw::Armed;
use rucx_ucs::Status;

use crate::abi::*;
use crate::boundary::{Object, Out, guard, status};
use crate::completion::progress::progress;
use crate::handles::worker::Worker;

/// Moves data and runs the callbacks that are due. Non-zero if anything happened. A callback may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    // SAFETY: the caller's contract.
    let Some(worker) = (unsafe { Worker::optional(worker) }) else { return 0 };
    progress(worker) as c_uint
}

/// The descriptor that becomes readable after `ucp_worker_arm`. The worker owns it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut c_int) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (worker, fd) = unsafe { (Worker::of(worker)?.ours()?, Out::new(fd, "fd")?) };
        if worker.has_external_event_fd {
            return Err(
                Status::Unsupported.because("this worker reports to the event_fd that it was made with")
            );
        }
        fd.set(worker.shared.event_fd()?.as_raw_fd());
        Ok(())
    })
}

/// Asks for the descriptor to be woken by the next event. `UCS_ERR_BUSY` means: progress, then try again.
/// Later events wake it too, if the program goes on progressing for as long as it is readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t {
    guard(|| {
        // SAFETY: the caller's contract.
        let worker = unsafe { Worker::of(worker) }?.enter()?;
        if worker.has_deferred() {
            return Ok(Status::Busy.into());
        }
        let armed = worker.shared.arm_for_good()?;
        worker.has_slept.set(true);
        Ok(if armed == Armed::Yes { ucs_status_t::OK } else { Status::Busy.into() })
    })
}

/// Sleeps until there may be progress to make. A signal's handler does not end the sleep.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_wait(worker: ucp_worker_h) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let worker = unsafe { Worker::of(worker) }?;
        let entered = worker.enter()?;
        if entered.has_deferred() {
            return Ok(());
        }
        entered.has_slept.set(true);
        let sleeper = entered.raw.arm_to_sleep()?;
        drop(entered);
        if let Some(sleeper) = sleeper {
            worker.shared.sleep(sleeper, None);
        }
        Ok(())
    })
}

/// Pauses the processor briefly in a loop that watches `address`. It may return with nothing changed.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_wait_mem(worker: ucp_worker_h, address: *mut c_void) {
    let _ = (worker, address);
    std::hint::spin_loop();
}

/// Wakes every thread that waits on the worker, or else the next. Any thread may call it in any thread mode.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_signal(worker: ucp_worker_h) -> ucs_status_t {
    // SAFETY: the caller's contract.
    status(|| unsafe { Worker::of(worker) }?.ours()?.shared.signal())
}
