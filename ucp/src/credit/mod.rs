//! The arithmetic of flow control: a sender may send only the data that its receiver has promised to hold.

mod allowance;
mod budget;
mod sender;

pub(crate) use self::allowance::Allowance;
pub(crate) use self::budget::{Account, Budget, OVERHEAD};
pub(crate) use self::sender::{Credit, Verdict};
