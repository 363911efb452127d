//! Atomic operations on a peer's memory.

use std::ffi::{c_uint, c_void};

use rucx_ucp::raw::{Atomic, AtomicOp, AtomicWidth, RemoteAddress, Span, gpu};
use rucx_ucs::Result;

use crate::abi::*;
use crate::boundary::{Object, guard, invalid, non_null, report};
use crate::completion::call::{Call, first_step, run};
use crate::completion::params::Params;
use crate::completion::progress::blocking;
use crate::completion::requests::{DETACHED, detached, without_waiting};
use crate::handles::datatype::Datatype;
use crate::handles::endpoint::Endpoint;
use crate::handles::memory::RemoteKey;
use crate::handles::request::Operation;
use crate::handles::worker::Alone;

// The older fetching call numbers its operations as the newest does.
const _: () = assert!(UCP_ATOMIC_FETCH_OP_FXOR as u32 == UCP_ATOMIC_OP_XOR as u32);

#[inline(always)]
fn width(size: Option<usize>) -> Result<AtomicWidth> {
    match size {
        Some(4) => Ok(AtomicWidth::Bits32),
        Some(8) => Ok(AtomicWidth::Bits64),
        _ => Err(invalid("an atomic works on one contiguous element of 4 or 8 bytes")),
    }
}

#[inline(always)]
unsafe fn read(value: *const c_void, width: AtomicWidth) -> Result<u64> {
    let (mut word, value) = ([0; 8], Span::new(value.cast_mut().cast(), width.bytes()));
    // SAFETY: the caller's value is as wide as the atomic.
    unsafe { gpu::copy(Span::of_mut(&mut word), value) }?;
    let [a, b, c, d, ..] = word;
    Ok(match width {
        AtomicWidth::Bits32 => u32::from_ne_bytes([a, b, c, d]).into(),
        AtomicWidth::Bits64 => u64::from_ne_bytes(word),
    })
}

#[inline(always)]
fn narrow(value: u64, width: AtomicWidth) -> u64 {
    match width {
        AtomicWidth::Bits32 => value & u64::from(u32::MAX),
        AtomicWidth::Bits64 => value,
    }
}

/// A compare-and-swap's `value` is what it expects to find, and `reply` brings the new value in.
#[inline(always)]
unsafe fn describe(
    opcode: c_uint,
    value: u64,
    width: AtomicWidth,
    reply: Option<*mut c_void>,
) -> Result<Atomic> {
    const ADD: c_uint = UCP_ATOMIC_OP_ADD as c_uint;
    const SWAP: c_uint = UCP_ATOMIC_OP_SWAP as c_uint;
    const CSWAP: c_uint = UCP_ATOMIC_OP_CSWAP as c_uint;
    const AND: c_uint = UCP_ATOMIC_OP_AND as c_uint;
    const OR: c_uint = UCP_ATOMIC_OP_OR as c_uint;
    const XOR: c_uint = UCP_ATOMIC_OP_XOR as c_uint;
    let (op, operand) = match (opcode, reply) {
        (ADD, _) => (AtomicOp::Add, value),
        (AND, _) => (AtomicOp::And, value),
        (OR, _) => (AtomicOp::Or, value),
        (XOR, _) => (AtomicOp::Xor, value),
        (SWAP, Some(_)) => (AtomicOp::Swap, value),
        // SAFETY: the caller's reply buffer is as wide as the atomic.
        (CSWAP, Some(reply)) => (AtomicOp::CompareSwap { expected: value }, unsafe { read(reply, width) }?),
        (SWAP | CSWAP, None) => return Err(invalid("a swap needs a reply_buffer")),
        _ => return Err(invalid(format!("{opcode} is not an atomic operation"))),
    };
    Ok(Atomic { op, width, operand })
}

/// The atomic and the place for its old value, if all is well with them.
#[inline(always)]
unsafe fn describe_plain(
    opcode: c_uint,
    value: impl Fn(AtomicWidth) -> Result<u64>,
    element: Span,
    params: Params,
) -> Option<(Atomic, Option<*mut u8>)> {
    let (width, reply) = (width(Some(element.len())).ok()?, params.reply_buffer());
    if gpu::may_be_loaded() || reply.is_some_and(|reply| reply.is_null()) {
        return None;
    }
    // SAFETY: the caller's contract.
    Some((
        unsafe { describe(opcode, value(width).ok()?, width, reply) }.ok()?,
        reply.map(|reply| reply.cast()),
    ))
}

