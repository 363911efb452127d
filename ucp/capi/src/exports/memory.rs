//! Mapped memory and the keys that reach it.

use std::ffi::{c_int, c_void};
use std::ptr;

use rucx_ucp::raw::{self, Access, MemoryType, RemoteAddress, Span};
use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result, Status};

use crate::abi::*;
use crate::boundary::{
    Fields, Object, Out, c_copy, c_memory_type, check_memory_type, guard, invalid, non_null, status, value,
};
use crate::handles::context::Context;
use crate::handles::endpoint::Endpoint;
use crate::handles::memory::{Memory, RemoteKey};

fn allocatable(memory_type: u32) -> Result<MemoryType> {
    let kind = MemoryType::ALL.iter().copied().find(|kind| c_memory_type(*kind) as u32 == memory_type);
    kind.or((memory_type == UCS_MEMORY_TYPE_LAST as u32).then_some(MemoryType::Host))
        .ok_or_else(|| Status::Unsupported.because("rucx allocates only the host's memory and CUDA's"))
}

/// # Safety
/// The memory that `params` names must be the caller's to map, or to replace.
unsafe fn map(context: &raw::Context, params: Fields<ucp_mem_map_params_t>) -> Result<Memory> {
    if given!(params, UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER, exported_memh_buffer)
        .is_some_and(|buffer| !buffer.is_null())
    {
        return Err(no_export());
    }
    let length = given!(params, UCP_MEM_MAP_PARAM_FIELD_LENGTH, length)
        .ok_or_else(|| invalid("mapping memory needs a length"))?;
    let address =
        given!(params, UCP_MEM_MAP_PARAM_FIELD_ADDRESS, address).unwrap_or(ptr::null_mut()).cast::<u8>();
    let flags = given!(params, UCP_MEM_MAP_PARAM_FIELD_FLAGS, flags).unwrap_or(0);
    let flag = |flag: ucp_mem_map_flags| flags & flag as u32 != 0;
    let memory_type = given!(params, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, memory_type as u32);
    let memory_type = memory_type.unwrap_or(UCS_MEMORY_TYPE_HOST as u32);
    let kind = match flag(UCP_MEM_MAP_ALLOCATE) {
        true => allocatable(memory_type)?,
        false => check_memory_type(memory_type).map(|()| MemoryType::Host)?,
    };
    let mut access = Access::all();
    if let Some(rights) = given!(params, UCP_MEM_MAP_PARAM_FIELD_PROT, prot) {
        access.set(Access::REMOTE_READ, rights & UCP_MEM_MAP_PROT_REMOTE_READ as u32 != 0);
        access.set(Access::REMOTE_WRITE, rights & UCP_MEM_MAP_PROT_REMOTE_WRITE as u32 != 0);
    }
    if flag(UCP_MEM_MAP_LOCK) && flag(UCP_MEM_MAP_NONBLOCK) {
        return Err(invalid("UCP_MEM_MAP_LOCK and UCP_MEM_MAP_NONBLOCK exclude each other"));
    }
    let is_page = !address.is_null() && address.addr().is_multiple_of(rustix::param::page_size());
    let region = match (flag(UCP_MEM_MAP_ALLOCATE), flag(UCP_MEM_MAP_FIXED)) {
        (true, true) if kind != MemoryType::Host => {
            return Err(Status::Unsupported.because("a GPU's memory cannot be allocated at a given address"));
        }
        (true, false) if kind == MemoryType::Host => context.allocate_near(address, length, access)?,
        (true, false) => context.allocate_on(kind, length, access)?,
        // SAFETY: the caller gives these pages up.
        (true, true) if is_page => unsafe { context.allocate_over(Span::new(address, length), access) }?,
        (_, true) => {
            return Err(invalid("UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and the address of a page"));
        }
        (false, false) if address.is_null() && length != 0 => {
            return Err(invalid("mapping memory needs an address or UCP_MEM_MAP_ALLOCATE"));
        }
        // SAFETY: the caller keeps the memory until it unmaps it.
        (false, false) => unsafe { context.map(Span::new(address, length), access) }?,
    };
    let is_locked = flag(UCP_MEM_MAP_LOCK) && length != 0 && region.memory_type() != MemoryType::Cuda;
    if is_locked {
        // SAFETY: the pages are the region's.
        unsafe { rustix::mm::mlock(region.span().start().cast(), length) }
            .map_err(|error| Error::os(format_args!("lock {length} bytes (see ulimit -l)"), error))?;
    }
    Ok(Memory { region, is_locked, epoch: Epoch::now() })
}

