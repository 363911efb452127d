//! Services that the rest of rucx stands on.

pub mod barrier;
pub mod clock;
pub mod config;
pub mod cost;
pub mod crowding;
pub mod fork;
pub mod identity;
pub mod lock;
pub mod log;
pub mod rcache;
pub mod service;
pub mod timer;
pub mod tree;

mod fatal;
mod status;

pub use fatal::end_process;
pub use status::{Error, Result, Status};
