//! Progress, which is where callbacks run.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use rucx_ucp::raw::{Event, Next};
use rucx_ucs::rare::seldom;

use super::connections::{client_arrived, endpoint_failed};
use super::messages::{deliver, deliver_short};
use super::requests::{complete, run_deferred, succeed, succeed_silently};
use crate::abi::*;
use crate::handles::request::Request;
use crate::handles::worker::{Alone, Entered, Threads, Worker};

/// Over TCP a poll is a system call, which would cost more than the receive whose callback was deferred. But a program
/// that always has such a callback must still hear from its peers.
const CALLS_PER_POLL: u8 = 16;

/// Moves data and runs the callbacks that are due. Non-zero if anything happened.
#[inline(always)]
pub fn progress(worker: &'static Worker) -> usize {
    let work = match Alone::enter(worker) {
        Some(worker) => round(&worker),
        None => {
            seldom();
            return progress_in_turn(worker);
        }
    };
    work.unwrap_or_else(|| idle(worker))
}

#[inline(never)]
fn progress_in_turn(worker: &'static Worker) -> usize {
    worker.enter_if_ours().map_or(Some(0), |worker| round(&worker)).unwrap_or_else(|| idle(worker))
}

/// `None` if the worker is idle.
#[inline(always)]
fn round(worker: &Entered) -> Option<usize> {
    if worker.has_deferred() {
        seldom();
        if let work @ 1.. = only_call_back(worker.worker) {
            return Some(work);
        }
    }
    let progress = worker.raw.progress();
    let work = progress.work();
    if work != 0 && !(progress.has_arrivals() && deliver_short(worker.worker)) {
        take_events(worker);
    }
    (work != 0 || !progress.is_idle()).then_some(work)
}

/// Runs the deferred callbacks, which are likely all that the program is waiting for. Now and then it polls too.
#[inline(never)]
fn only_call_back(worker: &'static Worker) -> usize {
    let worker = worker.reenter();
    // First what has ended before them, such as the sends that a forced close has cancelled.
    let mut work = worker.raw.waiting_events();
    if work != 0 {
        take_events(&worker);
    }
    work += run_deferred(worker.worker);
    worker.unpolled_calls.set((worker.unpolled_calls.get() + 1) % CALLS_PER_POLL);
    if worker.unpolled_calls.get() == 0 {
        work += worker.raw.progress().work();
        take_events(&worker);
    }
    work
}

/// It may yield or nap, so the worker has been left.
#[cold]
#[inline(never)]
fn idle(worker: &'static Worker) -> usize {
    let work = worker.shared.idle();
    if work != 0
        && let Some(worker) = worker.enter_if_ours()
    {
        take_events(&worker);
    }
    work
}

#[inline(always)]
fn take_events(worker: &Entered) {
    if take_successes(worker) {
        take_other_events(worker.worker);
    }
}

/// True if another kind of event comes next.
#[inline(always)]
fn take_successes(worker: &Entered) -> bool {
    loop {
        // SAFETY: the raw layer gives each completion once, and the closure runs no callback.
        unsafe {
            match worker.raw.next_success(
                #[inline(always)]
                |success| succeed_silently(success),
            ) {
                Next::Success(success) => succeed(worker.worker, success),
                Next::Last(success) => {
                    succeed(worker.worker, success);
                    return false;
                }
                Next::Other => return true,
                Next::Nothing => return false,
            }
        }
    }
}

#[inline(never)]
fn take_other_events(worker: &'static Worker) {
    let worker = &worker.reenter();
    while take_event(worker) {
        if worker.handlers.are_in_use() && deliver_short(worker.worker) || !take_successes(worker) {
            return;
        }
    }
}

/// False if there is none.
#[inline(always)]
fn take_event(worker: &Entered) -> bool {
    let Some((event, charge)) = worker.raw.next_event() else { return false };
    worker.raw.discharge(charge);
    match event {
        // SAFETY: the raw layer gives each completion once.
        Event::Completed(user_data, outcome) => unsafe { complete(worker, user_data, outcome) },
        Event::Message(message) => deliver(worker, message),
        // UCX's API has no way to tell of it.
        Event::Accessed(_) => {}
        Event::EndpointFailed(id, error) => endpoint_failed(worker, id, error),
        Event::ConnectionRequest(id, request) => client_arrived(worker, id, request),
    }
    true
}

/// Turns a non-blocking call into a blocking one, with a request on the stack.
pub fn blocking(
    params: ucp_request_param_t,
    call: impl FnOnce(&ucp_request_param_t) -> ucs_status_ptr_t,
) -> ucs_status_t {
    let mut room = MaybeUninit::<[u64; Request::SIZE / size_of::<u64>()]>::uninit();
    let handle = room.as_mut_ptr().wrapping_add(1).cast();
    let mut status = ucs_status_t::of_pointer(call(&params.in_request(handle)));
    // SAFETY: the room lies before the handle, and lasts until the request has completed.
    let request = unsafe { Request::of_handle(handle) };
    while let Some(request) = request
        && status == ucs_status_t::IN_PROGRESS
    {
        progress(Worker::of_request(request));
        status = request.check_status();
    }
    status
}
