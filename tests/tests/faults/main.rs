//! What docs/guarantees.md promises, with real processes that are killed, stopped, confined and lied to.

#[path = "../../../ucp/tests/support/mod.rs"]
mod support;

#[path = "../common/confine.rs"]
mod confine;
#[path = "../common/congestion.rs"]
mod congestion;
mod guest;
#[path = "../common/process.rs"]
mod process;
mod talk;

mod bad_bytes;
mod cgroups;
mod churn;
mod closing;
mod containers;
mod credit;
mod deaths;
mod descriptors;
mod floods;
mod full_host;
mod idle;
mod networks;
mod pinning;
mod pools;
mod regions;
mod storms;
mod timed;
mod tracers;
mod workload;
