//! The state of one endpoint.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::{Error, Result};

use super::address::Address;
use super::bypass::Bypass;
use super::context::QpNumber;
use super::counters::Counters;
use super::detour::{Detour, Stage};
use super::manager::Handshake;
use super::packets::Tally;
use super::probe::Probe;
use super::queues::QueuePair;
use super::record::Record;
use super::request::{Request, Transfer};
use super::stall::Stall;
use super::usage::{Question, Usage};
use crate::sys::Control;
use crate::types::framing::Deframer;
use crate::types::{Endpoint, PeerToken, Role, Seq};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The peer's queue pair may not be ready. An acceptor learns that it is from its first credits.
    Connecting,
    Open,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketState {
    /// The peer has it too, so its being closed is the peer's end.
    Shared,
    /// It has timed out.
    Lost,
    /// It replaces one that has timed out, and nothing has come on it yet.
    Renewed,
}

pub struct Connection {
    pub ep: Endpoint,
    pub peer: PeerToken,
    pub role: Role,
    pub phase: Phase,
    pub number: QpNumber,
    pub pair: Option<QueuePair>,
    /// How much its last queue pair took inline.
    pub inline: usize,
    /// Without one, it ends with its queue pair.
    pub bypass: Option<Bypass>,
    pub detour: Option<Box<Detour>>,
    pub stall: Stall,
    pub usage: Usage,
    /// Whether the interface's ticks look at it.
    pub is_watched: bool,
    /// Whether the interface has it listed as one whose messages take the bypass.
    pub is_rerouted: bool,
    pub control: Option<Arc<Control>>,
    /// Whether the socket has fallen silent, so that the peer's device is asked instead.
    pub is_doubted: bool,
    pub socket: SocketState,
    pub probe: Option<Probe>,
    pub handshake: Option<Handshake>,
    pub ours: Address,
    /// Our own, until `connect`.
    pub theirs: Address,
    pub error: Option<Error>,
    /// Whether a request has failed, after which completions retire nothing.
    pub has_erred: bool,
    /// Whether the device has said that the queue pair holds no receive buffer, and will take none.
    pub is_drained: bool,
    /// Whether the device has said that it stopped the queue pair, as it does when it refuses a packet.
    pub has_device_failed: bool,

    /// Oldest first, the staged ones included. Its length never passes the send queue's depth.
    pub requests: VecDeque<Request>,
    /// How many requests have ever been staged, and how many of them posted.
    pub staged: Seq,
    pub posted: Seq,
    /// How many of them have been retired with no word from the peer's device.
    pub retired_here: u64,
    pub tally: Tally,
    /// How many sends it has ever staged, and taken.
    pub sent: Seq,
    pub received: Seq,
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
            inline: pair.inline,
            pair: Some(pair),
            bypass: None,
            detour: None,
            stall: Stall::new(Seq(0), Instant::now()),
            usage: Usage::new(Instant::now()),
            is_watched: false,
            is_rerouted: false,
            control: None,
            is_doubted: false,
            socket: SocketState::Shared,
            probe: None,
            handshake: None,
            ours,
            theirs: ours,
            error: None,
            has_erred: false,
            is_drained: false,
            has_device_failed: false,
            requests,
            staged: Seq(0),
            posted: Seq(0),
            retired_here: 0,
            tally: Tally::default(),
            sent: Seq(0),
            received: Seq(0),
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

    /// It grows with each sign of life from the peer's device or, by the bypass, from its processor.
    pub fn heard(&self) -> Seq {
        Seq(self.retired().0 - self.retired_here + self.bypass.as_ref().map_or(0, Bypass::heard))
    }

    /// Whether the device may be reading or writing a user's memory for it.
    pub fn has_zero_copy_requests(&self) -> bool {
        let mut transfers = self.requests.iter().filter_map(|request| request.action.transfer());
        transfers.any(|transfer| matches!(transfer, Transfer::Read(_) | Transfer::Write(_)))
    }

    /// Precedes the first request that a queue pair is given.
    pub fn restart_tally(&mut self) {
        if let Some(pair) = &self.pair {
            self.tally.restart(pair.mtu);
        }
    }

    /// Counts one of the peer's sends, by whichever way it came.
    #[inline(always)]
    pub fn note_received(&mut self, credits: u32) {
        self.received.0 += 1;
        self.credits = self.credits.saturating_add(credits);
    }

    pub fn note_socket_heard(&mut self) {
        if std::mem::replace(&mut self.socket, SocketState::Shared) == SocketState::Renewed {
            rucx_ucs::info!("a peer has a socket again");
        }
    }

    pub fn tell(&self, record: &Record) {
        if let Some(bypass) = &self.bypass {
            bypass.send(record);
        }
    }

    /// The peer's other rails are told too, so that two devices that run short together ask different peers.
    pub fn set_question(&mut self, question: Question) {
        self.usage.question = question;
        self.bypass.iter().for_each(|bypass| bypass.set_may_go(question == Question::Open));
    }

    /// Gives its queue pair no more requests, unless it is on a detour already.
    pub fn begin_detour(&mut self, stage: Stage, cause: Error, counters: &Counters) {
        if self.detour.is_none() {
            (self.detour, self.unsignalled) = (Some(Box::new(Detour::new(stage, cause, self.posted))), 0);
            self.bypass.iter().for_each(|bypass| bypass.set_carrying(false));
            counters.interruptions.add(1);
        }
    }

    /// The transfers that its queue pair was given before the detour, and that have yet to end.
    pub fn given(&self) -> impl Iterator<Item = &Transfer> {
        let posted = self.detour.as_ref().and_then(|detour| detour.unsettled).unwrap_or(Seq(0));
        let given = self.requests.iter().take(posted.0.saturating_sub(self.retired().0) as usize);
        given.filter_map(|request| request.action.transfer())
    }

    /// Takes its detour to `stage`, and gives the last.
    pub fn enter(&mut self, stage: Stage) -> Option<Stage> {
        Some(std::mem::replace(&mut self.detour.as_mut()?.stage, stage))
    }

    /// Has it seek a queue pair again, if it had given its own up.
    pub fn wake(&mut self) {
        if let Some(detour) = self.detour.as_mut().filter(|detour| matches!(detour.stage, Stage::Idle)) {
            detour.since = Instant::now();
            detour.stage = Stage::Resting(detour.since);
        }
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
