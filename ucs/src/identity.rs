//! Who this process is, as peers and tools are told.

use std::os::unix::fs::MetadataExt;
use std::{env, fmt, fs};

use serde::{Deserialize, Serialize};

use crate::fork::PerProcess;
use crate::{Error, Result};

/// Each launcher's variable for the rank, and those for the size. Launchers nest, so the innermost
/// comes first: torchrun, Open MPI, MPICH and its kin, any PMIx launcher, Slurm.
pub const LAUNCHERS: [(&str, &[&str]); 5] = [
    ("RANK", &["WORLD_SIZE"]),
    ("OMPI_COMM_WORLD_RANK", &["OMPI_COMM_WORLD_SIZE"]),
    ("PMI_RANK", &["PMI_SIZE"]),
    ("PMIX_RANK", SLURM_SIZES),
    ("SLURM_PROCID", SLURM_SIZES),
];
const SLURM_SIZES: &[&str] = &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"];

/// A process id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pid(pub u32);

/// A process's number in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rank(pub u32);

/// A process, in its own words.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The host's name.
    pub host: String,
    /// The pid inside the process's own namespace.
    pub pid: Pid,
    /// The rank that a launcher gave it.
    pub rank: Option<Rank>,
}

impl Identity {
    /// This process.
    pub fn ours() -> &'static Identity {
        static OURS: PerProcess<Identity> = PerProcess::new(|| Identity {
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            pid: Pid(std::process::id()),
            rank: LAUNCHERS.iter().find_map(|(name, _)| env::var(name).ok()?.trim().parse().ok()).map(Rank),
        });
        OURS.get()
    }
}

/// `rank 3 (node7:4242)`, or `node7:4242`.
impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, pid) = (self.host.escape_debug(), self.pid.0);
        match self.rank {
            Some(Rank(rank)) => write!(f, "rank {rank} ({host}:{pid})"),
            None => write!(f, "{host}:{pid}"),
        }
    }
}

/// Where a process runs, as far as reaching it goes. Zero stands for "unknown".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Equal for processes under one running kernel.
    pub machine: u64,
    /// Equal, on one machine, for processes in one network namespace.
    pub network: u64,
}

impl Place {
    /// Where the calling thread runs.
    pub fn here() -> Place {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let boot_id = u128::from_str_radix(&boot_id.trim().replace('-', ""), 16).unwrap_or(0);
        Place {
            machine: (boot_id >> 64) as u64 ^ boot_id as u64,
            network: fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino()),
        }
    }
}

/// 64 bits that nobody can guess, for identities and keys.
pub fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .map_err(|error| Error::os("get random bytes", error))?;
    Ok(u64::from_ne_bytes(bytes))
}
