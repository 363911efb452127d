//! Mapped memory and the keys that reach it.

use std::ffi::{c_int, c_void};
use std::ptr;

use rucx_ucp::raw::{self, Access, EndpointId, MemoryType, Region, RemoteAddress, Span};
use rucx_ucs::fork::Epoch;
use rucx_ucs::{Error, Result, Status};

use crate::abi::*;
use crate::boundary::{guard, made_here, status};
use crate::context::Context;
use crate::convert::{boxed, c_copy, hand_over, handle, invalid, non_null};
use crate::worker::{Worker, enter};

pub struct Memory {
    region: Region,
    locked: bool,
    epoch: Epoch,
}

pub struct RemoteKey {
    pub raw: raw::RemoteKey,
    worker: *const Worker,
    endpoint: EndpointId,
    epoch: Epoch,
}

/// Refuses a kind of memory that rucx cannot move. It finds out for itself which of the others a buffer is.
#[inline(never)]
pub fn check_memory_type(memory_type: u32) -> Result<()> {
    let unknown = UCS_MEMORY_TYPE_LAST;
    let accessible = [
        UCS_MEMORY_TYPE_HOST,
        UCS_MEMORY_TYPE_CUDA_MANAGED,
        UCS_MEMORY_TYPE_ROCM_MANAGED,
        UCS_MEMORY_TYPE_ZE_HOST,
        UCS_MEMORY_TYPE_ZE_MANAGED,
        unknown,
    ];
    let cause = match memory_type == UCS_MEMORY_TYPE_CUDA as u32 {
        _ if accessible.map(|known| known as u32).contains(&memory_type) => return Ok(()),
        true if raw::gpu::is_loaded() => return Ok(()),
        true => "the memory is said to be CUDA's, but this process has not loaded a CUDA driver".into(),
        false => format!(
            "memory type {memory_type} is neither the host's nor CUDA's, which are all that rucx moves"
        ),
    };
    Err(Status::Unsupported.because(cause))
}

/// UCX's name for a kind of memory.
pub fn c_memory_type(kind: MemoryType) -> ucs_memory_type_t {
    match kind {
        MemoryType::Cuda => UCS_MEMORY_TYPE_CUDA,
        MemoryType::CudaManaged => UCS_MEMORY_TYPE_CUDA_MANAGED,
        _ => UCS_MEMORY_TYPE_HOST,
    }
}

fn allocatable(memory_type: u32) -> Result<MemoryType> {
    let kind = MemoryType::ALL.iter().copied().find(|kind| c_memory_type(*kind) as u32 == memory_type);
    kind.or((memory_type == UCS_MEMORY_TYPE_LAST as u32).then_some(MemoryType::Host))
        .ok_or_else(|| Status::Unsupported.because("rucx allocates only the host's memory and CUDA's"))
}

impl Memory {
    unsafe fn of<'a>(memh: ucp_mem_h) -> Result<&'a Memory> {
        let memory = handle(memh, "the memory handle")?;
        made_here(memory.epoch).map(|()| memory)
    }

    unsafe fn new(context: &raw::Context, params: *const ucp_mem_map_params_t) -> Result<Memory> {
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
                return Err(
                    Status::Unsupported.because("a GPU's memory cannot be allocated at a given address")
                );
            }
            (true, false) if kind == MemoryType::Host => context.allocate_near(address, length, access)?,
            (true, false) => context.allocate_on(kind, length, access)?,
            (true, true) if is_page => context.allocate_over(Span::new(address, length), access)?,
            (_, true) => {
                return Err(invalid(
                    "UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and the address of a page",
                ));
            }
            (false, false) if address.is_null() && length != 0 => {
                return Err(invalid("mapping memory needs an address or UCP_MEM_MAP_ALLOCATE"));
            }
            (false, false) => context.map(Span::new(address, length), access)?,
        };
        let locked = flag(UCP_MEM_MAP_LOCK) && length != 0 && region.memory_type() != MemoryType::Cuda;
        if locked {
            rustix::mm::mlock(region.span().start().cast(), length)
                .map_err(|error| Error::os(format_args!("lock {length} bytes (see ulimit -l)"), error))?;
        }
        Ok(Memory { region, locked, epoch: Epoch::now() })
    }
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
        non_null(params, "params")?;
        hand_over(memh_p, || Memory::new(&Context::of(context)?.raw, params).map(boxed))
    })
}

