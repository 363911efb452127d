//! Private buffers that are kept ready for a device to copy.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rucx_ucp::raw::{Pinned, Span};
use rucx_ucs::fork::Epoch;
use rucx_ucs::futex::{Mutex, MutexGuard};
use rucx_ucs::{Result, Status};

use crate::address::can_be_private;
use crate::space::Space;

/// By first address. A pin belongs to a worker, and so there is one only while the rank is a member.
type Buffers = BTreeMap<usize, (Span, Option<Pinned>)>;

/// A pool's buffers, each of which stays valid for as long as it is listed.
#[derive(Clone)]
pub(crate) struct Registrations {
    buffers: Arc<Mutex<Buffers>>,
    epoch: Epoch,
}

impl Registrations {
    pub fn new() -> Registrations {
        Registrations { buffers: Arc::default(), epoch: Epoch::now() }
    }

    /// `None` in a forked child, where a thread that no longer exists may hold the lock.
    fn lock(&self) -> Option<MutexGuard<'_, Buffers>> {
        self.epoch.is_current().then(|| self.buffers.lock())
    }

    /// # Safety
    /// The `len` bytes at `start` must stay valid for as long as they are listed.
    pub unsafe fn add(&self, space: &Space, start: *mut u8, len: usize) -> Result<()> {
        space.group.client().check_ours()?;
        if len == 0 || !can_be_private(start.addr(), len) {
            return Err(
                Status::InvalidParam.because(format!("{len} bytes at {start:p} are no private buffer"))
            );
        }
        let (buffer, mut buffers) = (Span::new(start, len), self.buffers.lock());
        match buffers.get(&start.addr()).map(|(known, _)| known.len()) {
            Some(known) if known == len => Ok(()),
            Some(known) => Err(Status::AlreadyExists
                .because(format!("{start:p} is registered with {known} bytes, not {len}"))),
            None => {
                // SAFETY: the caller's promise.
                let pinned = unsafe { space.pin(buffer) }?;
                buffers.insert(start.addr(), (buffer, pinned));
                Ok(())
            }
        }
    }

    /// Follows a join or a leave. A buffer that cannot be pinned is copied as any other.
    pub fn renew(&self, space: &Space) {
        for (buffer, pinned) in self.lock().iter_mut().flat_map(|buffers| buffers.values_mut()) {
            // SAFETY: it is listed.
            *pinned = unsafe { space.pin(*buffer) }.ok().flatten();
        }
    }

    pub fn remove(&self, start: *const u8) {
        self.lock().and_then(|mut buffers| buffers.remove(&start.addr()));
    }

    pub fn clear(&self) {
        self.lock().into_iter().for_each(|mut buffers| buffers.clear());
    }
}

/// Bytes that stay registered with the RDMA devices and the GPU until they are dropped. They are used as a slice.
pub struct Registered {
    registrations: Registrations,
    bytes: Vec<u8>,
}

impl Registered {
    pub(crate) fn new(registrations: Registrations, bytes: Vec<u8>) -> Registered {
        Registered { registrations, bytes }
    }

    /// Ends the registration.
    pub fn into_vec(mut self) -> Vec<u8> {
        self.registrations.remove(self.bytes.as_ptr());
        std::mem::take(&mut self.bytes)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.registrations.remove(self.bytes.as_ptr());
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
