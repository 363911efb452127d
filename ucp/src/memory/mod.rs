//! Regions, remote keys and registrations.

mod device;
mod domains;
mod gpu_direct;
mod gpu_region;
mod guests;
mod handles;
mod key;
mod region;
mod registrations;
mod relay;
mod table;

pub(crate) use self::device::DeviceWork;
pub(crate) use self::domains::{Memory, inherited};
pub(crate) use self::guests::{Answer, Permit};
pub use self::key::RemoteKey;
pub(crate) use self::key::imported;
pub use self::region::Region;
pub(crate) use self::registrations::{Keeper, Pin, Registrations};
pub(crate) use self::relay::Relay;
pub(crate) use self::table::Backing;
