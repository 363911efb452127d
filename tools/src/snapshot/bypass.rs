//! Processes whose messages do not go through rucx. They have nothing to tell, so `/proc` is asked instead.

use std::fs;

use rucx_ucs::identity::{Identity, Pid};

use super::evidence::Gap;
use super::selection::{Environment, folder};
use crate::mpi_settings::bypasses;

/// How the path of an installed rucx's `libucp` ends.
const OUR_LIBRARY: &str = "/rucx/lib/libucp.so.0";

/// `None` if the process has ended, has no `libucp`, or is only the fork of a rank that `spawn_relay.h` makes.
pub fn gaps(pid: Pid) -> Option<Vec<Gap>> {
    if fs::read(folder(pid).join("comm")).ok()? == b"rucx-relay\n" {
        return None;
    }
    let maps = fs::read(folder(pid).join("maps")).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let libraries = files.filter(|file| file.contains("/libucp.so") || file.contains("/libucp-"));
    // A process may have both.
    let library = libraries.min_by_key(|file| file.contains(OUR_LIBRARY))?;
    let process = Identity { host: Identity::ours().host.clone(), pid, rank: None };
    if !library.contains(OUR_LIBRARY) {
        return Some(vec![Gap::OnUcx { process, library: library.into() }]);
    }
    let environment = Environment::of(pid);
    let causes = bypasses(|name| environment.get(name)).into_iter();
    Some(causes.map(|cause| Gap::Bypassed { process: process.clone(), cause }).collect())
}
