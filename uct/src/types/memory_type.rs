//! The kinds of memory, by UCX's names.

use std::fmt;
use std::str::FromStr;

use rucx_ucs::{Error, Result, Status};
use serde::{Deserialize, Serialize};

/// A kind of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum MemoryType {
    /// Ordinary memory, pinned or not.
    #[default]
    Host,
    /// A CUDA device's memory, which the processor cannot touch.
    Cuda,
    /// CUDA's managed memory, which moves to whichever side touches it.
    CudaManaged,
}

impl MemoryType {
    /// Every kind.
    pub const ALL: &[MemoryType] = &[MemoryType::Host, MemoryType::Cuda, MemoryType::CudaManaged];

    /// Its name on command lines.
    pub fn name(self) -> &'static str {
        match self {
            MemoryType::Host => "host",
            MemoryType::Cuda => "cuda",
            MemoryType::CudaManaged => "cuda-managed",
        }
    }
}

impl fmt::Display for MemoryType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for MemoryType {
    type Err = Error;

    fn from_str(name: &str) -> Result<MemoryType> {
        let known = MemoryType::ALL.iter().find(|kind| kind.name().eq_ignore_ascii_case(name));
        known.copied().ok_or_else(|| {
            Status::InvalidParam
                .because(format!("{name:?} is not a memory type; there are host, cuda and cuda-managed"))
        })
    }
}
