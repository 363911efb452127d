//! The unsafe layer under both the Rust API and the C libraries.
//!
//! Buffers are pointers, which the caller keeps valid until the operation has ended. Nothing here
//! calls back: what happens is queued, and the caller takes it with [`Entered::next_event`].

pub use rucx_uct::{Domain, MemoryType, RemoteAddress, Span, gpu, is_partitioned, keep_alive, registration};

pub use crate::engine::active::SHORT_MESSAGE;
pub use crate::engine::address::Address;
pub use crate::engine::array::Array;
pub use crate::engine::block::Block as HeapBuf;
pub(crate) use crate::engine::blocks::in_block;
pub use crate::engine::blocks::{BlockTransfer, Direction};
pub use crate::engine::buffer::{Data, Generic};
pub use crate::engine::calls::Entered;
pub use crate::engine::context::Context;
pub use crate::engine::elements::{ArrayOp, Datatype};
pub use crate::engine::key::RemoteKey;
pub use crate::engine::local::Pinned;
pub use crate::engine::matcher::Ordinal;
pub use crate::engine::memory::{Access, Atomic, AtomicOp, AtomicWidth};
pub use crate::engine::region::{Region, RegionId};
pub use crate::engine::shim::*;
pub use crate::engine::shortcut::ShortMessage;
pub(crate) use crate::engine::tag::{Home, Recalled};
pub use crate::engine::types::{Cookie as UserData, Issued as Started, *};
pub use crate::engine::wireup::listener::ConnectionRequest;
pub use crate::engine::worker::Worker;
pub(crate) use crate::engine::worker::sleep_on;