/// Revokes the keys to a region, and returns once no peer can touch it. Frees it if it was allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_unmap(context: ucp_context_h, memh: ucp_mem_h) -> ucs_status_t {
    let _ = context;
    status(|| {
        if !handle(memh, "the memory handle")?.epoch.is_current() {
            return Ok(());
        }
        let memory = Box::from_raw(memh);
        if memory.locked {
            let span = memory.region.span();
            // This fails only if the program has already unmapped the pages, which unlocked them.
            let _ = rustix::mm::munlock(span.start().cast(), span.len());
        }
        Ok(())
    })
}

/// Where a region lies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_query(memh: ucp_mem_h, attr: *mut ucp_mem_attr_t) -> ucs_status_t {
    status(|| {
        let region = &Memory::of(memh)?.region;
        let span = region.span();
        non_null(attr, "attr")?;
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
        let region = &Memory::of(memh)?.region;
        non_null(params, "params")?;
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
        let key = Memory::of(memh)?.region.packed_key();
        non_null(params, "params")?;
        non_null(buffer_size_p, "the place for the key's size")?;
        if given!(params, UCP_MEMH_PACK_PARAM_FIELD_FLAGS, flags).unwrap_or(0)
            & UCP_MEMH_PACK_FLAG_EXPORT as u64
            != 0
        {
            return Err(no_export());
        }
        buffer_size_p.write(key.len());
        hand_over(buffer_p, || c_copy(&key, key.len()))
    })
}

/// Frees a packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    params: *const ucp_memh_buffer_release_params_t,
) {
    let _ = params;
    libc::free(buffer);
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
    ucp_memh_pack(memh, &ucp_memh_pack_params_t { field_mask: 0, flags: 0 }, rkey_buffer_p, size_p)
}

/// Frees a packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_buffer_release(rkey_buffer: *mut c_void) {
    libc::free(rkey_buffer);
}

/// Unpacks a key that the endpoint's peer packed. A damaged one is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: ucp_ep_h,
    rkey_buffer: *const c_void,
    rkey_p: *mut ucp_rkey_h,
) -> ucs_status_t {
    status(|| {
        let endpoint = handle(ep, "the endpoint")?;
        let worker = Worker::of(endpoint.worker)?;
        non_null(rkey_buffer, "the packed key")?;
        hand_over(rkey_p, || {
            let raw = raw::RemoteKey::unpack_unsized(rkey_buffer.cast())?;
            Ok(boxed(RemoteKey { raw, worker, endpoint: endpoint.id, epoch: Epoch::now() }))
        })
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
        let key = handle(rkey, "the key")?;
        non_null(addr_p, "addr_p")?;
        // Those who ask go on to load and store.
        if key.raw.memory_type() == MemoryType::Cuda {
            return Ok(Status::Unreachable.into());
        }
        match enter(key.worker)?.raw.key_pointer(key.endpoint, &key.raw, RemoteAddress(raddr)) {
            Ok(pointer) => addr_p.write(pointer.cast()),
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
        non_null(result, "result")?;
        if handle(params, "params")?.field_mask != 0 {
            return Err(invalid("the field_mask of a key comparison must be 0"));
        }
        result.write(handle(rkey1, "rkey1")?.raw.cmp(&handle(rkey2, "rkey2")?.raw) as c_int);
        Ok(())
    })
}

/// Frees a key. Operations that use it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_destroy(rkey: ucp_rkey_h) {
    guard(|| {
        if rkey.as_ref().is_some_and(|key| key.epoch.is_current()) {
            drop(Box::from_raw(rkey));
        }
        Ok(())
    })
}
