//! All that passes between two workers once they are connected, and their addresses and keys. It has no state.

mod address;
mod blocks;
mod claim_word;
mod container;
mod extent;
mod key;
mod message;
mod ports;
mod rts;
mod word;

// The loom models compile `claim_word` with other atomics under this name.
use std::sync::atomic as sync;

pub use self::address::Address;
pub(crate) use self::address::{ADDRESS, Contents, Profile, Secret};
pub(crate) use self::blocks::{Blocks, Piece};
pub(crate) use self::claim_word::{Chunks, ClaimWord, Copier, GpuUse, Standing};
pub(crate) use self::container::{Container, HEAD};
pub(crate) use self::extent::Extent;
pub(crate) use self::key::{KEY, PackedKey};
pub(crate) use self::message::{Message, violation};
pub(crate) use self::ports::{Places, Port, Ports};
pub(crate) use self::rts::{MAX_RAILS, Offer, RailKeys, Rts};
pub(crate) use self::word::{AmLabel, AtomicForm, End, MAX_AM_HEADER, NoticeForm, Word};
