//! The conditions that limit a section of `ucx.conf` to some machines.

use std::fs;

use crate::sys::matches_glob;

/// What `/proc/cpuinfo` holds on a vendor's processors, and UCX's name for that vendor. The first match counts.
const VENDORS: [(&str, &str); 7] = [
    ("GenuineIntel", "Intel"),
    ("AuthenticAMD", "AMD"),
    ("CentaurHauls", "Zhaoxin"),
    ("Shanghai", "Zhaoxin"),
    ("CPU implementer\t: 0x46", "Fujitsu ARM"),
    ("CPU implementer\t: 0x4e", "Nvidia"),
    ("CPU implementer", "Generic ARM"),
];
const UNKNOWN: &str = "unknown";

/// Whether this machine matches `pattern`, or `None` if `name`, which is in upper case, is no condition.
pub(super) fn holds(name: &str, pattern: &str) -> Option<bool> {
    let read = |path| fs::read_to_string(path).unwrap_or_else(|_| UNKNOWN.into());
    let fact = match name {
        "CPU VENDOR" => {
            let processors = read("/proc/cpuinfo");
            VENDORS.iter().find(|(mark, _)| processors.contains(mark)).map_or(UNKNOWN, |known| known.1).into()
        }
        // UCX has names of its own for the models.
        "CPU MODEL" => UNKNOWN.into(),
        "PRODUCT NAME" => read("/sys/devices/virtual/dmi/id/product_name"),
        _ => return None,
    };
    Some(matches_glob(pattern, fact.trim()))
}
