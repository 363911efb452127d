//! Registering the buffers of a worker's own operations.

use std::sync::Arc;

use rucx_uct::registration::{Access, Extent, Region, Registry};
use rucx_uct::{Piece, Span};

use super::domains::Memory;
use super::gpu_direct;
use crate::datatype::{Buffer, Loan, Tenure, extent};
use crate::types::IfaceId;

/// Keeps a buffer registered.
pub(crate) enum Pin {
    Cached(#[expect(dead_code, reason = "it is held")] Region),
    OfHandle(#[expect(dead_code, reason = "it is held")] Loan),
    OnGpu(#[expect(dead_code, reason = "it is held")] rucx_uct::gpu::Registration),
}

/// A shorter buffer is copied more quickly than its registration is looked for.
const WORTH_FINDING: usize = 8 << 10;

/// What keeps a buffer registered already.
pub(crate) enum Keeper {
    Region,
    Cache,
}

pub(crate) struct Registrations {
    /// By interface. They are the worker's own, so that a hit contends with no other worker.
    registries: Vec<Option<Registry>>,
    memory: Arc<Memory>,
}

impl Registrations {
    pub fn new(memory: &Arc<Memory>) -> Registrations {
        let of_device = |domain: &Arc<rucx_uct::Domain>| {
            domain.registry().filter(|_| domain.gpu_role().is_none()).map(Registry::sibling)
        };
        Registrations { registries: memory.domains().iter().map(of_device).collect(), memory: memory.clone() }
    }

    pub fn of(&self, iface: IfaceId) -> Option<&Registry> {
        self.registries.get(iface.index())?.as_ref()
    }

    /// What would spare a long buffer its registration with a device.
    #[inline]
    pub fn keeper(&self, iface: IfaceId, buffer: Span, access: Access) -> Option<Keeper> {
        let registry = self.of(iface).filter(|_| buffer.len() >= WORTH_FINDING)?;
        match self.memory.handles.covering(buffer) {
            Some(_) => Some(Keeper::Region),
            None => registry.holds(extent(buffer), access).then_some(Keeper::Cache),
        }
    }

    /// Registers the first `len` bytes of a buffer: by a region that covers it, or through the cache. Whoever is
    /// refused copies instead, and the registry logs the remedy.
    pub fn pin(&self, iface: IfaceId, buffer: &Buffer, len: usize, access: Access) -> Option<(Piece, Pin)> {
        if buffer.is_on_gpu() {
            let (cache, device) = (&self.memory.gpu_registrations, self.memory.domain(iface));
            return gpu_direct::pin(cache, device, buffer, len, access)
                .map(|(piece, pin)| (piece, Pin::OnGpu(pin)));
        }
        let (registry, span) = (self.of(iface)?, buffer.contiguous()?.take(len).span());
        let register = |extent: Extent, access| {
            let refused = |error: &_| rucx_ucs::debug!("not registering {} bytes: {error}", extent.len);
            registry.register(extent, access).inspect_err(refused).ok()
        };
        let piece = |pin: &Region| pin.authorize(extent(span), access).ok().map(|keys| Piece { span, keys });
        let given = buffer.memh().map(|memh| (memh.clone(), Tenure::Assured));
        let handle = given.or_else(|| self.memory.handles.covering(span));
        // The whole region may be too much to pin, where this part is not.
        if let Some(loan) = handle.and_then(|(memh, tenure)| memh.pin(iface, access, tenure, register)) {
            return Some((loan.with(piece)??, Pin::OfHandle(loan)));
        }
        let pin = register(extent(span), access)?;
        Some((piece(&pin)?, Pin::Cached(pin)))
    }

    /// Registers `memory` for reading and for writing, with each device that will have it.
    pub fn pin_everywhere(&self, memory: Span) -> Vec<Region> {
        let uses = self
            .registries
            .iter()
            .flatten()
            .flat_map(|registry| [(registry, Access::READ), (registry, Access::WRITE)]);
        uses.filter_map(|(registry, access)| registry.register(extent(memory), access).ok()).collect()
    }
}
