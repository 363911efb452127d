//! Giving active messages to their handlers.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::{mem, ptr};

use rucx_ucp::raw::{ActiveMessage, AmBody, AmId, HeapBuf, SHORT_MESSAGE, ShortMessage};
use rucx_ucs::Status;

use crate::abi::*;
use crate::boundary::{Object, report};
use crate::handles::am_data::Item;
use crate::handles::am_handlers::Handler;
use crate::handles::endpoint::Endpoint;
use crate::handles::worker::{Entered, Worker};

#[inline(never)]
pub fn deliver(worker: &Entered, message: ActiveMessage) {
    let ActiveMessage { id, reply_to, header, body } = message;
    let (length, item) = match body {
        AmBody::Arrived(data) => (data.len(), aligned(data, worker.am_alignment)),
        AmBody::Announced(body) => (body.len(), Item::Announced(body)),
    };
    let reply_ep = reply_to.map_or(ptr::null_mut(), |id| Endpoint::find_or_add(worker, id).handle());
    run_handler(worker, id, reply_ep, &header, item, length);
}

/// Delivers the short messages that are the next events, all in one buffer until a handler keeps that. True if no
/// event was behind the last.
#[inline(never)]
pub fn deliver_short(worker: &'static Worker) -> bool {
    #[repr(align(16))]
    struct Header([u8; SHORT_MESSAGE]);
    let (worker, mut header, spare) = (&worker.reenter(), Header([0; SHORT_MESSAGE]), &worker.handlers.spare);
    while worker.am_alignment <= align_of::<Header>()
        && let Some(mut buffer) = spare.take().or_else(|| HeapBuf::new(SHORT_MESSAGE).ok())
    {
        let message = buffer.first_chunk_mut().and_then(
            #[inline(always)]
            |data| worker.raw.next_short_message(&mut header.0, data),
        );
        let Some(ShortMessage { id, header_len, data_len, is_last, .. }) = message else {
            spare.set(Some(buffer));
            break;
        };
        let (header, item) = (&header.0[..header_len], Item::Bytes(buffer, 0..data_len));
        spare.set(run_handler(worker, id, ptr::null_mut(), header, item, data_len));
        if is_last {
            return true;
        }
    }
    false
}

/// Gives back the data's buffer if the handler has no more use for it.
#[inline(always)]
fn run_handler(
    worker: &Entered,
    id: AmId,
    reply_ep: ucp_ep_h,
    header: &[u8],
    mut item: Item,
    length: usize,
) -> Option<HeapBuf> {
    let is_whole = matches!(item, Item::Bytes(..));
    let kind = if is_whole { UCP_AM_RECV_ATTR_FLAG_DATA } else { UCP_AM_RECV_ATTR_FLAG_RNDV };
    let data = worker.am_data.pointer_to(&mut item);
    worker.am_data.during(
        data,
        item,
        #[inline(always)]
        || match worker.handlers.get(id) {
            Handler::Newer(Some(handler), arg) => {
                let reply = if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP as u64 };
                let param = ucp_am_recv_param_t { recv_attr: kind as u64 | reply, reply_ep };
                // SAFETY: the program gave this handler for this id, and the message outlasts the call.
                unsafe { handler(arg, header.as_ptr().cast(), header.len(), data, length, &param) }
            }
            Handler::Older(Some(handler), arg) if is_whole => {
                // SAFETY: as above.
                unsafe { handler(arg, data, length, reply_ep, UCP_CB_PARAM_FLAG_DATA as c_uint) }
            }
            unfit => drop_message(unfit, id),
        },
        #[inline(always)]
        |verdict, unused| match unused {
            Some(Item::Bytes(buffer, _)) if verdict != ucs_status_t::IN_PROGRESS => Some(mem::take(buffer)),
            _ => {
                keep_or_decline(worker, data, unused, verdict);
                None
            }
        },
    )
}

#[cold]
#[inline(never)]
fn drop_message(unfit: Handler, AmId(id): AmId) -> ucs_status_t {
    if let Handler::Older(Some(_), _) = unfit {
        return report(Status::Unsupported.because(format!(
            "dropped a rendezvous active message: id {id} needs a handler from ucp_worker_set_am_recv_handler"
        )));
    }
    rucx_ucs::warn!("dropped an active message: id {id} has no handler");
    Status::InvalidParam.into()
}

#[inline(never)]
fn keep_or_decline(worker: &Entered, data: *mut c_void, unused: &mut Option<Item>, verdict: ucs_status_t) {
    match unused.take() {
        Some(item) if verdict == ucs_status_t::IN_PROGRESS => worker.am_data.keep(data, item),
        Some(Item::Announced(body)) => worker.raw.am_decline(body, verdict.failure()),
        _ => {}
    }
}

/// Short of memory for an aligned copy, the message is delivered where it lies rather than lost.
fn aligned(data: HeapBuf, alignment: usize) -> Item {
    let length = data.len();
    if length != 0 && data.as_ptr().addr() & (alignment - 1) != 0 {
        match HeapBuf::new(length + alignment) {
            Ok(mut roomy) => {
                let start = roomy.as_ptr().addr().wrapping_neg() & (alignment - 1);
                roomy[start..start + length].copy_from_slice(&data);
                return Item::Bytes(roomy, start..start + length);
            }
            Err(error) => _ = report(error.context("cannot align an active message")),
        }
    }
    Item::Bytes(data, 0..length)
}
