//! Byte streams.

use std::ffi::{c_uint, c_void};
use std::ptr;

use rucx_ucp::raw::Started;

use super::am::ucp_am_data_release;
use crate::abi::*;
use crate::boundary::{Object, Out, guard, non_null};
use crate::completion::call::{Call, run};
use crate::completion::requests::done;
use crate::handles::am_data::Item;
use crate::handles::datatype::packed_size;
use crate::handles::endpoint::Endpoint;
use crate::handles::request::Operation;
use crate::handles::worker::Worker;

/// Appends to the endpoint's stream. It is complete once `buffer` may be reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let call = unsafe { Call::on_endpoint(ep, Operation::StreamSend, param) };
    run(
        call,
        #[inline(always)]
        move |call, worker| {
            // SAFETY: the buffer is readable until the request completes.
            unsafe {
                call.send(
                    call.params.source(buffer, count)?,
                    #[inline(always)]
                    |data, user_data| worker.raw.stream_send(call.endpoint(), data, move || user_data.get()),
                )
            }
        },
    )
}

/// `ucp_stream_send_nbx`, with a datatype and a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    // SAFETY: both calls have the same contract.
    unsafe {
        ucp_stream_send_nbx(ep, buffer, count, &ucp_request_param_t::of(datatype, flags).calling_sender(cb))
    }
}

/// Receives some whole elements, or all with `UCP_STREAM_RECV_FLAG_WAITALL`. Sets `length` if it returns NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    length: *mut usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let (call, length) =
        unsafe { (Call::on_endpoint(ep, Operation::StreamReceive, param), Out::optional(length)) };
    run(call, move |call, worker| {
        // SAFETY: the buffer is writable until the request completes.
        let (params, mut into) = (call.params, unsafe { call.params.sink(buffer, count) }?);
        let capacity = packed_size(&mut into);
        let wants_all = params.has_flag(UCP_STREAM_RECV_FLAG_WAITALL as u32);
        let granule = if wants_all { capacity } else { params.datatype().element().unwrap_or(1) };
        call.receive(|user_data| {
            let started = match capacity {
                0 => done(0),
                // SAFETY: as above.
                _ => unsafe { worker.raw.stream_recv(call.endpoint(), into, granule, user_data) }?,
            };
            if let (Started::Done(outcome), Some(length)) = (&started, length) {
                length.set(outcome.length);
            }
            Ok(started)
        })
    })
}

/// `ucp_stream_recv_nbx`, with a datatype and a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_stream_recv_callback_t,
    length: *mut usize,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let params = ucp_request_param_t::of(datatype, flags).calling(cb.map(|cb| cb as *const ()));
    // SAFETY: both calls have the same contract.
    unsafe { ucp_stream_recv_nbx(ep, buffer, count, length, &params) }
}

/// The next piece of the stream where it lies, for `ucp_stream_data_release` to free. NULL if none has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_data_nb(ep: ucp_ep_h, length: *mut usize) -> ucs_status_ptr_t {
    guard(|| {
        // SAFETY: the caller's contract.
        let (endpoint, length_p) = unsafe { (Endpoint::of(ep)?, Out::new(length, "length")?) };
        let worker = endpoint.worker.enter()?;
        let Some(bytes) = worker.raw.stream_take(endpoint.id)? else { return Ok(ptr::null_mut()) };
        let length = bytes.len();
        length_p.set(length);
        let mut item = Item::Bytes(bytes, 0..length);
        let data = worker.am_data.pointer_to(&mut item);
        worker.am_data.keep(data, item);
        Ok(data)
    })
}

/// Frees a piece that `ucp_stream_recv_data_nb` returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_data_release(ep: ucp_ep_h, data: *mut c_void) {
    // SAFETY: both calls have the same contract.
    unsafe {
        let worker = Endpoint::optional(ep).map_or(ptr::null_mut(), |endpoint| endpoint.worker.handle());
        ucp_am_data_release(worker, data);
    }
}

/// Lists the endpoints on which stream data has arrived since they were last listed. Returns how many.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_worker_poll(
    worker: ucp_worker_h,
    poll_eps: *mut ucp_stream_poll_ep_t,
    max_eps: usize,
    flags: c_uint,
) -> isize {
    let _ = flags;
    guard(|| {
        // SAFETY: the caller's contract.
        let worker = unsafe { Worker::of(worker) }?.enter()?;
        let mut count = 0;
        if max_eps != 0 {
            non_null(poll_eps, "poll_eps")?;
        }
        for id in std::iter::from_fn(|| worker.raw.stream_ready()).take(max_eps) {
            let endpoint = Endpoint::find_or_add(&worker, id);
            let (ep, user_data) = (endpoint.handle(), endpoint.user_data.get());
            // SAFETY: the caller has room for `max_eps` entries.
            unsafe {
                poll_eps.offset(count).write(ucp_stream_poll_ep_t {
                    ep,
                    user_data,
                    flags: 0,
                    reserved: [0; 16],
                })
            };
            count += 1;
        }
        Ok(count)
    })
}
