//! The protocols. [`Core`] is one worker's state, and each module adds one protocol or duty to it.
//!
//! No user code runs while a `Core` is locked, so the service thread can do all that the owner can.

#![allow(dead_code)]
pub(crate) mod active;
pub(crate) mod address;
pub(crate) mod array;
pub(crate) mod block;
pub(crate) mod blocks;
pub(crate) mod buffer;
pub(crate) mod calls;
pub(crate) mod channels;
pub(crate) mod context;
pub(crate) mod elements;
pub(crate) mod endpoint;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub(crate) mod key;
pub(crate) mod local;
pub(crate) mod memory;
pub(crate) mod peer;
pub(crate) mod region;
pub(crate) mod request;
pub(crate) mod shortcut;
pub(crate) mod tag;
pub(crate) mod types;
pub(crate) mod wireup;
pub(crate) mod worker;

mod allowance;
mod budget;
mod chains;
mod close;
mod completions;
mod copying;
mod credit;
mod device;
mod disconnect;
mod failure;
mod fence;
mod flush;
mod gpu;
mod handover;
mod idle;
mod impatience;
mod inbox;
mod labelled;
mod ledger;
mod linger;
pub(crate) mod matcher;
mod notice;
mod one_sided;
mod outbox;
mod passed;
mod progress;
mod put_back;
mod queues;
mod receiving;
mod rendezvous;
mod seal;
mod service;
pub(crate) mod shim;
mod shorts;
mod slab;
mod source;
mod stream;
mod stream_flow;
mod tables;
mod tag_send;
mod target;
mod transfer;
mod upkeep;
mod wakeup;
mod wire;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use rucx_ucs::clock::Stamp;
use rucx_ucs::{Error, Result};
use rucx_uct::{Iface, Poller, Ready, Source};

use self::active::Parked;
use self::allowance::Allowance;
use self::block::Block;
use self::budget::Budget;
use self::channels::Leads;
use self::completions::Completions;
use self::context::Context;
use self::credit::Warned;
use self::device::Devices;
use self::endpoint::Endpoint;
use self::idle::Idle;
use self::labelled::Labelled;
use self::matcher::{Posted, Unexpected};
use self::peer::{Peer, PeerId};
use self::receiving::Receiving;
use self::request::Request;
use self::service::Pulse;
use self::shorts::Lookout;
use self::slab::Slab;
use self::tag::Arrived;
use self::types::{EndpointId, RequestId, WorkerId};
use self::upkeep::Upkeep;
use self::wireup::Wireup;

/// What a worker has done since it was made.
#[derive(Default)]
pub(crate) struct Counters {
    pub progress_calls: u64,
    pub takeovers: u64,
    pub endpoints_created: u64,
    pub endpoints_closed: u64,
    /// What those had sent, by protocol.
    pub sent_by_closed: [peer::Count; crate::select::Protocol::ALL.len()],
    pub endpoints_failed: u64,
    /// Those of the failed that had never connected.
    pub endpoints_unreached: u64,
    /// Connections that were dropped because they were not from a peer.
    pub strays: u64,
}

pub(crate) struct Core {
    pub context: Context,
    /// One for each of the context's domains, in their order.
    pub ifaces: Vec<Box<dyn Iface>>,
    receiving: Receiving,
    lookout: Lookout,
    pub peers: Slab<PeerId, Peer>,
    /// The peers that were, or can be, reached by their address.
    by_worker: HashMap<WorkerId, PeerId>,
    leads: Leads,
    pub endpoints: Slab<EndpointId, Endpoint>,
    pub requests: Slab<RequestId, Request>,
    posted: Posted,
    pub unexpected: Unexpected<Arrived>,
    pub labelled: Labelled,
    pub budget: Budget,
    warned: Warned,

    /// Has room for every request, so that ending one cannot fail.
    completed: Completions,
    events: VecDeque<Parked>,
    streams_ready: VecDeque<EndpointId>,

    /// Peers with output that has not left.
    busy: Vec<PeerId>,
    pump_rounds: u8,
    /// Peers that have yet to read something that we are waiting on.
    awaited: Vec<PeerId>,
    upkeep: Upkeep,
    /// Peers for which an operation has been queued since the last fence.
    unfenced: HashSet<PeerId>,
    copying: copying::Copying,
    devices: Devices,
    /// A failure that no request has reported, until a flush of the worker does.
    lost: Option<Error>,
    /// The failures among `completed`, whose requests the program may still give up unseen.
    untold: HashMap<RequestId, (EndpointId, Error)>,
    /// Takes payloads that have no place of their own.
    scratch: Block,

    pub wireup: Wireup,
    poller: Poller,
    ready: Vec<Ready>,
    pulse: Arc<Pulse>,
    idle: Idle,
    /// Whether the next progress must ask the poller.
    watchful: bool,
    /// Whether some arrivals would not wake the poller.
    is_unwatched: bool,
    /// Whether the owner may be asleep on the wake-up descriptor.
    pub armed: bool,
    /// Present once the owner has armed for good.
    standing: Option<wakeup::Standing>,
    /// The threads that are in `Worker::wait`.
    sleepers: usize,
    /// Whether a peer has been waiting on this worker since the last takeover began.
    served: bool,
    /// Whether it is sending its last, and whether it has.
    is_leaving: bool,
    is_shut_down: bool,

    pub last_progress: Stamp,
    pub counters: Counters,
    /// Messages sent to peers that have gone, by lane.
    sent_to_departed: BTreeMap<String, u64>,
}

impl Core {
    fn new(context: &Context, poller: Poller, pulse: Arc<Pulse>) -> Result<Core> {
        let open = |(index, domain): (usize, &Arc<rucx_uct::Domain>)| {
            let opened = domain.open_iface(poller.registrar(Source(index as u8)));
            opened.map_err(|error| error.context(format_args!("cannot open {}", domain.name())))
        };
        Ok(Core {
            context: context.clone(),
            ifaces: context.domains().iter().enumerate().map(open).collect::<Result<_>>()?,
            receiving: Receiving::default(),
            lookout: Lookout::default(),
            peers: Slab::default(),
            by_worker: HashMap::new(),
            leads: Leads::default(),
            endpoints: Slab::default(),
            requests: Slab::default(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            labelled: Labelled::default(),
            budget: Budget::new(
                context.0.tuning.budget,
                context.0.tuning.is_budget_chosen,
                Allowance::find(),
            ),
            warned: Warned::default(),
            completed: Completions::default(),
            events: VecDeque::new(),
            streams_ready: VecDeque::new(),
            busy: Vec::new(),
            pump_rounds: 0,
            awaited: Vec::new(),
            upkeep: Upkeep::default(),
            unfenced: HashSet::new(),
            copying: copying::Copying::default(),
            devices: Devices::new(context),
            lost: None,
            untold: HashMap::new(),
            scratch: Block::default(),
            wireup: Wireup::new(context, &poller)?,
            poller,
            ready: Vec::new(),
            pulse,
            idle: Idle::default(),
            watchful: false,
            is_unwatched: false,
            armed: false,
            standing: None,
            sleepers: 0,
            served: false,
            is_leaving: false,
            is_shut_down: false,
            last_progress: Stamp::now(),
            counters: Counters::default(),
            sent_to_departed: BTreeMap::new(),
        })
    }
}

/// Appends to a queue whose length follows the traffic.
#[inline(always)]
fn try_push<T>(queue: &mut VecDeque<T>, item: T) -> Result<()> {
    if queue.len() == queue.capacity() {
        queue.try_reserve(1)?;
    }
    queue.push_back(item);
    Ok(())
}
