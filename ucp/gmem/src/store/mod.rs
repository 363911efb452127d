//! The key-value server at which ranks meet. It also runs their collectives and keeps the lists of members.

mod client;
mod collective;
mod connection;
mod dial;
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

use crate::{Rank, Result, limits};

/// Keys and values that all ranks of a group share. Each call is atomic, and values outlive their writer.
pub struct Store(pub(crate) Arc<Client>);

impl Store {
    /// Where it is.
    pub fn url(&self) -> &str {
        &self.0.url
    }

    /// Gives `key` a value.
    pub fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.call(Request::Set(own_key(key)?, own_value(value)?))
    }

    /// The value of `key`, once it has one.
    pub fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.0.call(Request::Await(own_key(key)?, timeout))
    }

    /// The value of `key`, if it has one now.
    pub fn peek(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.0.call(Request::Peek(own_key(key)?))
    }

    /// Adds to a number, which is kept as decimal text and starts at 0, and gives the sum.
    pub fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.0.call(Request::Add(own_key(key)?, amount))
    }

    /// Lengthens a value, which starts empty, and gives its new length.
    pub fn append(&self, key: &str, more: &[u8]) -> Result<usize> {
        self.0.call(Request::Append(own_key(key)?, own_value(more)?))
    }

    /// Sets `key` if its value is `expected`, where `None` stands for having none. Gives the value that it had.
    pub fn compare_swap(&self, key: &str, expected: Option<&[u8]>, new: &[u8]) -> Result<Option<Vec<u8>>> {
        self.0.call(Request::CompareSwap {
            key: own_key(key)?,
            expected: expected.map(own_value).transpose()?,
            new: own_value(new)?,
        })
    }

    /// Removes `key`, and says whether it had a value.
    pub fn remove(&self, key: &str) -> Result<bool> {
        self.0.call(Request::Remove(own_key(key)?))
    }

    /// Follows the value of `key`, starting with the present one if there is one.
    pub fn watch(&self, key: &str) -> Result<Watch<Option<Vec<u8>>>> {
        Watch::new(&self.0, Subject::Key(own_key(key)?))
    }

    /// Follows the ranks that disconnect, for whatever reason, starting with those that already have.
    pub fn watch_lost_ranks(&self) -> Result<Watch<Rank>> {
        Watch::new(&self.0, Subject::LostRanks)
    }
}

/// The limit comes first, since a copy that finds no memory would abort.
fn own_key(key: &str) -> Result<String> {
    limits::check_key(key).map(|()| key.into())
}

fn own_value(value: &[u8]) -> Result<Vec<u8>> {
    limits::check_value(value).map(|()| value.into())
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.url()).finish()
    }
}
