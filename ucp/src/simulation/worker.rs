//! A worker's state, driven as `raw::Entered` drives it, but with no lock and no descriptor.

use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::Result;
use rucx_ucs::identity::{Identity, Place};
use rucx_ucs::rcache::Unmaps;
use rucx_uct::registration::{Access, Class as PinClass, Extent};
use rucx_uct::sim::Network;
use rucx_uct::{Domains, PeerToken, Registrar, Role};

use super::setup::Setup;
use crate::access::RemoteAccess;
use crate::conn::{Connection, Cx, Ifaces, Lane, QueuedEvent, flow};
use crate::credit::Allowance;
use crate::datatype::Buffer;
use crate::memory::Memory;
use crate::ops::am::{self, ActiveMessage};
use crate::ops::settle::settle;
use crate::ops::{State, convert, send, upkeep};
use crate::request::{Op, Request};
use crate::types::{Class, ConnId, EndpointId, Outcome, RequestId, Started, UserData, WorkerId};
use crate::wire::{Address, Contents, Profile, Secret};
use crate::wireup::{Distance, lanes};
use crate::worker::progress::{self, Inbound};

pub struct Worker {
    pub state: State,
    inbound: Inbound,
}

pub enum Event {
    Completed(UserData, Outcome),
    Message(ConnId, ActiveMessage),
    Notice(ConnId, RemoteAccess),
    EndpointFailed(EndpointId),
}

impl Worker {
    pub fn new(number: usize, setup: &Setup, network: &Network, now: Instant) -> Worker {
        let open = setup.specs.iter().map(|spec| network.domain(spec.clone())).collect();
        let selector = setup.selector().clone();
        let memory =
            Memory::new(Domains { open, ..Domains::default() }, selector.tuning.atomics, || ()).unwrap();
        let ifaces = Ifaces::open(&memory, |_| Registrar::detached()).unwrap();
        let mut cx = Cx::new(
            WorkerId(number as u64 + 1),
            Arc::new(memory),
            selector,
            Arc::default(),
            ifaces,
            Allowance::default(),
        );
        cx.clock.stopped_at = Some(now);
        Worker { state: State::new(cx), inbound: Inbound::default() }
    }

    fn profile(&self) -> Profile {
        let (worker, context) = (self.state.cx.worker, self.state.cx.memory.id);
        let (identity, place) = (Identity::ours().clone(), Place { machine: 0, network: 0 });
        Profile { worker, context, identity, place, transports: Vec::new() }
    }

    pub fn address(&self) -> Address {
        let (profile, secret) = (self.profile(), Secret(0));
        Address::new(Contents {
            profile,
            secret,
            port: None,
            hosts: Vec::new(),
            handshake_hosts: Vec::new(),
            ports: Default::default(),
        })
        .unwrap()
    }

    /// Whether it asks for a connection to `peer`, and that has none to it any more.
    pub fn can_dial(&self, peer: &mut Worker) -> bool {
        let is_to_peer =
            |conn: &Connection| conn.profile.as_ref().is_some_and(|it| it.worker == peer.state.cx.worker);
        let asks = |conn: &Connection| conn.is_dialling && conn.link.is_none() && conn.error().is_none();
        self.state.cx.conns.iter().any(|(_, conn)| asks(conn) && is_to_peer(conn))
            && peer.state.cx.conn_to(&self.profile()).is_ok_and(|conn| peer.state.cx.link(conn).is_none())
    }

    /// Joins two workers by a lane of each domain, and gives each one's name for the connection.
    pub fn connect(dialer: &mut Worker, acceptor: &mut Worker) -> [ConnId; 2] {
        let (to_acceptor, of_dialer, dialers_offers) = dialer.offer(&acceptor.profile(), Role::Dialer);
        let (to_dialer, of_acceptor, acceptors_offers) = acceptor.offer(&dialer.profile(), Role::Acceptor);
        let sides = [
            (acceptor, to_dialer, of_acceptor, dialers_offers),
            (dialer, to_acceptor, of_dialer, acceptors_offers),
        ];
        for (worker, conn, ours, theirs) in sides {
            let joined = lanes::join(&mut worker.state.cx, conn, &ours, theirs, None).unwrap();
            lanes::establish(&mut worker.state.cx, conn, joined, Distance::Here).unwrap();
            worker.settle();
        }
        [to_acceptor, to_dialer]
    }

    fn offer(&mut self, to: &Profile, role: Role) -> (ConnId, Vec<Lane>, Vec<(String, rucx_uct::Offer)>) {
        let cx = &mut self.state.cx;
        let conn = cx.conn_to(to).unwrap();
        let offers = cx.memory.ifaces().map(|iface| {
            let (ep, offer) = cx.ifaces.get_mut(iface).offer(role, PeerToken(conn.0), None).unwrap();
            (Lane { iface, ep }, (cx.memory.label(iface), offer))
        });
        let (lanes, offers) = offers.unzip();
        (conn, lanes, offers)
    }

    pub fn settle(&mut self) {
        while self.state.cx.lists.is_due {
            // The world looks for the connections that are being dialled.
            while self.state.cx.next_to_wire_up().is_some() {}
            settle(&mut self.state);
        }
    }

