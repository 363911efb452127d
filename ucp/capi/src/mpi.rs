//! Whether the process runs an MPI.

use std::ffi::{CStr, CString, c_int, c_void};

/// Whether any loaded object has an MPI's entry point. Python loads its own where a global lookup would miss it.
#[cold]
pub fn is_loaded() -> bool {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into());
        0
    }
    let mut names = Vec::<CString>::new();
    // SAFETY: `note` gets the list, and objects are opened only after the loader's lock is free again.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut names).cast());
        names.iter().any(|name| {
            let object = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            !object.is_null() && {
                let is_mpi = !libc::dlsym(object, c"PMPI_Init".as_ptr()).is_null();
                libc::dlclose(object);
                is_mpi
            }
        })
    }
}
