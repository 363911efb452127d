//! The exports beyond UCP that UCX's consumers link to. `docs/exports.md` lists them.
#![allow(unsafe_code)]

mod hooks;
#[macro_use]
mod load_only;
mod system;
mod text;
mod transport_calls;
mod variadic;
