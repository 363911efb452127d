//! Device addresses of our own, at which a peer's chunks are mapped.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use rucx_ucs::fork::PerProcess;
use rucx_ucs::rcache::Extent;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Result, Status};

use super::context::Gpu;
use super::driver::{AccessRule, ChunkHandle, Code, Device, HandleTypes};
use crate::types::Span;

/// Each by its first address, with its length and the context that it is for.
static ALL: PerProcess<Mutex<BTreeMap<usize, (usize, Gpu)>>> = PerProcess::new(Mutex::default);

/// The context for which a peer's chunk is mapped at `address`. The driver would name the peer's device instead.
pub(super) fn user_of(address: usize) -> Option<Gpu> {
    let all = ALL.get().lock();
    let (start, (len, gpu)) = all.range(..=address).next_back()?;
    (address - start < *len).then_some(*gpu)
}

/// A chunk, as another process can import it.
pub(super) enum Shareable {
    Descriptor(OwnedFd),
    Fabric([u8; 64]),
}

/// It belongs to no context, so any thread may drop it at any time.
pub(super) struct Reservation {
    gpu: Gpu,
    span: Span,
    /// The length of each chunk, by its offset.
    mapped: BTreeMap<usize, usize>,
}

impl Reservation {
    pub fn new(gpu: Gpu, len: usize) -> Result<Reservation> {
        let mut start = ptr::null_mut();
        // SAFETY: it writes only the pointer.
        gpu.run("reserve a GPU's addresses", |driver| unsafe {
            (driver.reserve)(&mut start, len, 0, ptr::null_mut(), 0)
        })?;
        ALL.get().lock().insert(start.addr(), (len, gpu));
        Ok(Reservation { gpu, span: Span::new(start, len), mapped: BTreeMap::new() })
    }

    pub fn span(&self) -> Span {
        self.span
    }

    /// The rest of `offsets`, from the first that has no chunk.
    pub fn gap_in(&self, offsets: Extent) -> Option<Extent> {
        let mut at = offsets.start;
        while let Some((start, len)) = self.mapped.range(..=at).next_back()
            && at < offsets.end().min(start + len)
        {
            at = start + len;
        }
        (at < offsets.end()).then(|| Extent::between(at, offsets.end()))
    }

    /// Maps a chunk at `offsets`, unless it is there already. Its context must still exist.
    pub fn map(&mut self, offsets: Extent, chunk: &Shareable) -> Result<()> {
        let outside = || Status::OutOfRange.because("the chunk lies outside the peer's memory");
        let place =
            self.span.part(offsets.start, offsets.len).filter(|it| !it.is_empty()).ok_or_else(outside)?;
        if self.mapped.contains_key(&offsets.start) {
            return Ok(());
        }
        let (from, kind) = match chunk {
            Shareable::Descriptor(fd) => {
                (ptr::without_provenance(fd.as_raw_fd() as usize), HandleTypes::DESCRIPTOR)
            }
            Shareable::Fabric(bytes) => (bytes.as_ptr().cast(), HandleTypes::FABRIC),
        };
        let (start, len) = (place.start(), place.len());
        let (mut handle, mut device) = (ChunkHandle::default(), Device::default());
        // SAFETY: the addresses are ours, and the driver checks the chunk against them.
        self.gpu.run("map a peer's GPU memory", |driver| unsafe {
            driver.current_device(&mut device).then(|| (driver.import_chunk)(&mut handle, from, kind)).then(
                || {
                    let mapped = (driver.map)(start, len, 0, handle, 0);
                    // The mapping holds the memory from here on.
                    let _ = driver.release_chunk(handle);
                    mapped.then(|| {
                        let code =
                            (driver.set_access)(start, len, &AccessRule::read_write(device), 1).then(|| {
                                if driver.chunk_at(start.addr()).is_some() {
                                    Code::SUCCESS
                                } else {
                                    Code::NOT_SUPPORTED
                                }
                            });
                        if code != Code::SUCCESS {
                            let _ = (driver.unmap)(start, len);
                        }
                        code
                    })
                },
            )
        })?;
        self.mapped.insert(offsets.start, len);
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !self.gpu.is_ours() {
            return;
        }
        ALL.get().lock().remove(&self.span.start().addr());
        let driver = self.gpu.driver;
        // SAFETY: these are the ranges that were mapped and reserved, and nothing is copying them.
        unsafe {
            for (offset, len) in &self.mapped {
                let _ = (driver.unmap)(self.span.skip(*offset).start(), *len);
            }
            let _ = (driver.unreserve)(self.span.start(), self.span.len());
        }
    }
}
