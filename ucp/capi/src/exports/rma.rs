//! Put, get, and the calls that order and complete them.

use std::ffi::{c_uint, c_void};

use rucx_ucp::raw::{BlockTransfer, Data, Direction, RemoteAddress, Span, Started, UserData};
use rucx_ucs::{Result, Status};

use crate::abi::*;
use crate::boundary::{Fields, Object, guard, invalid, non_null, slice, status};
use crate::completion::call::{Call, first_step, run};
use crate::completion::progress::blocking;
use crate::completion::requests::{DETACHED, detached, done};
use crate::handles::datatype::BYTES;
use crate::handles::endpoint::Endpoint;
use crate::handles::memory::RemoteKey;
use crate::handles::request::Operation;
use crate::handles::worker::{Alone, Worker};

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
    // SAFETY: the caller's contract.
    unsafe {
        let is_done = first_step::<Alone>(
            ep,
            Operation::Put,
            (buffer, count),
            param,
            #[inline(always)]
            |raw, ep, data, _| {
                RemoteKey::optional(rkey).is_some_and(
                    #[inline(always)]
                    |key| raw.try_put(ep, data, RemoteAddress(remote_addr), &key.raw),
                )
            },
        );
        if is_done { std::ptr::null_mut() } else { put_any(ep, buffer, count, remote_addr, rkey, param) }
    }
}

#[inline(never)]
unsafe extern "C" fn put_any(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let (call, key) = unsafe { (Call::on_endpoint(ep, Operation::Put, param), RemoteKey::optional(rkey)) };
    run(
        call,
        #[inline(always)]
        move |call, worker| {
            if call.params.datatype().is(UCP_DATATYPE_SGL) {
                call.params.refuse_forced()?;
                // SAFETY: with this datatype the buffer is a list, whose parts are readable until the request completes.
                return call.start(|user_data| unsafe { put_parts(call, buffer.cast(), count, user_data) });
            }
            let to = RemoteAddress(remote_addr);
            // SAFETY: the buffer is readable until the request completes.
            unsafe {
                call.send(
                    call.params.source(buffer, count)?,
                    #[inline(always)]
                    |data, user_data| match key {
                        Some(key) => {
                            worker.raw.put(call.endpoint(), data, to, &key.raw, move || user_data.get())
                        }
                        None => without_key(count),
                    },
                )
            }
        },
    )
}

/// MPIs pass no key for a window of no bytes.
#[cold]
fn without_key(count: usize) -> Result<Started> {
    if count == 0 { Ok(done(0)) } else { Err(invalid("the key is NULL")) }
}

/// Puts the parts as a list of blocks.
///
/// # Safety
/// Both lists must have `count` parts, which stay readable until the operation has ended.
#[inline(never)]
unsafe fn put_parts(
    call: Call,
    local: *const ucp_dt_local_sgl_t,
    count: usize,
    user_data: UserData,
) -> Result<Started> {
    let remote = match call.params.remote() {
        Some((remote, datatype, parts)) if datatype.is(UCP_DATATYPE_SGL) && parts == count => {
            remote.cast::<ucp_dt_remote_sgl_t>()
        }
        _ => return Err(invalid("a local list needs a remote list with as many parts")),
    };
    // SAFETY: the same promise.
    let (local, remote) =
        unsafe { (Fields::new(local, "the local list")?, Fields::new(remote, "the remote list")?) };
    /// An array of one of the lists, if its mask names that.
    macro_rules! column {
        ($list:ident, $bit:ident, $field:ident, $what:literal) => {
            // SAFETY: each array has an entry for each part.
            given!($list, $bit, $field).map(|start| unsafe { slice(start, count, $what) }).transpose()?
        };
    }
    let buffers =
        required(column!(local, UCP_DT_LOCAL_SGL_FIELD_BUFFERS, buffers, "buffers"), count, "buffers")?;
    let lengths =
        required(column!(local, UCP_DT_LOCAL_SGL_FIELD_LENGTHS, lengths, "lengths"), count, "lengths")?;
    let addresses = column!(remote, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS, remote_addrs, "remote_addrs");
    let addresses = required(addresses, count, "remote_addrs")?;
    let keys = required(column!(remote, UCP_DT_REMOTE_SGL_FIELD_RKEYS, rkeys, "rkeys"), count, "rkeys")?;
    let room = column!(remote, UCP_DT_REMOTE_SGL_FIELD_LENGTHS, lengths, "the remote lengths");
    let repeats = column!(local, UCP_DT_LOCAL_SGL_FIELD_COUNTS, counts, "counts");
    let strides = column!(local, UCP_DT_LOCAL_SGL_FIELD_STRIDES, strides, "strides");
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
        let start = |piece: usize| buffers[part].wrapping_byte_add(piece * stride).cast();
        pieces.extend((0..repeats(part)).map(|piece| Span::new(start(piece), lengths[part])));
    }
    let mut rest = &pieces[..];
    let blocks = (0..count).map(|part| BlockTransfer {
        local: rest.split_off(..repeats(part)).unwrap_or_default(),
        remote: RemoteAddress(addresses[part]),
        // SAFETY: the handle is live, and was checked not to be null.
        key: unsafe { &(*keys[part].cast::<RemoteKey>()).raw },
    });
    // SAFETY: the caller's promise for the parts.
    unsafe { call.worker.reenter().raw.transfer_blocks(call.endpoint(), Direction::Put, blocks, user_data) }
}

