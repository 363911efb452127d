//! Operations under way.

mod pool;
mod record;

pub(crate) use self::pool::{List, Requests};
pub(crate) use self::record::{BlockList, Op, Owner, Place, Request, Rma, Stage};
