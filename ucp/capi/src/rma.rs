//! Put, get, and the calls that order and complete them.

use std::ffi::{c_uint, c_void};

use rucx_ucp::raw::{BlockTransfer, Cookie, Direction, EndpointId, Issued, RemoteAddress, Span};
use rucx_ucs::{Result, Status};

use crate::abi::*;
use crate::boundary::{guard, shortcut, status};
use crate::convert::{handle, invalid, non_null, slice};
use crate::datatype::{BYTES, Datatype};
use crate::endpoint::{Endpoint, enter_endpoint, worker_of};
use crate::operation::{Call, DETACHED, Operation, Params, blocking, done};
use crate::worker::{Entered, enter};

fn bytes() -> ucp_request_param_t {
    ucp_request_param_t::of(BYTES.0, 0)
}

/// Writes to a peer's memory. It is complete once `buffer` may be reused; a flush says that it has landed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let copied = shortcut(
        #[inline(always)]
        || {
            let (params, data) = Params::plain(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32, buffer, count)?;
            let (endpoint, key) = (ep.as_ref()?, rkey.as_ref()?);
            let worker = (*endpoint.worker).enter_if_ours()?;
            let call = endpoint.call(&worker, Operation::Put, params);
            worker.raw.try_put(endpoint.id, data, RemoteAddress(remote_addr), &key.raw).then(|| call.sent())
        },
    );
    copied.unwrap_or_else(|| put_any(ep, buffer, count, remote_addr, rkey, param))
}

#[inline(never)]
unsafe fn put_any(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        let params = Params::new(param)?;
        let call = endpoint.call(&worker, Operation::Put, params);
        if params.datatype().is(UCP_DATATYPE_SGL) {
            params.refuse_forced()?;
            return call
                .start(|cookie| put_parts(&worker, endpoint.id, buffer.cast(), count, params, cookie));
        }
        call.send(params.datatype().source(buffer, count)?, |data, cookie| match rkey.as_ref() {
            Some(key) => worker.raw.put(endpoint.id, data, RemoteAddress(remote_addr), &key.raw, cookie),
            None => without_key(count),
        })
    })
}

/// MPIs pass no key for a window of no bytes.
#[cold]
fn without_key(count: usize) -> Result<Issued> {
    if count == 0 { Ok(done(0)) } else { Err(invalid("the key is NULL")) }
}

/// Puts the parts as a list of blocks.
#[inline(never)]
unsafe fn put_parts(
    worker: &Entered,
    to: EndpointId,
    local: *const ucp_dt_local_sgl_t,
    count: usize,
    params: Params,
    cookie: Cookie,
) -> Result<Issued> {
    let is_matched = params.has(UCP_OP_ATTR_FIELD_REMOTE)
        && params.has(UCP_OP_ATTR_FIELD_REMOTE_DATATYPE)
        && params.has(UCP_OP_ATTR_FIELD_REMOTE_COUNT)
        && Datatype((*params.fields).remote_datatype).is(UCP_DATATYPE_SGL)
        && (*params.fields).remote_count == count;
    if !is_matched {
        return Err(invalid("a local list needs a remote list with as many parts"));
    }
    let remote = (*params.fields).remote.cast::<ucp_dt_remote_sgl_t>();
    non_null(local, "the local list")?;
    non_null(remote, "the remote list")?;
    let buffers = column(given!(local, UCP_DT_LOCAL_SGL_FIELD_BUFFERS, buffers), count, "buffers")?;
    let lengths = column(given!(local, UCP_DT_LOCAL_SGL_FIELD_LENGTHS, lengths), count, "lengths")?;
    let addresses =
        column(given!(remote, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS, remote_addrs), count, "remote_addrs")?;
    let keys = column(given!(remote, UCP_DT_REMOTE_SGL_FIELD_RKEYS, rkeys), count, "rkeys")?;
    let optional = |start: Option<_>, what| start.map(|start| slice::<usize>(start, count, what)).transpose();
    let room = optional(given!(remote, UCP_DT_REMOTE_SGL_FIELD_LENGTHS, lengths), "the remote lengths")?;
    let repeats = optional(given!(local, UCP_DT_LOCAL_SGL_FIELD_COUNTS, counts), "counts")?;
    let strides = optional(given!(local, UCP_DT_LOCAL_SGL_FIELD_STRIDES, strides), "strides")?;
    let repeats = |part: usize| repeats.map_or(1, |repeats| repeats[part]);
    for part in 0..count {
        non_null(keys[part], "a key of the remote list")?;
        if room.is_some_and(|room| Some(room[part]) != lengths[part].checked_mul(repeats(part))) {
            return Err(invalid(format!(
                "part {part} has different lengths in the local and the remote list"
            )));
        }
    }

    let mut pieces = Vec::new();
    for part in 0..count {
        let stride = strides.map_or(0, |strides| strides[part]);
        pieces.try_reserve(repeats(part))?;
        pieces.extend(
            (0..repeats(part))
                .map(|piece| Span::new(buffers[part].byte_add(piece * stride).cast(), lengths[part])),
        );
    }
    let mut rest = &pieces[..];
    let blocks = (0..count).map(|part| BlockTransfer {
        local: rest.split_off(..repeats(part)).unwrap_or_default(),
        remote: RemoteAddress(addresses[part]),
        key: &(*keys[part]).raw,
    });
    worker.raw.transfer_blocks(to, Direction::Put, blocks, cookie)
}

