//! Data in a GPU's memory.
//!
//! On one host a GPU copies it through a mapping of the peer's allocation. Otherwise it travels in the usual
//! messages, which a [`Staged`](rucx_uct::gpu::Staged) buffer fills or empties as they go.

mod idle;
mod link;
mod one_sided;
mod region;
mod rendezvous;

pub(crate) use self::idle::close_idle_mappings;
pub(crate) use self::link::{End, GpuLink};
pub(crate) use self::one_sided::GpuKey;
pub(crate) use self::region::{GpuPart, GpuRegion};
