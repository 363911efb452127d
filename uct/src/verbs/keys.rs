//! What each of a device's keys allows, so that a processor can do the device's work while a rail is down.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use rucx_ucs::Result;
use rucx_ucs::sync::Mutex;

use super::abi::ibv_access_flags;
use crate::registration::Extent;
use crate::types::{Span, Target};

/// Why a processor has not copied something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The device would have refused it too.
    Refused,
    /// The pages are pinned and no longer mapped, or the kernel or the GPU refuses the copy.
    NeedsDevice,
}

/// The means of copying a GPU's memory, which belong to another component.
#[derive(Clone, Copy)]
pub struct Copier {
    pub is_on_gpu: fn(Span) -> bool,
    /// Its contract is that of [`Copier::copy`].
    pub by_gpu: unsafe fn(Span, Span) -> Result<()>,
}

impl Copier {
    /// Copies by the kernel, which gives an error where a processor would fault, or else by a GPU.
    ///
    /// # Safety
    /// `into` must be ours to write, as far as it is mapped. It is as long as `from`, and one of them is our own buffer.
    pub unsafe fn copy(self, into: Span, from: Span) -> Result<(), Obstacle> {
        let vector = |span: Span| libc::iovec { iov_base: span.start().cast(), iov_len: span.len() };
        // SAFETY: the caller's promise, and the kernel checks both ranges.
        let copied = unsafe { libc::process_vm_readv(libc::getpid(), &vector(into), 1, &vector(from), 1, 0) };
        if usize::try_from(copied) == Ok(from.len()) {
            return Ok(());
        }
        if ![into, from].into_iter().any(self.is_on_gpu) {
            return Err(Obstacle::NeedsDevice);
        }
        // SAFETY: the caller's promise. The processor touches only our own buffer, and the driver checks the other range.
        unsafe { (self.by_gpu)(into, from) }.map_err(|_| Obstacle::NeedsDevice)
    }
}

/// By remote key. A copy holds the lock, so none is under way once a key has been removed.
pub struct Keys {
    allowed: Mutex<BTreeMap<u32, (Extent, ibv_access_flags)>>,
    pub copier: Copier,
}

impl Keys {
    pub fn new(copier: Copier) -> Keys {
        Keys { allowed: Mutex::default(), copier }
    }

    pub fn add(&self, key: u32, pages: Extent, access: ibv_access_flags) {
        self.allowed.lock().insert(key, (pages, access));
    }

    pub fn remove(&self, key: u32) {
        self.allowed.lock().remove(&key);
    }

    pub fn read(&self, at: Target, into: &mut [u8]) -> Result<(), Obstacle> {
        let (len, right) = (into.len(), ibv_access_flags::IBV_ACCESS_REMOTE_READ);
        // SAFETY: `into` is borrowed.
        self.with(at, len, right, |place| unsafe { self.copier.copy(Span::of_mut(into), place) })
    }

    pub fn write(&self, at: Target, bytes: &[u8]) -> Result<(), Obstacle> {
        let right = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        // SAFETY: whoever registered the pages has let peers write them at any time.
        self.with(at, bytes.len(), right, |place| unsafe { self.copier.copy(place, Span::of(bytes)) })
    }

    fn with(
        &self,
        at: Target,
        len: usize,
        right: ibv_access_flags,
        copy: impl FnOnce(Span) -> Result<(), Obstacle>,
    ) -> Result<(), Obstacle> {
        let (keys, start) = (self.allowed.lock(), at.address.0 as usize);
        let allows = |(pages, access): &(Extent, ibv_access_flags)| {
            let room = start.checked_sub(pages.start).and_then(|offset| pages.len.checked_sub(offset));
            access.contains(right) && room.is_some_and(|room| len <= room)
        };
        match keys.get(&at.key).is_some_and(allows) {
            true => copy(Span::new(std::ptr::without_provenance_mut(start), len)),
            false => Err(Obstacle::Refused),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::RemoteAddress;

    const NO_GPU: Copier = Copier { is_on_gpu: |_| false, by_gpu: |_, _| Ok(()) };
    const READ: ibv_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_READ;
    const WRITE: ibv_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;

    #[test]
    fn a_key_allows_only_its_own_pages_and_rights_and_only_while_it_lasts() {
        let (keys, mut memory, mut read) = (Keys::new(NO_GPU), vec![0_u8; 16], [0; 4]);
        let start = memory.as_mut_ptr().expose_provenance();
        let at = |key, offset| Target { address: RemoteAddress((start + offset) as u64), key };
        keys.add(1, Extent::new(start + 4, 8), READ | WRITE);
        keys.add(2, Extent::new(start, 16), READ);
        assert_eq!((keys.write(at(1, 8), &[7; 4]), keys.read(at(2, 6), &mut read)), (Ok(()), Ok(())));
        for wrong in [at(1, 3), at(1, 9), at(1, 13), at(2, 0), at(3, 8)] {
            assert_eq!(keys.write(wrong, &[9; 4]), Err(Obstacle::Refused));
        }
        keys.remove(1);
        assert_eq!(keys.write(at(1, 8), &[9; 4]), Err(Obstacle::Refused));
        assert_eq!((read, memory), ([0, 0, 7, 7], [[0; 4], [0; 4], [7; 4], [0; 4]].concat()));
    }

    #[test]
    fn memory_that_a_processor_cannot_touch_is_left_to_the_device() {
        let (keys, at) = (Keys::new(NO_GPU), Target { address: RemoteAddress(8), key: 1 });
        keys.add(1, Extent::new(0, 4096), READ | WRITE);
        assert_eq!([keys.read(at, &mut [0]), keys.write(at, &[0])], [Err(Obstacle::NeedsDevice); 2]);
    }
}
