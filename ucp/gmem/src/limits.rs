//! The limits. A call past one fails at once, with an error that names it.

use std::ops::RangeInclusive;
use std::time::Duration;

use rucx_ucs::{Result, Status};

use crate::Rank;

/// The ranks of a group or a subgroup.
pub const RANKS: usize = 1024;
/// The ids of pools, and those of segments, are below this.
pub const IDS: usize = 64;
/// The bytes that a rank gives to an allgather.
pub const CONTRIBUTION: usize = 64 << 10;
/// Group-unique numbers are below this.
pub const NUMBERS: usize = 1024;
/// The bytes of a segment's extra context.
pub const EXTRA_CONTEXT: usize = 64 << 10;
/// A rank's bytes in a segment.
pub const SEGMENT_PART: usize = 64 << 30;
/// A rank's bytes in each part of a pool.
pub const STRIDE: usize = 2 << 40;
/// The bytes of a key, or of a subgroup's name.
pub const NAME: usize = 255;
/// The bytes of a value in the store.
pub const VALUE: usize = 1 << 20;
/// The keys in a store.
pub const KEYS: usize = 64 << 10;
/// The bytes of all values in a store.
pub const STORED: usize = 256 << 20;
/// A rank's watches, and its calls that wait in the store. Each pool and segment has a watch.
pub const WAITS: usize = 1024;
/// The longest timeout: a year.
pub const TIMEOUT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Room for a worker's address, three keys and a host's name.
pub(crate) const CARD: usize = 8 << 10;

pub(crate) fn check(what: &str, value: usize, allowed: RangeInclusive<usize>) -> Result<()> {
    if allowed.contains(&value) {
        return Ok(());
    }
    let (least, most) = allowed.into_inner();
    Err(Status::InvalidParam.because(format!("{what} is {value}, and must be from {least} to {most}")))
}

pub(crate) fn check_key(key: &str) -> Result<()> {
    check("a key's length", key.len(), 1..=NAME)
}

pub(crate) fn check_value(value: &[u8]) -> Result<()> {
    check("a value's length", value.len(), 0..=VALUE)
}

pub(crate) fn check_place(rank: Option<Rank>, size: usize) -> Result<()> {
    check("the number of ranks", size, 1..=RANKS)?;
    rank.map_or(Ok(()), |Rank(rank)| check("the rank", rank as usize, 0..=size - 1))
}

pub(crate) fn check_timeout(timeout: Duration) -> Result<()> {
    if timeout.is_zero() || timeout > TIMEOUT {
        let cause = format!("the timeout is {timeout:?}, and must be above zero and at most a year");
        return Err(Status::InvalidParam.because(cause));
    }
    Ok(())
}