unsafe fn column<'a, T>(start: Option<*const T>, count: usize, what: &str) -> Result<&'a [T]> {
    slice(start.unwrap_or(std::ptr::null()), count, what)
}

/// Reads a peer's memory. It is complete once the data is in `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        let params = Params::new(param)?;
        params.refuse_forced_unless(|| {
            rkey.as_ref().map_or(Ok(true), |key| worker.raw.is_mapped(endpoint.id, &key.raw))
        })?;
        let into = params.datatype().sink(buffer, count)?;
        endpoint.call(&worker, Operation::Get, params).start(|cookie| match rkey.as_ref() {
            Some(key) => worker.raw.get(endpoint.id, into, RemoteAddress(remote_addr), &key.raw, cookie),
            None => without_key(count),
        })
    })
}

/// `ucp_put_nbx` of bytes, with a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &bytes().calling_sender(cb))
}

/// `ucp_get_nbx` of bytes, with a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &bytes().calling_sender(cb))
}

/// A put with no request. After `UCS_INPROGRESS`, `buffer` is in use until a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbi(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        let data = BYTES.source(buffer, length)?;
        let issued = match rkey.as_ref() {
            Some(key) => worker.raw.put(endpoint.id, data, RemoteAddress(remote_addr), &key.raw, DETACHED),
            None => without_key(length),
        };
        Ok(worker.detached(endpoint, Operation::Put, issued))
    })
}

/// A get with no request. After `UCS_INPROGRESS`, the data is there after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbi(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        let into = BYTES.sink(buffer, length)?;
        let issued = match rkey.as_ref() {
            Some(key) => worker.raw.get(endpoint.id, into, RemoteAddress(remote_addr), &key.raw, DETACHED),
            None => without_key(length),
        };
        Ok(worker.detached(endpoint, Operation::Get, issued))
    })
}

/// A put, progressing until `buffer` may be reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    blocking(worker_of(ep), bytes(), |params| ucp_put_nbx(ep, buffer, length, remote_addr, rkey, params))
}

/// A get, progressing until the data is in `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    blocking(worker_of(ep), bytes(), |params| ucp_get_nbx(ep, buffer, length, remote_addr, rkey, params))
}

/// On each endpoint, operations issued before this call take effect, and gets and atomics end, before those issued after
/// it start.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t {
    status(|| enter(worker).map(|worker| worker.raw.fence()))
}

#[inline(always)]
unsafe fn flush(
    worker: &Entered,
    endpoint: Option<&Endpoint>,
    param: *const ucp_request_param_t,
) -> Result<ucs_status_ptr_t> {
    let params = Params::new(param)?;
    let is_forced = params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    Call { worker, endpoint, operation: Operation::Flush, params }.start(|cookie| {
        match worker
            .raw
            .flush(endpoint.map(|endpoint| endpoint.id), if is_forced { DETACHED } else { cookie })
        {
            Ok(Issued::Pending(id)) if is_forced => {
                worker.raw.disown(id);
                Err(Status::NoResource.into())
            }
            issued => issued,
        }
    })
}

/// Completes once the endpoint's earlier puts, gets and atomics have taken effect, and its earlier messages have
/// completed, received or not. It does not wait for a synchronous send to be matched, nor for a send that the peer has no room for; if
/// such a send's request has been freed, its data is copied, so that its buffer is free.
/// On a client's endpoint it waits for the server's answer. It fails if an operation
/// of this endpoint has failed with no request to say so, or if the peer has been lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| {
        let endpoint = handle(ep, "the endpoint")?;
        flush(&enter(endpoint.worker)?, Some(endpoint), param)
    })
}

/// `ucp_ep_flush_nbx`, with a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nb(
    ep: ucp_ep_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_ep_flush_nbx(ep, &ucp_request_param_t::of(BYTES.0, flags).calling_sender(cb))
}

/// `ucp_ep_flush_nbx`, progressing until it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush(ep: ucp_ep_h) -> ucs_status_t {
    blocking(worker_of(ep), bytes(), |params| ucp_ep_flush_nbx(ep, params))
}

/// Flushes all of the worker's endpoints. It also fails, once, after any operation has with no request to say so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nbx(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| flush(&enter(worker)?, None, param))
}

/// `ucp_worker_flush_nbx`, with a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nb(
    worker: ucp_worker_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_worker_flush_nbx(worker, &ucp_request_param_t::of(BYTES.0, flags).calling_sender(cb))
}

/// `ucp_worker_flush_nbx`, progressing until it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush(worker: ucp_worker_h) -> ucs_status_t {
    blocking(worker, bytes(), |params| ucp_worker_flush_nbx(worker, params))
}