#[inline(always)]
unsafe fn start(
    ep: ucp_ep_h,
    opcode: c_uint,
    value: impl Fn(AtomicWidth) -> Result<u64> + Copy,
    (remote_addr, rkey): (u64, ucp_rkey_h),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    unsafe {
        let is_done = first_step::<Alone>(
            ep,
            Operation::Atomic,
            (std::ptr::null(), 1),
            param,
            #[inline(always)]
            |raw, ep, element, params| {
                let (Some(key), Some((atomic, old))) =
                    (RemoteKey::optional(rkey), describe_plain(opcode, value, element, params))
                else {
                    return false;
                };
                raw.try_atomic(ep, atomic, RemoteAddress(remote_addr), &key.raw, old)
            },
        );
        if is_done { std::ptr::null_mut() } else { start_any(ep, opcode, value, (remote_addr, rkey), param) }
    }
}

#[inline(never)]
unsafe fn start_any(
    ep: ucp_ep_h,
    opcode: c_uint,
    value: impl FnOnce(AtomicWidth) -> Result<u64>,
    (remote_addr, rkey): (u64, ucp_rkey_h),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's contract.
    let call = unsafe { Call::on_endpoint(ep, Operation::Atomic, param) };
    run(
        call,
        #[inline(always)]
        move |call, worker| {
            // SAFETY: the caller's contract.
            let (params, key) = (call.params, &unsafe { RemoteKey::of(rkey) }?.raw);
            let (width, reply) = (width(params.datatype().element())?, params.reply_buffer());
            if let Some(reply) = reply {
                non_null(reply, "the place for the old value")?;
                params.refuse_forced_unless(|| worker.raw.is_mapped(call.endpoint(), key))?;
            }
            let (value, at, old) =
                (value(width)?, RemoteAddress(remote_addr), reply.map(|reply| reply.cast()));
            // SAFETY: the caller's contract.
            let atomic = unsafe { describe(opcode, value, width, reply) }?;
            call.start(
                #[inline(always)]
                |user_data| {
                    let user_data = if params.is_forced() { DETACHED } else { user_data };
                    // SAFETY: the reply buffer is writable until the request completes.
                    let started = unsafe {
                        worker.raw.atomic(call.endpoint(), atomic, at, key, old, move || Ok(user_data))
                    }?;
                    Ok(if params.is_forced() { without_waiting(worker, started) } else { started })
                },
            )
        },
    )
}

#[inline(always)]
fn fetching(size: usize, result: *mut c_void) -> ucp_request_param_t {
    let params = ucp_request_param_t::of(Datatype::contiguous(size).0, 0);
    ucp_request_param_t { reply_buffer: result, ..params }.with(UCP_OP_ATTR_FIELD_REPLY_BUFFER)
}

unsafe fn fetch_blocking<T: Into<u64> + Copy>(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op,
    value: T,
    at: (u64, ucp_rkey_h),
    result: *mut T,
) -> ucs_status_t {
    blocking(fetching(size_of::<T>(), result.cast()), |params| {
        // SAFETY: the caller's contract.
        unsafe { start(ep, opcode as c_uint, |_| Ok(value.into()), at, params) }
    })
}

unsafe fn swap_if_equal<T: Into<u64> + Copy>(
    ep: ucp_ep_h,
    compare: T,
    swap: T,
    at: (u64, ucp_rkey_h),
    result: *mut T,
) -> ucs_status_t {
    let (place, swap) = (
        Span::new(result.cast(), size_of::<T>()),
        Span::new((&raw const swap).cast_mut().cast(), size_of::<T>()),
    );
    // SAFETY: `result` is null or has room for a `T`, and the rest is the caller's contract.
    unsafe {
        if !result.is_null()
            && let Err(error) = gpu::copy(place, swap)
        {
            return report(error);
        }
        fetch_blocking(ep, UCP_ATOMIC_OP_CSWAP, compare, at, result)
    }
}

