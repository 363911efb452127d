//! Which of this host's processes to look at.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rucx_ucs::identity::Pid;

/// The number by which Slurm knows a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlurmJob(pub u32);

#[derive(Clone, Copy, Default)]
pub enum Selection {
    /// Those of this user in this network namespace.
    #[default]
    All,
    /// Those of them that are in a job.
    Job(SlurmJob),
    /// A process and its descendants.
    Family(Pid),
}

impl Selection {
    pub fn pids(self) -> BTreeSet<Pid> {
        match self {
            Selection::All => neighbours().collect(),
            Selection::Job(SlurmJob(job)) => {
                let is_in_job =
                    |pid: &Pid| Environment::of(*pid).get("SLURM_JOB_ID") == Some(job.to_string().into());
                neighbours().filter(is_in_job).collect()
            }
            Selection::Family(head) => {
                let (mut family, mut unvisited) = (BTreeSet::new(), vec![head]);
                while let Some(pid) = unvisited.pop() {
                    unvisited.extend(family.insert(pid).then(|| children(pid)).into_iter().flatten());
                }
                family
            }
        }
    }
}

pub fn folder(pid: Pid) -> PathBuf {
    Path::new("/proc").join(pid.0.to_string())
}

fn neighbours() -> impl Iterator<Item = Pid> {
    let place =
        |folder: &Path| Some((folder.metadata().ok()?.uid(), folder.join("ns/net").read_link().ok()?));
    let ours = place(Path::new("/proc/self"));
    let folders = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = folders.filter_map(|entry| Some(Pid(entry.file_name().to_str()?.parse().ok()?)));
    pids.filter(move |pid| ours.is_some() && place(&folder(*pid)) == ours)
}

fn children(pid: Pid) -> Vec<Pid> {
    let tasks = fs::read_dir(folder(pid).join("task")).into_iter().flatten().flatten();
    let lists: String =
        tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| pid.parse().ok().map(Pid)).collect()
}

/// The variables with which a process started.
pub struct Environment(Vec<u8>);

impl Environment {
    pub fn of(pid: Pid) -> Environment {
        Environment(fs::read(folder(pid).join("environ")).unwrap_or_default())
    }

    pub fn get(&self, name: &str) -> Option<OsString> {
        let mut entries = self.0.split(|&byte| byte == 0);
        entries.find_map(|entry| {
            Some(OsStr::from_bytes(entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?).into())
        })
    }
}
