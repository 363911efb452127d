//! Registering the buffers of a worker's own operations.

use std::sync::Arc;

use rucx_ucs::Status;
use rucx_uct::registration::{Access, Region, Registry};
use rucx_uct::{Piece, Span};

use super::domains::Memory;
use super::gpu_direct;
use crate::datatype::{Buffer, extent};
use crate::types::IfaceId;

/// Keeps a buffer registered.
pub(crate) enum Pin {
    Cached(#[expect(dead_code, reason = "it is held")] Region),
    OfHandle(#[expect(dead_code, reason = "it is held")] Arc<Region>),
    OnGpu(#[expect(dead_code, reason = "it is held")] rucx_uct::gpu::Registration),
}

/// By interface. They are the worker's own, so that a hit contends with no other worker.
pub(crate) struct Registrations(Vec<Option<Registry>>, Arc<Memory>);

impl Registrations {
    pub fn new(memory: &Arc<Memory>) -> Registrations {
        let of_device = |domain: &Arc<rucx_uct::Domain>| {
            domain.registry().filter(|_| domain.gpu_role().is_none()).map(Registry::sibling)
        };
        Registrations(memory.domains().iter().map(of_device).collect(), memory.clone())
    }

    pub fn of(&self, iface: IfaceId) -> Option<&Registry> {
        self.0.get(iface.index())?.as_ref()
    }

    /// Registers the first `len` bytes of a buffer: by its handle, or through the cache. Whoever is refused copies
    /// instead, and the registry logs the remedy.
    pub fn pin(&self, iface: IfaceId, buffer: &Buffer, len: usize, access: Access) -> Option<(Piece, Pin)> {
        if buffer.is_on_gpu() {
            let (cache, device) = (&self.1.gpu_registrations, self.1.domain(iface));
            return gpu_direct::pin(cache, device, buffer, len, access)
                .map(|(piece, pin)| (piece, Pin::OnGpu(pin)));
        }
        let (registry, span) = (self.of(iface)?, buffer.contiguous()?.take(len).span());
        let register = |extent| {
            registry
                .register(extent, access)
                .map_err(|error| Status::because(error.status(), error.to_string()))
        };
        let piece = |pin: &Region| pin.authorize(extent(span), access).ok().map(|keys| Piece { span, keys });
        // The whole region may be too much to pin, where this part is not.
        if let Some(pin) = buffer.memh().and_then(|memh| memh.pin(iface, access, register).ok()) {
            return Some((piece(&pin)?, Pin::OfHandle(pin)));
        }
        let pin = register(extent(span))
            .inspect_err(|error| rucx_ucs::debug!("copying {len} bytes: {error}"))
            .ok()?;
        Some((piece(&pin)?, Pin::Cached(pin)))
    }

    /// Registers `memory` for reading and for writing, with each device that will have it.
    pub fn pin_everywhere(&self, memory: Span) -> Vec<Region> {
        let uses = self
            .0
            .iter()
            .flatten()
            .flat_map(|registry| [(registry, Access::READ), (registry, Access::WRITE)]);
        uses.filter_map(|(registry, access)| registry.register(extent(memory), access).ok()).collect()
    }
}
