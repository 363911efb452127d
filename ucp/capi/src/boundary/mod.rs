//! How pointers, strings and addresses come in from C, and how results go out.

#[macro_use]
mod pointers;

mod convert;
mod memory_type;
pub mod mpi;
pub mod repeats;
mod status;

pub use self::{convert::*, memory_type::*, pointers::*, status::*};
