//! The state of a connection whose queue pair does not carry its requests.

use std::time::{Duration, Instant};

use rucx_ucs::Error;

use super::address::Address;
use super::connector::Connecting;
use super::fate::Fault;
use super::packets::Count;
use super::queues::QueuePair;
use super::record::Halt;
use crate::types::Seq;

/// How far a connection has got from one queue pair to the next. Any failure leads back to `Draining`.
pub enum Stage {
    /// It has agreed to give up its idle queue pair, which serves the peer until that has halted its own.
    Yielded,
    /// The peer has agreed. The queue pair is stopped once the transfers that it was given have ended, or had their time.
    Finishing,
    /// Its queue pair has been stopped. The device has until then to say that it is done with that.
    Draining(Instant),
    /// The queue pair is gone, and the peer has been told so.
    Halted,
    /// Both ends' are gone, and neither makes another until it has a request.
    Idle,
    /// The same, but the dialer makes another at that time.
    Resting(Instant),
    /// The dialer's waits for the acceptor's address.
    Offered(QueuePair, Address),
    Connecting(Connecting, Address),
    /// The dialer's write has until then to be answered. The acceptor waits to hear of that.
    Proving(Instant),
    Answered,
    /// The queue pair takes over once the peer has answered all that went by the bypass.
    Proven,
}

/// What the oldest request waits for, if it is a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Head {
    Nothing,
    /// The answer for so many bytes.
    Answer(usize),
    Device,
}

pub struct Detour {
    pub stage: Stage,
    pub cause: Error,
    pub since: Instant,
    /// How long the dialer rests before its next try.
    pub pause: Duration,
    /// The requests up to this one were given to the queue pair. Nothing moves until their fate is known.
    pub unsettled: Option<Seq>,
    pub fault: Option<Fault>,
    /// How many packets our queue pair had taken.
    pub taken: Option<Count>,
    /// Whether we gave the queue pair up only to make room for another.
    pub was_idle: bool,
    pub theirs: Option<Halt>,
    /// Whether the write of a proof has a place in the completion queue.
    pub holds_completion: bool,
    /// The sends up to this request have gone by the bypass.
    pub forwarded: Seq,
    pub head: Head,
}

impl Detour {
    pub fn new(stage: Stage, cause: Error, posted: Seq) -> Detour {
        Detour {
            stage,
            cause,
            since: Instant::now(),
            pause: Duration::ZERO,
            unsettled: Some(posted),
            fault: None,
            taken: None,
            was_idle: false,
            theirs: None,
            holds_completion: false,
            forwarded: Seq(0),
            head: Head::Nothing,
        }
    }
}
