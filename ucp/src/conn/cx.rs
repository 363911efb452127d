//! The state that every protocol and operation works on, and how lower layers ask for the attention of higher ones.
//!
//! Nothing calls upwards. Whatever needs a higher layer is put on one of the lists here, and the worker empties
//! those before its call returns.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::{Error, Result, Status};

use super::channels::Leads;
use super::connection::{Connection, Wants};
use super::endpoint::{Endpoint, Sent};
use super::endpoint_table::EndpointTable;
use super::events::Events;
use super::ifaces::Ifaces;
use super::link::Link;
use super::rdma_op::RdmaOps;
use crate::collections::{Always, Slab};
use crate::credit::{Allowance, Budget};
use crate::datatype::{HeapBuf, Pool};
use crate::memory::{Memory, Registrations};
use crate::request::Requests;
use crate::select::Selector;
use crate::signals::{Signals, Urgency};
use crate::tuning::Tuning;
use crate::types::{Channel, ConnId, EndpointId, Protocol, RequestId, WorkerId};
use crate::wire::Profile;

/// The time, which a test may own.
#[derive(Default)]
pub(crate) struct Clock {
    pub stopped_at: Option<Instant>,
}

impl Clock {
    pub fn now(&self) -> Instant {
        self.stopped_at.unwrap_or_else(Instant::now)
    }
}

/// What a worker has done since it was made.
#[derive(Default)]
pub(crate) struct Counters {
    pub endpoints_created: u64,
    pub endpoints_closed: u64,
    pub sent_by_closed: Sent,
    pub endpoints_failed: u64,
    /// Those of the failed that had never connected.
    pub endpoints_unreached: u64,
    /// Idle connections that were given up, at either end's wish.
    pub connections_suspended: u64,
    /// Messages sent to peers that have gone, by lane.
    pub sent_to_departed: BTreeMap<String, u64>,
}

/// Each has room for every connection or endpoint, so that adding to one cannot fail.
#[derive(Default)]
pub(crate) struct Lists {
    /// Whether anything has been asked for, here or by ending a request, that the worker has yet to do.
    pub is_due: bool,
    pub(super) due_endpoints: VecDeque<EndpointId>,
    due: VecDeque<ConnId>,
    wire_up: VecDeque<ConnId>,
    /// Receives whose protocol has given up, each with its send. This one can be full.
    pub refetch: VecDeque<(RequestId, RequestId)>,
    /// The connections that have the [`Wants`] of these names.
    pub sending: Vec<ConnId>,
    pub(super) awaited: Vec<ConnId>,
    pub(super) tended: Vec<ConnId>,
    pub(super) unfenced: Vec<ConnId>,
}

pub(crate) struct Cx {
    pub worker: WorkerId,
    pub memory: Arc<Memory>,
    pub selector: Arc<Selector>,
    pub signals: Arc<Signals>,
    pub clock: Clock,
    pub ifaces: Ifaces,
    pub registrations: Registrations,
    pub rdma: RdmaOps,
    pub conns: Slab<ConnId, Connection, Always<Connection>>,
    /// The connections that were, or can be, reached by their address.
    pub(super) by_worker: HashMap<WorkerId, ConnId>,
    pub(super) leads: Leads,
    pub endpoints: EndpointTable,
    pub requests: Requests,
    pub budget: Budget,
    /// Holds a flood of payloads that wait for the owner.
    pub pool: Pool,
    pub events: Events,
    pub lists: Lists,
    /// A failure that no request has reported, until a flush of the worker does.
    pub lost: Option<Error>,
    /// Whether a peer has been waiting on this worker since the last takeover began.
    pub has_served: bool,
    /// Whether the worker is sending its last, and whether it has.
    pub is_leaving: bool,
    pub is_shut_down: bool,
    pub counters: Counters,
}

#[cold]
fn closed() -> Error {
    Status::NotConnected.because("the endpoint has been closed")
}

