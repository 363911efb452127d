//! Pools.

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::{io, ptr};

use rucx_gmem::{GlobalAddress, Memory, Pool, PoolId, PoolOptions, Rank, Transfer};
use rucx_ucs::{Error, Result};

use super::boundary::*;
use super::group::{group_of, rucx_gmem_group};
use super::types::rucx_gmem_copy_flags::RUCX_GMEM_COPY_ASYNC;
use super::types::rucx_gmem_pool_flags::RUCX_GMEM_POOL_HOST_FD;
use super::types::*;
use crate::abi::ucs_status_t;
use crate::boundary::{Object, invalid};

/// The memory of all ranks that have joined, behind one range of global addresses.
pub struct rucx_gmem_pool(Pool);

object!(rucx_gmem_pool, Self, "the pool");

#[inline(always)]
unsafe fn pool_of<'a>(pool: *const rucx_gmem_pool) -> Result<&'a Pool> {
    // SAFETY: the handle is null or live.
    Ok(&unsafe { rucx_gmem_pool::of(pool) }?.0)
}

/// Describes a pool in this rank alone. The id is below 64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_create(
    group: *const rucx_gmem_group,
    id: u32,
    params: *const rucx_gmem_pool_params,
    pool: *mut *mut rucx_gmem_pool,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, params, pool) = unsafe { (group_of(group), sized(params), output(pool)) };
    answer(pool, || {
        let params = params?;
        let mut options = PoolOptions::new();
        for (memory, share, stride) in [
            (Memory::Host, params.host_share, params.host_stride),
            (Memory::Device, params.device_share, params.device_stride),
        ] {
            options = options.share(memory, share).stride(memory, if stride == 0 { share } else { stride });
        }
        if let [true] = flags(params.flags, [RUCX_GMEM_POOL_HOST_FD as u32])? {
            // SAFETY: the call takes no pointer.
            let copy = unsafe { libc::fcntl(params.host_fd, libc::F_DUPFD_CLOEXEC, 0) };
            if copy < 0 {
                return Err(Error::os("use host_fd", io::Error::last_os_error()));
            }
            // SAFETY: the descriptor is new, and the caller keeps the file from shrinking.
            options = unsafe { options.host_file(OwnedFd::from_raw_fd(copy)) };
        }
        Ok(rucx_gmem_pool(group?.pool(PoolId(id), options)?).into_handle())
    })
}

/// Waits for its copies, and leaves.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_destroy(pool: *mut rucx_gmem_pool) {
    // SAFETY: the caller's contract.
    unsafe { destroy::<rucx_gmem_pool>(pool) }
}

/// Contributes this rank's shares, zeroed. The other members need call nothing, and joining twice is harmless.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_join(pool: *const rucx_gmem_pool) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let pool = unsafe { pool_of(pool) };
    call(|| pool?.join())
}

/// Waits for its copies, and frees this rank's shares. No other address moves.
/// It also waits for a neighbour that is copying with the device share, even one that is stopped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_leave(pool: *const rucx_gmem_pool) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let pool = unsafe { pool_of(pool) };
    call(|| pool?.leave())
}

/// The global address of a rank's share of a rucx_gmem_memory. It is for copies, and cannot be dereferenced.
/// NULL for a rank outside the group, or for memory that the pool lacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_ptr(
    pool: *const rucx_gmem_pool,
    memory: u32,
    rank: u32,
) -> *mut c_void {
    // SAFETY: the caller's contract.
    let pool = unsafe { pool.as_ref() };
    let address = || pool?.0.address(memory_of(memory).ok()?, Rank(rank));
    address().map_or(ptr::null_mut(), |address| address.as_ptr().cast())
}

/// Where this rank's own share lies in this process until it leaves, or NULL if it has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_local(pool: *const rucx_gmem_pool, memory: u32) -> *mut c_void {
    // SAFETY: the caller's contract.
    let pool = unsafe { pool.as_ref() };
    let start = || pool?.0.local(memory_of(memory).ok()?);
    start().unwrap_or(ptr::null_mut()).cast()
}

/// The bytes from one rank's share to the next one's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_stride(pool: *const rucx_gmem_pool, memory: u32) -> usize {
    // SAFETY: the caller's contract.
    let pool = unsafe { pool.as_ref() };
    pool.zip(memory_of(memory).ok()).map_or(0, |(pool, memory)| pool.0.stride(memory))
}

