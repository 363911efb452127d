//! Opening the domains that the settings allow.

use std::sync::Arc;

use rucx_ucs::config::Config;
use rucx_ucs::tree::{Dir, Source, plain};
use rucx_ucs::{Error, Status};

use super::components::{MEMORY_DEVICE, ON_MEMORY_DEVICE, SHM_DEVICES, TLS, WARN_INVALID_CONFIG, components};
use super::unknown_names::unknown_names;
use crate::api::{Component, Domain};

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

/// For [`COMPONENTS_DIR`](crate::COMPONENTS_DIR): why a component has no domain. Those that are open show themselves.
impl Source for Domains {
    fn describe(&self, dir: &mut Dir) {
        for missing in &self.unavailable {
            dir.file_with(&format!("{}/unavailable", missing.component), || {
                plain(&missing.reason.to_string())
            });
        }
    }
}

/// Opens the domains of every component that `UCX_TLS` allows, and shows them in the tree.
pub fn open_domains(config: &Config) -> Domains {
    if config.get(&WARN_INVALID_CONFIG) {
        rucx_ucs::log::warn_of_names(config, unknown_names(config));
    }
    let mut domains = Domains::default();
    for &component in components() {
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
    // A list that excludes it by name is obeyed.
    let is_needed = || {
        let needs_it =
            |other: &&dyn Component| other.is_in(&transports) && other.needs().contains(&component.name());
        !transports.allows_others() && components().iter().any(needs_it)
    };
    if !component.is_essential() && !component.is_in(&transports) && !is_needed() {
        return Some(format!("UCX_TLS={transports}"));
    }
    let is_on_memory = ON_MEMORY_DEVICE.iter().any(|other| other.name() == component.name());
    (is_on_memory && !devices.allows(MEMORY_DEVICE, &[])).then(|| format!("UCX_SHM_DEVICES={devices}"))
}

#[cfg(test)]
mod tests {
    use super::super::components::settings;
    use super::*;

    fn is_allowed(component: &dyn Component, name: &str, value: &str) -> bool {
        let mut config = Config::defaults(&settings());
        config.set(name, value).unwrap();
        excluding_setting(component, &config).is_none()
    }

    #[test]
    fn each_of_ucxs_rdma_transports_selects_verbs() {
        let has_verbs = |list: &str| is_allowed(&super::super::components::VERBS, "TLS", list);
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
            let components = components().iter().filter(|&&it| !is_allowed(it, "SHM_DEVICES", list));
            components.map(|it| it.name()).collect::<Vec<_>>()
        };
        assert_eq!(["^memory", "memory"].map(left_out), [vec!["shm", "cma"], vec![]]);
    }
}