impl Cx {
    pub fn new(
        worker: WorkerId,
        memory: Arc<Memory>,
        selector: Arc<Selector>,
        signals: Arc<Signals>,
        ifaces: Ifaces,
        allowance: Allowance,
    ) -> Cx {
        Cx {
            budget: Budget::new(selector.tuning.budget, selector.tuning.is_budget_chosen, allowance),
            registrations: Registrations::new(&memory),
            worker,
            memory,
            selector,
            signals,
            ifaces,
            clock: Clock::default(),
            rdma: RdmaOps::default(),
            conns: Slab::default(),
            by_worker: HashMap::new(),
            leads: Leads::default(),
            endpoints: EndpointTable::default(),
            requests: Requests::default(),
            pool: Pool::default(),
            events: Events::default(),
            lists: Lists::default(),
            lost: None,
            has_served: false,
            is_leaving: false,
            is_shut_down: false,
            counters: Counters::default(),
        }
    }

    pub fn tuning(&self) -> &Tuning {
        &self.selector.tuning
    }

    pub fn check_running(&self) -> Result<()> {
        if self.is_shut_down { Err(Status::NotConnected.because("the worker has shut down")) } else { Ok(()) }
    }

    pub fn add_conn(&mut self, conn: Connection) -> Result<ConnId> {
        self.conns.reserve()?;
        let (lists, room) = (&mut self.lists, self.conns.len() + 1);
        for list in [&mut lists.sending, &mut lists.awaited, &mut lists.tended, &mut lists.unfenced] {
            list.try_reserve(room)?;
        }
        for list in [&mut lists.due, &mut lists.wire_up] {
            list.try_reserve(room)?;
        }
        self.budget.open(&conn.account);
        Ok(self.conns.insert(conn))
    }

    /// The connection to a worker, which need not be open. Making it wakes the dormant endpoints to that.
    pub fn conn_to(&mut self, profile: &Profile) -> Result<ConnId> {
        if let Some(&id) = self.by_worker.get(&profile.worker) {
            return Ok(id);
        }
        self.by_worker.try_reserve(1)?;
        let mut conn = Connection::default();
        (conn.profile, conn.is_self) = (Some(profile.clone()), profile.worker == self.worker);
        conn.next_channel = self.leads.get(profile.worker);
        let waking = self.endpoints.prepare_to_wake(profile.worker, &mut conn)?;
        conn.queue.closed.insert(Channel::default()..conn.next_channel);
        for channel in self.endpoints.dormant_channels(profile.worker) {
            conn.queue.closed.remove(channel);
        }
        self.lists.due_endpoints.try_reserve(self.endpoints.count_awake() + waking)?;
        let id = self.add_conn(conn)?;
        self.leads.take(profile.worker);
        if let Some(conn) = self.conns.get_mut(id) {
            self.endpoints.wake(profile.worker, id, conn);
        }
        self.by_worker.insert(profile.worker, id);
        Ok(id)
    }

    #[inline(always)]
    pub fn link(&self, id: ConnId) -> Option<&Link> {
        self.conns.get(id)?.link.as_ref()
    }

    #[inline(always)]
    pub fn link_mut(&mut self, id: ConnId) -> Option<&mut Link> {
        self.conns.get_mut(id)?.link.as_mut()
    }

    /// Lets `read` see an endpoint that the program is about to use, and so wakes it if it is dormant.
    #[inline(always)]
    pub fn using<T>(&mut self, ep: EndpointId, read: impl FnOnce(&Endpoint) -> T) -> Result<T> {
        match self.endpoints.get(ep).filter(|endpoint| endpoint.closing.is_none()) {
            Some(endpoint) => Ok(read(endpoint)),
            None => self.wake(ep).map(read),
        }
    }

    #[cold]
    #[inline(never)]
    fn wake(&mut self, ep: EndpointId) -> Result<&Endpoint> {
        if self.endpoints.is_dormant(ep) {
            self.check_running()?;
            let (_, address) = self.endpoints.preview(ep)?;
            self.conn_to(&address.contents().profile)?;
        }
        self.endpoint(ep)
    }

    /// An endpoint that is awake, and that the program has not closed.
    #[inline(always)]
    pub fn endpoint(&self, ep: EndpointId) -> Result<&Endpoint> {
        self.endpoints.get(ep).filter(|endpoint| endpoint.closing.is_none()).ok_or_else(closed)
    }

    pub fn endpoint_mut(&mut self, ep: EndpointId) -> Result<&mut Endpoint> {
        self.endpoints.get_mut(ep).filter(|endpoint| endpoint.closing.is_none()).ok_or_else(closed)
    }

