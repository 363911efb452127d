//! The table in which a target checks its peers' operations, whatever they have checked, and applies them.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use rucx_ucs::futex::RwLock;
use rucx_ucs::sync::Mutex;
use rucx_ucs::tsan::Checking;
use rucx_ucs::{Result, Status, memcheck};
use rucx_uct::gpu::{self, Pinnable};
use rucx_uct::{Allocation, Bytes, BytesMut, Domain, Mapping, RemoteAddress, Span};

use super::gpu_region::GpuRegion;
use super::guests::{Guest, Guests};
use crate::access::{Access, Array, Atomic, Bounds, Window, stale_key};
use crate::datatype::HeapBuf;
use crate::types::RegionId;

/// Memory that rucx allocated.
pub(crate) enum Backing {
    /// By this transport's domain, so that its peers can map it.
    Shared(&'static str, Box<dyn Allocation>),
    Private(Mapping),
    Gpu(gpu::Memory),
}

impl Backing {
    pub fn span(&self) -> Span {
        match self {
            Backing::Shared(_, allocation) => allocation.span(),
            Backing::Private(mapping) => mapping.span(),
            Backing::Gpu(memory) => memory.span(),
        }
    }
}

pub(super) struct Entry {
    pub memory: Span,
    pub bounds: Bounds,
    /// Set if the processor cannot touch the memory.
    pub gpu: Option<Box<GpuRegion>>,
    /// Dropping them may wait for a peer, so an entry is dropped outside the table's lock.
    pub guests: Mutex<Guests>,
    pub _pinnable: Option<Pinnable>,
    /// Declared, and so dropped, last.
    pub backing: Option<Arc<Backing>>,
}

impl Entry {
    /// Its memory, which only the driver may touch if it is a GPU's.
    fn window(&self) -> Window<'_> {
        // SAFETY: a region's memory is valid for as long as its entry exists.
        unsafe { Window::new(self.memory, self.bounds) }
    }

    fn on_host(&self) -> Result<&Entry> {
        if self.gpu.is_none() { Ok(self) } else { Err(Status::Unsupported.because("the region is a GPU's")) }
    }

    /// Lets `change` run atomics on the `len` bytes at `at`, which must have been admitted.
    fn update<T>(
        &self,
        at: RemoteAddress,
        len: usize,
        change: impl FnOnce(Window<'_>) -> Result<T>,
    ) -> Result<T> {
        let Some(gpu) = &self.gpu else { return change(self.window()) };
        // SAFETY: those bytes of the copy are valid, and an atomic touches no others.
        let on_copy = |copy| change(unsafe { Window::new(copy, self.bounds) });
        gpu.update(at.0.wrapping_sub(self.bounds.start.0) as usize, len, on_copy)?
    }
}

/// A context's regions.
#[derive(Default)]
pub(crate) struct Regions(RwLock<BTreeMap<RegionId, Entry>>);

impl Regions {
    /// What is done to a region here is a peer's doing, like a device's, and programs order it by means that
    /// ThreadSanitizer cannot see.
    #[inline]
    fn with<T>(&self, id: RegionId, use_it: impl FnOnce(Result<&Entry>) -> T) -> T {
        let (entries, _checking) = (self.0.read(), Checking::off());
        use_it(entries.get(&id).ok_or_else(stale_key))
    }

    pub(super) fn insert(&self, id: RegionId, entry: Entry) {
        let _checking = Checking::off();
        self.0.write().insert(id, entry);
    }

    pub(super) fn remove(&self, id: RegionId) -> Option<Entry> {
        let _checking = Checking::off();
        self.0.write().remove(&id)
    }

    pub(super) fn backing(&self, id: RegionId) -> Result<Option<Arc<Backing>>> {
        self.with(id, |entry| Ok(entry?.backing.clone()))
    }

    /// The offset of the `len` bytes at `at`, if a peer may do that to them.
    pub fn admit(&self, id: RegionId, at: RemoteAddress, len: usize, needs: Access) -> Result<usize> {
        self.with(id, |entry| entry?.bounds.admit(at, len, needs))
    }

