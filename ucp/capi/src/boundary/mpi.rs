//! Whether the process runs an MPI.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::slice;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::{Elf64_Phdr, PF_R, PF_W, PT_DYNAMIC, PT_LOAD, dl_phdr_info};

/// Whether any loaded object is an MPI, or has one linked into it.
#[cold]
pub fn is_loaded() -> bool {
    /// How many objects the loader had ever loaded when none was last found. Searching them all is slow.
    static NONE_AMONG: AtomicU64 = AtomicU64::new(0);
    let (mut names, mut loaded) = (Vec::<CString>::new(), 0);
    let is_linked_in = any_object(&mut |object| {
        loaded = object.dlpi_adds;
        loaded != NONE_AMONG.load(Relaxed) && {
            // SAFETY: the loader gives every object a name.
            names.push(unsafe { CStr::from_ptr(object.dlpi_name) }.into());
            has_mpi_inside(object)
        }
    });
    // Objects are opened only now that the loader's lock is free again.
    let is_found = is_linked_in || names.iter().any(|name| exports(name, c"PMPI_Init"));
    if !is_found {
        NONE_AMONG.store(loaded, Relaxed);
    }
    is_found
}

/// Whether Open MPI's `btl/uct` is loaded.
#[cold]
pub fn has_uct_btl() -> bool {
    let mut names = Vec::<CString>::new();
    any_object(&mut |object| {
        // SAFETY: the loader gives every object a name.
        names.push(unsafe { CStr::from_ptr(object.dlpi_name) }.into());
        false
    });
    names.iter().any(|name| exports(name, c"mca_btl_uct_component"))
}

fn any_object(mut test: &mut dyn FnMut(&dl_phdr_info) -> bool) -> bool {
    unsafe extern "C" fn visit(object: *mut dl_phdr_info, _: usize, test: *mut c_void) -> c_int {
        // SAFETY: the loader passes `test` on, with an object that it keeps during the call.
        unsafe { (*test.cast::<&mut dyn FnMut(&dl_phdr_info) -> bool>())(&*object).into() }
    }
    // SAFETY: `visit` gets `test`, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut test).cast()) != 0 }
}

/// Python loads its MPI where a global lookup would miss it, so each object is asked by name.
fn exports(name: &CStr, symbol: &CStr) -> bool {
    // SAFETY: nothing new is loaded, and the handle is closed once.
    unsafe {
        let object = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !object.is_null() && {
            let is_found = !libc::dlsym(object, symbol.as_ptr()).is_null();
            libc::dlclose(object);
            is_found
        }
    }
}

/// An MPI that is linked in statically exports nothing, and may be stripped. But it still names the UCP calls that it
/// imports, and holds the names of its datatypes, which `MPI_Type_get_name` must return.
fn has_mpi_inside(object: &dl_phdr_info) -> bool {
    const DATATYPE: &[u8] = b"MPI_LONG_DOUBLE_INT\0";
    // SAFETY: the loader keeps the object and its program headers mapped while it visits it.
    let segments = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    let mut constants = segments
        .iter()
        .filter(|segment| segment.p_type == PT_LOAD && segment.p_flags & (PF_R | PF_W) == PF_R)
        // SAFETY: the segment is mapped, and nothing can write to it.
        .map(|segment| unsafe { contents::<u8>(object, segment) });
    let is_this_library = constants.clone().any(|bytes| bytes.as_ptr_range().contains(&DATATYPE.as_ptr()));
    !is_this_library
        && symbol_names(object, segments).is_some_and(|names| contains(names, b"ucp_init_version\0"))
        && constants.any(|bytes| contains(bytes, DATATYPE))
}

/// The string table of the object's imports and exports.
fn symbol_names<'a>(object: &'a dl_phdr_info, segments: &[Elf64_Phdr]) -> Option<&'a [u8]> {
    const DT_STRTAB: u64 = 5;
    const DT_STRSZ: u64 = 10;
    let dynamic = segments.iter().find(|segment| segment.p_type == PT_DYNAMIC)?;
    // SAFETY: the segment is a mapped list of tags and values, which the loader has finished with.
    let entries = unsafe { contents::<[u64; 2]>(object, dynamic) };
    let value = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
    // The loader has already added the object's address wherever it could write.
    let start = value(DT_STRTAB)?;
    let start = if start < object.dlpi_addr { start + object.dlpi_addr } else { start };
    // SAFETY: the loader reads the same table.
    Some(unsafe { slice::from_raw_parts(start as *const u8, value(DT_STRSZ)? as usize) })
}

/// # Safety
/// `segment` must be one of `object`'s, and hold values of `T` that do not change.
unsafe fn contents<'a, T>(object: &'a dl_phdr_info, segment: &Elf64_Phdr) -> &'a [T] {
    let start = object.dlpi_addr.wrapping_add(segment.p_vaddr) as *const T;
    // SAFETY: the loader has mapped all of the segment.
    unsafe { slice::from_raw_parts(start, segment.p_filesz as usize / size_of::<T>()) }
}

fn contains(bytes: &[u8], text: &[u8]) -> bool {
    // SAFETY: each pointer comes with its slice's length.
    unsafe { !libc::memmem(bytes.as_ptr().cast(), bytes.len(), text.as_ptr().cast(), text.len()).is_null() }
}
