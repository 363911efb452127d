//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::ptr;

use rucx_ucp::raw::{Data, MessageId, SendMode, Span, Tag, TagMask};
use rucx_ucs::rare::seldom;

use crate::abi::*;
use crate::boundary::{Object, Out, end_process, guard, invalid, non_null};
use crate::completion::call::{Call, first_step, run};
use crate::completion::params::Params;
use crate::handles::request::{Operation, Request};
use crate::handles::worker::{Alone, InTurn, Threads, Worker};

/// What a probe returns for a message that it found and left. No claimed message has these bits.
const UNCLAIMED: ucp_tag_message_h = ptr::without_provenance_mut(1);

/// With one of these, a receive has more to it than its buffer.
const NOT_ONLY_POSTED: u32 = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32 | UCP_OP_ATTR_FIELD_MEMH as u32;

/// Whether `mask` has the shape of `MPI_ANY_SOURCE`. MPICH 5 ties such a receive to its shared-memory twin only
/// after the call, and waits for ever if the callback has run by then.
#[inline(always)]
fn leaves_a_field_open(mask: ucp_tag_t) -> bool {
    mask != ucp_tag_t::MAX && (u8::BITS..ucp_tag_t::BITS).contains(&mask.count_zeros())
}

#[inline(always)]
fn older_receive(datatype: ucp_datatype_t, cb: ucp_tag_recv_callback_t) -> ucp_request_param_t {
    ucp_request_param_t::of(datatype, 0)
        .calling(cb.map(|cb| cb as *const ()))
        .with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
}

/// Those of a send. They wait in memory for its later steps, so that the first need save no registers for them.
struct Arguments {
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
}

/// Inlined into the older calls too, whose parameters then cost nothing.
#[inline(always)]
unsafe fn send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let arguments = Arguments { ep, buffer, count, tag, param };
    // SAFETY: the caller's contract.
    unsafe { send_as::<Alone>(&arguments, send_in_turn) }
}

#[inline(always)]
unsafe fn send_as<T: Threads>(
    arguments @ &Arguments { ep, buffer, count, tag, param }: &Arguments,
    otherwise: unsafe extern "C" fn(&Arguments) -> ucs_status_ptr_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe {
        match first_step::<T>(
            ep,
            Operation::TagSend,
            (buffer, count),
            param,
            #[inline(always)]
            |raw, ep, data, _| raw.try_tag_send(ep, Tag(tag), data),
        ) {
            true => ptr::null_mut(),
            false => {
                seldom();
                otherwise(arguments)
            }
        }
    }
}

#[inline(never)]
unsafe extern "C" fn send_in_turn(arguments: &Arguments) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe { send_as::<InTurn>(arguments, send_any) }
}

#[inline(never)]
unsafe extern "C" fn send_any(&Arguments { ep, buffer, count, tag, param }: &Arguments) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let call = unsafe { Call::on_endpoint(ep, Operation::TagSend, param) };
    run(
        call,
        #[inline(always)]
        move |call, worker| {
            let mode = if call.params.has(UCP_OP_ATTR_FLAG_FAST_CMPL) {
                SendMode::Buffered
            } else {
                SendMode::Standard
            };
            let ep = call.endpoint();
            // SAFETY: the buffer is readable until the request completes.
            unsafe {
                call.send(
                    call.params.source(buffer, count)?,
                    #[inline(always)]
                    move |data, user_data| {
                        worker.raw.tag_send(ep, Tag(tag), data, mode, move || user_data.get())
                    },
                )
            }
        },
    )
}

type Receive = unsafe extern "C" fn(
    ucp_worker_h,
    *mut c_void,
    usize,
    ucp_tag_t,
    ucp_tag_t,
    *const ucp_request_param_t,
) -> ucs_status_ptr_t;

#[inline(always)]
unsafe fn receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    wanted: (ucp_tag_t, ucp_tag_t),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe { receive_as::<Alone>(worker, buffer, count, wanted, param, receive_in_turn) }
}

#[inline(never)]
unsafe extern "C" fn receive_in_turn(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe { receive_as::<InTurn>(worker, buffer, count, (tag, mask), param, receive_any) }
}

#[inline(always)]
unsafe fn receive_as<T: Threads>(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    (tag, mask): (ucp_tag_t, ucp_tag_t),
    param: *const ucp_request_param_t,
    otherwise: Receive,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe {
        if let (Some(worker), Some(params)) = (Worker::optional(worker), Params::optional(param))
            && let Some(into) =
                params.plain(buffer, count, NOT_ONLY_POSTED, |_| !params.has_any(NOT_ONLY_POSTED))
            && let Some(returned) = Call::new(worker, Operation::TagReceive, params).try_post::<T>(
                #[inline(always)]
                |raw, user_data| raw.try_post(Tag(tag), TagMask(mask), into, user_data),
                #[inline(always)]
                |request| receive_unposted(request, into, tag, mask, param),
            )
        {
            return returned;
        }
        otherwise(worker, buffer, count, tag, mask, param)
    }
}

