//! The small numbers that name things in a group.

use std::fmt;

use rucx_ucs::Result;
use serde::{Deserialize, Serialize};

use crate::limits;

/// Names a pool in every rank. It is below [`limits::IDS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PoolId(pub u32);

/// Names a segment in every rank. It is below [`limits::IDS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SegmentId(pub u32);

/// A number that only one rank of a group holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Number(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum SpaceId {
    Pool(PoolId),
    Segment(SegmentId),
}

impl SpaceId {
    pub fn kind_and_number(self) -> (&'static str, u32) {
        match self {
            SpaceId::Pool(PoolId(number)) => ("pool", number),
            SpaceId::Segment(SegmentId(number)) => ("segment", number),
        }
    }

    pub fn check(self) -> Result<()> {
        let (kind, number) = self.kind_and_number();
        limits::check(&format!("the id of a {kind}"), number as usize, 0..=limits::IDS - 1)
    }
}

/// `pool 3`.
impl fmt::Display for SpaceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, number) = self.kind_and_number();
        write!(f, "{kind} {number}")
    }
}
