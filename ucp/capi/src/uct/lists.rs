//! Names and lists, as the queries take and return them.

use std::ffi::{c_char, c_uint};
use std::ptr;

use rucx_ucs::{Result, Status};

use crate::boundary::{Out, c_copy, invalid, name_field, text};

/// The one of `items` that the caller means. It may know only the start of the name, from a field of `N` bytes.
pub unsafe fn named<T, const N: usize>(
    what: &str,
    wanted: *const c_char,
    items: Vec<T>,
    name: fn(&T) -> &str,
) -> Result<T> {
    // SAFETY: the caller's name is null or a C string.
    let wanted = unsafe { text(wanted) }.ok_or_else(|| invalid(format!("the name of the {what} is NULL")))?;
    let names: Vec<_> = items.iter().map(name).collect();
    let missing = format!("there is no {what} {wanted:?} here, only {names:?}");
    let found = items.into_iter().find(|item| name_field::<N>(name(item)) == name_field(&wanted));
    found.ok_or_else(|| Status::NoDevice.because(missing))
}

/// The caller's places for a list and its length.
pub struct OutList<T>(Out<*mut T>, Out<c_uint>);

impl<T> OutList<T> {
    pub unsafe fn new(list: *mut *mut T, count: *mut c_uint) -> Result<OutList<T>> {
        // SAFETY: both are null or writable.
        unsafe {
            Ok(OutList(
                Out::new(list, "the place for the list")?,
                Out::new(count, "the place for its length")?,
            ))
        }
    }

    /// Gives the caller `items` in memory that `free` releases.
    pub fn set(&self, items: &[T]) -> Result<()> {
        let copy = c_copy(&[], size_of_val(items).max(1))?.cast();
        // SAFETY: the allocation is fresh, and long enough.
        unsafe { ptr::copy_nonoverlapping(items.as_ptr(), copy, items.len()) };
        self.0.set(copy);
        self.1.set(items.len() as c_uint);
        Ok(())
    }
}
