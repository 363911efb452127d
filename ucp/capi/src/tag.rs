//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::ptr;

use rucx_ucp::raw::{MessageId, SendMode, Span, Tag, TagMask};

use crate::abi::*;
use crate::boundary::{guard, shortcut};
use crate::convert::{invalid, non_null};
use crate::endpoint::{Endpoint, enter_endpoint};
use crate::operation::{Call, Operation, Params};
use crate::worker::{Entered, enter};

/// What a probe returns for a message that it found and left. No claimed message has these bits.
const UNCLAIMED: ucp_tag_message_h = ptr::without_provenance_mut(1);

#[inline(always)]
unsafe fn send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let sent = shortcut(
        #[inline(always)]
        || {
            let endpoint = ep.as_ref()?;
            try_send(&(*endpoint.worker).enter_freely()?, endpoint, buffer, count, tag, param)
        },
    );
    sent.unwrap_or_else(|| send_in_burst(ep, buffer, count, tag, param))
}

#[inline(never)]
unsafe fn send_in_burst(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let gathered = shortcut(
        #[inline(always)]
        || {
            let (params, data) = Params::plain(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32, buffer, count)?;
            let endpoint = ep.as_ref()?;
            let worker = (*endpoint.worker).enter_if_ours()?;
            endpoint.call(&worker, Operation::TagSend, params).try_start(
                #[inline(always)]
                |cookie| worker.raw.try_gather_tagged(endpoint.id, Tag(tag), data, cookie),
            )
        },
    );
    gathered.unwrap_or_else(|| send_any(ep, buffer, count, tag, param))
}

#[inline(always)]
unsafe fn try_send(
    worker: &Entered,
    endpoint: &Endpoint,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> Option<ucs_status_ptr_t> {
    let (params, data) = Params::plain(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32, buffer, count)?;
    let call = endpoint.call(worker, Operation::TagSend, params);
    worker.raw.try_tag_send(endpoint.id, Tag(tag), data).then(|| call.sent())
}

#[inline(never)]
unsafe fn send_any(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(
        #[inline(always)]
        || {
            let (endpoint, worker) = enter_endpoint(ep)?;
            if worker.shared.takes_turns()
                && let Some(sent) = try_send(&worker, endpoint, buffer, count, tag, param)
            {
                return Ok(sent);
            }
            let params = Params::new(param)?;
            let mode =
                if params.has(UCP_OP_ATTR_FLAG_FAST_CMPL) { SendMode::Buffered } else { SendMode::Standard };
            endpoint
                .call(&worker, Operation::TagSend, params)
                .send(params.datatype().source(buffer, count)?, |data, cookie| {
                    worker.raw.tag_send(endpoint.id, Tag(tag), data, mode, cookie)
                })
        },
    )
}

/// Whether `mask` has the shape of `MPI_ANY_SOURCE`. MPICH 5 ties such a receive to its shared-memory twin only
/// after the call, and waits for ever if the callback has run by then.
#[inline(always)]
fn leaves_a_field_open(mask: ucp_tag_t) -> bool {
    (u8::BITS..ucp_tag_t::BITS).contains(&mask.count_zeros())
}

#[inline(always)]
unsafe fn receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    (tag, mask): (ucp_tag_t, ucp_tag_t),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let posted = shortcut(
        #[inline(always)]
        || try_post(&worker.as_ref()?.enter_freely()?, buffer, count, (tag, mask), param),
    );
    posted.unwrap_or_else(|| receive_any(worker, buffer, count, (tag, mask), param))
}

#[inline(always)]
unsafe fn try_post(
    worker: &Entered,
    buffer: *mut c_void,
    count: usize,
    (tag, mask): (ucp_tag_t, ucp_tag_t),
    param: *const ucp_request_param_t,
) -> Option<ucs_status_ptr_t> {
    let (params, into) = Params::plain(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32, buffer, count)?;
    if worker.raw.is_behind() {
        return try_receive(worker, params, into, (tag, mask));
    }
    Call { worker, endpoint: None, operation: Operation::TagReceive, params }.try_start(
        #[inline(always)]
        |cookie| worker.raw.try_post_receive(Tag(tag), TagMask(mask), into, cookie),
    )
}

