//! Ending operations: those with a request, those whose callback has to wait, and those with none.
#![allow(unsafe_code)]

use std::ptr;

use rucx_ucp::raw::{HeapBuf, Outcome, RequestId, Span, Started, Success, UserData};
use rucx_ucs::{Result, Status};

use super::failure::{failed, refused, settle};
use crate::abi::*;
use crate::handles::endpoint::Endpoint;
use crate::handles::request::{Operation, Owner, Request};
use crate::handles::worker::{Alone, Deferred, Entered, InTurn, Threads, Worker};

/// The user data of an operation that has no request. Any other odd one carries a copy of its operation's data.
pub(crate) const DETACHED: UserData = UserData(1);

#[inline(always)]
pub fn info_of(outcome: &Outcome) -> ucp_tag_recv_info_t {
    ucp_tag_recv_info_t { sender_tag: outcome.tag.0, length: outcome.length }
}

pub fn done(length: usize) -> Started {
    Started::Done(Outcome { length, ..Outcome::default() })
}

/// Reports as done an operation that needs nothing of the program's any more.
#[inline]
pub fn without_waiting(worker: &Entered, started: Started) -> Started {
    match started {
        Started::Pending(id) => {
            worker.raw.disown_as_sent(id);
            done(0)
        }
        done => done,
    }
}

/// The status of an operation that was started with [`DETACHED`].
#[inline(always)]
pub fn detached(
    worker: &Entered,
    endpoint: &Endpoint,
    operation: Operation,
    started: Result<Started>,
) -> ucs_status_t {
    match started {
        Ok(Started::Pending(id)) => {
            worker.raw.disown(id);
            ucs_status_t::IN_PROGRESS
        }
        Ok(Started::Done(outcome)) => settle(worker, operation, outcome),
        Err(error) => refused(worker, Some(endpoint), operation, error),
    }
}

/// Keeps the data of a detached operation until [`drop_copy`] is given the user data that this returns.
pub fn keep_copy(worker: &Worker, copy: HeapBuf) -> (Span, UserData) {
    worker.forced_copies.set(worker.forced_copies.get() + 1);
    (Span::of(&copy), UserData(Box::into_raw(Box::new(copy)).expose_provenance() | DETACHED.0))
}

/// Frees the data that a detached operation's user data carries, if any.
///
/// # Safety
/// `user_data` must be that of an operation of this worker which has just ended.
pub unsafe fn drop_copy(worker: &Worker, user_data: UserData) {
    if user_data.0 & DETACHED.0 != 0 && user_data != DETACHED {
        // SAFETY: `keep_copy` made it.
        drop(unsafe {
            Box::from_raw(ptr::with_exposed_provenance_mut::<HeapBuf>(user_data.0 & !DETACHED.0))
        });
        worker.forced_copies.set(worker.forced_copies.get() - 1);
    }
}

/// Ends an operation.
///
/// # Safety
/// As for [`drop_copy`].
#[inline(never)]
pub unsafe fn complete(worker: &Worker, user_data: UserData, outcome: Outcome) {
    if user_data.0 & DETACHED.0 != 0 {
        // SAFETY: the same promise.
        unsafe { drop_copy(worker, user_data) };
        if let Some(error) = outcome.error {
            failed(worker, "operation without a request", error, outcome.unhandled);
        }
        return;
    }
    // SAFETY: even user data is a request's.
    let (request, info) = (unsafe { Request::of_user_data(user_data) }, info_of(&outcome));
    request.complete(settle(worker, request.operation(), outcome), info, &worker.requests);
}

/// [`complete`], for a success.
///
/// # Safety
/// As for [`drop_copy`].
#[inline(always)]
pub unsafe fn succeed(worker: &Worker, Success { user_data, tag, length, .. }: Success) {
    if user_data.0 & DETACHED.0 != 0 {
        // SAFETY: the same promise.
        return unsafe { drop_copy(worker, user_data) };
    }
    // SAFETY: even user data is a request's.
    let request = unsafe { Request::of_user_data(user_data) };
    request.complete(ucs_status_t::OK, ucp_tag_recv_info_t { sender_tag: tag.0, length }, &worker.requests);
}

