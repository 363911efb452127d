//! The protocols and MPICH over the two Soft-RoCE devices of the guest that `tests/bin/rdma-tests` boots.

mod blocks;
#[allow(dead_code)]
#[path = "../common/confine.rs"]
mod confine;
mod failover;
mod gmem;
mod loading;
mod matrix;
mod mpich;
mod one_sided;
mod rendezvous;
mod side;
