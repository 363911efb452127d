//! Tagged messages, active messages, streams and remote memory, over whichever transport is quickest.
//!
//! A [`Context`] opens the transports. A [`Worker`] receives, and an [`Endpoint`] sends to one peer. Each
//! operation gives a [`Request`], which owns the buffer until you `wait` for it or `.await` it.
//!
//! ```
//! use rucx_ucp::{Context, Tag};
//!
//! let context = Context::new()?;
//! let (here, there) = (context.worker()?, context.worker()?);
//! let endpoint = here.connect(there.address())?;
//!
//! let receive = there.recv(Tag(1), vec![0u8; 64]);
//! endpoint.send(Tag(1), "hello").wait()?;
//! let (envelope, bytes) = futures_lite::future::block_on(receive)?;
//! assert_eq!(&bytes[..envelope.length], b"hello");
//! # Ok::<(), rucx_ucp::Error>(())
//! ```
//!
//! | For | See |
//! |---|---|
//! | Buffers: owned, borrowed, scattered or packed | [`Buffer`], [`Worker::scope`], [`Pieces`], [`Packed`] |
//! | Messages with no receive posted | [`ActiveMessage`], [`Claimed`] |
//! | No tag, remote data, or a buffer that is free on return | [`Label`], [`Endpoint::inject`] |
//! | Put, get and atomics | [`Region`], [`ArrayAtomic`] |
//! | Many scattered blocks at once, and a tensor's memory | [`Blocks`], [`ForeignRegion`] |
//! | A GPU's memory | [`GpuBuffer`], [`GpuRegion`] |
//! | Waiting for many things, or in other ways | [`CompletionQueue`], [`Counter`], [`WaitBy`], [`AutoProgress`] |
//! | Clients, servers and byte streams | [`Listener`], [`Stream`] |
//! | Threads | [`Single`], [`Serialized`], [`Multi`] |
//! | Which protocol is used, and why | [`Endpoint::protocols`] |
//!
//! Only [`raw`], which the C libraries stand on too, and memory that something else owns need `unsafe`.

pub mod raw;
pub mod select;
pub mod settings;

mod access;
mod api;
mod collections;
mod conn;
mod context;
mod credit;
mod datatype;
mod matching;
mod memory;
mod ops;
mod proto;
mod report;
mod request;
mod signals;
#[cfg(test)]
mod simulation;
mod tuning;
mod types;
mod wire;
mod wireup;
mod worker;

pub use api::*;
#[cfg(feature = "fuzz")]
pub mod fuzz;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust-api.md")]
struct Manual;