fn no_export() -> Error {
    Status::Unsupported.because("rucx does not export memory handles to offload processors")
}

/// Makes memory reachable by peers, allocating it first with `UCP_MEM_MAP_ALLOCATE`. An address is then a hint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    memh_p: *mut ucp_mem_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        unsafe {
            let (params, memh_p) = (Fields::new(params, "params")?, Out::new(memh_p, "memh_p")?);
            memh_p.set(map(&Context::of(context)?.ours()?.raw, params)?.into_handle());
        }
        Ok(())
    })
}

/// Revokes the keys to a region, and returns once no peer can touch it. Frees it if it was allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_unmap(context: ucp_context_h, memh: ucp_mem_h) -> ucs_status_t {
    let _ = context;
    status(|| {
        // SAFETY: the caller's contract.
        if !unsafe { Memory::of(memh) }?.epoch.is_current() {
            return Ok(());
        }
        // SAFETY: the caller gives the handle up.
        let memory = unsafe { Memory::take(memh) }?;
        if memory.is_locked {
            let span = memory.region.span();
            // SAFETY: this touches no memory. It fails only if the program has unmapped the pages, which unlocked them.
            let _ = unsafe { rustix::mm::munlock(span.start().cast(), span.len()) };
        }
        Ok(())
    })
}

/// Where a region lies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_query(memh: ucp_mem_h, attr: *mut ucp_mem_attr_t) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (region, attr) = unsafe { (Memory::of(memh)?.our_region()?, Fields::new(attr, "attr")?) };
        let span = region.span();
        answer!(attr, UCP_MEM_ATTR_FIELD_ADDRESS, address = span.start().cast());
        answer!(attr, UCP_MEM_ATTR_FIELD_LENGTH, length = span.len());
        answer!(attr, UCP_MEM_ATTR_FIELD_MEM_TYPE, mem_type = c_memory_type(region.memory_type()));
        Ok(())
    })
}

/// Says that a part of a region is about to be used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_advise(
    context: ucp_context_h,
    memh: ucp_mem_h,
    params: *mut ucp_mem_advise_params_t,
) -> ucs_status_t {
    let _ = context;
    status(|| {
        // SAFETY: the caller's contract.
        let (region, params) = unsafe { (Memory::of(memh)?.our_region()?, Fields::new(params, "params")?) };
        let (Some(address), Some(length), Some(advice)) = (
            given!(params, UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS, address),
            given!(params, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH, length),
            given!(params, UCP_MEM_ADVISE_PARAM_FIELD_ADVICE, advice as u32),
        ) else {
            return Err(invalid("advice needs an address, a length and the advice"));
        };
        let offset = address.addr().checked_sub(region.span().start().addr());
        if offset.and_then(|offset| offset.checked_add(length)).is_none_or(|end| end > region.span().len()) {
            return Err(invalid(format!("the {length} bytes at {address:p} are not all in the region")));
        }
        match advice {
            _ if advice == UCP_MADV_NORMAL as u32 => Ok(()),
            _ if advice == UCP_MADV_WILLNEED as u32 => region.will_need(Span::new(address.cast(), length)),
            _ => Err(invalid(format!("{advice} is not a kind of advice"))),
        }
    })
}

/// A region's key as bytes for a peer, for `ucp_memh_buffer_release` to free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_pack(
    memh: ucp_mem_h,
    params: *const ucp_memh_pack_params_t,
    buffer_p: *mut *mut c_void,
    buffer_size_p: *mut usize,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (region, params, buffer_p, size_p) = unsafe {
            (
                Memory::of(memh)?.our_region()?,
                Fields::new(params, "params")?,
                Out::new(buffer_p, "the place for the key")?,
                Out::new(buffer_size_p, "the place for the key's size")?,
            )
        };
        if given!(params, UCP_MEMH_PACK_PARAM_FIELD_FLAGS, flags).unwrap_or(0)
            & UCP_MEMH_PACK_FLAG_EXPORT as u64
            != 0
        {
            return Err(no_export());
        }
        let key = region.packed_key();
        size_p.set(key.len());
        buffer_p.set(c_copy(&key, key.len())?);
        Ok(())
    })
}

