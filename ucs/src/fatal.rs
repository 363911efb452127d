//! The one way in which rucx ends its host.

use std::fmt::Display;

use crate::{log, sys};

/// Ends the process without running its exit handlers, which may wait for the very peer that is gone.
#[cold]
pub fn end_process(why: impl Display) -> ! {
    log::finish_with(&format!("rucx: {why}\n"));
    sys::exit_at_once(1)
}
