//! The values that interfaces take and give. Nothing here calls the kernel.

pub(crate) mod endpoints;
pub(crate) mod framing;
pub(crate) mod span;

mod attr;
mod capabilities;
mod link;
mod loan;
mod memory_type;
mod message;
mod pci;
mod port;
mod transfer;

pub use attr::{Coherence, IfaceAttr, MAX_CMA_IOV, MAX_IOV, Path, Reach, TransferAttr};
pub use link::{Bond, Endpoint, Health, Link, Offer, RailIndex, Role, Side, SocketName};
pub(crate) use loan::Lender;
pub use loan::Loan;
pub use memory_type::MemoryType;
pub use message::{Backlog, Found, Header, MAX_SHORT, Method, Packet, PeerToken, Polled, Sent, Seq};
pub use pci::{GpuDistance, PciAddress, PciDistance};
pub use port::{FabricPort, Partition};
pub use span::{Bytes, BytesMut, RemoteAddress, Span};
pub use transfer::{Completion, DeviceKeys, Piece, Posted, Target, TransferToken, Work};
