//! The transports that this build has, and opening those that the settings allow.

use std::sync::Arc;

use rucx_ucs::config::{AnySetting, Config, NameList, Setting};
use rucx_ucs::{Error, Result, Status};

use crate::domain::{REG_GROWTH, REG_OVERHEAD};
use crate::network::NET_DEVICES;
use crate::{Domain, MemoryDomain};

/// Which transports may carry data.
pub static TLS: Setting<NameList> = Setting::new(
    "TLS",
    "all",
    "The transports to use, by name or alias. `sm` and `shm` stand for shm and cma; `mm`, `posix` and `sysv` \
     for shm alone; `rc` and `ib` for verbs; `cuda` for cuda_ipc. A leading ^ excludes the list instead; `^posix` \
     and `^rc_x` leave shm and verbs in, as UCX has another of each. A worker always reaches itself through self, \
     and a GPU through cuda_copy.",
);

static COMPONENTS: &[&dyn Component] = &[
    &crate::local::Local,
    &crate::shm::Shm,
    &crate::cma::Cma,
    &crate::tcp::Tcp,
    &crate::verbs::Verbs,
    &crate::cuda::CudaCopy,
    &crate::cuda::CudaIpc,
];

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
            false => list.allows(self.name(), self.aliases()),
        }
    }

    /// Whether it opens whatever `UCX_TLS` says.
    fn is_essential(&self) -> bool {
        false
    }

    /// What it does with a GPU's memory. Such a component carries nothing else.
    fn gpu_role(&self) -> Option<GpuRole> {
        None
    }

    /// The settings that it reads.
    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        &[]
    }

    /// Opens a domain for each of its devices, or says why there is none.
    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>>;
}

/// Every component of this build.
pub fn components() -> &'static [&'static dyn Component] {
    COMPONENTS
}

/// Every setting that this layer reads.
pub fn settings() -> Vec<&'static dyn AnySetting> {
    let common: [&dyn AnySetting; 4] = [&TLS, &NET_DEVICES, &REG_OVERHEAD, &REG_GROWTH];
    common
        .into_iter()
        .chain(crate::registration::SETTINGS)
        .chain(COMPONENTS.iter().flat_map(|component| component.settings().iter().copied()))
        .collect()
}

/// A component that has no domain here.
#[derive(Clone, Debug)]
pub struct Unavailable {
    /// Its name.
    pub component: &'static str,
    /// Why not.
    pub reason: Error,
}

/// What [`open_domains`] found.
#[derive(Clone, Default)]
pub struct Domains {
    /// The domains that opened.
    pub open: Vec<Arc<Domain>>,
    /// The components that are excluded or do not work here.
    pub unavailable: Vec<Unavailable>,
}

/// Opens the domains of every component that `UCX_TLS` allows, and shows them in the tree.
pub fn open_domains(config: &Config) -> Domains {
    rucx_ucs::log::warn_of_names(config, crate::misnamed(config));
    let (allowed, mut domains) = (config.get(&TLS), Domains::default());
    for &component in COMPONENTS {
        let opened = match component.is_essential() || component.is_in(&allowed) {
            true => component.open(config),
            false => Err(Status::NoDevice.because(format!("excluded by UCX_TLS={allowed}"))),
        };
        match opened {
            Ok(opened) => {
                domains
                    .open
                    .extend(opened.into_iter().map(|inner| Arc::new(Domain::new(component, inner, config))));
            }
            Err(reason) => domains.unavailable.push(Unavailable { component: component.name(), reason }),
        }
    }
    for domain in &domains.open {
        domain.publish();
    }
    domains
}