/// The same, if that only takes marking a request that the program is watching.
///
/// # Safety
/// As for [`drop_copy`].
#[inline(always)]
pub unsafe fn succeed_silently(&Success { user_data, tag, length, .. }: &Success) -> bool {
    // SAFETY: even user data is a request's.
    user_data.0 & DETACHED.0 == 0
        && unsafe { Request::of_user_data(user_data) }
            .succeed_silently(ucp_tag_recv_info_t { sender_tag: tag.0, length })
}

/// Leaves a request's callback to the next progress.
#[inline(never)]
pub fn defer(worker: &'static Worker, request: Request, status: ucs_status_t, info: ucp_tag_recv_info_t) {
    request.set_id(RequestId::default());
    worker.deferred.borrow_mut().push_back(Deferred { request, status, info });
    if worker.has_slept.get() {
        worker.reenter().raw.announce_work();
    }
}

/// Runs the deferred callbacks, and says how many. Those that they defer in turn wait, so that progress returns.
#[inline(never)]
pub fn run_deferred(worker: &Worker) -> usize {
    if !worker.epoch.is_current() {
        return 0;
    }
    let due = worker.deferred.borrow().len();
    let next = || worker.deferred.borrow_mut().pop_front();
    for Deferred { request, status, info } in std::iter::from_fn(next).take(due) {
        request.complete(status, info, &worker.requests);
    }
    due
}

/// The program has no more use for `request`. With `silence`, a callback that has yet to run never does.
#[inline(always)]
pub fn release(request: Request, silence: bool) {
    if !recycle::<Alone>(request) {
        release_any(request, silence);
    }
}

/// Returns a request to its pool, if it has succeeded.
#[inline(always)]
fn recycle<T: Threads>(request: Request) -> bool {
    request.owner() == Owner::Program
        && request.status() == ucs_status_t::OK
        && T::enter(Worker::of_request(request)).map(|worker| worker.requests.put(request)).is_some()
}

/// By its ABI it never unwinds, so its caller needs no frame.
#[inline(never)]
#[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
extern "C" fn release_any(request: Request, silence: bool) {
    // One that ended at once was never told its worker.
    if recycle::<InTurn>(request) || request.owner() == Owner::Caller && request.is_completed() {
        return;
    }
    let Some(worker) = Worker::of_request(request).enter_if_ours() else { return };
    if !request.is_completed() {
        release_pending(&worker, request, silence);
    } else if request.owner() == Owner::Program {
        if !request.has_callback() && !request.is_seen() {
            report_later(&worker, request, request.status());
        }
        worker.requests.put(request);
    }
}

fn release_pending(worker: &Entered, request: Request, silence: bool) {
    if silence {
        request.silence();
    }
    if request.owner() == Owner::Program {
        if !request.has_callback() {
            disown(worker, request);
        }
        request.set_owner(Owner::Operation);
    }
}

/// Has a flush tell of a request's failure, since nothing else will.
fn disown(worker: &Entered, request: Request) {
    if request.id() != RequestId::default() {
        return worker.raw.disown(request.id());
    }
    let status = worker.deferred.borrow().iter().rfind(|it| it.request == request).map(|it| it.status);
    if let Some(status) = status {
        report_later(worker, request, status);
    }
}

/// The same, for a request that has ended with `status`.
fn report_later(worker: &Entered, request: Request, status: ucs_status_t) {
    if let Some(status) = status.failure()
        && status != Status::Canceled
        && !matches!(request.operation(), Operation::StreamReceive | Operation::Close)
    {
        worker.raw.report_later(
            request.endpoint(),
            status.because("an operation whose request was freed has failed"),
        );
    }
}
