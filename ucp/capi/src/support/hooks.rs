//! Calls whose right answer in rucx is that there is nothing to do or to list.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use rucx_ucs::Status;

use crate::abi::ucs_status_t;
use crate::boundary::{Out, status};

// Open MPI offers to report unmapped memory. rucx learns of it from the kernel.

#[unsafe(no_mangle)]
pub extern "C" fn ucm_set_external_event(_events: c_int) {}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_events(_events: c_int) -> ucs_status_t {
    ucs_status_t::OK
}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_external_events(_events: c_int) -> ucs_status_t {
    ucs_status_t::OK
}

/// Called from inside the allocator, so it must never allocate or lock.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_vm_munmap(_address: *mut c_void, _length: usize) {}

/// UCX's `uct_worker_create` needs a context for background events. Ours has none to deliver, and ignores the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_async_context_create(_mode: c_uint, context: *mut *mut c_void) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let place = unsafe { Out::new(context, "the place for the context") };
    status(|| place.map(|place| place.set(ptr::dangling_mut())))
}

#[unsafe(no_mangle)]
pub extern "C" fn ucs_async_context_destroy(_context: *mut c_void) {}

/// "Not in the cache" is how UCX says host memory.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_memtype_cache_lookup(
    _address: *const c_void,
    _size: usize,
    _info: *mut c_void,
) -> ucs_status_t {
    Status::NoElem.into()
}

#[unsafe(no_mangle)]
pub extern "C" fn ucs_memtype_cache_update(_address: *const c_void, _size: usize) {}

/// UCX's plug-ins are built on its internals, so none is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_load_modules(_framework: *const c_char, _modules: *const c_char) {}

/// NULL, as in a UCX built without statistics.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_stats_get_root() -> *mut c_void {
    ptr::null_mut()
}

#[unsafe(no_mangle)]
pub extern "C" fn ucs_empty_function() {}

#[unsafe(no_mangle)]
pub extern "C" fn ucs_empty_function_return_success() -> ucs_status_t {
    ucs_status_t::OK
}