/// Frees a packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    params: *const ucp_memh_buffer_release_params_t,
) {
    let _ = params;
    // SAFETY: `c_copy` made it.
    unsafe { libc::free(buffer) };
}

/// A region's key as bytes for a peer, for `ucp_rkey_buffer_release` to free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_pack(
    context: ucp_context_h,
    memh: ucp_mem_h,
    rkey_buffer_p: *mut *mut c_void,
    size_p: *mut usize,
) -> ucs_status_t {
    let _ = context;
    // SAFETY: both calls have the same contract.
    unsafe { ucp_memh_pack(memh, &ucp_memh_pack_params_t { field_mask: 0, flags: 0 }, rkey_buffer_p, size_p) }
}

/// Frees a packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_buffer_release(rkey_buffer: *mut c_void) {
    // SAFETY: `c_copy` made it.
    unsafe { libc::free(rkey_buffer) };
}

/// Unpacks a key that the endpoint's peer packed. A damaged one is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: ucp_ep_h,
    rkey_buffer: *const c_void,
    rkey_p: *mut ucp_rkey_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (endpoint, rkey_p) = unsafe { (Endpoint::of(ep)?, Out::new(rkey_p, "rkey_p")?) };
        let worker = endpoint.worker.ours()?;
        non_null(rkey_buffer, "the packed key")?;
        // SAFETY: the caller passes a whole key.
        let raw = unsafe { raw::key_at(rkey_buffer.cast()) }?;
        rkey_p.set(RemoteKey { raw, worker, endpoint: endpoint.id, epoch: Epoch::now() }.into_handle());
        Ok(())
    })
}

/// A pointer to a peer's memory, valid while the key lives. `UCS_ERR_UNREACHABLE` unless the peer is on this
/// host and the library allocated the region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_ptr(
    rkey: ucp_rkey_h,
    raddr: u64,
    addr_p: *mut *mut c_void,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: the caller's contract.
        let (key, addr_p) = unsafe { (RemoteKey::of(rkey)?, Out::new(addr_p, "addr_p")?) };
        // Those who ask go on to load and store.
        if key.raw.memory_type() == MemoryType::Cuda {
            return Ok(Status::Unreachable.into());
        }
        match key.worker.ours()?.shared.key_pointer(key.endpoint, &key.raw, RemoteAddress(raddr)) {
            Ok(pointer) => addr_p.set(pointer.cast()),
            // Programs ask in order to find out, so this answer is not worth a line in the log.
            Err(error) if error.status() == Status::Unreachable => return Ok(Status::Unreachable.into()),
            Err(error) => return Err(error),
        }
        Ok(ucs_status_t::OK)
    })
}

/// Orders two keys. They are equal only if they name the same region of the same process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_compare(
    worker: ucp_worker_h,
    rkey1: ucp_rkey_h,
    rkey2: ucp_rkey_h,
    params: *const ucp_rkey_compare_params_t,
    result: *mut c_int,
) -> ucs_status_t {
    let _ = worker;
    status(|| {
        // SAFETY: the caller's contract.
        let (one, other, result, mask) = unsafe {
            let mask = *value(params.cast::<u64>(), "params")?;
            (RemoteKey::of(rkey1)?, RemoteKey::of(rkey2)?, Out::new(result, "result")?, mask)
        };
        if mask != 0 {
            return Err(invalid("the field_mask of a key comparison must be 0"));
        }
        result.set(one.raw.cmp(&other.raw) as c_int);
        Ok(())
    })
}

/// Frees a key. Operations that use it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_destroy(rkey: ucp_rkey_h) {
    guard(|| {
        // SAFETY: the caller's contract.
        unsafe {
            if RemoteKey::optional(rkey).is_some_and(|key| key.epoch.is_current()) {
                drop(RemoteKey::take(rkey));
            }
        }
        Ok(())
    })
}
