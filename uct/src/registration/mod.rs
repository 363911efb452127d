//! Memory registration for devices that pin: rights, keys, and a cache in between.
//!
//! A [`Registry`] turns extents of memory into [`Region`]s. The device behind it is a [`Pinner`].

mod attributes;
mod calibrate;
mod error;
mod family;
mod history;
mod pinner;
mod policy;
mod region;
mod registry;
mod requested;
mod rights;

pub use rucx_ucs::rcache::{Class, Counters, EntryInfo, EntryState, Extent, Unmaps};

pub use self::attributes::Attributes;
pub use self::calibrate::measure_cost;
pub use self::error::RegistrationError;
pub use self::family::Holder;
pub use self::pinner::{Pin, Pinner};
pub use self::policy::{KeyMode, Policy, SETTINGS};
pub use self::region::{Advice, Invalidation, Region};
pub use self::registry::Registry;
pub use self::rights::{Access, Key, MAX_BUFFERS};
pub use crate::types::DeviceKeys;
