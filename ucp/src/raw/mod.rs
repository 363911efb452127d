//! The unsafe layer under both the Rust API and the C libraries.
//!
//! Buffers are pointers, which the caller keeps valid until the operation has ended. Nothing here calls back: what
//! happens is queued, and the caller takes it with [`Entered::next_event`].

mod context;
mod endpoints;
mod entered;
mod messages;
mod one_sided;
mod requests;
mod worker;

pub use rucx_uct::{
    Bytes, BytesMut, Domain, MemoryType, RemoteAddress, Span, gpu, is_partitioned, keep_alive, registration,
};

pub use self::context::{Context, address_at, key_at};
pub use self::entered::{Entered, Sleeper};
pub use self::one_sided::Pinned;
pub use self::worker::Worker;
pub use crate::access::{Access, Array, ArrayOp, Atomic, AtomicOp, AtomicWidth, Datatype, RemoteAccess};
pub use crate::conn::SHORT_MESSAGE;
pub use crate::datatype::{Data, Generic, HeapBuf, Memh};
pub use crate::memory::{Region, RemoteKey};
pub use crate::ops::am::{ActiveMessage, AmBody, Announced, ShortMessage};
pub use crate::ops::blocks::{BlockTransfer, Direction};
pub(crate) use crate::ops::list::in_block;
pub(crate) use crate::ops::put_back::{Home, Recalled};
pub use crate::types::*;
pub use crate::wire::Address;
pub use crate::wireup::ConnectionRequest;
pub(crate) use crate::worker::sleep_on;
pub use crate::worker::{Charge, Event, Progress};
