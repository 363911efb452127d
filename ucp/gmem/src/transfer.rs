//! The description of one copy.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use rucx_ucp::GpuBuffer;
use rucx_ucp::raw::Span;

use crate::GlobalAddress;

/// From what kind of memory to what kind a copy goes.
///
/// Device and host memory are the caller's own. Global memory is either part of a pool, whoever owns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names say it")]
pub enum Direction {
    DeviceToGlobal,
    GlobalToDevice,
    GlobalToHost,
    HostToGlobal,
    DeviceToGlobalHost,
    GlobalHostToDevice,
    GlobalHostToHost,
    HostToGlobalHost,
    GlobalToGlobal,
    /// Whichever the addresses say. At least one must be global.
    Auto,
}

/// What a direction asks of one of its addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Host,
    Device,
    Global,
    GlobalHost,
    Any,
}

impl Direction {
    /// All ten, in the order of their numbers in C.
    pub const ALL: &[Direction] = {
        use Direction::*;
        &[
            DeviceToGlobal,
            GlobalToDevice,
            GlobalToHost,
            HostToGlobal,
            DeviceToGlobalHost,
            GlobalHostToDevice,
            GlobalHostToHost,
            HostToGlobalHost,
            GlobalToGlobal,
            Auto,
        ]
    };

    /// The source's role, and the destination's.
    #[inline(always)]
    pub(crate) fn roles(self) -> (Role, Role) {
        match self {
            Direction::DeviceToGlobal => (Role::Device, Role::Global),
            Direction::GlobalToDevice => (Role::Global, Role::Device),
            Direction::GlobalToHost => (Role::Global, Role::Host),
            Direction::HostToGlobal => (Role::Host, Role::Global),
            Direction::DeviceToGlobalHost => (Role::Device, Role::GlobalHost),
            Direction::GlobalHostToDevice => (Role::GlobalHost, Role::Device),
            Direction::GlobalHostToHost => (Role::GlobalHost, Role::Host),
            Direction::HostToGlobalHost => (Role::Host, Role::GlobalHost),
            Direction::GlobalToGlobal => (Role::Global, Role::Global),
            Direction::Auto => (Role::Any, Role::Any),
        }
    }
}

/// One copy, which borrows its private side. Nothing is checked until a pool or a segment runs it.
#[derive(Debug)]
pub struct Transfer<'a> {
    pub(crate) to: Span,
    pub(crate) from: Span,
    pub(crate) direction: Direction,
    /// Its private side is a slice, so nobody need be asked what memory that is.
    pub(crate) is_slice: bool,
    buffer: PhantomData<&'a mut [u8]>,
}

impl<'a> Transfer<'a> {
    /// From a slice to global memory.
    #[inline]
    pub fn put(to: GlobalAddress, from: &'a [u8]) -> Transfer<'a> {
        Transfer::new(to.as_ptr(), from.as_ptr(), from.len(), Direction::HostToGlobal, true)
    }

    /// From global memory to a slice.
    #[inline]
    pub fn get(to: &'a mut [u8], from: GlobalAddress) -> Transfer<'a> {
        Transfer::new(to.as_mut_ptr(), from.as_ptr(), to.len(), Direction::GlobalToHost, true)
    }

    /// From all of a GPU's buffer to global memory. The kernels that write it must have ended.
    pub fn put_from_gpu(to: GlobalAddress, from: &'a GpuBuffer) -> Transfer<'a> {
        Transfer::new(to.as_ptr(), from.as_ptr(), from.len(), Direction::DeviceToGlobal, false)
    }

    /// From global memory to all of a GPU's buffer.
    pub fn get_to_gpu(to: &'a mut GpuBuffer, from: GlobalAddress) -> Transfer<'a> {
        Transfer::new(to.as_ptr(), from.as_ptr(), to.len(), Direction::GlobalToDevice, false)
    }

    /// From global memory to global memory. The two ranges must not overlap.
    #[inline]
    pub fn between(to: GlobalAddress, from: GlobalAddress, len: usize) -> Transfer<'a> {
        Transfer::new(to.as_ptr(), from.as_ptr(), len, Direction::GlobalToGlobal, false)
    }

    /// Between any addresses, in any direction.
    ///
    /// # Safety
    /// For `'a`, a private source must be `len` readable bytes, and a private destination `len` writable ones
    /// that nothing else uses.
    #[inline]
    pub unsafe fn raw(to: *mut u8, from: *const u8, len: usize, direction: Direction) -> Transfer<'a> {
        Transfer::new(to, from, len, direction, false)
    }

    #[inline(always)]
    fn new(to: *mut u8, from: *const u8, len: usize, direction: Direction, is_slice: bool) -> Transfer<'a> {
        let (to, from) = (Span::new(to, len), Span::new(from.cast_mut(), len));
        Transfer { to, from, direction, is_slice, buffer: PhantomData }
    }
}
