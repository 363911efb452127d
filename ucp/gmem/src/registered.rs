//! Private buffers that are kept ready for a device to copy.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};

use parking_lot::Mutex;
use rucx_ucp::raw::{Pinned, Span};
use rucx_ucs::{Result, Status};

use crate::Pool;
use crate::address::can_be_private;

/// The length and the registration of the buffer at each address.
pub(crate) type Registrations = Mutex<BTreeMap<usize, (usize, Pinned)>>;

/// Bytes that stay registered with the RDMA devices and the GPU until they are dropped. They are used as a slice.
pub struct Registered {
    /// First, so that it ends before the bytes are freed.
    _pinned: Pinned,
    bytes: Vec<u8>,
}

impl Pool {
    /// Registers a buffer once, so that no copy has to register it or go through another.
    ///
    /// CUDA pins whole pages, and refuses a copy of the program's own that runs from pinned pages into others.
    pub fn register(&self, mut bytes: Vec<u8>) -> Result<Registered> {
        // SAFETY: the bytes neither move nor are freed while `Registered` has them.
        Ok(Registered { _pinned: unsafe { self.pin(Span::of_mut(&mut bytes)) }?, bytes })
    }

    /// The same for host or device memory that the caller keeps. Repeating it with the same length is harmless.
    ///
    /// # Safety
    /// The `len` bytes at `start` must stay valid until they are unregistered, or the pool is dropped.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize) -> Result<()> {
        self.space.group.client().check_ours()?;
        let mut registrations = self.registrations.lock();
        match registrations.get(&start.addr()) {
            Some(&(known, _)) if known == len => Ok(()),
            Some((known, _)) => Err(Status::AlreadyExists
                .because(format!("{start:p} is registered with {known} bytes, not {len}"))),
            None => {
                // SAFETY: the caller's promise.
                let pinned = unsafe { self.pin(Span::new(start, len)) }?;
                registrations.insert(start.addr(), (len, pinned));
                Ok(())
            }
        }
    }

    /// Undoes [`Pool::register_raw`]. An address that is not registered is harmless.
    pub fn unregister(&self, start: *mut u8) {
        if !self.space.group.client().is_inherited() {
            self.registrations.lock().remove(&start.addr());
        }
    }

    /// # Safety
    /// `buffer` must outlive the result.
    unsafe fn pin(&self, buffer: Span) -> Result<Pinned> {
        let (start, len) = (buffer.start(), buffer.len());
        if len == 0 || !can_be_private(start.addr(), len) {
            return Err(
                Status::InvalidParam.because(format!("{len} bytes at {start:p} are no private buffer"))
            );
        }
        // SAFETY: the caller's promise.
        unsafe { self.space.carrier()?.worker.enter().pin(buffer) }
    }
}

impl Registered {
    /// Ends the registration.
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes
    }
}

impl Deref for Registered {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Registered {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl fmt::Debug for Registered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registered({} bytes)", self.len())
    }
}
