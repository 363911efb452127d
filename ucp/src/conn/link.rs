//! The lanes of an open connection, and the tables that they give.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use rucx_uct::Method;
use smallvec::SmallVec;

use super::ifaces::Lane;
use crate::collections::ids;
use crate::select::{
    Burst, INLINE, LaneModel, LaneSet, MAPPED, Operation, Plan, Races, Remote, SelectKey, Selector, Table,
    Tables,
};
use crate::types::{Protocol, WorkerId};
use crate::wire::{MAX_RAILS, Secret};

ids! {
    /// One piece of work for a device.
    pub(crate) struct RdmaOpId;
}

/// One device's connection to one of the peer's.
pub(crate) struct Rail {
    pub lane: Lane,
    pub model: LaneModel,
    /// The label of the device at the other end.
    pub theirs: String,
    /// What waits for room on it.
    pub(super) backlog: VecDeque<RdmaOpId>,
}

#[derive(Default)]
pub(crate) struct Rails {
    /// In the order of the offers, so that both sides number them alike.
    pub(super) slots: [Option<Rail>; MAX_RAILS],
    /// The other end of a worker's rail to itself.
    pub far_end: Option<Lane>,
    /// Only the side that has dialled by IP has one.
    pub way_back: Option<WayBack>,
}

/// How the peer is dialled again if the rails outlive their socket.
#[derive(Clone, Copy)]
pub(crate) struct WayBack {
    pub at: SocketAddr,
    pub worker: WorkerId,
    pub secret: Secret,
}

impl Rails {
    pub fn insert(&mut self, slot: usize, lane: Lane, model: LaneModel, theirs: String) {
        let model = LaneModel { rail: Some(slot as u8), ..model };
        self.slots[slot] = Some(Rail { lane, model, theirs, backlog: VecDeque::new() });
    }

    pub fn each(&self) -> impl Iterator<Item = (usize, &Rail)> {
        self.slots.iter().enumerate().filter_map(|(slot, rail)| Some((slot, rail.as_ref()?)))
    }

    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.each().map(|(_, rail)| rail.lane).chain(self.far_end)
    }

    /// What the cost model may use: nothing, unless the first rail is also the lane for `messages`.
    pub fn models(&self, messages: Lane) -> Vec<LaneModel> {
        let carries_data = self.lanes().next() == Some(messages);
        self.each().filter(|_| carries_data).map(|(_, rail)| rail.model.clone()).collect()
    }
}

pub(crate) struct Link {
    pub messages: Lane,
    /// Copies between the two processes. It may be the same lane.
    pub copier: Option<Lane>,
    /// Devices that reach the peer's registered memory. The first may be the lane for messages.
    pub rails: Option<Box<Rails>>,
    /// Maps the peer's device memory. A worker needs none to reach its own.
    pub gpu: Option<Lane>,
    choices: Choices,
    pub(super) races: Races,
    /// A bit for each shared word of ours that a transfer is using.
    used_words: u128,
    /// How many more long sends count as part of a burst. The first of one finds no other open.
    burst_left: u8,
    /// The same for an exchange, and how many bytes had come from the peer by our last long send.
    exchange_left: u8,
    received: u64,
}

/// The tables that this connection has used, and the first threshold of the two that the shortest operations ask.
struct Choices {
    tables: Arc<Tables>,
    /// In place, since each operation looks here.
    used: SmallVec<[(u64, Arc<Table>); 3]>,
    stream: Arc<Table>,
    inline_below: usize,
    mapped_below: usize,
    registers: bool,
}

impl Choices {
    fn new(tables: Arc<Tables>) -> Choices {
        let on_allocated =
            |op| tables.get(SelectKey { remote: Remote::Allocated, ..SelectKey::of(op) }).end_of(MAPPED);
        let in_message = |op| tables.get(SelectKey::of(op)).end_of(INLINE);
        Choices {
            used: SmallVec::new(),
            stream: tables.get(SelectKey::of(Operation::Stream)),
            inline_below: in_message(Operation::Tag)
                .min(in_message(Operation::ActiveMessage))
                .min(rucx_uct::MAX_SHORT + 1),
            mapped_below: on_allocated(Operation::PutGet).min(on_allocated(Operation::Atomic)),
            registers: tables.lanes.registers(),
            tables,
        }
    }
}

