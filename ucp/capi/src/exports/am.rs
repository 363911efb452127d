//! Active messages. The older calls and the newer share one table of ids and one order.

use std::ffi::{c_uint, c_void};
use std::ptr;

use rucx_ucp::raw::{AmDelivery, AmId, AmOptions};
use rucx_ucs::{Error, Result, Status};

use crate::abi::*;
use crate::boundary::{Fields, Object, guard, invalid, slice, status};
use crate::completion::call::{Call, first_step, run};
use crate::completion::params::Params;
use crate::completion::requests::done;
use crate::handles::am_data::Item;
use crate::handles::am_handlers::Handler;
use crate::handles::datatype::{packed_size, scatter};
use crate::handles::request::Operation;
use crate::handles::worker::{Alone, Worker};

#[inline(always)]
fn am_id(id: c_uint) -> Result<AmId> {
    #[cold]
    #[inline(never)]
    fn too_high(id: c_uint) -> Error {
        invalid(format!("active message id {id} is above {}", u16::MAX))
    }
    id.try_into().map(AmId).map_err(|_| too_high(id))
}

#[inline(always)]
fn options(params: Params) -> Result<AmOptions> {
    let eager = params.has_flag(UCP_AM_SEND_FLAG_EAGER as u32);
    let delivery = match (eager, params.has_flag(UCP_AM_SEND_FLAG_RNDV as u32)) {
        (false, false) => AmDelivery::ByCost,
        (true, false) => AmDelivery::Whole,
        (false, true) => AmDelivery::Announced,
        (true, true) => return Err(invalid("an active message cannot be both eager and rendezvous")),
    };
    Ok(AmOptions { reply: params.has_flag(UCP_AM_SEND_FLAG_REPLY as u32), delivery })
}

/// Sets, replaces or removes the handler of an id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (worker, param) = unsafe { (Worker::of(worker)?.enter()?, Fields::new(param, "param")?) };
        let id = given!(param, UCP_AM_HANDLER_PARAM_FIELD_ID, id);
        let (Some(id), Some(cb)) = (id, given!(param, UCP_AM_HANDLER_PARAM_FIELD_CB, cb)) else {
            return Err(invalid("an active message handler needs an id and a cb"));
        };
        let arg = given!(param, UCP_AM_HANDLER_PARAM_FIELD_ARG, arg).unwrap_or(ptr::null_mut());
        worker.handlers.set(am_id(id)?, Handler::Newer(cb, arg));
        Ok(())
    })
}

/// Sets, replaces or removes the handler for messages of `ucp_am_send_nb`. They always come whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: ucp_worker_h,
    id: u16,
    cb: ucp_am_callback_t,
    arg: *mut c_void,
    flags: u32,
) -> ucs_status_t {
    let _ = flags;
    // SAFETY: the caller's contract.
    let worker = unsafe { Worker::of(worker) };
    status(|| worker?.enter().map(|worker| worker.handlers.set(AmId(id), Handler::Older(cb, arg))))
}

/// Sends an active message. Its data comes with it or by rendezvous, as the cost model or the flags say.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe {
        let is_done = header_length == 0
            && first_step::<Alone>(
                ep,
                Operation::AmSend,
                (buffer, count),
                param,
                #[inline(always)]
                |raw, ep, data, params| {
                    !params.has_flag(UCP_AM_SEND_FLAG_REPLY as u32 | UCP_AM_SEND_FLAG_RNDV as u32)
                        && id.try_into().is_ok_and(
                            #[inline(always)]
                            |id| raw.try_am_send(ep, AmId(id), data),
                        )
                },
            );
        if is_done { ptr::null_mut() } else { send_any(ep, id, header, header_length, buffer, count, param) }
    }
}

#[inline(never)]
unsafe extern "C" fn send_any(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let call = unsafe { Call::on_endpoint(ep, Operation::AmSend, param) };
    run(
        call,
        #[inline(always)]
        move |call, worker| {
            let (ep, id, options) = (call.endpoint(), am_id(id)?, options(call.params)?);
            // SAFETY: the header is readable during the call, and the buffer until the request completes.
            unsafe {
                let header = slice(header.cast::<u8>(), header_length, "the header")?;
                call.send(
                    call.params.source(buffer, count)?,
                    #[inline(always)]
                    move |data, user_data| {
                        worker.raw.am_send(ep, id, header, data, options, move || user_data.get())
                    },
                )
            }
        },
    )
}

/// Sends an active message with no header, which arrives whole whatever its size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nb(
    ep: ucp_ep_h,
    id: u16,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let flags = flags & UCP_AM_SEND_FLAG_REPLY as u32 | UCP_AM_SEND_FLAG_EAGER as u32;
    let params = ucp_request_param_t::of(datatype, flags).calling_sender(cb);
    // SAFETY: both calls have the same contract.
    unsafe { ucp_am_send_nbx(ep, id.into(), ptr::null(), 0, buffer, count, &params) }
}

/// Receives the data that a handler was given or told of, and uses up `data_desc`. For a rendezvous it never
/// returns NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: ucp_worker_h,
    data_desc: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| {
        // SAFETY: the caller's contract.
        let (worker, params) = unsafe { (Worker::of(worker)?.enter()?, Params::new(param)) };
        // The descriptor is used up even if the rest is refused.
        let item = worker.am_data.take(data_desc)?;
        let prepared = params.and_then(|params| {
            params.check()?;
            // SAFETY: the buffer is writable until the request completes.
            Ok((Call::new(worker.worker, Operation::AmReceive, params), unsafe {
                params.sink(buffer, count)
            }?))
        });
        match item {
            Item::Announced(body) => {
                let mut body = Some(body);
                let started = prepared.and_then(|(call, into)| {
                    call.params.refuse_forced()?;
                    // MPICH 5 cannot cope with NULL here.
                    call.with_request_always().start(|user_data| {
                        let body = body.take().ok_or(Status::NoElem)?;
                        // SAFETY: as above.
                        unsafe { worker.raw.am_fetch(body, into, user_data) }
                    })
                });
                if let Some(body) = body {
                    worker.raw.am_decline(body, Some(Status::Canceled));
                }
                started
            }
            Item::Bytes(data, part) => {
                let started = prepared.and_then(|(call, mut into)| {
                    call.start(|_| {
                        if part.len() > packed_size(&mut into) {
                            return Err(Status::MessageTruncated.into());
                        }
                        // SAFETY: as above, and the bytes fit.
                        unsafe { scatter(&data[part.clone()], into) }.map(|()| done(part.len()))
                    })
                });
                worker.am_data.retire(data_desc, data);
                started
            }
        }
    })
}

/// Gives back data that a handler kept. For a rendezvous descriptor, the send completes without its data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void) {
    guard(|| {
        // SAFETY: the caller's contract.
        let Some(worker) = unsafe { Worker::of(worker) }?.enter_if_ours() else { return Ok(()) };
        match worker.am_data.take(data)? {
            Item::Bytes(bytes, _) => worker.am_data.retire(data, bytes),
            Item::Announced(body) => worker.raw.am_decline(body, None),
        }
        Ok(())
    })
}