/// Goes on with a receive that its first step has not posted, mostly since a message is waiting.
#[inline(never)]
#[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
unsafe extern "C" fn receive_unposted(
    request: Request,
    into: Span,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let worker = Worker::of_request(request);
    // SAFETY: the first step has seen the parameters, and the buffer is writable until the request completes.
    unsafe {
        let (Some(params), entered) = (Params::optional(param), worker.reenter()) else {
            end_process("internal error: a receive's first step was taken without cause")
        };
        let call =
            Call::new(worker, Operation::TagReceive, params).calling_back_inside(!leaves_a_field_open(mask));
        call.finish(
            request,
            entered.raw.tag_recv(Tag(tag), TagMask(mask), Data::Bytes(into), request.user_data()),
        )
    }
}

#[inline(never)]
unsafe extern "C" fn receive_any(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let call = unsafe { Call::on_worker(worker, Operation::TagReceive, param) };
    run(
        call,
        #[inline(always)]
        move |call, worker| {
            call.calling_back_inside(!leaves_a_field_open(mask)).receive(
                #[inline(always)]
                |user_data| {
                    // SAFETY: the buffer is writable until the request completes.
                    unsafe {
                        worker.raw.tag_recv(
                            Tag(tag),
                            TagMask(mask),
                            call.params.sink(buffer, count)?,
                            user_data,
                        )
                    }
                },
            )
        },
    )
}

/// Sends a tagged message. It is complete once `buffer` may be reused. With `UCP_OP_ATTR_FLAG_FAST_CMPL`, one below
/// `UCX_RNDV_SEND_NBR_THRESH` does not wait for its receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe { send(ep, buffer, count, tag, param) }
}

/// `ucp_tag_send_nbx`, with a datatype and a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe { send(ep, buffer, count, tag, &ucp_request_param_t::of(datatype, 0).calling_sender(cb)) }
}

/// `ucp_tag_send_nbx`, in the caller's own request and with `UCP_OP_ATTR_FLAG_FAST_CMPL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbr(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    unsafe {
        ucs_status_t::of_pointer(send(
            ep,
            buffer,
            count,
            tag,
            &ucp_request_param_t::of(datatype, 0).in_request(req).with(UCP_OP_ATTR_FLAG_FAST_CMPL),
        ))
    }
}

/// Sends a tagged message that is complete only once a receive has matched it. Never returns NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let call = unsafe { Call::on_endpoint(ep, Operation::TagSend, param) };
    run(call, move |call, worker| {
        call.params.refuse_forced()?;
        // SAFETY: the buffer is readable until the request completes.
        unsafe {
            let data = call.params.source(buffer, count)?;
            call.with_request_always().start(|user_data| {
                worker.raw.tag_send(call.endpoint(), Tag(tag), data, SendMode::Synchronous, || Ok(user_data))
            })
        }
    })
}

/// `ucp_tag_send_sync_nbx`, with a datatype and a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: both calls have the same contract.
    unsafe {
        ucp_tag_send_sync_nbx(
            ep,
            buffer,
            count,
            tag,
            &ucp_request_param_t::of(datatype, 0).calling_sender(cb),
        )
    }
}

/// Receives the first message, from any peer, whose tag equals `tag` in the bits of `tag_mask`. With
/// `UCP_OP_ATTR_FLAG_NO_IMM_CMPL` the callback may run inside this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe { receive(worker, buffer, count, (tag, tag_mask), param) }
}

/// `ucp_tag_recv_nbx`, with a datatype and a callback. Never returns NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe { receive(worker, buffer, count, (tag, tag_mask), &older_receive(datatype, cb)) }
}

/// Posts a receive in the caller's own request. `UCS_OK` says only that; test the request for its end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    let params = older_receive(datatype, None).in_request(req);
    // SAFETY: the caller's contract.
    match ucs_status_t::of_pointer(unsafe { receive(worker, buffer, count, (tag, tag_mask), &params) }) {
        ucs_status_t::IN_PROGRESS => ucs_status_t::OK,
        failure => failure,
    }
}

/// Looks for a message that has arrived. With `remove`, only `ucp_tag_msg_recv_nbx` can receive it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_probe_nb(
    worker: ucp_worker_h,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    guard(|| {
        // SAFETY: the caller's contract.
        let (worker, info) = unsafe { (Worker::of(worker)?, Out::optional(info)) };
        let Some(found) = worker.enter()?.raw.tag_probe(Tag(tag), TagMask(tag_mask), remove != 0) else {
            return Ok(ptr::null_mut());
        };
        if let Some(info) = info {
            info.set(ucp_tag_recv_info_t { sender_tag: found.tag.0, length: found.length });
        }
        Ok(found.message.map_or(UNCLAIMED, |message| ptr::without_provenance_mut(message.to_bits() as usize)))
    })
}

/// Receives a message that a probe has removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let call = unsafe { Call::on_worker(worker, Operation::TagReceive, param) };
    run(call, move |call, worker| {
        non_null(message, "the message")?;
        if message == UNCLAIMED {
            return Err(invalid("the message comes from a probe that did not remove it"));
        }
        let message = MessageId::from_bits(message.addr() as u64);
        call.calling_back_inside(true).start(|user_data| {
            // SAFETY: the buffer is writable until the request completes.
            unsafe { worker.raw.tag_recv_claimed(message, call.params.sink(buffer, count)?, user_data) }
        })
    })
}

/// `ucp_tag_msg_recv_nbx`, with a datatype and a callback. Never returns NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    message: ucp_tag_message_h,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: both calls have the same contract.
    unsafe { ucp_tag_msg_recv_nbx(worker, buffer, count, message, &older_receive(datatype, cb)) }
}
