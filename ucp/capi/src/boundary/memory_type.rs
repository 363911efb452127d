//! UCX's kinds of memory.

use rucx_ucp::raw::{MemoryType, gpu};
use rucx_ucs::{Result, Status};

use crate::abi::*;

/// Whether the processor can reach this kind of memory, or the caller does not know the kind.
#[inline(always)]
pub fn is_host_accessible(memory_type: u32) -> bool {
    const UNKNOWN: u32 = UCS_MEMORY_TYPE_LAST as u32;
    const ACCESSIBLE: u32 = 1 << UCS_MEMORY_TYPE_HOST as u32
        | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED as u32
        | 1 << UCS_MEMORY_TYPE_ROCM_MANAGED as u32
        | 1 << UCS_MEMORY_TYPE_ZE_HOST as u32
        | 1 << UCS_MEMORY_TYPE_ZE_MANAGED as u32
        | 1 << UNKNOWN;
    memory_type <= UNKNOWN && ACCESSIBLE & 1 << memory_type != 0
}

/// Refuses a kind of memory that rucx cannot move. It finds out for itself which of the others a buffer is.
#[inline(always)]
pub fn check_memory_type(memory_type: u32) -> Result<()> {
    if is_host_accessible(memory_type) { Ok(()) } else { check_device(memory_type) }
}

#[inline(never)]
fn check_device(memory_type: u32) -> Result<()> {
    let cause = match memory_type == UCS_MEMORY_TYPE_CUDA as u32 {
        true if gpu::is_loaded() => return Ok(()),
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
