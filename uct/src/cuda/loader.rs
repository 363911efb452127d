//! Learning that the program has loaded the driver, which it may do at any time, at no cost until it does.
//!
//! The dynamic loader appends each new library to its list. So while the link after the last one is null, nothing
//! has been loaded since we looked.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use libloading::os::unix::Library;
use rucx_ucs::{Error, Result, Status};

use super::driver::Driver;

const NAME: &str = "libcuda.so.1";

static NEVER: AtomicUsize = AtomicUsize::new(0);
static ALWAYS: AtomicUsize = AtomicUsize::new(1);
/// One of those, or the link after the last library. The word is non-zero when a closer look is due.
static WATCHED: AtomicPtr<AtomicUsize> = AtomicPtr::new((&raw const ALWAYS).cast_mut());
static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// The public start of the loader's `struct link_map`.
#[repr(C)]
struct LinkMap {
    _address_name_and_dynamic: [usize; 3],
    next: AtomicUsize,
}

/// False only if no pointer can be to a GPU's memory. It is two loads.
#[inline(always)]
pub fn may_be_loaded() -> bool {
    // SAFETY: the word is a static's, or that of a library which `link_after_last` keeps loaded.
    unsafe { &*WATCHED.load(Acquire) }.load(Relaxed) != 0
}

/// Whether the program has loaded the driver, even from where the loader would not look for it.
pub fn is_loaded() -> bool {
    look().is_ok_and(|driver| driver.is_some())
}

/// The driver, if the program has loaded it. This may wait for the loader's lock.
#[inline]
pub(super) fn loaded() -> Option<&'static Driver> {
    if may_be_loaded() { look().ok()? } else { None }
}

/// The same, as last seen, which waits for nothing.
pub(super) fn seen() -> Option<&'static Driver> {
    DRIVER.get()?.as_ref().ok()
}

/// The driver if it is loaded, `None` if it is only installed, and otherwise what is wrong.
pub(super) fn look() -> Result<Option<&'static Driver>> {
    let is_installed = DRIVER.get().is_some() || open(libc::RTLD_NOLOAD).is_ok();
    if DRIVER.get().is_none() {
        watch(if is_installed { link_after_last().unwrap_or(&ALWAYS) } else { &NEVER });
        // It may have come before the library that we now watch.
        if is_installed {
            open(libc::RTLD_NOLOAD)?;
        }
    }
    match DRIVER.get() {
        Some(driver) => driver.as_ref().map(Some).map_err(Error::clone),
        None if is_installed => Ok(None),
        None => Err(not_installed()),
    }
}

/// Loads the driver, for a program that asks rucx for a GPU's memory.
pub(super) fn load() -> Result<&'static Driver> {
    if DRIVER.get().is_none() {
        open(0)?;
    }
    look()?.ok_or_else(not_installed)
}

fn not_installed() -> Error {
    Status::NoDevice.because(format!("NVIDIA's driver, {NAME}, is not installed"))
}

fn open(flags: c_int) -> Result<()> {
    // SAFETY: the driver's initialisers have no preconditions.
    match unsafe { Library::open(Some(NAME), libc::RTLD_LAZY | flags) } {
        Ok(library) => {
            DRIVER.get_or_init(|| Driver::new(library).inspect_err(|error| rucx_ucs::warn!("{error}")));
            watch(&ALWAYS);
            Ok(())
        }
        // The loader gives no reason when it finds the file and is not to load it.
        Err(libloading::Error::DlOpenUnknown) => Ok(()),
        Err(_) => Err(not_installed()),
    }
}

fn watch(word: &'static AtomicUsize) {
    WATCHED.swap(ptr::from_ref(word).cast_mut(), SeqCst);
    // Another thread may have found the driver meanwhile.
    if DRIVER.get().is_some() {
        WATCHED.store((&raw const ALWAYS).cast_mut(), SeqCst);
    }
}

/// Keeps the last library loaded for good, since any thread may be reading its link.
fn link_after_last() -> Option<&'static AtomicUsize> {
    unsafe extern "C" fn note(library: *mut libc::dl_phdr_info, _: usize, last: *mut c_void) -> c_int {
        // SAFETY: the loader passes a library with a name, and the string that it was given below.
        unsafe { CStr::from_ptr((*library).dlpi_name).clone_into(&mut *last.cast::<CString>()) };
        0
    }
    let (mut last, mut map) = (CString::default(), ptr::null::<LinkMap>());
    // SAFETY: each pointer is what the call expects. The handle is never closed, so its map stays.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut last).cast());
        let handle = ptr::NonNull::new(libc::dlopen(last.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        libc::dlinfo(handle.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        map.as_ref().map(|map| &map.next)
    }
}
