//! A GPU's memory, on the stand-in driver or, with `RUCX_GPU=real`, on the machine's own.
//!
//! Each test runs inside `on_gpu`. On a real GPU this one program needs nothing else from the checkout.

#[path = "../../../ucp/tests/support/mod.rs"]
mod support;

mod application;
mod route;

mod blocks;
mod chunks;
mod containers;
mod contexts;
mod detection;
mod dropped;
mod faults;
mod gmem;
mod mappings;
mod matching;
mod messages;
mod nearest;
mod one_sided;
mod pinning;
mod rdma;
mod registrations;
mod speed;
mod two_gpus;
