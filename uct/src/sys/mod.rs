//! What the transports need of the kernel: descriptors, sockets and mapped memory.

pub(crate) mod attachment;
pub(crate) mod calibration;
pub(crate) mod control;
pub(crate) mod mapping;
pub(crate) mod processor;
pub(crate) mod slot;
pub(crate) mod socket;

mod knock;
mod network;
mod poller;

// The loom models compile `slot` with other atomics under this name.
use std::sync::atomic as sync;

pub use attachment::Attachment;
pub use control::{Control, Credentials};
pub use mapping::{Mapping, Placement};
pub use network::{NET_DEVICES, Network, Scope};
pub use poller::{Interest, Poller, Ready, Registrar, Source, Token};
