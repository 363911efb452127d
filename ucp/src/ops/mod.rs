//! The operations: each checks its arguments, makes the key of a table, and starts the protocol that that picks.
//!
//! `handover`, `intake`, `stream` and `watch` each own a part of the [`State`]. The other files work on the whole.

mod choose;
mod handover;
mod intake;
mod state;
mod stream;
mod wind_up;

pub(crate) mod am;
pub(crate) mod blocks;
pub(crate) mod close;
pub(crate) mod convert;
pub(crate) mod flush;
pub(crate) mod list;
pub(crate) mod put_back;
pub(crate) mod rendezvous;
pub(crate) mod rma;
pub(crate) mod send;
pub(crate) mod sending;
pub(crate) mod settle;
pub(crate) mod tag;
pub(crate) mod upkeep;
pub(crate) mod watch;

pub(crate) use self::state::{Borrowing, State};
