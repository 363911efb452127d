//! Transports, devices and domains that the settings name, and that do not exist.

use std::fs;

use rucx_ucs::config::{Config, nearest, ucx_transports};

use super::components::{MEMORY_DEVICE, SHM_DEVICES, TLS, components};
use crate::api::{REG_GROWTH, REG_OVERHEAD};
use crate::sys::{NET_DEVICES, Network};

/// A sentence for each such name. UCX's own transports draw none, so that a script for it runs quietly.
pub fn unknown_names(config: &Config) -> Vec<String> {
    let ours = components().iter().flat_map(|it| it.aliases().iter().copied().chain([it.name()]));
    let transports: Vec<_> = ours.chain(ucx_transports()).map(String::from).collect();
    let mut mistakes = Vec::new();
    for name in config.get(&TLS).names() {
        mistakes.extend(unknown("UCX_TLS", name, "a transport", &transports));
    }

    let devices = config.get(&NET_DEVICES);
    // To exclude a device that only some hosts have is no mistake.
    if !devices.allows_others() {
        let mut present = adapters_and_ports();
        present.extend(Network::scan(config).iter().flat_map(|it| it.all_devices().map(String::from)));
        for name in devices.names() {
            mistakes.extend(unknown("UCX_NET_DEVICES", name, "a device that is up on this host", &present));
        }
    }

    for name in config.get(&SHM_DEVICES).names() {
        mistakes.extend(unknown("UCX_SHM_DEVICES", name, "a device within a host", &[MEMORY_DEVICE.into()]));
    }

    for (family, suffix) in [(&REG_OVERHEAD, "REG_OVERHEAD"), (&REG_GROWTH, "REG_GROWTH")] {
        for member in config.members(family) {
            let domains = components().iter().map(|it| it.name().to_owned()).chain(adapters_and_ports());
            let domains: Vec<_> = domains.map(|name| name.replace(['-', '.'], "_")).collect();
            let (variable, name) = (format!("UCX_{member}_{suffix}"), member.to_lowercase());
            mistakes.extend(unknown(&variable, &name, "a memory domain of this host", &domains));
        }
    }
    mistakes
}

fn unknown(variable: &str, name: &str, kind: &str, known: &[String]) -> Option<String> {
    if known.iter().any(|known| known.eq_ignore_ascii_case(name)) {
        return None;
    }
    let meant = nearest(name, known.iter().map(String::as_str));
    let advice = meant.map_or("`rucx info -d` lists them".into(), |meant| format!("did you mean {meant}?"));
    Some(format!("{}: {name:?} is not {kind}; {advice}", variable.escape_debug()))
}

/// Such as `mlx5_0` and `mlx5_0:1`.
fn adapters_and_ports() -> Vec<String> {
    let list = |path: &str| {
        let entries = fs::read_dir(format!("/sys/class/infiniband/{path}")).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
    };
    let mut names = Vec::new();
    for adapter in list("") {
        names.extend(list(&format!("{adapter}/ports")).map(|port| format!("{adapter}:{port}")));
        names.push(adapter);
    }
    names
}
