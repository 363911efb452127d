//! A memory handle: a buffer that the program has mapped, and whose registrations therefore last.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::Result;
use rucx_ucs::sync::Mutex;
use rucx_uct::Span;
use rucx_uct::registration::{Access, Extent, Region};

use crate::types::IfaceId;

/// Keeps a region registered for local use, from its first transfer until it is unmapped.
#[derive(Clone)]
pub struct Memh(Arc<Held>);

struct Held {
    memory: Span,
    pins: Mutex<Vec<(IfaceId, Arc<Region>)>>,
    /// Set once it has proved too much to pin. Each further try would empty the caches to make room.
    is_refused: AtomicBool,
}

pub(crate) fn extent(span: Span) -> Extent {
    Extent::new(span.start().addr(), span.len())
}

impl Memh {
    pub(crate) fn new(memory: Span) -> Memh {
        Memh(Arc::new(Held { memory, pins: Mutex::default(), is_refused: false.into() }))
    }

    /// Whether it can stand in for a registration of `part`.
    pub(crate) fn covers(&self, part: Span) -> bool {
        self.0.memory.covers(part) && !self.0.is_refused.load(Relaxed)
    }

    /// Its registration with a device, which `register` makes if there is none.
    pub(crate) fn pin(
        &self,
        iface: IfaceId,
        access: Access,
        register: impl FnOnce(Extent) -> Result<Region>,
    ) -> Result<Arc<Region>> {
        let mut pins = self.0.pins.lock();
        if let Some((_, pin)) = pins.iter().find(|(with, pin)| *with == iface && pin.access() == access) {
            return Ok(pin.clone());
        }
        pins.try_reserve(1)?;
        let pin = Arc::new(
            register(extent(self.0.memory)).inspect_err(|_| self.0.is_refused.store(true, Relaxed))?,
        );
        pins.push((iface, pin.clone()));
        Ok(pin)
    }
}
