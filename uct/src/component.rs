//! The transports that this build has, and opening those that the settings allow.

use std::sync::Arc;

use rucx_ucs::config::{AnySetting, Config, NameList, Setting};
use rucx_ucs::{Error, Result, Status};

use crate::domain::{REG_GROWTH, REG_OVERHEAD};
use crate::misnamed::WARN_INVALID_CONFIG;
use crate::network::NET_DEVICES;
use crate::{Domain, MemoryDomain};

/// Which transports may carry data.
pub static TLS: Setting<NameList> = Setting::new(
    "TLS",
    "all",
    "The transports to use, by name or alias. `sm` and `shm` stand for shm and cma; `mm`, `posix` and `sysv` \
     for shm alone; `rc`, `dc`, `ud` and `ib` for verbs; `cuda` for cuda_ipc. A leading ^ excludes the list instead; `^posix`, \
     `^rc_x` and `^ud` leave shm and verbs in, as UCX has another of each. A worker always reaches itself through self, \
     and a GPU through cuda_copy.",
);

/// Whether peers on one host may share memory.
pub(crate) static SHM_DEVICES: Setting<NameList> = Setting::new(
    "SHM_DEVICES",
    "all",
    "The devices to use within a host. There is one, `memory`, so `^memory` turns off shm and cma.",
);

/// The device that [`SHM_DEVICES`] may name, and the components that are on it.
pub(crate) const MEMORY_DEVICE: &str = "memory";
const ON_MEMORY_DEVICE: [&dyn Component; 2] = [&crate::shm::Shm, &crate::cma::CrossMemory];

static COMPONENTS: &[&dyn Component] = &[
    &crate::local::Local,
    &crate::shm::Shm,
    &crate::cma::CrossMemory,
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
    let common: [&dyn AnySetting; 6] =
        [&TLS, &NET_DEVICES, &SHM_DEVICES, &WARN_INVALID_CONFIG, &REG_OVERHEAD, &REG_GROWTH];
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
    if config.get(&WARN_INVALID_CONFIG) {
        rucx_ucs::log::warn_of_names(config, crate::unknown_names(config));
    }
    let mut domains = Domains::default();
    for &component in COMPONENTS {
        let opened = match excluding_setting(component, config) {
            None => component.open(config),
            Some(setting) => Err(Status::NoDevice.because(format!("excluded by {setting}"))),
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

/// The variable, with its value, that keeps `component` from being opened.
fn excluding_setting(component: &dyn Component, config: &Config) -> Option<String> {
    let (transports, devices) = (config.get(&TLS), config.get(&SHM_DEVICES));
    if !component.is_essential() && !component.is_in(&transports) {
        return Some(format!("UCX_TLS={transports}"));
    }
    let is_on_memory = ON_MEMORY_DEVICE.iter().any(|other| other.name() == component.name());
    (is_on_memory && !devices.allows(MEMORY_DEVICE, &[])).then(|| format!("UCX_SHM_DEVICES={devices}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_allowed(component: &dyn Component, name: &str, value: &str) -> bool {
        let mut config = Config::defaults(&settings());
        config.set(name, value).unwrap();
        excluding_setting(component, &config).is_none()
    }

    #[test]
    fn each_of_ucxs_rdma_transports_selects_verbs() {
        let has_verbs = |list: &str| is_allowed(&crate::verbs::Verbs, "TLS", list);
        for name in "rc rc_x dc dc_x dc_mlx5 ud ud_v ud_verbs ud_x ud_mlx5".split(' ') {
            assert!(has_verbs(&format!("{name},sm,self")), "{name}");
        }
        assert_eq!(
            ["^ud", "^dc,ud_x", "^rc", "^ib", "tcp"].map(has_verbs),
            [true, true, false, false, false]
        );
    }

    #[test]
    fn excluding_the_memory_device_leaves_out_shm_and_cma_alone() {
        let left_out = |list| {
            let components = COMPONENTS.iter().filter(|&&it| !is_allowed(it, "SHM_DEVICES", list));
            components.map(|it| it.name()).collect::<Vec<_>>()
        };
        assert_eq!(["^memory", "memory"].map(left_out), [vec!["shm", "cma"], vec![]]);
    }
}
