//! Shows the user's rucx processes as files, through FUSE.
//!
//! One thread answers the kernel, and never waits. Whatever needs a process's answer is handed to
//! a thread that serves only that process, under a deadline.

mod filesystem;
mod inodes;
mod linger;
mod metrics;
mod mount;
mod process_list;
mod read_ahead;
mod sight;
mod subject;

pub use mount::{Daemon, MountPoint};