    /// True if anything happened.
    pub fn progress(&mut self, now: Instant) -> bool {
        self.state.cx.clock.stopped_at = Some(now);
        self.state.cx.wake_peers();
        upkeep::keep_up(&mut self.state);
        self.settle();
        let work = progress::advance(&mut self.state, &mut self.inbound);
        self.settle();
        upkeep::trim(&mut self.state);
        work + self.state.waiting_events() > 0
    }

    pub fn start(
        &mut self,
        mut buffer: Buffer,
        call: impl FnOnce(&mut State, &mut Buffer) -> Result<Started>,
    ) -> Started {
        let started = call(&mut self.state, &mut buffer);
        self.settle();
        started.unwrap_or_else(|error| Started::Done(Outcome { error: Some(error), ..Outcome::default() }))
    }

    /// How the request has ended, if it has done so at once.
    pub fn cancel(&mut self, id: RequestId) -> Option<Outcome> {
        let cancelled = send::cancel(self.state.with_open(id), id);
        self.settle();
        cancelled.map(|()| self.state.cx.requests.take(id).expect("a cancelled request has ended").1)
    }

    pub fn next_event(&mut self) -> Option<Event> {
        if let Some((user_data, mut outcome, buffer)) = self.state.take_completed() {
            buffer.finish(&mut outcome);
            return Some(Event::Completed(user_data, outcome));
        }
        let cx = &mut self.state.cx;
        let (conn, charge, class, event) = match cx.events.pop()? {
            QueuedEvent::Short(short) => {
                let (conn, message) = (short.conn, am::from_short(short).unwrap());
                if short.creditor().is_none() {
                    return Some(Event::Message(conn, message));
                }
                (conn, short.bytes().len(), Class::Active, Event::Message(conn, message))
            }
            QueuedEvent::Active { conn, label, header, data, waiting } => {
                let charge = header.len() + data.len();
                let message = am::hand_over(cx, conn, label, header, data, waiting);
                (conn, charge, Class::Active, Event::Message(conn, message))
            }
            QueuedEvent::Notice(conn, access) => (conn, 0, Class::OneSided, Event::Notice(conn, access)),
            QueuedEvent::EndpointFailed(ep, _) => return Some(Event::EndpointFailed(ep)),
            QueuedEvent::Convert(id) => {
                self.convert(id);
                return self.next_event();
            }
            QueuedEvent::Client | QueuedEvent::IdleMappings | QueuedEvent::Retired(_) => {
                panic!("there is no listener and no GPU")
            }
        };
        flow::release(cx, conn, charge, class);
        self.settle();
        Some(event)
    }

    pub fn convert(&mut self, id: RequestId) {
        let mut next = convert::lend(&mut self.state, id);
        while let Some(mut job) = next {
            job.run();
            next = convert::take_back(&mut self.state, id, job);
            self.settle();
        }
    }

    /// Once every operation but the reads of streams has ended, and every message has been received.
    pub fn assert_idle(&self) {
        let State { cx, matching, .. } = &self.state;
        let is_read = |request: &Request| matches!(request.op, Op::StreamReceive { .. });
        assert!(cx.requests.iter().all(|(_, request)| is_read(request)), "a request is left");
        assert!(!matching.has_receives(), "a receive is left");
        assert!(!self.state.is_copying(), "a copy is left");
        assert!(!matching.has_messages(), "a message is left");
        assert_eq!(cx.budget.buffered, 0, "a part of the budget is still charged");
        let is_unused = |conn: &Connection| conn.link.is_none() && conn.queue.operations.is_empty();
        for (_, conn) in cx.conns.iter() {
            assert!(conn.link.as_ref().is_none_or(|link| !link.has_open_offers()), "a claim word is left");
            assert!(
                conn.error().is_some() || conn.gate().is_clear || is_unused(conn),
                "a send queue is not empty"
            );
        }
    }

    /// Has its registries find that they cannot cache what they register, after the tables have been made.
    pub fn stop_caching(&self) {
        let cx = &self.state.cx;
        for registry in cx.memory.ifaces().filter_map(|iface| cx.registrations.of(iface)) {
            let mut policy = registry.policy();
            policy.cache.unmaps = Unmaps::Unknown;
            registry.set_policy(policy).unwrap();
            registry.register(Extent::new(4096, 1), Access::READ).unwrap();
        }
    }

    pub fn pins_in_use(&self) -> usize {
        let registries = self.state.cx.memory.domains().iter().filter_map(|domain| domain.registry());
        registries.flat_map(|registry| PinClass::ALL.map(|class| registry.counters(class).in_use)).sum()
    }

    /// Once every endpoint has been closed too.
    pub fn assert_empty(&self) {
        self.assert_idle();
        let Cx { conns, endpoints, requests, budget, .. } = &self.state.cx;
        assert_eq!(requests.iter().count() + self.state.waiting_events(), 0, "a request is left");
        assert_eq!(endpoints.len(), 0, "an endpoint is left");
        assert!(conns.is_empty(), "a connection is left");
        assert!(budget.is_unused(), "credit is left");
        assert!(!self.state.is_unfinished(), "the worker still has something to do");
    }
}
