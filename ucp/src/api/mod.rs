//! The safe API. The crate's root re-exports all of it.

pub mod op;

mod active_message;
mod array;
mod arrivals;
mod blocks;
mod buffer;
mod context;
mod counter;
mod driver;
mod endpoint;
mod envelope;
mod failed;
mod fetch;
mod foreign;
mod gpu;
mod inject;
mod issue;
mod listener;
mod loan;
mod memory;
mod mode;
mod next;
mod observers;
mod one_sided;
mod parcel;
mod place;
mod queue;
mod request;
mod scope;
mod slots;
mod stream;
mod tag;
mod unread;
mod waiting;
mod wakers;
mod word;
mod worker;

pub use rucx_ucs::config::Config;
pub use rucx_ucs::{Error, Result, Status};

pub use self::active_message::ActiveMessage;
pub use self::array::{ArrayAtomic, Element};
pub use self::blocks::{Blocks, Registered};
pub use self::buffer::{Buffer, BufferMut, Pack, Packed, Pieces, Sink, Source, Unpack};
pub use self::context::Context;
pub use self::counter::Counter;
pub use self::endpoint::Endpoint;
pub use self::envelope::{Envelope, Selector};
pub use self::failed::Failed;
pub use self::foreign::ForeignRegion;
pub use self::gpu::{GpuBuffer, GpuRegion};
pub use self::listener::Listener;
pub use self::memory::{Mapping, Region, SharedMemory};
pub use self::mode::{Mode, Multi, Serialized, Single};
pub use self::next::Next;
pub use self::one_sided::Atomic;
pub use self::parcel::Parcel;
pub use self::queue::{Completion, CompletionQueue, Queued, Token};
pub use self::request::Request;
pub use self::scope::{Lent, LentMut, Scope};
pub use self::stream::Stream;
pub use self::tag::Claimed;
pub use self::waiting::{AutoProgress, Condition, Descriptor, WaitBy};
pub use self::word::Word;
pub use self::worker::{Signal, Worker};
pub use crate::raw::{
    Access, Address, AmDelivery, AmId, AmOptions, Armed, ArrayOp, ConnectionRequest, Datatype, EndpointId,
    EndpointInfo, EndpointOptions, HeapBuf, Label, MemoryType, RegionId, RemoteAccess, RemoteData, RemoteKey,
    Resource, Tag, TagMask, Traffic,
};
