//! Progress, which is where callbacks run, and sleeping until there is some to make.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::AsRawFd;

use rucx_ucp::raw::{Armed, Event, RequestId};
use rucx_ucs::Status;

use crate::abi::*;
use crate::boundary::{guard, shortcut, status};
use crate::convert::non_null;
use crate::operation::Operation;
use crate::request::Request;
use crate::worker::{Entered, Worker, enter};

/// Of the progress calls that find callbacks already due, one in so many also looks at the transports.
const CALLS_PER_LOOK: u8 = 16;

/// A request that has ended, but whose callback may not run inside the call that returned it.
pub struct Deferred(*mut Request, ucs_status_t, ucp_tag_recv_info_t);

impl Entered<'_> {
    #[inline(never)]
    pub fn defer(&self, request: *mut Request, status: ucs_status_t, info: ucp_tag_recv_info_t) {
        self.deferred.borrow_mut().push_back(Deferred(request, status, info));
        if self.has_slept.get() {
            self.raw.announce_work();
        }
    }

    /// Has a flush tell of a request's failure, since nothing else will.
    pub unsafe fn disown(&self, request: *mut Request) {
        if (*request).id != RequestId::default() {
            return self.raw.disown((*request).id);
        }
        let deferred =
            self.deferred.borrow().iter().rfind(|deferred| deferred.0 == request).map(|deferred| deferred.1);
        deferred.into_iter().for_each(|status| self.report_later(request, status));
    }

    /// The same, for a request that has ended with `status`.
    pub unsafe fn report_later(&self, request: *mut Request, status: ucs_status_t) {
        let is_fault = |status: &Status| {
            *status != Status::Canceled
                && !matches!((*request).operation, Operation::StreamReceive | Operation::Close)
        };
        if let Some(status) = status.failure().filter(is_fault) {
            self.raw.report_later(
                (*request).endpoint,
                status.because("an operation whose request was freed has failed"),
            );
        }
    }

    #[inline(always)]
    fn has_deferred(&self) -> bool {
        // SAFETY: the reference is gone before any other code runs.
        unsafe { !(*self.deferred.as_ptr()).is_empty() }
    }

    /// Whether this call only runs the callbacks that are due. The caller most likely waits for one of those, and
    /// over TCP a look for more is a system call.
    #[inline(never)]
    fn skips_look(&self) -> bool {
        self.skipped_looks.set((self.skipped_looks.get() + 1) % CALLS_PER_LOOK);
        self.skipped_looks.get() != 0
    }

    #[inline(always)]
    unsafe fn progress(&self) -> c_uint {
        if self.has_deferred() && self.skips_look() {
            self.run_callbacks();
            return 1;
        }
        let (delivered, is_enough) =
            if self.handlers.expect_short() { self.deliver_arriving() } else { (0, false) };
        if is_enough && !self.has_deferred() {
            return delivered as c_uint;
        }
        let (work, only) = self.raw.progress_to_success();
        let happened = delivered + work + usize::from(self.has_deferred());
        if let Some(((cookie, tag, length), answer_line)) = only {
            self.succeed(cookie, tag, length);
            // Any sooner, and the peer that watches it would have it back before the answer is written.
            answer_line.into_iter().for_each(|line| line.summon());
            if self.has_deferred() {
                self.run_callbacks();
            }
        } else if happened != 0
            && (!(self.handlers.are_in_use() && self.deliver_short()) || self.has_deferred())
        {
            while let Some((cookie, tag, length)) = self.raw.next_success() {
                self.succeed(cookie, tag, length);
            }
            if self.raw.has_events() || self.has_deferred() {
                self.run_callbacks();
            }
        }
        happened.min(c_uint::MAX as usize) as c_uint
    }

    /// Runs the callbacks that are due. Those that they defer in turn wait, so that progress returns.
    #[inline(never)]
    unsafe fn run_callbacks(&self) {
        if self.handlers.are_in_use() {
            self.deliver_short();
        }
        while let Some(event) = self.raw.next_event() {
            match event {
                Event::Completed(cookie, outcome) => self.complete(cookie, outcome),
                Event::Message(message) => self.deliver(message),
                // UCX's API has no way to tell of it.
                Event::Accessed(_) => {}
                Event::EndpointFailed(id, error) => self.endpoint_failed(id, error),
                Event::ConnectionRequest(id, request) => self.client_arrived(id, request),
            }
        }
        if self.has_deferred() {
            let due = self.deferred.borrow().len();
            let next = || self.deferred.borrow_mut().pop_front();
            for Deferred(request, status, info) in std::iter::from_fn(next).take(due) {
                Request::complete(request, status, info, &self.requests);
            }
        }
    }
}

/// Moves data and runs the callbacks that are due. Non-zero if anything happened. A callback may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    shortcut(
        #[inline(always)]
        || {
            worker.as_ref()?.inside(
                #[inline(always)]
                |worker| Some(worker.progress()),
            )
        },
    )
    .unwrap_or(0)
}

/// The descriptor that becomes readable after `ucp_worker_arm`. The worker owns it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut c_int) -> ucs_status_t {
    status(|| {
        let worker = Worker::of(worker)?;
        non_null(fd, "fd")?;
        if worker.has_external_event_fd {
            return Err(
                Status::Unsupported.because("this worker reports to the event_fd that it was made with")
            );
        }
        fd.write(worker.shared.event_fd()?.as_raw_fd());
        Ok(())
    })
}

/// Asks for the descriptor to be woken by the next event. `UCS_ERR_BUSY` means: progress, then try again.
/// Later events wake it too, if the program goes on progressing for as long as it is readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t {
    guard(|| {
        let worker = enter(worker)?;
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
        let entered = enter(worker)?;
        if entered.has_deferred() {
            return Ok(());
        }
        entered.has_slept.set(true);
        let sleeper = entered.raw.arm_to_sleep()?;
        drop(entered);
        sleeper.into_iter().for_each(|sleeper| (*worker).shared.sleep(sleeper, None));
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
    status(|| Worker::of(worker)?.shared.signal())
}
