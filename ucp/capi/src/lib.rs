//! UCX's C ABI over [`rucx_ucp::raw`]. An export converts its arguments, calls, and maps the result.
//!
//! Each module imports only those before it: `abi`, `boundary`, `handles`, `completion`, `exports`, and then
//! `gmem`, `support` and `uct`, which hold the exports of the other headers.
//!
//! # Safety
//!
//! Every export rests on the contract that UCP gives its callers: a handle is null or live, a pointer covers what its
//! call describes, a buffer outlives its request, and a worker is used as its thread mode allows. An export turns its
//! pointers into references, or into the types of `boundary`, and what follows is safe code.
#![allow(clippy::missing_safety_doc, reason = "the contract is the same for all, and stands above")]

mod abi;
#[macro_use]
mod boundary;
mod completion;
mod exports;
/// cbindgen:ignore
mod gmem;
mod handles;
/// cbindgen:ignore
mod support;
/// cbindgen:ignore
mod uct;
