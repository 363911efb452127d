//! Services that the rest of rucx stands on.

pub mod barrier;
pub mod clock;
pub mod config;
pub mod cost;
pub mod crowding;
pub mod epoll;
pub mod fork;
pub mod identity;
pub mod lock;
pub mod log;
pub mod memcheck;
pub mod rcache;
pub mod service;
pub mod sync;
pub mod timer;
pub mod tree;
pub mod tsan;

mod fatal;
mod status;

pub use fatal::end_process;
pub use status::{Error, Result, Status};