    /// What a peer needs to copy to and from a region by itself: the bounds, and the key of the gate. `sharer`
    /// allocates that.
    pub fn admit_guest(&self, id: RegionId, guest: Guest, sharer: &Domain) -> Result<(Bounds, Vec<u8>)> {
        self.with(id, |entry| {
            let Entry { memory, bounds, guests, .. } = entry?.on_host()?;
            let gate = guests.lock().admit(guest, sharer)?;
            // Memcheck does not see what another process writes.
            if bounds.access.contains(Access::REMOTE_WRITE) {
                memcheck::mark_defined(memory.start(), memory.len());
            }
            Ok((*bounds, gate))
        })
    }

    /// Frees the gates that only `guest` needed.
    pub fn dismiss_guest(&self, guest: Guest) {
        let (entries, _checking) = (self.0.read(), Checking::off());
        entries.values().for_each(|entry| entry.guests.lock().dismiss(guest));
    }

    /// Lends `use_it` a region of the host's memory, with its guests.
    pub fn lend<T>(
        &self,
        id: RegionId,
        use_it: impl FnOnce(Window<'_>, &Mutex<Guests>) -> Result<T>,
    ) -> Result<T> {
        self.with(id, |entry| entry?.on_host().and_then(|entry| use_it(entry.window(), &entry.guests)))
    }

    /// Lets `fill` write some of the `len` bytes at `at`, and say how many. They are there once they are all written.
    #[inline]
    pub fn fill(
        &self,
        id: RegionId,
        at: RemoteAddress,
        len: usize,
        fill: impl FnOnce(&[BytesMut<'_>]) -> usize,
    ) -> Result<usize> {
        self.with(id, |entry| {
            let entry = entry?;
            let room = entry.window().write(at, len)?;
            let Some(gpu) = &entry.gpu else { return Ok(fill(&[room])) };
            // SAFETY: it is a staging buffer, which is ours during the call.
            let stage = |room| fill(&[unsafe { BytesMut::new(room) }]);
            let filled = gpu.fill(at.0.wrapping_sub(entry.bounds.start.0) as usize, len, stage);
            if filled.is_none_or(|filled| filled == len) {
                gpu.settle()?;
            }
            filled.ok_or_else(stale_key)
        })
    }

    /// Writes all of `data` at `at`.
    #[inline]
    pub fn write(&self, id: RegionId, at: RemoteAddress, data: Bytes<'_>) -> Result<()> {
        let mut done = 0;
        while done < data.len() {
            let rest = data.skip(done);
            done += self.fill(id, at.offset(done), rest.len(), |room| room[0].copy_from(rest))?;
        }
        Ok(())
    }

    /// Sends what is staged of an unfinished put to the device, where it would otherwise land over newer data.
    pub fn settle(&self, id: RegionId) {
        self.with(id, |entry| _ = entry.ok().and_then(|entry| entry.gpu.as_ref()).map(|gpu| gpu.settle()));
    }

    /// Shows `use_it` the bytes of each of `parts` in turn, until it fails.
    pub fn read(
        &self,
        id: RegionId,
        mut parts: impl Iterator<Item = (RemoteAddress, usize)>,
        mut use_it: impl FnMut(Result<Bytes<'_>>) -> Result<()>,
    ) -> Result<()> {
        self.with(id, |entry| {
            let gpu = entry.as_ref().ok().and_then(|entry| entry.gpu.as_ref());
            parts.try_for_each(|(at, len)| {
                match (entry.clone().and_then(|entry| entry.window().read(at, len)), gpu) {
                    (Ok(part), Some(gpu)) => gpu.read(part.span(), &mut use_it),
                    (part, _) => use_it(part),
                }
            })
        })
    }

    pub fn atomic(&self, id: RegionId, at: RemoteAddress, atomic: Atomic) -> Result<u64> {
        self.with(id, |entry| {
            let entry = entry?;
            entry.bounds.admit_atomic(at, atomic)?;
            entry.update(at, atomic.width.bytes(), |window| window.atomic(at, atomic))
        })
    }

    /// Gives the old values if it `fetches`.
    pub fn array(
        &self,
        id: RegionId,
        at: RemoteAddress,
        array: Array,
        inputs: Bytes<'_>,
        fetches: bool,
    ) -> Result<HeapBuf> {
        let mut old = HeapBuf::new(if fetches { array.length } else { 0 })?;
        self.with(id, |entry| {
            let entry = entry?;
            array.admit(entry.bounds, at)?;
            entry.update(at, array.length, |window| window.array(at, array, inputs, old.room()))
        })?;
        Ok(old)
    }
}
