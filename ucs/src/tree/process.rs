//! The files at the top of a process's tree.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};
use rustix::time::{ClockId, clock_gettime};

use super::snapshot::{ConfigValue, JobId, Mpi, Snapshot};
use super::{Dir, Source, plain, registry};
use crate::config::{Config, Value};
use crate::cost::Seconds;
use crate::identity::Identity;
use crate::{Result, Status, log};

/// The one file that can be written.
pub const LOG_LEVEL_FILE: &str = "ucs/global_opts/log_level";

/// The file that holds a [`Snapshot`].
pub const SNAPSHOT_FILE: &str = "snapshot.json";

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What launchers call a job: Open MPI and PMIx, MPICH's Hydra, PyTorch.
const JOB_VARIABLES: [&str; 3] = ["PMIX_NAMESPACE", "PMI_KVSNAME", "TORCHELASTIC_RUN_ID"];

const SIZE_VARIABLES: [&str; 4] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// What does not change is read once, on the application's thread, since `setenv` is not thread-safe.
pub(super) struct Process {
    pub(super) job: JobId,
    ranks: Option<u32>,
    command: Vec<String>,
    config: Config,
    mpi: OnceLock<Option<Mpi>>,
}

impl Process {
    pub(super) fn new(config: &Config) -> Process {
        let command = fs::read("/proc/self/cmdline").unwrap_or_default();
        let command = String::from_utf8_lossy(&command).split_terminator('\0').map(String::from).collect();
        let ranks = SIZE_VARIABLES.iter().find_map(|name| env::var(name).ok()?.trim().parse().ok());
        Process { job: job(), ranks, command, config: config.clone(), mpi: OnceLock::new() }
    }

    fn snapshot(&self) -> Snapshot {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut snapshot = Snapshot::new(Identity::ours().clone(), Seconds(time.as_secs_f64()));
        snapshot.version = VERSION.into();
        (snapshot.job, snapshot.ranks) = (self.job, self.ranks);
        snapshot.command = self.command.clone();
        snapshot.mpi = *self.mpi.get_or_init(loaded_mpi);
        snapshot.cpu_time = Seconds(clock(ClockId::ProcessCPUTime) - clock(ClockId::ThreadCPUTime));
        if let Ok(allowed) = sched_getaffinity(Some(rustix::process::getpid())) {
            snapshot.cpus = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
        }
        snapshot.memlock_limit = getrlimit(Resource::Memlock).current;
        snapshot.config = config_values(&self.config).collect();
        snapshot.events = log::recent();
        registry::summarize(&mut snapshot);
        snapshot
    }

    /// Bytes held, a line for each kind of pool and each cache.
    fn memory(&self) -> String {
        let snapshot = self.snapshot();
        let mut held = std::collections::BTreeMap::new();
        for (holder, bytes) in snapshot.workers.iter().flat_map(|worker| &worker.memory) {
            *held.entry(holder.clone()).or_insert(0) += bytes;
        }
        held.extend(snapshot.caches.iter().map(|cache| (format!("cache/{}", cache.domain), cache.bytes)));
        held.iter().map(|(holder, bytes)| format!("{holder} {bytes}\n")).collect()
    }
}

impl Source for Process {
    fn describe(&self, dir: &mut Dir) {
        let identity = Identity::ours();
        dir.file("version", VERSION);
        dir.file_with("cmdline", || plain(&self.command.join(" ")));
        dir.file_with("host", || plain(&identity.host));
        if let Some(rank) = identity.rank {
            dir.file("rank", rank.0);
        }
        dir.file_with("config", || config_lines(&self.config));
        dir.file_with("events", || {
            log::recent().iter().map(|event| plain(&event.to_string()) + "\n").collect::<String>()
        });
        dir.file_with("memory", || self.memory());
        dir.file_with(SNAPSHOT_FILE, || serde_json::to_string(&self.snapshot()).unwrap_or_default());
        dir.file(LOG_LEVEL_FILE, log::level());
    }
}

/// The text of a `config` file: `UCX_TLS=sm,self (environment)`, and so on.
pub fn config_lines(config: &Config) -> String {
    let line = |ConfigValue { name, value, source }| plain(&format!("{name}={value} ({source})")) + "\n";
    config_values(config).map(line).collect()
}

fn config_values(config: &Config) -> impl Iterator<Item = ConfigValue> {
    let settings = config.entries().into_iter().filter(|entry| !entry.is_family);
    settings.map(|entry| ConfigValue { name: entry.name, value: entry.value, source: entry.source })
}

pub(super) fn write(path: &str, text: &str) -> Result<()> {
    if path != LOG_LEVEL_FILE {
        return Err(Status::Unsupported.because(format!("only {LOG_LEVEL_FILE} can be written")));
    }
    let text = text.trim();
    let not_a_level = || Status::InvalidParam.because(format!("{text:?} is not a log level"));
    log::set_level(log::Level::parse(text).ok_or_else(not_a_level)?);
    Ok(())
}

fn job() -> JobId {
    let mut hasher = DefaultHasher::new();
    let step = env::var_os("SLURM_JOB_ID").zip(env::var_os("SLURM_STEP_ID"));
    match JOB_VARIABLES.iter().find_map(env::var_os) {
        Some(name) => name.hash(&mut hasher),
        None if step.is_some() => step.hash(&mut hasher),
        None => (&Identity::ours().host, std::os::unix::process::parent_id()).hash(&mut hasher),
    }
    JobId(hasher.finish() as u32)
}

fn clock(id: ClockId) -> f64 {
    let time = clock_gettime(id);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// The MPI that this process has loaded, if its tags are understood.
pub fn loaded_mpi() -> Option<Mpi> {
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| match line.rsplit('/').next()? {
        file if file.starts_with("libmpi.so.40") => Some(Mpi::OpenMpi),
        file if file.starts_with("libmpi.so.12") || file.starts_with("libmpich.so") => Some(Mpi::Mpich),
        _ => None,
    })
}
