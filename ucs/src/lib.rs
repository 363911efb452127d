//! Services that the rest of rucx stands on.

pub mod barrier;
pub mod clock;
pub mod config;
pub mod cost;
pub mod crowding;
pub mod descriptors;
pub mod eventfd;
pub mod fork;
pub mod futex;
pub mod identity;
pub mod lock;
pub mod log;
pub mod memcheck;
pub mod rare;
pub mod rcache;
pub mod service;
pub mod sync;
pub mod timer;
pub mod tree;
pub mod tsan;
pub mod turns;

/// Taking events from an epoll set.
pub mod epoll {
    pub use crate::sys::{Wait, take_events};
}

mod dekker;
mod fatal;
mod lock_list;
mod status;
mod sys;
mod thread;

pub use fatal::end_process;
pub use status::{Error, Result, Status};
