//! A kind of transport.

use std::sync::Arc;

use rucx_ucs::Result;
use rucx_ucs::config::{AnySetting, Config, NameList};

use super::memory_domain::MemoryDomain;

/// What a component does with a GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuRole {
    /// Its domain pins the host's memory for a GPU, and its interface's costs are those of a copy between the two.
    Copying,
    /// Its endpoints say whose [`Export`](crate::gpu::Export)s can be mapped, and its costs are those of a copy
    /// through one.
    Sharing,
}

/// A kind of transport.
pub trait Component: Sync {
    /// Its name, as in `UCX_TLS`.
    fn name(&self) -> &'static str;

    /// Other names in `UCX_TLS` that select it.
    fn aliases(&self) -> &'static [&'static str] {
        &[]
    }

    /// UCX's transports that rucx lacks and that this one stands in for. To name one selects it, but to exclude one
    /// does not exclude it.
    fn substitutes(&self) -> &'static [&'static str] {
        &[]
    }

    /// Sets of aliases that UCX has as alternatives. A list excludes it only by naming one of each set.
    fn variants(&self) -> &'static [&'static [&'static str]] {
        &[]
    }

    /// Whether `list`, a value of `UCX_TLS`, lets it in.
    fn is_in(&self, list: &NameList) -> bool {
        let is_variant = |alias: &&str| self.variants().iter().any(|names| names.contains(alias));
        let whole: Vec<_> = self.aliases().iter().copied().filter(|alias| !is_variant(alias)).collect();
        let some_variant = self.variants().iter().any(|names| list.allows(self.name(), names));
        match list.allows_others() {
            true => list.allows(self.name(), &whole) && (some_variant || self.variants().is_empty()),
            false => list.allows(self.name(), &[self.aliases(), self.substitutes()].concat()),
        }
    }

    /// Whether it opens whatever `UCX_TLS` says.
    fn is_essential(&self) -> bool {
        false
    }

    /// The components that it needs here, and that naming it in `UCX_TLS` therefore selects too.
    fn needs(&self) -> &'static [&'static str] {
        &[]
    }

    /// What it does with a GPU's memory. Such a component carries nothing else.
    fn gpu_role(&self) -> Option<GpuRole> {
        None
    }

    /// The settings that it reads.
    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        &[]
    }

    /// Opens a domain for each of its devices, or says why there is none. The status is `Unsupported` if the host has
    /// such a device, which the settings allow, and it cannot be used.
    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>>;
}
