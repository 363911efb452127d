//! Pairing receives with messages.

mod fresh;
mod message;
mod posted;
mod posted_index;
mod queues;
mod unexpected;

pub(crate) use self::message::{Arrived, Body, INLINE};
pub(crate) use self::posted::Match;
pub(crate) use self::queues::{Matching, Oldest, Wanted};
