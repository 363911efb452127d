//! Processes whose messages do not go through rucx. They have nothing to tell, so `/proc` is asked instead.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rucx_ucs::identity::{Identity, Pid};

use super::remark::{Kind, Remark};
use crate::run::bypasses;

/// How the path of an installed rucx's `libucp` ends.
const OUR_LIBRARY: &str = "/rucx/lib/libucp.so.0";

/// Notes on the `chosen` processes, or on all of this user's in this network namespace if there are none.
pub fn examine(chosen: &[Pid]) -> Vec<Remark> {
    let mut found = BTreeMap::<(Kind, String), Vec<Identity>>::new();
    for (pid, folder) in neighbours().filter(|(pid, _)| chosen.is_empty() || chosen.contains(pid)) {
        let process = Identity { host: Identity::ours().host.clone(), pid, rank: None };
        for cause in causes(&folder).unwrap_or_default() {
            found.entry(cause).or_default().push(process.clone());
        }
    }
    let remark = |((kind, cause), processes): ((Kind, String), Vec<Identity>)| {
        let remark = Remark::new(kind, cause, &processes).details(processes.iter().map(Identity::to_string));
        match kind {
            Kind::OnUcx => remark.remedy(
                "Start each rank with rucx run. LD_LIBRARY_PATH is not enough for a program that has an RPATH.",
            ),
            _ => remark,
        }
    };
    found.into_iter().map(remark).collect()
}

fn neighbours() -> impl Iterator<Item = (Pid, PathBuf)> {
    let place =
        |folder: &Path| Some((folder.metadata().ok()?.uid(), folder.join("ns/net").read_link().ok()?));
    let ours = place(Path::new("/proc/self"));
    let folders = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes =
        folders.filter_map(|entry| Some((Pid(entry.file_name().to_str()?.parse().ok()?), entry.path())));
    processes.filter(move |(_, folder)| ours.is_some() && place(folder) == ours)
}

/// `None` if the process has ended, has no `libucp`, or is only the fork of a rank that `spawn_relay.h` makes.
fn causes(folder: &Path) -> Option<Vec<(Kind, String)>> {
    if fs::read(folder.join("comm")).ok()? == b"rucx-relay\n" {
        return None;
    }
    let maps = fs::read(folder.join("maps")).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let libraries = files.filter(|file| file.contains("/libucp.so") || file.contains("/libucp-"));
    // A process may have both.
    let library = libraries.min_by_key(|file| file.contains(OUR_LIBRARY))?;
    if !library.contains(OUR_LIBRARY) {
        return Some(vec![(
            Kind::OnUcx,
            format!("some processes have loaded UCX ({library}), and not rucx"),
        )]);
    }
    let environment = fs::read(folder.join("environ")).ok()?;
    let variable = |name: &str| -> Option<OsString> {
        let mut entries = environment.split(|&byte| byte == 0);
        entries.find_map(|entry| {
            Some(OsStr::from_bytes(entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?).into())
        })
    };
    Some(bypasses(variable).into_iter().map(|cause| (Kind::Bypassed, cause)).collect())
}
