//! NVIDIA's GPUs, through the driver that the program has loaded.
//!
//! The `cuda_copy` component finds, allocates and copies their memory, whatever `UCX_TLS` says. `cuda_ipc` lets the
//! processes of one host map each other's.

mod borrowed;
mod chunks;
mod context;
mod copy;
mod copy_domain;
mod direct;
mod driver;
mod ipc;
mod ipc_domain;
mod lender;
mod loader;
mod loads;
mod memory;
mod ordering;
mod pinning;
mod placement;
mod queue;
mod reservation;
mod staged;

pub(crate) use self::copy_domain::CudaCopy;
pub(crate) use self::ipc_domain::CudaIpc;

/// A GPU's memory, which the processor cannot touch.
pub mod gpu {
    pub use super::context::Gpu;
    pub use super::copy::copy;
    pub use super::direct::{Registration, Registrations};
    pub use super::ipc::{Export, Import, close_idle_mappings};
    pub use super::loader::{is_loaded, may_be_loaded};
    pub use super::memory::{Located, Memory, locate};
    pub use super::pinning::{Pinnable, is_pinnable};
    pub use super::placement::{address_in_use, address_of};
    pub use super::staged::{Copying, Direction, Staged};
    pub use crate::api::{Gate, GpuPinner, Pass, PeerAccess};
}
