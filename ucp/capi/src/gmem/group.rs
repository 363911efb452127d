//! Groups, their collectives, and a standalone store.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;
use std::time::Duration;

use rucx_gmem::{Group, Number, Options, Rank, Server};
use rucx_ucs::Result;

use super::boundary::*;
use super::types::rucx_gmem_group_flags::*;
use super::types::*;
use crate::abi::ucs_status_t;
use crate::boundary::{Object, invalid, non_null};

/// This process as one rank of many.
pub struct rucx_gmem_group(Group);

object!(rucx_gmem_group, Self, "the group");

/// A store that belongs to no rank.
pub struct rucx_gmem_server {
    _server: Server,
    url: CString,
}

object!(rucx_gmem_server, Self, "the server");

pub(super) unsafe fn group_of<'a>(group: *const rucx_gmem_group) -> Result<&'a Group> {
    // SAFETY: the handle is null or live.
    Ok(&unsafe { rucx_gmem_group::of(group) }?.0)
}

/// Serves a store until it is stopped. With port 0 the kernel chooses one.
/// A NULL secret stands for RUCX_GMEM_SECRET. With neither, the URL must name a loopback address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_server_start(
    url: *const c_char,
    secret: *const c_void,
    secret_length: usize,
    server: *mut *mut rucx_gmem_server,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (url, secret, server) =
        unsafe { (string(url, "the URL"), secret_of(secret, secret_length), output(server)) };
    answer(server, || {
        let server = Server::start(url?, secret?)?;
        Ok(rucx_gmem_server { url: CString::new(server.url()).unwrap_or_default(), _server: server }
            .into_handle())
    })
}

/// Where ranks find it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_server_url(server: *const rucx_gmem_server) -> *const c_char {
    // SAFETY: the caller's contract.
    let server = unsafe { server.as_ref() };
    server.map_or(ptr::null(), |server| server.url.as_ptr())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_server_stop(server: *mut rucx_gmem_server) {
    // SAFETY: the caller's contract.
    unsafe { destroy::<rucx_gmem_server>(server) }
}

/// Waits for the store to admit this process, but not for the other ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_group_connect(
    params: *const rucx_gmem_group_params,
    group: *mut *mut rucx_gmem_group,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let group = unsafe { output(group) };
    answer(group, || {
        // SAFETY: the caller's contract.
        let (params, url, secret) = unsafe {
            let params = sized(params)?;
            (params, string(params.url, "the URL")?, secret_of(params.secret, params.secret_length)?)
        };
        let known =
            [RUCX_GMEM_GROUP_RANK_GIVEN, RUCX_GMEM_GROUP_RANK_FROM_STORE, RUCX_GMEM_GROUP_STANDALONE_STORE];
        let [has_rank, asks_store, is_standalone] = flags(params.flags, known.map(|flag| flag as u32))?;
        let mut options = Options::new(url).secret(secret);
        if params.size != 0 {
            options = options.size(params.size as usize);
        }
        if params.timeout_ms != 0 {
            options = options.timeout(Duration::from_millis(params.timeout_ms.into()));
        }
        if has_rank {
            options = options.rank(Rank(params.rank));
        }
        if asks_store {
            options = options.rank_from_store();
        }
        if is_standalone {
            options = options.standalone_store();
        }
        Ok(rucx_gmem_group(Group::connect(options)?).into_handle())
    })
}

/// The rank disconnects once its pools, segments and watches are destroyed too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_group_destroy(group: *mut rucx_gmem_group) {
    // SAFETY: the caller's contract.
    unsafe { destroy::<rucx_gmem_group>(group) }
}

/// UINT32_MAX for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_group_rank(group: *const rucx_gmem_group) -> u32 {
    // SAFETY: the caller's contract.
    let group = unsafe { group.as_ref() };
    group.map_or(u32::MAX, |group| group.0.rank().0)
}

/// 0 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_group_size(group: *const rucx_gmem_group) -> u32 {
    // SAFETY: the caller's contract.
    let group = unsafe { group.as_ref() };
    group.map_or(0, |group| group.0.size() as u32)
}

/// Returns once every rank has called it. If it fails, it does for all who wait, and can be tried again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_barrier(group: *const rucx_gmem_group) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let group = unsafe { group_of(group) };
    call(|| group?.barrier())
}

unsafe fn gather(
    ranks: usize,
    (input, length): (*const c_void, usize),
    (output, room): (*mut c_void, usize),
    allgather: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
) -> Result<()> {
    non_null(output, "the output")?;
    if ranks.checked_mul(length) != Some(room) {
        return Err(invalid(format!("the output has {room} bytes, and {ranks} ranks give {length} each")));
    }
    // SAFETY: the caller has `length` bytes of input, and room for as many from each rank.
    unsafe {
        allgather(bytes(input, length, "the input")?)
            .map(|all| ptr::copy(all.as_ptr(), output.cast(), all.len()))
    }
}

/// Gives every rank's 1 to 65536 bytes in the order of the ranks. The output has exactly room for them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_allgather(
    group: *const rucx_gmem_group,
    input: *const c_void,
    length: usize,
    output: *mut c_void,
    output_length: usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let group = unsafe { group_of(group) };
    call(|| {
        let group = group?;
        // SAFETY: the caller's contract.
        unsafe {
            gather(group.size(), (input, length), (output, output_length), |bytes| group.allgather(bytes))
        }
    })
}

/// A barrier among the `size` ranks that use this name, of which this one is `rank`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_subgroup_barrier(
    group: *const rucx_gmem_group,
    name: *const c_char,
    size: u32,
    rank: u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, name) = unsafe { (group_of(group), string(name, "the name")) };
    call(|| group?.subgroup(name?, size as usize, Rank(rank)).barrier())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_subgroup_allgather(
    group: *const rucx_gmem_group,
    name: *const c_char,
    size: u32,
    rank: u32,
    input: *const c_void,
    length: usize,
    output: *mut c_void,
    output_length: usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, name) = unsafe { (group_of(group), string(name, "the name")) };
    call(|| {
        let subgroup = group?.subgroup(name?, size as usize, Rank(rank));
        // SAFETY: the caller's contract.
        unsafe {
            gather(size as usize, (input, length), (output, output_length), |bytes| subgroup.allgather(bytes))
        }
    })
}

/// Takes the lowest number below `limit` that no rank holds, until it is released or this rank disconnects.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_number_allocate(
    group: *const rucx_gmem_group,
    limit: u32,
    number: *mut u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, number) = unsafe { (group_of(group), output(number)) };
    answer(number, || Ok(group?.allocate_number(limit as usize)?.0))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_number_release(
    group: *const rucx_gmem_group,
    number: u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let group = unsafe { group_of(group) };
    call(|| group?.release_number(Number(number)))
}

/// Passes `status` to the exit handler of every rank, this one included. Only the group's first call counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_exit(group: *const rucx_gmem_group, status: c_int) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let group = unsafe { group_of(group) };
    call(|| group?.exit(status))
}

/// Sets or replaces this rank's exit handler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_on_exit(
    group: *const rucx_gmem_group,
    handler: rucx_gmem_exit_handler,
    argument: *mut c_void,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let group = unsafe { group_of(group) };
    call(|| {
        let (handler, argument) =
            (handler.ok_or_else(|| invalid("the handler is NULL"))?, argument.expose_provenance());
        group?.on_exit(move |rank, status| {
            // SAFETY: the program gave the handler with this argument, for any thread to call.
            unsafe { handler(ptr::with_exposed_provenance_mut(argument), rank.0, status) }
        })
    })
}