#[inline(never)]
unsafe fn try_receive(
    worker: &Entered,
    params: Params,
    into: Span,
    (tag, mask): (ucp_tag_t, ucp_tag_t),
) -> Option<ucs_status_ptr_t> {
    let params = params.calling_back_inside(!leaves_a_field_open(mask));
    Call { worker, endpoint: None, operation: Operation::TagReceive, params }.try_at_once(
        #[inline(always)]
        || worker.raw.try_receive(Tag(tag), TagMask(mask), into, 1),
    )
}

#[inline(never)]
unsafe fn receive_any(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    (tag, mask): (ucp_tag_t, ucp_tag_t),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(
        #[inline(always)]
        || {
            let worker = enter(worker)?;
            if worker.shared.takes_turns()
                && let Some(posted) = try_post(&worker, buffer, count, (tag, mask), param)
            {
                return Ok(posted);
            }
            let params = Params::new(param)?.calling_back_inside(!leaves_a_field_open(mask));
            Call { worker: &worker, endpoint: None, operation: Operation::TagReceive, params }.receive(
                |cookie| {
                    worker.raw.tag_recv(
                        Tag(tag),
                        TagMask(mask),
                        params.datatype().sink(buffer, count)?,
                        cookie,
                    )
                },
            )
        },
    )
}

#[inline(always)]
unsafe fn older_receive(datatype: ucp_datatype_t, cb: ucp_tag_recv_callback_t) -> ucp_request_param_t {
    ucp_request_param_t::of(datatype, 0)
        .calling(cb.map(|cb| cb as *const ()))
        .with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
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
    send(ep, buffer, count, tag, param)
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
    send(ep, buffer, count, tag, &ucp_request_param_t::of(datatype, 0).calling_sender(cb))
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
    ucs_status_t::of_pointer(send(
        ep,
        buffer,
        count,
        tag,
        &ucp_request_param_t::of(datatype, 0).in_request(req).with(UCP_OP_ATTR_FLAG_FAST_CMPL),
    ))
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
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        let params = Params::new(param)?.with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        params.refuse_forced()?;
        let data = params.datatype().source(buffer, count)?;
        endpoint
            .call(&worker, Operation::TagSend, params)
            .start(|cookie| worker.raw.tag_send(endpoint.id, Tag(tag), data, SendMode::Synchronous, cookie))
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
    ucp_tag_send_sync_nbx(ep, buffer, count, tag, &ucp_request_param_t::of(datatype, 0).calling_sender(cb))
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
    receive(worker, buffer, count, (tag, tag_mask), param)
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
    receive(worker, buffer, count, (tag, tag_mask), &older_receive(datatype, cb))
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
    match ucs_status_t::of_pointer(receive(worker, buffer, count, (tag, tag_mask), &params)) {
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
        let Some(found) = enter(worker)?.raw.tag_probe(Tag(tag), TagMask(tag_mask), remove != 0) else {
            return Ok(ptr::null_mut());
        };
        if !info.is_null() {
            info.write(ucp_tag_recv_info_t { sender_tag: found.tag.0, length: found.length });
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
    guard(|| {
        let worker = enter(worker)?;
        let params = Params::new(param)?.calling_back_inside(true);
        non_null(message, "the message")?;
        if message == UNCLAIMED {
            return Err(invalid("the message comes from a probe that did not remove it"));
        }
        let message = MessageId::from_bits(message.addr() as u64);
        Call { worker: &worker, endpoint: None, operation: Operation::TagReceive, params }.start(|cookie| {
            worker.raw.tag_recv_claimed(message, params.datatype().sink(buffer, count)?, cookie)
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
    ucp_tag_msg_recv_nbx(worker, buffer, count, message, &older_receive(datatype, cb))
}
