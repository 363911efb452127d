//! Choosing a protocol by cost.
//!
//! Each protocol turns what the lanes report into time as a function of size. The lowest of those lines, size by
//! size, is a [`Table`]. There is one for each [`SelectKey`], and nothing else chooses a protocol.

mod cache;
mod estimate;
mod key;
mod lanes;
mod race;
mod table;

pub(crate) use self::cache::{Selector, Tables};
pub(crate) use self::estimate::{Estimate, INLINE, MAPPED, Query, Registers};
pub use self::key::{Burst, Delivery, GpuNumber, Local, Operation, Registration, Remote, SelectKey};
pub(crate) use self::lanes::{GpuModel, LaneModel, LaneSet};
pub(crate) use self::race::{Entrant, Races, Transfer, Way};
pub(crate) use self::table::Plan;
pub use self::table::{Candidate, Range, Table};
pub use crate::types::Protocol;
