//! C's strings, streams and socket addresses, to and from Rust's.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::net::SocketAddr;
use std::{fmt, ptr};

use rucx_ucs::{Result, Status};
use socket2::SockAddr;

use super::status::{invalid, non_null};

pub unsafe fn text<'a>(string: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: a C string ends with its terminator.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy())
}

/// Copies as much of `text` as fits in `room` bytes with its terminator.
pub unsafe fn copy_text(text: &[u8], to: *mut c_char, room: usize) {
    if let Some(room) = room.checked_sub(1) {
        let length = text.len().min(room);
        // SAFETY: the text and its terminator fit the room that the caller has.
        unsafe {
            ptr::copy(text.as_ptr().cast(), to, length);
            to.add(length).write(0);
        }
    }
}

/// As much of `name` as a field of `N` bytes holds.
pub fn name_field<const N: usize>(name: &str) -> [c_char; N] {
    let mut field = [0; N];
    // SAFETY: the room given is that of `field`.
    unsafe { copy_text(name.as_bytes(), field.as_mut_ptr(), N) };
    field
}

/// `bytes` at the start of `room` zeroed ones, for `free` to release.
pub fn c_copy(bytes: &[u8], room: usize) -> Result<*mut c_void> {
    // SAFETY: the copy goes to a fresh allocation that is at least as long.
    unsafe {
        let copy = libc::calloc(room.max(bytes.len()), 1);
        if copy.is_null() {
            return Err(Status::NoMemory.into());
        }
        ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len());
        Ok(copy)
    }
}

/// Reads as many bytes as the address's family has, since callers overstate `addrlen`.
pub unsafe fn socket_address(address: *const libc::sockaddr) -> Result<SocketAddr> {
    non_null(address, "the socket address")?;
    // SAFETY: every socket address has its family.
    let length = match i32::from(unsafe { (&raw const (*address).sa_family).read_unaligned() }) {
        libc::AF_INET => size_of::<libc::sockaddr_in>(),
        libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
        family => return Err(invalid(format!("address family {family} is neither IPv4 nor IPv6"))),
    };
    // SAFETY: the address is as long as its family says, and the storage holds any.
    let copied = unsafe {
        SockAddr::try_init(|storage, stored| {
            ptr::copy_nonoverlapping(address.cast::<u8>(), storage.cast(), length);
            stored.write(length as libc::socklen_t);
            Ok(())
        })
    };
    copied.ok().and_then(|((), address)| address.as_socket()).ok_or(Status::InvalidAddr.into())
}

pub fn socket_storage(address: SocketAddr) -> libc::sockaddr_storage {
    // SAFETY: both types are the platform's `sockaddr_storage`.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}

/// A C stream that is open for writing.
pub struct Stream(*mut libc::FILE);

impl Stream {
    pub unsafe fn new(stream: *mut libc::FILE) -> Result<Stream> {
        non_null(stream, "the stream").map(|()| Stream(stream))
    }

    /// Writes what `compose` makes. A failure to write shows in the stream's own error flag.
    pub fn print(&self, compose: impl FnOnce(&mut String) -> fmt::Result) -> Result<()> {
        let mut out = String::new();
        compose(&mut out).map_err(|_| Status::Io)?;
        // SAFETY: the stream is open, and the length is the text's own.
        unsafe { libc::fwrite(out.as_ptr().cast(), 1, out.len(), self.0) };
        Ok(())
    }
}
