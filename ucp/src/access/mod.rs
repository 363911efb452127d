//! What a one-sided operation may do to a region, and doing it with this processor.

mod array;
mod atomic;
mod bounds;
mod elements;
mod window;

pub use self::array::Array;
pub use self::atomic::{Atomic, AtomicOp, AtomicWidth};
pub use self::bounds::{Access, RemoteAccess};
pub(crate) use self::bounds::{Bounds, Notice, stale_key};
pub use self::elements::{ArrayOp, Datatype};
pub(crate) use self::window::{Window, rehearse};
