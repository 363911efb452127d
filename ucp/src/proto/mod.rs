//! The protocols: one file each, with its cost, its state machine and its abort. None imports another.
//!
//! To add one, copy `example.rs` and give the copy a line in the table below. `docs/architecture.md` has the steps.

mod batch;
mod claims;
// It is only compiled, so that it stays true.
#[cfg(test)]
#[allow(dead_code)]
mod example;
mod help;
mod interface;
mod one_sided;
pub(crate) mod rts;
mod table;

pub(crate) use self::interface::{Reason, Release, Step, Taken};
pub(crate) use self::one_sided::finish_directly;

// Of two that cost the same, the earlier wins.
table::protocols! {
    rma_mapped::Mapped,
    rma_ipc::Ipc,
    rma_device::Device,
    rma_striped::Striped,
    eager::Eager,
    rma_am::Messages,
    rma_cma::Cma,
    rndv_ipc::Ipc,
    rndv_shared::Shared,
    rndv_staged::Staged,
    rndv_rdma::Rdma,
    rndv_pipeline::Pipeline,
}
