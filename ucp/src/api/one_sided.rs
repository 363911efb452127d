//! Put, get and atomics on a peer's region.

use rucx_ucs::Result;

use super::blocks::Blocks;
use super::buffer::{Sink, Source};
use super::driver::Inside;
use super::endpoint::Endpoint;
use super::issue::{self, Incoming, Outgoing};
use super::mode::Mode;
use super::next::{Arrival, Next};
use super::op::{Fetch, Plain, Transfer};
use super::place::Place;
use super::request::Request;
use super::scope;
use super::wakers::Topic;
use super::word::Word;
use super::worker::Worker;
use crate::raw::{self, AtomicOp, Direction, RemoteAccess, RemoteData, RemoteKey};

/// An indivisible change to an aligned word in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Adds, wrapping around.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Replaces the word.
    Swap(W),
    /// Replaces the word if it holds what is expected.
    CompareSwap {
        /// What the word must hold.
        expected: W,
        /// What it then becomes.
        new: W,
    },
}

impl<W: Word> Atomic<W> {
    #[inline]
    fn to_raw(self) -> raw::Atomic {
        let (op, operand) = match self {
            Atomic::Add(operand) => (AtomicOp::Add, operand),
            Atomic::And(operand) => (AtomicOp::And, operand),
            Atomic::Or(operand) => (AtomicOp::Or, operand),
            Atomic::Xor(operand) => (AtomicOp::Xor, operand),
            Atomic::Swap(operand) => (AtomicOp::Swap, operand),
            Atomic::CompareSwap { expected, new } => {
                (AtomicOp::CompareSwap { expected: expected.into() }, new)
            }
        };
        raw::Atomic { op, width: W::WIDTH, operand: operand.into() }
    }
}

/// One-sided operations, at a byte `offset` into the [`Region`](crate::Region) that `key` names. One that lies
/// outside the region, lacks the right or has a revoked key fails, and touches nothing.
impl<M: Mode> Endpoint<M> {
    /// Writes `data` there. Ends when the buffer is free: [`flush`](Endpoint::flush) says that it has arrived.
    #[inline]
    pub fn put<B: Source>(&self, key: &RemoteKey, offset: usize, data: B) -> Request<Transfer<B>, M> {
        issue::send(&self.worker.driver, self.id, Outgoing::Put(Place { key, offset }), data)
    }

    /// [`put`](Endpoint::put)s, and once all of `data` is there the peer's [`Worker::next_put`] gives `remote`.
    #[inline]
    pub fn put_with_data<B: Source>(
        &self,
        key: &RemoteKey,
        offset: usize,
        data: B,
        remote: RemoteData,
    ) -> Request<Transfer<B>, M> {
        issue::send(&self.worker.driver, self.id, Outgoing::PutWithData(Place { key, offset }, remote), data)
    }

    /// [`put`](Endpoint::put)s a borrowed slice and waits.
    #[inline]
    pub fn put_blocking(&self, key: &RemoteKey, offset: usize, data: &[u8]) -> Result<()> {
        scope::send_blocking::<M>(&self.worker.driver, self.id, Outgoing::Put(Place { key, offset }), data)
    }

    /// Fills `into` from there.
    #[inline]
    pub fn get<B: Sink>(&self, key: &RemoteKey, offset: usize, into: B) -> Request<Transfer<B>, M> {
        issue::receive(&self.worker.driver, Incoming::Get(self.id, Place { key, offset }), into)
    }

    /// [`get`](Endpoint::get)s into a borrowed slice and waits.
    #[inline]
    pub fn get_blocking(&self, key: &RemoteKey, offset: usize, into: &mut [u8]) -> Result<()> {
        let call = Incoming::Get(self.id, Place { key, offset });
        scope::receive_blocking::<Transfer<_>, M>(&self.worker.driver, call, into)?;
        Ok(())
    }

    /// Changes the word there, and gives its previous value. Needs both rights.
    #[inline]
    pub fn fetch_atomic<W: Word>(
        &self,
        key: &RemoteKey,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Request<Fetch<W>, M> {
        issue::fetch(&self.worker.driver, self.id, Place { key, offset }, atomic.to_raw())
    }

    /// Changes the word there without waiting for an answer: like a put, it has happened after a flush.
    #[inline]
    pub fn post_atomic<W: Word>(
        &self,
        key: &RemoteKey,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Request<Plain, M> {
        issue::update(&self.worker.driver, self.id, Place { key, offset }, atomic.to_raw())
    }
}

/// Lists of blocks. The request ends when every block has landed, or when none is moving any more after a failure.
///
/// An error names the block that failed, counting from 0. If one lies outside either region or lacks the right, none is
/// moved. After any other failure, such as a revoked key, any of the others may have been.
///
/// A request that is dropped goes on and keeps our regions until it ends. Its failure goes to the next flush.
impl<M: Mode> Endpoint<M> {
    /// Writes our side of each block to the peer's. Unlike a [`put`](Endpoint::put), it needs no flush.
    pub fn put_blocks(&self, blocks: Blocks) -> Request<Transfer<Blocks>, M> {
        issue::transfer_blocks(&self.worker.driver, self.id, Direction::Put, blocks)
    }

    /// Fills our side of each block from the peer's.
    pub fn get_blocks(&self, blocks: Blocks) -> Request<Transfer<Blocks>, M> {
        issue::transfer_blocks(&self.worker.driver, self.id, Direction::Get, blocks)
    }
}

/// Puts, at their target.
impl<M: Mode> Worker<M> {
    /// The next put with remote data that has landed. They wait in order until they are taken, and count against
    /// `UCX_UNEXPECTED_BUDGET` meanwhile, as active messages do.
    pub fn next_put(&self) -> Next<'_, RemoteAccess, M> {
        Next::new(self, ())
    }
}

impl<M: Mode> Arrival<M> for RemoteAccess {
    type Key = ();

    fn topic((): ()) -> Topic {
        Topic::Anything
    }

    fn take(worker: &Worker<M>, inside: &Inside<'_>, (): ()) -> Option<RemoteAccess> {
        let (put, charge) = inside.arrivals().puts.pop_front()?;
        inside.raw.discharge(charge);
        worker.driver.note_use();
        Some(put)
    }
}