    #[inline]
    pub fn count_sent(&mut self, ep: EndpointId, protocol: Protocol, bytes: usize) {
        if let Some(endpoint) = self.endpoints.get_mut(ep) {
            endpoint.sent.add(protocol, bytes);
        }
    }

    /// Room for a payload that must wait for the owner. It is from the heap until more than `on_heap` is buffered.
    #[inline(always)]
    pub fn waiting_room(&mut self, len: usize, on_heap: usize) -> Result<HeapBuf> {
        self.pool.unfilled(len, self.budget.buffered, on_heap)
    }

    /// Why a connection cannot be used.
    #[cold]
    pub fn error_of(&self, id: ConnId) -> Error {
        let error = self.conns.get(id).and_then(Connection::error).cloned();
        error.unwrap_or_else(|| Status::ConnectionReset.because("the peer has gone"))
    }

    pub fn name_of(&self, id: ConnId) -> String {
        self.conns.get(id).map(ToString::to_string).unwrap_or_default()
    }

    /// Keeps a failure that no request will report, for the endpoint's next flush or close and the worker's next flush.
    #[cold]
    pub fn keep_fault(&mut self, ep: EndpointId, error: Error) {
        if let Some(endpoint) = self.endpoints.get_mut(ep) {
            endpoint.fault.get_or_insert_with(|| error.clone());
        }
        self.lost.get_or_insert(error);
    }

    /// Asks for some of `SEND`, `PUSH` and `WIND_UP`.
    pub fn want(&mut self, id: ConnId, wants: Wants) {
        let Some(conn) = self.conns.get_mut(id) else { return };
        if !conn.wants.intersects(DUE) {
            self.lists.due.push_back(id);
        }
        conn.wants |= wants;
        self.lists.is_due = true;
    }

    pub fn next_due(&mut self) -> Option<(ConnId, Wants)> {
        let id = self.lists.due.pop_front()?;
        let wants = self.conns.get_mut(id).map(|conn| {
            let wants = conn.wants & DUE;
            conn.wants -= DUE;
            wants
        });
        Some((id, wants.unwrap_or_default()))
    }

    /// Has wire-up look at a connection.
    pub fn want_wire_up(&mut self, id: ConnId) {
        if self.enlist(id, Wants::WIRE_UP) {
            self.lists.wire_up.push_back(id);
        }
        self.lists.is_due = true;
    }

    pub fn wants_wire_up(&self) -> bool {
        !self.lists.wire_up.is_empty()
    }

    pub fn next_to_wire_up(&mut self) -> Option<ConnId> {
        self.lists.wire_up.pop_front().inspect(|id| self.delist(*id, Wants::WIRE_UP))
    }

    /// Starts to connect, unless that has been done or is the peer's to do.
    pub fn dial(&mut self, id: ConnId) {
        let is_idle = |conn: &&mut Connection| {
            conn.link.is_none() && conn.error.is_none() && !conn.is_private && conn.address.is_some()
        };
        if let Some(conn) = self.conns.get_mut(id).filter(is_idle) {
            conn.is_dialling = true;
            self.want_wire_up(id);
        }
    }

    /// Has the worker move on the flushes and the close of an endpoint.
    pub fn want_advance(&mut self, ep: EndpointId) {
        if self.endpoints.get_mut(ep).is_some_and(|endpoint| !mem::replace(&mut endpoint.is_due, true)) {
            self.lists.due_endpoints.push_back(ep);
        }
        self.lists.is_due = true;
    }

    pub fn next_to_advance(&mut self) -> Option<EndpointId> {
        let ep = self.lists.due_endpoints.pop_front()?;
        if let Some(endpoint) = self.endpoints.get_mut(ep) {
            endpoint.is_due = false;
        }
        Some(ep)
    }

    /// True if it was not on that list.
    #[inline(always)]
    pub(super) fn enlist(&mut self, id: ConnId, list: Wants) -> bool {
        self.conns.get_mut(id).is_some_and(|conn| conn.enlist(list))
    }

    pub fn delist(&mut self, id: ConnId, list: Wants) {
        if let Some(conn) = self.conns.get_mut(id) {
            conn.wants -= list;
        }
    }

