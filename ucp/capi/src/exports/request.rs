//! Asking about requests, cancelling them and giving them back.

use std::ffi::{c_int, c_void};
use std::ptr;

use rucx_ucs::{Result, Status};

use super::print::lanes;
use crate::abi::*;
use crate::boundary::{
    Fields, Object, Out, c_memory_type, copy_text, guard, invalid, non_null, null, report, status,
};
use crate::completion::requests::{complete, release};
use crate::handles::request::{MAX_DESCRIPTION, Operation, Request};
use crate::handles::worker::Worker;

/// By its ABI it never unwinds, so its caller needs no frame.
#[cold]
#[inline(never)]
extern "C" fn report_null() {
    report(null("the request"));
}

/// Gives a request back. If it is pending, the operation goes on and its callback does not run. Should it
/// fail, or have failed unseen, so do its endpoint's next flush or close and the worker's next flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    // SAFETY: the caller's contract.
    match unsafe { Request::of_handle(request) } {
        Some(request) => release(request, true),
        None => report_null(),
    }
}

/// Gives a request back. If it is pending, the operation goes on and its callback still runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    // SAFETY: the caller's contract.
    match unsafe { Request::of_handle(request) } {
        Some(request) => release(request, false),
        None => report_null(),
    }
}

/// Always NULL, as in UCX: allocate your own requests as any other memory.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_alloc(worker: ucp_worker_h) -> *mut c_void {
    let _ = worker;
    ptr::null_mut()
}

/// `UCS_INPROGRESS`, or how the request ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    // SAFETY: the caller's contract.
    unsafe { Request::of_handle(request) }.map_or(Status::InvalidParam.into(), Request::check_status)
}

/// Non-zero once the request has ended, well or badly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { Request::of_handle(request) }.is_none_or(Request::is_completed).into()
}

/// The request's status. A tagged receive that has ended also fills `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (request, info) = unsafe { (Request::of_handle(request), Out::optional(info)) };
    let Some(request) = request else { return Status::InvalidParam.into() };
    let status = request.check_status();
    if status != ucs_status_t::IN_PROGRESS
        && let Some(info) = info
        && request.operation() == Operation::TagReceive
    {
        info.set(request.info());
    }
    status
}

/// A tagged receive's status and, once it has ended, its `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe { ucp_request_test(request, info) }
}

/// A stream receive's status and, once it has ended, the bytes that it received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (request, length_p) = unsafe { (Request::of_handle(request), Out::optional(length_p)) };
    let Some(request) = request else { return Status::InvalidParam.into() };
    let status = request.check_status();
    if status != ucs_status_t::IN_PROGRESS
        && let Some(length_p) = length_p
    {
        length_p.set(request.info().length);
    }
    status
}

/// Ends a receive that has no data yet with `UCS_ERR_CANCELED`, inside this call. Anything else goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void) {
    guard(|| {
        // SAFETY: the caller's contract.
        let (request, worker) = unsafe { (Request::of_handle(request), Worker::of(worker)?) };
        let (request, worker) = (request.ok_or_else(|| null("the request"))?, worker.enter()?);
        if !request.is_completed()
            && matches!(request.operation(), Operation::TagReceive | Operation::StreamReceive)
            && let Some((user_data, outcome)) = worker.raw.cancel(request.id())
        {
            // SAFETY: the raw layer gives each completion once.
            unsafe { complete(&worker, user_data, outcome) };
        }
        Ok(())
    })
}

/// A request's status, and a line on its operation and lanes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (request, attr) = unsafe { (Request::of_handle(request), Fields::new(attr, "attr")?) };
        let request = request.ok_or_else(|| null("the request"))?;
        answer!(attr, UCP_REQUEST_ATTR_FIELD_STATUS, status = request.check_status());
        answer!(attr, UCP_REQUEST_ATTR_FIELD_MEM_TYPE, mem_type = memory_type(request)?);
        if let Some(to) = given!(attr, UCP_REQUEST_ATTR_FIELD_INFO_STRING, debug_string) {
            non_null(to, "debug_string")?;
            let room = given!(attr, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE, debug_string_size)
                .ok_or_else(|| invalid("debug_string comes without debug_string_size"))?;
            let description = describe(request)?;
            // SAFETY: the caller has so much room there.
            unsafe { copy_text(description.as_bytes(), to, room.min(MAX_DESCRIPTION)) };
        }
        Ok(())
    })
}

/// A request that has ended no longer has a buffer.
fn memory_type(request: Request) -> Result<ucs_memory_type_t> {
    if request.is_completed() {
        return Ok(UCS_MEMORY_TYPE_HOST);
    }
    Ok(c_memory_type(Worker::of_request(request).enter()?.raw.memory_type_of(request.id())))
}

fn describe(request: Request) -> Result<String> {
    let operation = request.operation().name();
    // A caller's request that ended at once was never told its worker.
    if request.is_completed() {
        return Ok(format!("{operation}, completed"));
    }
    Ok(match Worker::of_request(request).enter()?.raw.endpoint_info(request.endpoint()) {
        Ok(info) if !info.lanes.is_empty() => format!("{operation} over {}", lanes(&info.lanes)),
        _ => format!("{operation}, pending"),
    })
}