/// The bytes that a rank contributes. UCS_ERR_NOT_CONNECTED for another rank that is no member.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_share(
    pool: *const rucx_gmem_pool,
    memory: u32,
    rank: u32,
    share: *mut usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (pool, share) = unsafe { (pool_of(pool), output(share)) };
    answer(share, || pool?.share(memory_of(memory)?, Rank(rank)))
}

/// The rank whose stride holds a global address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_owner(
    pool: *const rucx_gmem_pool,
    address: *const c_void,
    rank: *mut u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (pool, rank) = unsafe { (pool_of(pool), output(rank)) };
    answer(rank, || {
        let location = pool?.locate(GlobalAddress(address.addr() as u64));
        Ok(location.ok_or_else(|| invalid(format!("{address:p} is not in the pool")))?.rank.0)
    })
}

/// Gives flags of rucx_gmem_reach.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_can_reach(
    pool: *const rucx_gmem_pool,
    rank: u32,
    reach: *mut u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (pool, reach) = unsafe { (pool_of(pool), output(reach)) };
    answer(reach, || Ok(pool?.can_reach(Rank(rank))?.bits()))
}

/// Copies in a rucx_gmem_direction, with rucx_gmem_copy_flags. Once it has ended, every rank can read the result.
/// UCS_ERR_NOT_CONNECTED unless both this rank and the owner are members.
/// A put that fails with UCS_ERR_TIMED_OUT never lands later. So one whose owner stops after its bytes have left
/// does not time out, but waits until the owner runs again or has gone. If the connection itself breaks, nobody
/// can tell what had crossed it: any part of a put may have landed, or may still be about to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_copy(
    pool: *const rucx_gmem_pool,
    to: *mut c_void,
    from: *const c_void,
    length: usize,
    direction: u32,
    copy_flags: u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let pool = unsafe { pool_of(pool) };
    call(|| {
        let (pool, direction) = (pool?, direction_of(direction)?);
        // SAFETY: the buffers last until the copy has ended.
        let transfer = unsafe { Transfer::raw(to.cast(), from.cast(), length, direction) };
        let [is_async] = flags(copy_flags, [RUCX_GMEM_COPY_ASYNC as u32])?;
        // SAFETY: the caller keeps its buffers until it has waited.
        if is_async { unsafe { pool.start(&[transfer]) } } else { pool.copy(transfer) }
    })
}

/// Many copies at once, in no order. If one is invalid, none is started. The arrays are free on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_copy_batch(
    pool: *const rucx_gmem_pool,
    to: *const *mut c_void,
    from: *const *mut c_void,
    lengths: *const usize,
    count: usize,
    direction: u32,
    copy_flags: u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (pool, to, from, lengths) = unsafe {
        (
            pool_of(pool),
            array(to, count, "the destinations"),
            array(from, count, "the sources"),
            array(lengths, count, "the lengths"),
        )
    };
    call(|| {
        let (pool, direction) = (pool?, direction_of(direction)?);
        let [is_async] = flags(copy_flags, [RUCX_GMEM_COPY_ASYNC as u32])?;
        let ends = to?.iter().zip(from?);
        let mut batch = Vec::new();
        batch.try_reserve_exact(count)?;
        for ((to, from), &length) in ends.zip(lengths?) {
            // SAFETY: the buffers last until the copies have ended.
            batch.push(unsafe { Transfer::raw(to.cast(), from.cast(), length, direction) });
        }
        // SAFETY: the caller keeps its buffers until it has waited.
        if is_async { unsafe { pool.start(&batch) } } else { pool.copy_batch(&mut batch) }
    })
}

/// Waits for the asynchronous copies of every thread, and reports one that failed.
/// The thread that started a failed copy hears of it in its next wait, even if another thread has already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_wait(pool: *const rucx_gmem_pool) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let pool = unsafe { pool_of(pool) };
    call(|| pool?.wait())
}

/// Keeps a private buffer registered with the RDMA devices and the GPU. Repeating it with the same length is harmless.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_register(
    pool: *const rucx_gmem_pool,
    buffer: *mut c_void,
    length: usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    call(|| unsafe { pool_of(pool)?.register_raw(buffer.cast(), length) })
}

/// A buffer that is not registered is harmless.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_pool_unregister(
    pool: *const rucx_gmem_pool,
    buffer: *mut c_void,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let pool = unsafe { pool_of(pool) };
    call(|| pool.map(|pool| pool.unregister(buffer.cast())))
}
