//! The state of one endpoint.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::{Error, Result};

use super::address::Address;
use super::context::QpNumber;
use super::manager::Handshake;
use super::probe::Probe;
use super::queues::{QueuePair, Segment};
use crate::sys::Control;
use crate::types::framing::Deframer;
use crate::types::{Endpoint, PeerToken, Role, Seq, Span, TransferToken};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The peer's queue pair may not be ready. An acceptor learns that it is from its first credits.
    Connecting,
    Open,
    /// The peer's device has refused a request. Whether the peer lives decides which error ends the connection.
    Refused,
    Failed,
}

/// Who waits for a work request, and for what.
#[derive(Clone, Copy)]
pub enum Waiter {
    Nobody,
    Done(TransferToken),
    /// The segment's bytes go to this place.
    Bytes(TransferToken, Span),
    /// The segment starts with an atomic's old value.
    OldValue(TransferToken),
}

/// A work request that has not been seen to complete.
pub struct Request {
    pub segment: Option<Segment>,
    pub waiter: Waiter,
}

pub struct Connection {
    pub ep: Endpoint,
    pub peer: PeerToken,
    pub role: Role,
    pub phase: Phase,
    pub number: QpNumber,
    /// Given up as soon as the connection fails.
    pub pair: Option<QueuePair>,
    pub control: Option<Arc<Control>>,
    /// Whether the socket has fallen silent, so that the peer's device is asked instead; and whether it has ended.
    pub is_doubted: bool,
    pub has_lost_socket: bool,
    pub probe: Option<Probe>,
    pub handshake: Option<Handshake>,
    pub ours: Address,
    /// Our own, until `connect`.
    pub theirs: Address,
    pub error: Option<Error>,
    /// The error if the peer that refused a request lives, and until when it may yet turn out to have died.
    pub refusal: Option<(Error, Instant)>,
    /// Whether a request has failed, after which completions retire nothing.
    pub has_erred: bool,
    /// Whether the device has said that the queue pair holds no receive buffer, and will take none.
    pub is_drained: bool,

    /// Oldest first, the staged ones included. Its length never passes the send queue's depth.
    pub requests: VecDeque<Request>,
    /// How many requests have ever been staged, and how many of them posted.
    pub staged: Seq,
    pub posted: Seq,
    /// How many of the last posted requests will bring no completion.
    pub unsignalled: usize,
    /// How many more segments the peer has room for.
    pub credits: u32,
    /// The round in which it last sent, and how many messages it sent in that round.
    pub burst: (u64, u32),
    /// `staged` at the last wake-up.
    pub woken_at: Seq,

    pub deframer: Deframer,
    /// Credits to give the peer; and whether the interface has it listed for that.
    pub owed: u32,
    pub owing: bool,
}

impl Connection {
    pub fn new(
        peer: PeerToken,
        role: Role,
        pair: QueuePair,
        ours: Address,
        depth: usize,
    ) -> Result<Connection> {
        let mut requests = VecDeque::new();
        requests.try_reserve_exact(depth)?;
        Ok(Connection {
            ep: ours.endpoint(),
            peer,
            role,
            phase: Phase::Connecting,
            number: pair.number,
            pair: Some(pair),
            control: None,
            is_doubted: false,
            has_lost_socket: false,
            probe: None,
            handshake: None,
            ours,
            theirs: ours,
            error: None,
            refusal: None,
            has_erred: false,
            is_drained: false,
            requests,
            staged: Seq(0),
            posted: Seq(0),
            unsignalled: 0,
            credits: 0,
            burst: (0, 0),
            woken_at: Seq(0),
            deframer: Deframer::default(),
            owed: 0,
            owing: false,
        })
    }

    /// How many of its requests are known to have ended.
    pub fn retired(&self) -> Seq {
        Seq(self.staged.0 - self.requests.len() as u64)
    }

    /// Whether the device may be reading or writing a user's memory for it.
    pub fn has_zero_copy_requests(&self) -> bool {
        self.requests
            .iter()
            .any(|request| request.segment.is_none() && matches!(request.waiter, Waiter::Done(_)))
    }

    /// Counts a message sent in `round`, and says how many that makes.
    #[inline]
    pub fn count_in_burst(&mut self, round: u64) -> u32 {
        self.burst = (round, if self.burst.0 == round { self.burst.1.saturating_add(1) } else { 1 });
        self.burst.1
    }

    /// Whether enough credits are owed to be worth a message of their own.
    #[inline]
    pub fn owes_much(&self) -> bool {
        self.owed >= self.ours.window.get() / 2
    }
}