impl Link {
    pub fn new(messages: Lane, tables: Arc<Tables>) -> Link {
        Link {
            messages,
            copier: None,
            rails: None,
            gpu: None,
            choices: Choices::new(tables),
            races: Races::default(),
            used_words: 0,
            burst_left: 0,
            exchange_left: 0,
            received: 0,
        }
    }

    pub fn tables(&self) -> &Arc<Tables> {
        &self.choices.tables
    }

    pub fn model(&self) -> &LaneSet {
        &self.choices.tables.lanes
    }

    /// Takes the tables of its lanes as they are after `change`.
    pub(super) fn reselect(&mut self, selector: &Selector, change: impl FnOnce(&mut LaneSet)) {
        let mut lanes = self.model().clone();
        change(&mut lanes);
        self.choices = Choices::new(selector.tables(lanes));
    }

    /// The protocol for `len` bytes. `None` only if the key rules out every one.
    #[inline(always)]
    pub fn select(&mut self, key: SelectKey, len: usize) -> Option<Plan> {
        let packed = key.packed();
        match self.choices.used.iter().find(|(used, _)| *used == packed) {
            Some((_, table)) => table.plan(len),
            None => self.select_anew(key, len),
        }
    }

    #[cold]
    fn select_anew(&mut self, key: SelectKey, len: usize) -> Option<Plan> {
        let Choices { tables, used, .. } = &mut self.choices;
        let table = tables.get(key);
        if used.try_reserve(1).is_ok() {
            used.push((key.packed(), table.clone()));
        }
        table.plan(len)
    }

    /// How `len` bytes go in a message that must leave now.
    #[inline]
    pub fn in_message(&self, len: usize) -> (Protocol, Method) {
        let plan = self.choices.stream.plan(len).and_then(|plan| Some((plan.protocol, plan.method?)));
        plan.unwrap_or((Protocol::named("copy"), Method::Copy))
    }

    pub(super) fn inline_below(&self) -> usize {
        self.choices.inline_below
    }

    pub(super) fn mapped_below(&self) -> usize {
        self.choices.mapped_below
    }

    /// Whether a buffer's registration can change what any table says.
    #[inline(always)]
    pub fn registers(&self) -> bool {
        self.choices.registers
    }

    /// Takes one of our shared words, if there is one left.
    pub fn take_word(&mut self) -> Option<u16> {
        let index = self.used_words.trailing_ones();
        ((index as usize) < self.model().messages.attr.shared_words.min(u128::BITS as usize)).then(|| {
            self.used_words |= 1 << index;
            index as u16
        })
    }

    pub fn give_back_word(&mut self, index: u16) {
        self.used_words &= !(1 << index);
    }

    pub fn has_open_offers(&self) -> bool {
        self.used_words != 0
    }

    /// Notes a long send, which may have to queue, and how many bytes have been `received` from the peer so far.
    pub fn note_long_send(&mut self, is_queued: bool, received: u64) {
        /// More than the answers to a stream amount to.
        const LONG: u64 = 16 << 10;
        /// A program starts a whole window of sends before it takes what has come.
        const WINDOW: u8 = 128;
        self.burst_left =
            if is_queued || self.has_open_offers() { 2 } else { self.burst_left.saturating_sub(1) };
        let has_received = received.wrapping_sub(std::mem::replace(&mut self.received, received)) >= LONG;
        self.exchange_left = if has_received { WINDOW } else { self.exchange_left.saturating_sub(1) };
    }

    #[inline(always)]
    pub fn burst(&self) -> Burst {
        match (self.burst_left, self.exchange_left) {
            (0, _) => Burst::No,
            (_, 0) => Burst::Yes,
            _ => Burst::Exchange,
        }
    }

    /// All of its lanes, each once.
    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        let others = self.rails.iter().flat_map(|rails| rails.lanes()).chain(self.copier).chain(self.gpu);
        others.filter(|lane| *lane != self.messages).chain([self.messages])
    }
}
