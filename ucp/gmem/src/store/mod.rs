//! The key-value server at which ranks meet. It also runs their collectives and keeps the lists of members.

mod client;
mod connection;
mod dial;
mod gathering;
mod secret;
mod server;
mod socket;
mod state;
mod values;
mod watch;
pub(crate) mod wire;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use client::{Client, Listener, Subscription};
pub(crate) use dial::Application;
pub use secret::Secret;
pub use server::Server;
pub use watch::Watch;
use wire::{Request, Subject};

use crate::{Rank, Result};

/// Keys and values that all ranks of a group share. Each call is atomic, and values outlive their writer.
pub struct Store(pub(crate) Arc<Client>);

impl Store {
    /// Where it is.
    pub fn url(&self) -> &str {
        &self.0.url
    }

    /// Gives `key` a value.
    pub fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.call(Request::Set(key.into(), value.into()))
    }

    /// The value of `key`, once it has one.
    pub fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.0.call(Request::Await(key.into(), timeout))
    }

    /// The value of `key`, if it has one now.
    pub fn peek(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.0.call(Request::Peek(key.into()))
    }

    /// Adds to a number, which is kept as decimal text and starts at 0, and gives the sum.
    pub fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.0.call(Request::Add(key.into(), amount))
    }

    /// Lengthens a value, which starts empty, and gives its new length.
    pub fn append(&self, key: &str, more: &[u8]) -> Result<usize> {
        self.0.call(Request::Append(key.into(), more.into()))
    }

    /// Sets `key` if its value is `expected`, where `None` stands for having none. Gives the value that it had.
    pub fn compare_swap(&self, key: &str, expected: Option<&[u8]>, new: &[u8]) -> Result<Option<Vec<u8>>> {
        self.0.call(Request::CompareSwap {
            key: key.into(),
            expected: expected.map(Vec::from),
            new: new.into(),
        })
    }

    /// Removes `key`, and says whether it had a value.
    pub fn remove(&self, key: &str) -> Result<bool> {
        self.0.call(Request::Remove(key.into()))
    }

    /// Follows the value of `key`, starting with the present one if there is one.
    pub fn watch(&self, key: &str) -> Result<Watch<Option<Vec<u8>>>> {
        Watch::new(&self.0, Subject::Key(key.into()))
    }

    /// Follows the ranks that disconnect, for whatever reason, starting with those that already have.
    pub fn watch_lost_ranks(&self) -> Result<Watch<Rank>> {
        Watch::new(&self.0, Subject::LostRanks)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.url()).finish()
    }
}