fn required<'a, T>(column: Option<&'a [T]>, count: usize, what: &str) -> Result<&'a [T]> {
    column.or((count == 0).then_some(&[])).ok_or_else(|| invalid(format!("{what} is NULL")))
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
    // SAFETY: the caller's contract.
    unsafe {
        let is_done = first_step::<Alone>(
            ep,
            Operation::Get,
            (buffer, count),
            param,
            #[inline(always)]
            |raw, ep, into, _| {
                RemoteKey::optional(rkey).is_some_and(
                    #[inline(always)]
                    |key| raw.try_get(ep, into, RemoteAddress(remote_addr), &key.raw),
                )
            },
        );
        if is_done { std::ptr::null_mut() } else { get_any(ep, buffer, count, remote_addr, rkey, param) }
    }
}

#[inline(never)]
unsafe extern "C" fn get_any(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let (call, key) = unsafe { (Call::on_endpoint(ep, Operation::Get, param), RemoteKey::optional(rkey)) };
    run(
        call,
        #[inline(always)]
        move |call, worker| {
            let (ep, from) = (call.endpoint(), RemoteAddress(remote_addr));
            call.params
                .refuse_forced_unless(|| key.map_or(Ok(true), |key| worker.raw.is_mapped(ep, &key.raw)))?;
            // SAFETY: the buffer is writable until the request completes.
            unsafe {
                let into = call.params.sink(buffer, count)?;
                call.start(
                    #[inline(always)]
                    |user_data| match key {
                        Some(key) => worker.raw.get(ep, into, from, &key.raw, user_data),
                        None => without_key(count),
                    },
                )
            }
        },
    )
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
    // SAFETY: both calls have the same contract.
    unsafe { ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &bytes().calling_sender(cb)) }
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
    // SAFETY: both calls have the same contract.
    unsafe { ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &bytes().calling_sender(cb)) }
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
        // SAFETY: the caller's contract.
        let (endpoint, key) = unsafe { (Endpoint::of(ep)?, RemoteKey::optional(rkey)) };
        let (worker, data) =
            (endpoint.worker.enter()?, Data::Bytes(Span::new(buffer.cast_mut().cast(), length)));
        let started = match key {
            // SAFETY: the buffer is readable until a flush.
            Some(key) => unsafe {
                worker.raw.put(endpoint.id, data, RemoteAddress(remote_addr), &key.raw, || Ok(DETACHED))
            },
            None => without_key(length),
        };
        Ok(detached(&worker, endpoint, Operation::Put, started))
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
        // SAFETY: the caller's contract.
        let (endpoint, key) = unsafe { (Endpoint::of(ep)?, RemoteKey::optional(rkey)) };
        let (worker, into) = (endpoint.worker.enter()?, Data::Bytes(Span::new(buffer.cast(), length)));
        let started = match key {
            // SAFETY: the buffer is writable until a flush.
            Some(key) => unsafe {
                worker.raw.get(endpoint.id, into, RemoteAddress(remote_addr), &key.raw, DETACHED)
            },
            None => without_key(length),
        };
        Ok(detached(&worker, endpoint, Operation::Get, started))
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
    // SAFETY: both calls have the same contract.
    blocking(bytes(), |params| unsafe { ucp_put_nbx(ep, buffer, length, remote_addr, rkey, params) })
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
    // SAFETY: both calls have the same contract.
    blocking(bytes(), |params| unsafe { ucp_get_nbx(ep, buffer, length, remote_addr, rkey, params) })
}

/// On each endpoint, operations issued before this call take effect, and gets and atomics end, before those issued after
/// it start.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t {
    // SAFETY: the caller's contract.
    status(|| unsafe { Worker::of(worker) }?.enter().map(|worker| worker.raw.fence()))
}

#[inline(always)]
fn flush(call: Result<Call>, is_of_endpoint: bool) -> ucs_status_ptr_t {
    run(call, move |call, worker| {
        let (ep, is_forced) = (is_of_endpoint.then(|| call.endpoint()), call.params.is_forced());
        call.start(|user_data| match worker.raw.flush(ep, if is_forced { DETACHED } else { user_data }) {
            Ok(Started::Pending(id)) if is_forced => {
                worker.raw.disown(id);
                Err(Status::NoResource.into())
            }
            started => started,
        })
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
    // SAFETY: the caller's contract.
    flush(unsafe { Call::on_endpoint(ep, Operation::Flush, param) }, true)
}

/// `ucp_ep_flush_nbx`, with a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nb(
    ep: ucp_ep_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: both calls have the same contract.
    unsafe { ucp_ep_flush_nbx(ep, &ucp_request_param_t::of(BYTES.0, flags).calling_sender(cb)) }
}

/// `ucp_ep_flush_nbx`, progressing until it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush(ep: ucp_ep_h) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    blocking(bytes(), |params| unsafe { ucp_ep_flush_nbx(ep, params) })
}

/// Flushes all of the worker's endpoints. It also fails, once, after any operation has with no request to say so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nbx(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    flush(unsafe { Call::on_worker(worker, Operation::Flush, param) }, false)
}

/// `ucp_worker_flush_nbx`, with a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nb(
    worker: ucp_worker_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: both calls have the same contract.
    unsafe { ucp_worker_flush_nbx(worker, &ucp_request_param_t::of(BYTES.0, flags).calling_sender(cb)) }
}

/// `ucp_worker_flush_nbx`, progressing until it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush(worker: ucp_worker_h) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    blocking(bytes(), |params| unsafe { ucp_worker_flush_nbx(worker, params) })
}
