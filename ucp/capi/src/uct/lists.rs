//! Names and lists, as the queries take and return them.

use std::ffi::{c_char, c_uint};
use std::ptr;

use rucx_ucs::{Result, Status};

use crate::convert::{c_copy, copy_text, invalid, non_null, text};

/// As much of `name` as a field of `N` bytes holds.
pub fn name_field<const N: usize>(name: &str) -> [c_char; N] {
    let mut field = [0; N];
    // SAFETY: the room given is that of `field`.
    unsafe { copy_text(name.as_bytes(), field.as_mut_ptr(), N) };
    field
}

/// The one of `items` that the caller means. It may know only the start of the name, from a field of `N` bytes.
pub unsafe fn named<T, const N: usize>(
    what: &str,
    wanted: *const c_char,
    items: Vec<T>,
    name: fn(&T) -> &str,
) -> Result<T> {
    let wanted = text(wanted).ok_or_else(|| invalid(format!("the name of the {what} is NULL")))?;
    let names: Vec<_> = items.iter().map(name).collect();
    let missing = format!("there is no {what} {wanted:?} here, only {names:?}");
    let found = items.into_iter().find(|item| name_field::<N>(name(item)) == name_field(&wanted));
    found.ok_or_else(|| Status::NoDevice.because(missing))
}

/// Gives the caller `items` in memory that `free` releases.
pub unsafe fn hand_over_list<T>(items: &[T], list: *mut *mut T, count: *mut c_uint) -> Result<()> {
    non_null(list, "the place for the list")?;
    non_null(count, "the place for its length")?;
    let copy = c_copy(&[], size_of_val(items).max(1))?.cast();
    ptr::copy_nonoverlapping(items.as_ptr(), copy, items.len());
    list.write(copy);
    count.write(items.len() as c_uint);
    Ok(())
}
