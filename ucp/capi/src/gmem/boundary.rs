//! How arguments come in, and how results and their causes go out.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};

use rucx_gmem::{Direction, Memory, Secret};
use rucx_ucs::Result;

use crate::abi::ucs_status_t;
use crate::boundary::{Object, Out, guard, invalid, non_null, slice};

/// A struct that claims to be longer than this was not initialised.
const LONGEST_PARAMS: usize = 4096;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's last failed call failed. The text is valid until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn rucx_gmem_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an export.
#[inline(always)]
pub(super) fn call(body: impl FnOnce() -> Result<()>) -> ucs_status_t {
    guard(|| Ok(body().map_or_else(remember, |()| ucs_status_t::OK)))
}

#[cold]
fn remember(error: rucx_ucs::Error) -> ucs_status_t {
    rucx_ucs::debug!("{error}");
    let _ = LAST_ERROR.try_with(|text| text.replace(CString::new(error.to_string()).unwrap_or_default()));
    error.status().into()
}

/// The place for an export's one output.
pub(super) unsafe fn output<T>(to: *mut T) -> Result<Out<T>> {
    // SAFETY: it is null or writable.
    unsafe { Out::new(to, "the place for the result") }
}

/// Runs the body of an export that has one output.
pub(super) fn answer<T>(to: Result<Out<T>>, body: impl FnOnce() -> Result<T>) -> ucs_status_t {
    call(|| to.and_then(|to| body().map(|value| to.set(value))))
}

pub(super) unsafe fn destroy<T: Object>(handle: *mut T::Opaque) {
    guard(|| {
        // SAFETY: the caller gives the handle up.
        drop(unsafe { T::take(handle) });
        Ok(())
    })
}

/// A struct that starts with its size. A newer program's is taken if it uses none of its further fields.
pub(super) unsafe fn sized<'a, T>(params: *const T) -> Result<&'a T> {
    // SAFETY: the struct starts with its size, and is as long as that says.
    unsafe {
        non_null(params, "the parameters")?;
        let (given, known) = (params.cast::<usize>().read(), size_of::<T>());
        if !(known..=LONGEST_PARAMS).contains(&given) {
            return Err(invalid(format!("struct_size is {given}, and not {known}")));
        }
        if bytes(params.cast(), given, "the parameters")?[known..].iter().any(|&byte| byte != 0) {
            return Err(invalid("the parameters use a field that this version of rucx lacks"));
        }
        Ok(&*params)
    }
}

/// Which of the `known` flags are set.
#[inline(always)]
pub(super) fn flags<const N: usize>(given: u32, known: [u32; N]) -> Result<[bool; N]> {
    match known.iter().fold(given, |rest, flag| rest & !flag) {
        0 => Ok(known.map(|flag| given & flag != 0)),
        unknown => Err(invalid(format!("the flags {unknown:#x} are unknown"))),
    }
}

pub(super) unsafe fn string<'a>(text: *const c_char, what: &str) -> Result<&'a str> {
    non_null(text, what)?;
    // SAFETY: it is a C string.
    unsafe { CStr::from_ptr(text) }.to_str().map_err(|_| invalid(format!("{what} is not UTF-8")))
}

pub(super) unsafe fn array<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count.saturating_mul(size_of::<T>()) > u32::MAX as usize {
        return Err(invalid(format!("the length of {what}, {count}, is too great")));
    }
    // SAFETY: the caller has so many there.
    unsafe { slice(start, count, what) }
}

pub(super) unsafe fn bytes<'a>(start: *const c_void, length: usize, what: &str) -> Result<&'a [u8]> {
    // SAFETY: the caller has so many there.
    unsafe { array(start.cast(), length, what) }
}

pub(super) unsafe fn secret_of(start: *const c_void, length: usize) -> Result<Secret> {
    if start.is_null() && length == 0 {
        Ok(Secret::default())
    } else {
        // SAFETY: the caller has so many bytes there.
        Secret::new(unsafe { bytes(start, length, "the secret") }?)
    }
}

pub(super) fn memory_of(number: u32) -> Result<Memory> {
    let known = [Memory::Host, Memory::Device].get(number as usize).copied();
    known.ok_or_else(|| invalid(format!("{number} is no kind of memory")))
}

#[inline(always)]
pub(super) fn direction_of(number: u32) -> Result<Direction> {
    Direction::ALL.get(number as usize).copied().ok_or_else(|| invalid(format!("{number} is no direction")))
}
