//! The harness for tests of many processes.
//!
//! | To | Use |
//! |---|---|
//! | run the installed command | [`rucx`], [`prefix`] |
//! | run anything with a time limit and captured output | [`Process`], [`run`] |
//! | launch an MPI job on rucx | [`Job`], [`Mpi::compile`] |
//! | prove that rucx did the work, and over what | [`Evidence`] |
//! | run a test file of `rucx matrix` | [`run_matrix`] |
//! | run NIXL, UCXX, Dask or UCC | [`consumers_python`], [`python_program`], [`ucc_environment`] |
//! | give processes separate networks | [`Host`] |
//! | look at a running job | [`Watched`], [`Mount`], [`Diagnosis`] |
//! | give a process a CUDA driver | [`on_gpu`], [`with_driver`] |
//! | make up a host's cards and GPUs | [`PciTree`] |
//! | leave a test out where a tool is missing | [`skip`] |
//!
//! Every function panics, with the output of the process concerned, when something goes wrong.

mod consumers;
mod diagnosis;
mod evidence;
mod gpu;
mod job;
mod matrix;
mod mpi;
mod network;
mod process;
mod setup;
mod sysfs;
mod watched;

pub use consumers::{consumers_python, python_program, ucc_environment};
pub use diagnosis::Diagnosis;
pub use evidence::{Evidence, Transport};
pub use gpu::{driver_path, is_real_gpu, on_gpu, on_gpu_with_rdma, with_driver};
pub use job::{Job, RunningJob};
pub use matrix::run_matrix;
pub use mpi::Mpi;
pub use network::{Host, loopback_only};
pub use process::{Finished, Process, run, wait_until};
pub use setup::{bundle, conda_environment, peers, prefix, repository, rucx, scratch, skip};
pub use sysfs::PciTree;
pub use watched::{Mount, Watched};
