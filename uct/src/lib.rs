//! Transports and memory domains that report their capabilities.
//!
//! A [`Component`] opens a [`MemoryDomain`] for each device. A domain opens an [`Iface`] for each
//! worker, and an interface connects an [`Endpoint`] to each peer by an exchange of [`Offer`]s.
//! What an interface can do is split among the traits [`Am`], [`Rma`], [`Map`] and [`Cma`].
//!
//! A module imports only from the groups above its own in the list below, so no transport knows another.

mod types;

mod sys;

pub mod registration;

mod api;

mod cma;
mod cuda;
mod local;
mod shm;
#[cfg(feature = "sim")]
pub mod sim;
mod tcp;
mod verbs;

mod registry;

pub use api::{
    Allocation, Am, COMPONENTS_DIR, Cma, Component, Domain, DomainAttr, DomainFlags, Gate, GpuRole, Iface,
    IfaceReport, Map, MemoryDomain, MemoryTypes, Pass, Rma, Transport,
};
pub use cuda::gpu;
pub use registry::{Domains, TLS, Unavailable, components, open_domains, settings, unknown_names};
pub use sys::socket::{is_partitioned, keep_alive};
pub use sys::{
    Attachment, Control, Credentials, Interest, Mapping, NET_DEVICES, Network, Placement, Poller, Ready,
    Registrar, Scope, Source, Token,
};
pub use types::{
    Backlog, Bond, Bytes, BytesMut, Coherence, Completion, Endpoint, FabricPort, Found, GpuDistance, Header,
    Health, IfaceAttr, Link, Loan, MAX_CMA_IOV, MAX_IOV, MAX_SHORT, MemoryType, Method, Offer, Packet,
    Partition, Path, PciAddress, PciDistance, PeerToken, Piece, Polled, Posted, RailIndex, Reach,
    RemoteAddress, Role, Sent, Seq, Side, SocketName, Span, Target, TransferAttr, TransferToken, Work,
};
