//! What a device provides in order to have memory registered.

use std::sync::Arc;

use rucx_ucs::Result;
use rucx_ucs::rcache::{Backend, Class, Extent};

use crate::types::DeviceKeys;

/// Pins memory for one device.
pub trait Pinner: Send + Sync + 'static {
    /// Pins whole pages. The status is `InvalidAddr` if some are not mapped, and `NoMemory` if unpinning others may help.
    fn pin(&self, pages: Extent, class: Class) -> Result<Pin>;

    /// The same for the cache, whose users wait for completions. The device's accesses may then land in any order.
    fn pin_unordered(&self, pages: Extent, class: Class) -> Result<Pin> {
        self.pin(pages, class)
    }
}

/// Pinned pages. Dropping it unpins them.
pub struct Pin {
    keys: DeviceKeys,
    _guard: Box<dyn Send + Sync>,
}

impl Pin {
    /// Pages that stay pinned until `guard` is dropped.
    pub fn new(keys: DeviceKeys, guard: impl Send + Sync + 'static) -> Pin {
        Pin { keys, _guard: Box::new(guard) }
    }

    /// The keys by which the device knows them.
    pub fn keys(&self) -> DeviceKeys {
        self.keys
    }
}

/// A [`Pinner`] as the cache wants it.
pub(super) struct CacheBackend(pub Arc<dyn Pinner>);

impl Backend for CacheBackend {
    type Pin = Pin;
    type Keys = DeviceKeys;

    fn pin(&self, pages: Extent, class: Class) -> Result<Pin> {
        self.0.pin_unordered(pages, class)
    }

    fn pin_unshared(&self, pages: Extent, class: Class) -> Result<Pin> {
        self.0.pin(pages, class)
    }

    #[inline]
    fn keys(pin: &Pin) -> DeviceKeys {
        pin.keys
    }
}
