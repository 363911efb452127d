//! What docs/guarantees.md promises, with real processes that are killed, stopped, confined and lied to.

#[path = "../../../ucp/tests/support/mod.rs"]
mod support;

mod confine;
mod guest;
mod process;
mod talk;

mod bad_bytes;
mod closing;
mod containers;
mod deaths;
mod floods;
mod networks;
mod regions;
mod timed;
mod workload;
