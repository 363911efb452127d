//! Ids and plain values, which every other module shares.

mod ids;
mod info;
mod label;
mod options;
mod outcome;

pub use self::ids::*;
pub use self::info::*;
pub use self::label::*;
pub use self::options::*;
pub use self::outcome::*;
