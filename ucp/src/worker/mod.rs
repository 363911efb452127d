//! A worker: dispatch and progress over its state, then its descriptors, its lock and the threads that take that.

mod arrival;
mod async_progress;
mod dispatch;
mod driver;
mod event;
mod idle;
mod process;
pub(crate) mod progress;
mod shared;
mod shutdown;
mod waiting;
mod wakeup;

pub(crate) use self::async_progress::AsyncProgress;
pub(crate) use self::driver::Driver;
pub use self::driver::Progress;
pub use self::event::{Charge, Event};
pub(crate) use self::event::{Queued, next_queued};
pub(crate) use self::idle::NAP;
pub(crate) use self::process::{enlist, remind_of_idle_mappings};
pub(crate) use self::shared::Shared;
pub(crate) use self::shutdown::shut_down;
pub(crate) use self::waiting::Cause;
pub(crate) use self::wakeup::{WakeupFd, sleep_on};
