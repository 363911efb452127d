//! Another worker, and the one connection that all endpoints to it share.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use rucx_ucs::{Error, Result};

use super::Core;
use rucx_uct::IfaceAttr;

use super::address::{Address, Profile};
use super::budget::Account;
use super::channels::{Channel, Channels};
use super::credit::Credit;
use super::device::Rails;
use super::disconnect::{Disconnect, Tally};
use super::gpu::GpuLink;
use super::handover::{Handovers, Intakes};
use super::inbox::Inflow;
use super::ledger::List;
use super::one_sided::Remote;
use super::outbox::Outbox;
use super::slab::ids;
use super::types::{EndpointId, RequestId, Resource};
use crate::select::{Lanes, Operation, Tables};

ids! {
    pub(crate) struct PeerId;
}

/// One of a worker's interfaces, and so one of its context's domains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IfaceId(pub u8);

impl IfaceId {
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// An interface's endpoint to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lane {
    pub iface: IfaceId,
    pub ep: rucx_uct::Endpoint,
}

/// An open connection.
pub(crate) struct Link {
    pub messages: Lane,
    /// Copies between the two processes. It may be the same lane.
    pub copier: Option<Lane>,
    /// Devices that reach the peer's registered memory. The first may be the lane for messages.
    pub(super) rails: Option<Box<Rails>>,
    /// Set if the peer's device memory can be mapped.
    pub(super) gpu: Option<Box<GpuLink>>,
    pub tables: Arc<Tables>,
    /// Tagged messages shorter than this are short ones, and the tables send them inline.
    pub short_below: usize,
    pub model: Lanes,
    /// A bit for each shared word of ours that no transfer is using.
    pub free_words: u128,
    /// How many more long sends count as part of a burst. The first of one finds no other open.
    pub burst_left: u8,
}

impl Link {
    /// A bit for each shared word that a lane has.
    pub fn words_of(lane: &IfaceAttr) -> u128 {
        u128::MAX.checked_shr(128 - lane.shared_words.min(128) as u32).unwrap_or(0)
    }

    pub fn has_open_offers(&self) -> bool {
        self.free_words != Link::words_of(&self.model.messages.attr)
    }

    /// Notes a long send, which may have to queue.
    pub fn note_long_send(&mut self, is_queued: bool) {
        self.burst_left =
            if is_queued || self.has_open_offers() { 2 } else { self.burst_left.saturating_sub(1) };
    }

    /// The table for a tagged send from one buffer.
    #[inline(always)]
    pub fn tag_table(&self) -> Operation {
        if self.burst_left > 0 { Operation::TagBurst } else { Operation::Tag }
    }
}

/// Why a transport does not carry a peer's traffic.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Rejection {
    pub transport: String,
    pub reason: String,
}

/// Tagged, active and stream messages, and their data.
#[derive(Clone, Copy, Default)]
pub(crate) struct Count {
    pub messages: u64,
    pub bytes: u64,
}

impl Count {
    #[inline(always)]
    pub fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes = self.bytes.wrapping_add(bytes as u64);
    }
}

#[derive(Default)]
pub(crate) struct Peer {
    /// `None` before it has connected and after it has failed.
    pub link: Option<Link>,
    pub outbox: Outbox,
    pub credit: Credit,
    pub account: Account,
    pub inflow: Inflow,
    pub remote: Remote,
    /// Whether it is in the worker's lists of these names.
    pub busy: bool,
    pub awaited: bool,
    pub is_tended: bool,
    pub is_unfenced: bool,
    pub sent: u64,
    pub received: Count,
    /// How many of its one-sided messages have come.
    pub one_sided_seen: u64,
    /// Its endpoints that have been told of a refused operation since our last answer.
    pub faulted: Channels,
    /// The list of puts that it has last begun to apply.
    pub applying: RequestId,

    /// The requests that involve it and no endpoint, and how many of its endpoints' have yet to be delivered.
    pub requests: List,
    pub unfinished: usize,
    pub handovers: Handovers,
    pub intakes: Intakes,
    /// The sends that were dropped as the worker left.
    pub dropped: Count,

    /// Unknown only until a listener has accepted us.
    pub profile: Option<Profile>,
    /// Unknown if it called us and we have no endpoint to it.
    pub address: Option<Address>,
    /// The listener that we called.
    pub listener: Option<SocketAddr>,
    /// Whether it is for one endpoint, made through a listener, and ends with that.
    pub is_private: bool,
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    pub lanes: Vec<Resource>,
    pub rejected: Vec<Rejection>,

    pub channels: HashMap<Channel, EndpointId>,
    pub next_channel: Channel,
    /// Closed by the peer before we had an endpoint for them.
    pub closed_channels: Channels,
    /// The endpoints whose flush or close waits for their sends.
    pub watched: Vec<EndpointId>,
    pub tally: Tally,
    pub disconnect: Disconnect,

    /// It will fail with this at the next safe moment.
    pub doom: Option<Error>,
    pub error: Option<Error>,
    /// Whether all that involved it has been failed since.
    pub has_ended: bool,
    /// Whether it has ended the connection on purpose, and whether we have.
    pub said_goodbye: bool,
    pub was_told_goodbye: bool,
    /// Whether nothing more may be sent, since its last message will never be finished.
    pub is_muted: bool,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.profile, self.listener) {
            (Some(profile), _) => profile.identity.fmt(f),
            (None, Some(listener)) => write!(f, "the listener at {listener}"),
            (None, None) => f.write_str("the peer"),
        }
    }
}

impl Core {
    pub(super) fn add_peer(&mut self, peer: Peer) -> Result<PeerId> {
        self.peers.reserve()?;
        for list in [&mut self.busy, &mut self.awaited, &mut self.upkeep.peers] {
            list.try_reserve(self.peers.len() + 1)?;
        }
        self.budget.open(&peer.account);
        Ok(self.peers.insert(peer))
    }

    /// The peer that is this worker, which need not be connected.
    pub(super) fn peer_for(&mut self, profile: &Profile) -> Result<PeerId> {
        if let Some(&id) = self.by_worker.get(&profile.worker) {
            return Ok(id);
        }
        self.by_worker.try_reserve(1)?;
        let next_channel = self.leads.take(profile.worker);
        let mut peer = Peer { profile: Some(profile.clone()), next_channel, ..Peer::default() };
        peer.outbox.closed.insert(Channel::default()..next_channel);
        let id = self.add_peer(peer)?;
        self.by_worker.insert(profile.worker, id);
        Ok(id)
    }

    #[inline(always)]
    pub(crate) fn link(&self, id: PeerId) -> Option<&Link> {
        self.peers.get(id)?.link.as_ref()
    }
}
