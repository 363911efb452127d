//! Byte streams.

use std::ffi::{c_uint, c_void};
use std::ptr;

use rucx_ucp::raw::Issued;

use crate::abi::*;
use crate::am::ucp_am_data_release;
use crate::boundary::guard;
use crate::convert::non_null;
use crate::datatype::packed_size;
use crate::endpoint::{enter_endpoint, worker_of};
use crate::lent::Item;
use crate::operation::{Operation, Params, done};
use crate::worker::enter;

/// Appends to the endpoint's stream. It is complete once `buffer` may be reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        let params = Params::new(param)?;
        endpoint
            .call(&worker, Operation::StreamSend, params)
            .send(params.datatype().source(buffer, count)?, |data, cookie| {
                worker.raw.stream_send(endpoint.id, data, cookie)
            })
    })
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
    ucp_stream_send_nbx(ep, buffer, count, &ucp_request_param_t::of(datatype, flags).calling_sender(cb))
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
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        let params = Params::new(param)?;
        let mut into = params.datatype().sink(buffer, count)?;
        let capacity = packed_size(&mut into);
        let wants_all = params.has_flag(UCP_STREAM_RECV_FLAG_WAITALL as u32);
        let granule = if wants_all { capacity } else { params.datatype().element().unwrap_or(1) };
        endpoint.call(&worker, Operation::StreamReceive, params).receive(|cookie| {
            let issued = match capacity {
                0 => done(0),
                _ => worker.raw.stream_recv(endpoint.id, into, granule, cookie)?,
            };
            if let Issued::Done(outcome) = &issued
                && !length.is_null()
            {
                length.write(outcome.length);
            }
            Ok(issued)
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
    ucp_stream_recv_nbx(ep, buffer, count, length, &params)
}

/// The next piece of the stream where it lies, for `ucp_stream_data_release` to free. NULL if none has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_data_nb(ep: ucp_ep_h, length: *mut usize) -> ucs_status_ptr_t {
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        non_null(length, "length")?;
        let Some(block) = worker.raw.stream_take(endpoint.id)? else { return Ok(ptr::null_mut()) };
        length.write(block.len());
        let mut item = Item::Bytes(block, 0..*length);
        let data = worker.lent.pointer_to(&mut item);
        worker.lent.keep(data, item);
        Ok(data)
    })
}

/// Frees a piece that `ucp_stream_recv_data_nb` returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_data_release(ep: ucp_ep_h, data: *mut c_void) {
    ucp_am_data_release(worker_of(ep).cast_mut(), data);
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
        let worker = enter(worker)?;
        let mut count = 0;
        if max_eps != 0 {
            non_null(poll_eps, "poll_eps")?;
        }
        for id in std::iter::from_fn(|| worker.raw.stream_ready()).take(max_eps) {
            let ep = worker.endpoint(id);
            let entry =
                ucp_stream_poll_ep_t { ep, user_data: (*ep).user_data.get(), flags: 0, reserved: [0; 16] };
            poll_eps.offset(count).write(entry);
            count += 1;
        }
        Ok(count)
    })
}
