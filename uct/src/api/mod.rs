//! The traits that a transport implements, and the handles through which the protocol layer uses it.

mod beacon;
mod component;
mod domain;
mod gate;
mod gpu_pinner;
mod iface;
mod memory_domain;
mod report;

pub use component::{Component, GpuRole};
pub use domain::{COMPONENTS_DIR, Domain};
pub(crate) use domain::{REG_GROWTH, REG_OVERHEAD};
pub use gate::{Gate, Pass};
pub use gpu_pinner::{GpuPinner, PeerAccess};
pub use iface::{Am, Cma, Iface, Map, Rma, Transport};
pub use memory_domain::{Allocation, DomainAttr, DomainFlags, MemoryDomain, MemoryTypes};
pub use report::IfaceReport;
