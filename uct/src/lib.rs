//! Transports and memory domains that report their capabilities.
//!
//! A [`Component`] opens a [`MemoryDomain`] for each device. A domain opens an [`Iface`] for each
//! worker, and an interface connects an [`Endpoint`] to each peer by an exchange of [`Offer`]s.

pub mod registration;

mod cma;
mod cuda;
mod local;
mod processor;
mod shm;
mod tcp;
mod verbs;

mod calibration;
mod component;
mod control;
mod domain;
mod endpoints;
mod framing;
mod iface;
mod mapping;
mod memory_type;
mod message;
mod misnamed;
mod network;
mod poller;
mod report;
mod span;
mod transfer;

pub use component::{Component, Domains, GpuRole, TLS, Unavailable, components, open_domains, settings};
pub use control::{Control, Credentials};
pub use cuda::gpu;
pub use domain::{Allocation, Attachment, Domain, DomainAttr, DomainFlags, MemoryDomain, MemoryTypes};
pub use iface::{
    Am, Cma, Endpoint, Iface, IfaceAttr, Link, MAX_IOV, Map, Offer, Path, Reach, Rma, Role, Side, Transport,
};
pub use mapping::{Mapping, Placement};
pub use memory_type::MemoryType;
pub use message::{Backlog, Found, Header, MAX_SHORT, Method, Packet, PeerToken, Polled, Sent, Seq};
pub use misnamed::unknown_names;
pub use network::{NET_DEVICES, Network, Scope};
pub use poller::{Interest, Poller, Ready, Registrar, Source, Token};
pub use report::{COMPONENTS_DIR, IfaceReport};
pub use span::{Bytes, BytesMut, RemoteAddress, Span};
pub use tcp::liveness::{is_partitioned, keep_alive};
pub use transfer::{Coherence, Completion, Piece, Posted, Target, TransferAttr, TransferToken, Work};
