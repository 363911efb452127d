//! A memory handle: a buffer that the program has mapped, and whose registrations therefore last.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::sync::Mutex;
use rucx_uct::Span;
use rucx_uct::registration::{Access, Class, Extent, Region};

use crate::types::IfaceId;

/// Keeps a region registered until it is unmapped.
#[derive(Clone)]
pub struct Memh(Arc<Held>);

struct Held {
    memory: Span,
    pins: Mutex<Vec<Kept>>,
    /// Set once it has been unmapped, or has proved too much to pin. Each further try would empty the caches.
    is_refused: AtomicBool,
    has_published: bool,
}

struct Kept {
    iface: IfaceId,
    pin: Arc<Region>,
    /// Whether it is the one in the region's remote key.
    is_published: bool,
}

/// Whether a region stays mapped until an operation on its memory has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tenure {
    /// The program has passed its handle, or its memory ends with it.
    Assured,
    /// It merely covers the buffer. Were its published pin used, its remote key could outlive it.
    Unknown,
}

pub(crate) fn extent(span: Span) -> Extent {
    Extent::new(span.start().addr(), span.len())
}

/// All that a device allows on memory that it has pinned for `access`.
pub(crate) fn widest(access: Access) -> Access {
    match access.class() {
        Class::ReadOnly => Access::SEND | Access::WRITE | Access::REMOTE_READ,
        Class::ReadWrite => Access::all(),
    }
}

impl Memh {
    /// `published` are the pins that peers use.
    pub(crate) fn new(memory: Span, published: Vec<(IfaceId, Region)>) -> Memh {
        let has_published = !published.is_empty();
        let pins =
            published.into_iter().map(|(iface, pin)| Kept { iface, pin: Arc::new(pin), is_published: true });
        Memh(Arc::new(Held {
            memory,
            pins: Mutex::new(pins.collect()),
            is_refused: false.into(),
            has_published,
        }))
    }

    /// Whether it can stand in for a registration of `part`.
    pub(crate) fn covers(&self, part: Span) -> bool {
        self.covers_for(part, Tenure::Assured)
    }

    pub(crate) fn covers_for(&self, part: Span, tenure: Tenure) -> bool {
        let Held { memory, is_refused, has_published, .. } = &*self.0;
        memory.covers(part) && (*has_published && tenure == Tenure::Assured || !is_refused.load(Relaxed))
    }

    /// Its registration with a device, which `register` makes if there is none that will do.
    pub(crate) fn pin(
        &self,
        iface: IfaceId,
        access: Access,
        tenure: Tenure,
        register: impl FnOnce(Extent, Access) -> Option<Region>,
    ) -> Option<Arc<Region>> {
        let mut pins = self.0.pins.lock();
        let serves = |kept: &Kept| {
            kept.iface == iface
                && kept.pin.access().contains(access)
                && (tenure == Tenure::Assured || !kept.is_published)
        };
        if tenure == Tenure::Unknown {
            // A program may have freed the memory first, and got the same addresses again.
            pins.retain(|kept| !(serves(kept) && kept.pin.is_outdated()));
        }
        if let Some(kept) = pins.iter().find(|kept| serves(kept)) {
            return Some(kept.pin.clone());
        }
        pins.try_reserve(1).ok().filter(|()| !self.0.is_refused.load(Relaxed))?;
        let Some(pin) = register(extent(self.0.memory), widest(access)).map(Arc::new) else {
            self.0.is_refused.store(true, Relaxed);
            return None;
        };
        pins.push(Kept { iface, pin: pin.clone(), is_published: false });
        Some(pin)
    }

    /// Ends its registrations, but for those that a transfer is using. A posted receive may keep the handle for long.
    pub(crate) fn close(&self) {
        self.0.is_refused.store(true, Relaxed);
        self.0.pins.lock().clear();
    }
}