    /// Has progress send what waits for a peer, and end the sends that the transport lets go of.
    #[inline(always)]
    pub fn keep_sending(&mut self, id: ConnId, urgency: Urgency) {
        let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.link.is_some()) else { return };
        conn.queue.idle_turns = 0;
        if conn.enlist(Wants::SENDING) {
            self.lists.sending.push(id);
        }
        self.signals.arm_timer(urgency);
    }

    /// Notes that we need the peer to read what we have sent, even if its owner is computing.
    #[inline]
    pub fn await_peer(&mut self, id: ConnId) {
        if self.link(id).is_none() {
            return;
        }
        if self.enlist(id, Wants::AWAITED) {
            self.lists.awaited.push(id);
        }
        self.signals.arm_timer(Urgency::Later);
    }

    /// Whether progress is already sending to a peer and waking it.
    pub fn is_pressing(&self, id: ConnId) -> bool {
        self.conns.get(id).is_some_and(|conn| conn.wants.contains(Wants::SENDING | Wants::AWAITED))
    }

    /// Wakes those of the awaited peers that have left our messages unread, and forgets the others.
    pub fn wake_peers(&mut self) {
        self.lists.awaited.retain(|&id| {
            let Some(conn) = self.conns.get_mut(id) else { return false };
            let wake = |link: &Link| {
                self.ifaces.am(link.messages.iface).is_some_and(|am| am.wake_peer(link.messages.ep))
            };
            let is_awaited = conn.link.as_ref().is_some_and(wake);
            conn.wants.set(Wants::AWAITED, is_awaited);
            is_awaited
        });
    }

    /// Has a connection looked at as time passes, until it needs that no more.
    pub fn tend(&mut self, id: ConnId) {
        if self.conns.get(id).is_none_or(|conn| conn.error.is_some()) {
            return;
        }
        if self.enlist(id, Wants::TENDED) {
            self.lists.tended.push(id);
        }
        self.signals.arm_timer(Urgency::Later);
    }

    /// Shows `look` the tended connections in order, and keeps those for which it says true.
    pub fn retain_tended(&mut self, mut look: impl FnMut(&mut Cx, ConnId) -> bool) {
        let (mut kept, mut index) = (0, 0);
        while let Some(&id) = self.lists.tended.get(index) {
            index += 1;
            if look(self, id) {
                self.lists.tended[kept] = id;
                kept += 1;
            } else {
                self.delist(id, Wants::TENDED);
            }
        }
        self.lists.tended.truncate(kept);
    }

    pub fn is_tending(&self) -> bool {
        !self.lists.tended.is_empty()
    }

    /// Whether any peer would be left waiting if the owner never came back.
    pub fn is_unfinished(&self) -> bool {
        self.is_tending() || !self.lists.sending.is_empty() || !self.lists.awaited.is_empty()
    }

    /// Ends a connection, or the attempt at one. Nothing more is sent or received, and the worker winds up the rest.
    #[cold]
    pub fn fail(&mut self, id: ConnId, cause: Error) {
        let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.error.is_none()) else { return };
        let error = match (conn.link.is_some(), conn.said_goodbye) {
            (true, true) => Status::ConnectionReset.because(format!("{conn} has closed its connection")),
            (true, false) => cause.context(format_args!("lost {conn}")),
            (false, _) => cause.context(format_args!("cannot reach {conn}")),
        };
        if conn.ended_on_purpose() || cause.status() == Status::Canceled {
            rucx_ucs::debug!("{error}");
        } else {
            rucx_ucs::info!("{error}");
        }
        if conn.link.is_none() {
            self.counters.endpoints_unreached += conn.channels.len() as u64;
        }
        (conn.error, conn.is_deaf) = (Some(error), true);
        conn.shut_gate();
        if let Some(worker) = conn.profile.as_ref().map(|profile| profile.worker)
            && self.by_worker.get(&worker) == Some(&id)
        {
            self.by_worker.remove(&worker);
        }
        self.want(id, Wants::WIND_UP);
        self.want_wire_up(id);
    }

    /// Frees a failed connection once no endpoint and no waiting message names it.
    #[cold]
    #[inline(never)]
    pub fn forget_if_unused(&mut self, id: ConnId) {
        if self
            .conns
            .get(id)
            .is_some_and(|conn| conn.has_ended && conn.channels.is_empty() && conn.account.buffered == 0)
        {
            self.conns.remove(id);
        }
    }
}

const DUE: Wants = Wants::SEND.union(Wants::PUSH).union(Wants::WIND_UP);
