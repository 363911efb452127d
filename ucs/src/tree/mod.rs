//! What a process shows of itself: a tree of small text files, rendered only when somebody asks.
//!
//! Objects [`publish`] themselves as a [`Source`]. After [`serve`], the user's other processes
//! find this one with [`discover`] and put questions to it through a [`Client`].

pub mod snapshot;
pub mod tags;

mod client;
mod inspection;
mod listing;
mod name;
mod node;
mod process;
mod registry;
mod server;
mod wire;

pub use client::Client;
pub use listing::{Listing, discover};
pub use name::{escape, plain};
pub use node::{Dir, Node};
pub use process::{LOG_LEVEL_FILE, SNAPSHOT_FILE, config_lines, loaded_mpi};
pub use registry::{Published, Source, list, publish, read};
#[cfg(feature = "fuzz")]
pub use server::fuzz_question;
pub use server::{ENABLE, serve};
