//! The caller's pointers as types. Making one is unsafe, and using it is not.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use rucx_ucs::Result;

use super::status::{non_null, null};

/// A caller's struct that starts with a mask. It may be partly uninitialised or shorter than ours, so only `has!`,
/// `given!` and `answer!` reach into it.
pub struct Fields<T>(NonNull<T>);

impl<T> Clone for Fields<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Fields<T> {}

impl<T> Fields<T> {
    /// # Safety
    /// The mask and the fields that it names must be readable, and writable if they are to be answered.
    #[inline(always)]
    pub unsafe fn new(pointer: *const T, what: &str) -> Result<Fields<T>> {
        NonNull::new(pointer.cast_mut()).map(Fields).ok_or_else(|| null(what))
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Whether the mask of some [`Fields`] has `$bit`.
macro_rules! has {
    ($fields:expr, $bit:expr) => {{
        let pointer = $crate::boundary::Fields::as_ptr($fields);
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: the promise made to `Fields::new`.
        let mask = unsafe { (*pointer).field_mask };
        mask & $bit as u64 != 0
    }};
}

/// A field, if the mask names it. An enum is read `as u32`, since C may put any number there.
macro_rules! given {
    ($fields:expr, $bit:expr, $field:ident) => {
        given!(@if $fields, $bit, |pointer| (*pointer).$field)
    };
    ($fields:expr, $bit:expr, $field:ident as u32) => {
        given!(@if $fields, $bit, |pointer| (&raw const (*pointer).$field).cast::<u32>().read())
    };
    ($fields:expr, $bit:expr, $field:ident as text) => {
        given!(@if $fields, $bit, |pointer| $crate::boundary::text((*pointer).$field)).flatten()
    };
    ($fields:expr, $bit:expr, $field:ident as socket_address) => {
        given!(@if $fields, $bit, |pointer| $crate::boundary::socket_address((*pointer).$field.addr))
    };
    (@if $fields:expr, $bit:expr, |$pointer:ident| $read:expr) => {
        if has!($fields, $bit) {
            let $pointer = $crate::boundary::Fields::as_ptr($fields);
            #[allow(unsafe_code, unused_unsafe)]
            // SAFETY: the mask names the field.
            let value = unsafe { $read };
            Some(value)
        } else {
            None
        }
    };
}

/// Fills a field of a query's answer, if the mask asks for it.
macro_rules! answer {
    ($fields:expr, $bit:expr, $field:ident = $value:expr) => {
        if has!($fields, $bit) {
            let (pointer, value) = ($crate::boundary::Fields::as_ptr($fields), $value);
            #[allow(unsafe_code, unused_unsafe)]
            // SAFETY: the mask names the field.
            let () = unsafe { (&raw mut (*pointer).$field).write(value) };
        }
    };
}

/// The caller's place for a result.
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    /// # Safety
    /// `place` must be null or writable.
    #[inline(always)]
    pub unsafe fn optional(place: *mut T) -> Option<Out<T>> {
        NonNull::new(place).map(Out)
    }

    /// # Safety
    /// As above.
    #[inline(always)]
    pub unsafe fn new(place: *mut T, what: &str) -> Result<Out<T>> {
        NonNull::new(place).map(Out).ok_or_else(|| null(what))
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: the promise made to the constructor.
        unsafe { self.0.write(value) }
    }
}

/// What a handle points to. It lives until it is [taken](Object::take) back.
pub trait Object: Sized + 'static {
    /// The struct that the header declares for it.
    type Opaque;
    /// What an error calls it.
    const NAME: &str;

    #[inline(always)]
    fn handle(&self) -> *mut Self::Opaque {
        ptr::from_ref(self).cast_mut().cast()
    }

    fn into_handle(self) -> *mut Self::Opaque {
        Box::into_raw(Box::new(self)).cast()
    }

    /// # Safety
    /// `handle` must be null or live.
    #[inline(always)]
    unsafe fn optional(handle: *const Self::Opaque) -> Option<&'static Self> {
        // SAFETY: a live handle is a leaked box.
        unsafe { handle.cast::<Self>().as_ref() }
    }

    /// # Safety
    /// As above.
    #[inline(always)]
    unsafe fn of(handle: *const Self::Opaque) -> Result<&'static Self> {
        // SAFETY: the same promise.
        unsafe { Self::optional(handle) }.ok_or_else(|| null(Self::NAME))
    }

    /// # Safety
    /// `handle` must be null or live, and neither it nor a reference to its object may be used again.
    unsafe fn take(handle: *mut Self::Opaque) -> Result<Box<Self>> {
        non_null(handle, Self::NAME)?;
        // SAFETY: a live handle is a leaked box.
        Ok(unsafe { Box::from_raw(handle.cast()) })
    }
}

/// Makes `$object` the [`Object`] behind handles to `$opaque`.
macro_rules! object {
    ($object:ty, $opaque:ty, $name:literal) => {
        impl $crate::boundary::Object for $object {
            type Opaque = $opaque;
            const NAME: &str = $name;
        }
    };
}

/// What a pointer to a whole value points to.
///
/// # Safety
/// `pointer` must be null or valid for `'a`.
#[inline(always)]
pub unsafe fn value<'a, T>(pointer: *const T, what: &str) -> Result<&'a T> {
    // SAFETY: the same promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(what))
}

/// Like `slice::from_raw_parts`, but C passes any pointer with a count of 0.
#[inline]
pub unsafe fn slice<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    non_null(start, what)?;
    // SAFETY: the same promise, and it is not null.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}
