//! The string helpers that UCX's `ucx_perftest` uses.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use crate::boundary::copy_text;

/// Programs build these inline.
#[repr(C)]
pub struct StringBuffer {
    start: *mut c_char,
    length: usize,
    capacity: usize,
}

/// The marks in `capacity` of memory that is the program's own: UCX 1.13's, and 1.22's.
const FIXED_LOW: usize = 1;
const FIXED_HIGH: usize = 1 << (usize::BITS - 1);

impl StringBuffer {
    fn is_fixed(&self) -> bool {
        self.capacity & (FIXED_LOW | FIXED_HIGH) != 0
    }

    fn room(&self) -> usize {
        self.capacity & !if self.capacity & FIXED_HIGH != 0 { FIXED_HIGH } else { FIXED_LOW }
    }

    /// Cuts `text` short if the buffer is fixed, or cannot grow.
    pub unsafe extern "C" fn append(this: *mut StringBuffer, text: *const c_char) {
        // SAFETY: the buffer is the caller's, and has the length and the room that it says.
        unsafe {
            let (this, text) = (&mut *this, CStr::from_ptr(text).to_bytes());
            let needed = this.length + text.len() + 1;
            if needed > this.room() && !this.is_fixed() {
                let capacity = needed * 2;
                let start = libc::realloc(this.start.cast(), capacity);
                if !start.is_null() {
                    (this.start, this.capacity) = (start.cast(), capacity);
                }
            }
            let left = this.room().saturating_sub(this.length);
            copy_text(text, this.start.add(this.length), left);
            this.length += text.len().min(left.saturating_sub(1));
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_buffer_cstr(buffer: *const StringBuffer) -> *const c_char {
    // SAFETY: the buffer is the caller's, and has the length and the room that it says.
    unsafe { if (*buffer).length == 0 { c"".as_ptr() } else { (*buffer).start } }
}

/// Removes any of `characters` from the end; white space if it is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_buffer_rtrim(buffer: *mut StringBuffer, characters: *const c_char) {
    // SAFETY: the buffer is the caller's, and has the length and the room that it says.
    unsafe {
        let buffer = &mut *buffer;
        if buffer.length != 0 {
            let unwanted =
                if characters.is_null() { c" \t\n\x0b\x0c\r" } else { CStr::from_ptr(characters) }.to_bytes();
            let text = slice::from_raw_parts(buffer.start.cast::<u8>(), buffer.length);
            buffer.length = text.iter().rposition(|byte| !unwanted.contains(byte)).map_or(0, |last| last + 1);
            buffer.start.add(buffer.length).write(0);
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_buffer_cleanup(buffer: *mut StringBuffer) {
    // SAFETY: the buffer is the caller's, and has the length and the room that it says.
    unsafe {
        if !(*buffer).is_fixed() {
            libc::free(
                buffer.replace(StringBuffer { start: ptr::null_mut(), length: 0, capacity: 0 }).start.cast(),
            );
        }
    }
}

/// `from` need not be terminated within `room` bytes; `to` always is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_strncpy_safe(to: *mut c_char, from: *const c_char, room: usize) -> *mut c_char {
    // SAFETY: `to` has `room` bytes, and `from` has as many or a terminator.
    unsafe {
        copy_text(slice::from_raw_parts(from.cast(), libc::strnlen(from, room)), to, room);
        to
    }
}

/// `ucs_strncpy_safe`, with the rest of `to` zeroed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_strncpy_zero(to: *mut c_char, from: *const c_char, room: usize) {
    // SAFETY: `to` has `room` bytes, and `from` has as many or a terminator.
    unsafe {
        to.write_bytes(0, room);
        ucs_strncpy_safe(to, from, room);
    }
}
