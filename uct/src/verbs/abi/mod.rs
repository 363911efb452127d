//! The binary interface of libibverbs and librdmacm, as far as rucx uses it, so that building needs no headers.
//!
//! `tests/verbs-abi` reads `types.rs` and `functions.rs` with macros of its own, and so holds every line of them to
//! the headers.
#![allow(unsafe_code, non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::marker::{PhantomData, PhantomPinned};

/// Objects that rucx only points at.
macro_rules! opaque {
    ($($name:ident),*) => {$(
        #[repr(C)]
        pub struct $name([u8; 0], PhantomData<(*mut u8, PhantomPinned)>);
    )*};
}

/// A C enumeration. It stays a number, since a newer library or kernel may return a value that is not listed.
macro_rules! values {
    ($name:ident: $integer:ty { $($constant:ident = $value:expr,)* }) => {
        pub mod $name {
            pub type Type = $integer;
            $(pub const $constant: Type = $value;)*
        }
    };
}

macro_rules! flags {
    ($name:ident { $($flag:ident = $value:expr,)* }) => {
        bitflags::bitflags! {
            #[derive(Clone, Copy)]
            pub struct $name: c_uint {
                $(const $flag = $value;)*
            }
        }
    };
}

/// A `whole` structure or union, or the `start` of one that only the library allocates.
///
/// `field = other` is called `other` in the reference, and `field = first..last` covers members that rucx leaves alone.
macro_rules! layout {
    ($extent:ident $kind:tt $name:ident $(= $reference:ident)? {
        $($field:ident $(= $first:ident $(..$last:ident)?)?: $type:ty,)*
    }) => {
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub $kind $name {
            $(pub $field: $type,)*
        }
    };
}

include!("types.rs");

// The data path is inline in the header: it calls the provider through the table in a device's context.

/// # Safety
/// `queue` must be alive, and `into` have room for `most` entries.
#[inline(always)]
pub unsafe fn ibv_poll_cq(queue: *mut ibv_cq, most: c_int, into: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { ((*(*queue).context).ops.poll_cq)(queue, most, into) }
}

/// # Safety
/// `queue` must be alive.
pub unsafe fn ibv_req_notify_cq(queue: *mut ibv_cq, only_solicited: c_int) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { ((*(*queue).context).ops.req_notify_cq)(queue, only_solicited) }
}

/// # Safety
/// `queue` must be alive, and `list` complete. Its buffers belong to the device until they complete.
#[inline(always)]
pub unsafe fn ibv_post_srq_recv(
    queue: *mut ibv_srq,
    list: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { ((*(*queue).context).ops.post_srq_recv)(queue, list, refused) }
}

/// # Safety
/// As for [`ibv_post_srq_recv`].
#[inline(always)]
pub unsafe fn ibv_post_send(
    queue: *mut ibv_qp,
    list: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { ((*(*queue).context).ops.post_send)(queue, list, refused) }
}
