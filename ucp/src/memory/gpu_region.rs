//! A region of device memory, at its owner: its part of the key, and the messages that reach it.
#![allow(unsafe_code)]

use rucx_ucs::fork::PerProcess;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Result, Status};
use rucx_uct::gpu::{self, Export, Gpu, Located, Registration, Registrations, Staged};
use rucx_uct::registration::DeviceKeys;
use rucx_uct::{Bytes, Domain, Gate, MemoryType, Placement, Span};
use serde::{Deserialize, Serialize};

use super::gpu_direct;
use crate::access::Access;
use crate::datatype::HeapBuf;

/// With no kernel to run, an atomic is a copy out and a copy back. Regions may overlap, so they share one lock.
static ATOMICS: PerProcess<Mutex<()>> = PerProcess::new(Mutex::default);

/// What a key says of a GPU's memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct GpuPart {
    pub kind: MemoryType,
    /// Whether the memory is freed with its region.
    pub is_allocated: bool,
    /// The allocation's export and the key of its gate, if peers can map it.
    pub shared: Option<(Vec<u8>, Vec<u8>)>,
}

impl GpuPart {
    /// Its name among the transports' parts.
    pub const NAME: &str = "gpu";
}

/// Dropping it returns once neither this process nor a peer is copying.
pub(crate) struct GpuRegion {
    gpu: Gpu,
    memory: Span,
    /// Takes the puts that come in messages.
    incoming: Mutex<Staged>,
    _gate: Option<Gate>,
    registrations: Vec<Registration>,
}

impl GpuRegion {
    /// `sharer` allocates the gate by which peers map it. There is none for managed memory, which the processor reaches as it does its own.
    ///
    /// # Safety
    /// `memory` must outlive it.
    pub unsafe fn new(
        sharer: Option<&Domain>,
        located: Located,
        memory: Span,
        is_allocated: bool,
    ) -> Result<(Option<GpuRegion>, GpuPart)> {
        let mut part = GpuPart { kind: located.kind, is_allocated, shared: None };
        if located.kind != MemoryType::Cuda {
            return Ok((None, part));
        }
        let shared = share(sharer, memory)
            .inspect_err(|error| rucx_ucs::debug!("peers will reach a GPU's region by messages: {error}"));
        part.shared =
            shared.as_ref().ok().map(|(export, gate)| (export.to_bytes().into(), gate.packed_key()));
        // SAFETY: the caller's promise.
        let incoming = Mutex::new(unsafe { Staged::new(located.gpu, &[memory]) }?);
        let _gate = shared.ok().map(|(_, gate)| gate);
        Ok((Some(GpuRegion { gpu: located.gpu, memory, incoming, _gate, registrations: Vec::new() }), part))
    }

    /// Lets the peers of an RDMA device reach it with no message, if that device can.
    pub fn pin(&mut self, cache: &Registrations, device: &Domain, access: Access) -> Option<DeviceKeys> {
        self.registrations.try_reserve(1).ok()?;
        self.registrations.push(gpu_direct::pin_region(cache, device, self.memory, access)?);
        self.registrations.last().map(Registration::keys)
    }

    /// Lets `fill` write some of the `len` bytes at `offset`. `None` after a failure.
    pub fn fill(&self, offset: usize, len: usize, fill: impl FnOnce(Span) -> usize) -> Option<usize> {
        let mut incoming = self.incoming.lock();
        let filled = Some(incoming.room(offset).take(len)).filter(|room| !room.is_empty()).map(fill)?;
        incoming.filled(filled);
        Some(filled)
    }

    /// Returns once all that was filled is on the device. A failure fails every later put too.
    pub fn settle(&self) -> Result<()> {
        self.incoming.lock().settle()
    }

    /// Shows `part` of the region, which must fit a staging buffer, to `use_it`.
    pub fn read<T>(&self, part: Span, use_it: impl FnOnce(Result<Bytes<'_>>) -> T) -> T {
        // SAFETY: it is a part of the region, which outlives this call.
        let mut staged = match unsafe { Staged::new(self.gpu, &[part]) } {
            Ok(staged) => staged,
            Err(error) => return use_it(Err(error)),
        };
        let bytes = staged.read(0);
        // SAFETY: they are readable until the next call on `staged`.
        use_it(staged.failure().cloned().map_or(Ok(unsafe { Bytes::new(bytes) }), Err))
    }

    /// Lets `change` treat the region as the host's memory, in which it touches only the `len` bytes at `offset`.
    ///
    /// Those are aligned as the device's are, and may begin before the region: the offset then wraps round.
    pub fn update<T>(&self, offset: usize, len: usize, change: impl FnOnce(Span) -> T) -> Result<T> {
        let (before, after) = (HeapBuf::new(len)?, HeapBuf::new(len)?);
        let outside = if offset > self.memory.len() { offset.wrapping_neg() } else { 0 };
        let part = self.memory.skip(offset.wrapping_add(outside)).take(len.saturating_sub(outside));
        let _one_at_a_time = ATOMICS.get().lock();
        // SAFETY: the blocks are ours, and the part is the region's.
        unsafe {
            gpu::copy(before.span().skip(outside), part)?;
            after.span().copy_from(before.span());
            let outcome = change(Span::new(after.span().start().wrapping_sub(offset), self.memory.len()));
            if *after != *before {
                gpu::copy(part, after.span().skip(outside))?;
            }
            Ok(outcome)
        }
    }
}

fn share(sharer: Option<&Domain>, memory: Span) -> Result<(Export, Gate)> {
    let sharer = sharer.ok_or_else(|| Status::NoDevice.because("UCX_TLS excludes cuda_ipc or shm"))?;
    Ok((Export::of(memory)?, Gate::open(sharer.allocate(Gate::SIZE, Placement::ANYWHERE)?)?))
}
