//! UCX's C ABI over [`rucx_ucp::raw`]. An export converts its arguments, calls, and maps the result.
//!
//! # Safety
//!
//! Every `unsafe fn` here rests on one contract, the one that UCP gives its callers: a handle is null or
//! live, a pointer covers what its call describes, a buffer outlives its request, and a worker is used as
//! its thread mode allows. Their bodies do not repeat it. Any other reason is given at its `unsafe` block.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn, clippy::missing_safety_doc)]

#[macro_use]
mod convert;

mod abi;
mod am;
mod atomic;
mod boundary;
mod config;
mod context;
mod datatype;
mod endpoint;
/// cbindgen:ignore
mod gmem;
mod lent;
mod listener;
mod memory;
mod mpi;
mod operation;
mod print;
mod progress;
mod repeats;
mod request;
mod rma;
mod status_text;
mod stream;
/// cbindgen:ignore
mod support;
mod tag;
/// cbindgen:ignore
mod uct;
mod worker;