/// Applies a `ucp_atomic_op_t` to one element of 4 or 8 bytes. The old value goes to `reply_buffer`, if given.
/// A compare-and-swap expects `buffer`'s value, and takes the new one from `reply_buffer`. On a GPU's memory it is atomic
/// against this library's other atomics, but not against kernels: it can overwrite a kernel's update of that word.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_op_nbx(
    ep: ucp_ep_h,
    opcode: c_uint,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let value = move |width| {
        non_null(buffer, "the operand")?;
        if count != 1 {
            return Err(invalid("an atomic's count must be 1"));
        }
        // SAFETY: the buffer holds one element of the datatype.
        unsafe { read(buffer, width) }
    };
    // SAFETY: the caller's contract.
    unsafe { start(ep, opcode, value, (remote_addr, rkey), param) }
}

/// Applies a `ucp_atomic_fetch_op_t`. A compare-and-swap expects `value`, and takes the new one from `result`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fetch_nb(
    ep: ucp_ep_h,
    opcode: c_uint,
    value: u64,
    result: *mut c_void,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let params = fetching(op_size, result).calling_sender(cb);
    // SAFETY: the caller's contract.
    unsafe { start(ep, opcode, |width| Ok(narrow(value, width)), (remote_addr, rkey), &params) }
}

/// Applies a `ucp_atomic_post_op_t`, with no result and no request. A flush says that it has landed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_post(
    ep: ucp_ep_h,
    opcode: c_uint,
    value: u64,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: the caller's contract.
        let (endpoint, key) = unsafe { (Endpoint::of(ep)?, &RemoteKey::of(rkey)?.raw) };
        let (worker, width) = (endpoint.worker.enter()?, width(Some(op_size))?);
        let op = *[AtomicOp::Add, AtomicOp::And, AtomicOp::Or, AtomicOp::Xor]
            .get(opcode as usize)
            .ok_or_else(|| invalid(format!("{opcode} is not an atomic operation that can be posted")))?;
        let atomic = Atomic { op, width, operand: narrow(value, width) };
        // SAFETY: no local memory is involved.
        let started = unsafe {
            worker.raw.atomic(endpoint.id, atomic, RemoteAddress(remote_addr), key, None, || Ok(DETACHED))
        };
        let started = started.map(|started| without_waiting(&worker, started));
        Ok(detached(&worker, endpoint, Operation::Atomic, started))
    })
}

/// Adds to 32 bits, with no result. A flush says that it has landed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe {
        ucp_atomic_post(
            ep,
            UCP_ATOMIC_POST_OP_ADD as c_uint,
            add.into(),
            size_of_val(&add),
            remote_addr,
            rkey,
        )
    }
}

/// Adds to 32 bits, progressing until the old value is in `result`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe { fetch_blocking(ep, UCP_ATOMIC_OP_ADD, add, (remote_addr, rkey), result) }
}

/// Replaces 32 bits, progressing until the old value is in `result`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap32(
    ep: ucp_ep_h,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe { fetch_blocking(ep, UCP_ATOMIC_OP_SWAP, swap, (remote_addr, rkey), result) }
}

/// Replaces 32 bits if they equal `compare`, progressing until the old value is in `result`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap32(
    ep: ucp_ep_h,
    compare: u32,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe { swap_if_equal(ep, compare, swap, (remote_addr, rkey), result) }
}

/// Adds to 64 bits, with no result. A flush says that it has landed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe {
        ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD as c_uint, add, size_of_val(&add), remote_addr, rkey)
    }
}

/// Adds to 64 bits, progressing until the old value is in `result`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe { fetch_blocking(ep, UCP_ATOMIC_OP_ADD, add, (remote_addr, rkey), result) }
}

/// Replaces 64 bits, progressing until the old value is in `result`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap64(
    ep: ucp_ep_h,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe { fetch_blocking(ep, UCP_ATOMIC_OP_SWAP, swap, (remote_addr, rkey), result) }
}

/// Replaces 64 bits if they equal `compare`, progressing until the old value is in `result`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap64(
    ep: ucp_ep_h,
    compare: u64,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe { swap_if_equal(ep, compare, swap, (remote_addr, rkey), result) }
}
