//! The calls of the dynamic loader, and its count of the libraries that it has ever loaded.
//!
//! Asking for the count takes the loader's lock, which costs as much as a short send. So the word in which the loader
//! keeps it is sought, by value: no layout is assumed, and a loader in which it is not found is only slower.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::{ptr, slice};

use libc::dl_phdr_info;
use libloading::os::unix::Library;

pub(super) const DRIVER_NAME: &str = "libcuda.so.1";

/// Parts of the C library that do nothing by being loaded.
const INERT: [&CStr; 2] = [c"libanl.so.1", c"libBrokenLocale.so.1"];

pub(super) fn open_driver(flags: c_int) -> Result<Library, libloading::Error> {
    // SAFETY: the driver's initialisers have no preconditions.
    unsafe { Library::open(Some(DRIVER_NAME), libc::RTLD_LAZY | flags) }
}

/// A reference to a static word, ours or the loader's, that any thread may replace.
pub(super) struct WordRef(AtomicPtr<AtomicU64>);

impl WordRef {
    pub const fn new(word: &'static AtomicU64) -> WordRef {
        WordRef(AtomicPtr::new(ptr::from_ref(word).cast_mut()))
    }

    #[inline(always)]
    pub fn get(&self) -> &'static AtomicU64 {
        // SAFETY: only static references are stored.
        unsafe { &*self.0.load(Acquire) }
    }

    /// Gives the address of the word that it replaces.
    pub fn swap(&self, word: &'static AtomicU64) -> *const AtomicU64 {
        self.0.swap(ptr::from_ref(word).cast_mut(), SeqCst)
    }
}

/// Shows each library to `visit`, while none can come or go, until that gives a value.
fn find_library<T>(mut visit: impl FnMut(&dl_phdr_info) -> Option<T>) -> Option<T> {
    type Visitor<'a> = &'a mut dyn FnMut(&dl_phdr_info) -> bool;
    unsafe extern "C" fn call(library: *mut dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes a library, and the visitor that it was given below.
        unsafe { (*visitor.cast::<Visitor<'_>>())(&*library) }.into()
    }
    let mut found = None;
    let mut visitor: Visitor<'_> = &mut |library| {
        found = visit(library);
        found.is_some()
    };
    // SAFETY: the visitor outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visitor).cast()) };
    found
}

/// The count. It includes the program itself, and so is never zero.
pub(super) fn count() -> u64 {
    find_library(|library| Some(library.dlpi_adds)).unwrap_or(1)
}

/// The one word of the loader that holds the count both before and after a library has come and gone.
pub(super) fn word() -> Option<&'static AtomicU64> {
    let (before, earlier) = words_with_count()?;
    for name in INERT {
        // SAFETY: the library has no initialisers that matter, and only our own handle is closed.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            if handle.is_null() { _ = libc::dlerror() } else { _ = libc::dlclose(handle) }
        }
        let (after, mut words) = words_with_count()?;
        words.retain(|word| earlier.iter().any(|other| ptr::eq(*word, *other)));
        if let (true, &[word]) = (after > before, &words[..]) {
            return Some(word);
        }
    }
    None
}

/// The count, and the loader's variables that equal it.
fn words_with_count() -> Option<(u64, Vec<&'static AtomicU64>)> {
    // SAFETY: it has no preconditions.
    let loader = Some(unsafe { libc::getauxval(libc::AT_BASE) }).filter(|base| *base != 0)?;
    find_library(|library| {
        (library.dlpi_addr == loader).then(|| {
            // SAFETY: this is the loader.
            let words = unsafe { variables(library) }.filter(|word| word.load(Relaxed) == library.dlpi_adds);
            (library.dlpi_adds, words.collect())
        })
    })
}

/// The words of a library's writable segments.
///
/// # Safety
/// It must never be unloaded.
unsafe fn variables(library: &dl_phdr_info) -> impl Iterator<Item = &'static AtomicU64> {
    const WORD: usize = size_of::<u64>();
    // SAFETY: the loader gives this many headers.
    let headers = unsafe { slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
    let writable = headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W != 0);
    writable.flat_map(|segment| {
        let start = (library.dlpi_addr + segment.p_vaddr) as usize;
        let (first, end) = (start.next_multiple_of(WORD), start + segment.p_memsz as usize);
        // SAFETY: the segment stays mapped, and any bits make a valid word.
        unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(first), end.saturating_sub(first) / WORD)
        }
    })
}
