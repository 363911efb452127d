//! The state machine of all of a worker's handshakes.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::timer::Timer;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Interest, Poller, Ready, SocketName, Source, Token};

use super::acceptor::{Acceptor, MAX_UNIDENTIFIED};
use super::comeback::Comebacks;
use super::dial::{self, Connector};
use super::frame::{self, Frame};
use super::handshakes::{Handshake, HandshakeId, Handshakes, Step};
use super::listener::{self, ConnectionRequest};
use super::renewal::{self, Renewals};
use super::routes::{Distance, Site, Via};
use super::{accept, forecast, sockets};
use crate::conn::{Cx, QueuedEvent};
use crate::context;
use crate::select::Tables;
use crate::types::{ConnId, EndpointId, EndpointOptions, IfaceId, ListenerId, Resource};
use crate::wire::Address;

const ACCEPTOR: Source = Source(253);
const HANDSHAKES: Source = Source(254);
const TIMER: Source = Source(255);

pub(crate) struct Wireup {
    pub(super) connector: Connector,
    acceptor: Acceptor,
    comebacks: Comebacks,
    renewals: Renewals,
    /// Those that wait for the owner, each with an event that says so.
    clients: VecDeque<(ListenerId, ConnectionRequest)>,
}

impl Wireup {
    pub fn new(context: &Arc<context::Shared>, poller: &Poller) -> Result<Wireup> {
        let timer = Timer::new()?;
        poller.registrar(TIMER).add(&timer, Token(0), Interest::Read)?;
        let (acceptor, address) = Acceptor::open(context, poller.registrar(ACCEPTOR))?;
        let connector = Connector::new(
            Site { context: context.clone(), address },
            Handshakes::new(poller.registrar(HANDSHAKES), timer),
        );
        Ok(Wireup {
            connector,
            acceptor,
            comebacks: Comebacks::default(),
            renewals: Renewals::default(),
            clients: VecDeque::new(),
        })
    }

    pub fn address(&self) -> &Address {
        &self.connector.site.address
    }

    pub fn is_active(&self) -> bool {
        self.connector.handshakes.is_any_urgent()
    }

    pub fn is_dialling(&self, id: ConnId) -> bool {
        self.connector.is_dialling(id)
    }

    pub fn strays(&self) -> u64 {
        self.connector.handshakes.strays
    }

    pub fn listeners(&self) -> impl Iterator<Item = (ListenerId, SocketAddr)> {
        self.acceptor.listeners()
    }

    /// Whether the peer's memory could ever be mapped here.
    pub fn is_near(&self, cx: &Cx, id: ConnId) -> bool {
        self.connector.site.distance_of(cx, id) == Distance::Here
    }

    pub fn forecast(&self, cx: &Cx, ep: EndpointId) -> Result<(Vec<Resource>, Arc<Tables>)> {
        forecast::forecast(cx, &self.connector.site, ep)
    }

    pub fn listen(&mut self, at: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let bound =
            sockets::bind(&at.into()).and_then(|socket| Ok((socket.local_addr()?.as_socket(), socket)));
        let (local, socket) = bound.map_err(|error| Error::os(format_args!("listen at {at}"), error))?;
        Ok((self.acceptor.add(socket, true)?, local.unwrap_or(at)))
    }

    pub fn stop_listening(&mut self, listener: ListenerId) {
        if self.acceptor.is_listening(listener) {
            self.acceptor.close(&mut self.connector.handshakes, listener);
        }
    }

    /// Takes no more callers, and rejects the clients that wait.
    pub fn close(&mut self) {
        self.acceptor.close_all(&mut self.connector.handshakes);
        self.clients.clear();
    }

    /// The client of the next [`QueuedEvent::Client`]. One whose listener has been closed is rejected.
    pub fn next_client(&mut self) -> Option<(ListenerId, ConnectionRequest)> {
        self.clients.pop_front().filter(|(listener, _)| self.acceptor.is_listening(*listener))
    }

    pub fn call(&mut self, cx: &mut Cx, at: SocketAddr, options: EndpointOptions) -> Result<EndpointId> {
        listener::call(&mut self.connector, cx, at, options)
    }

    pub fn accept(
        &mut self,
        cx: &mut Cx,
        request: ConnectionRequest,
        options: EndpointOptions,
    ) -> Result<EndpointId> {
        listener::accept(&mut self.connector, cx, request, options)
    }

    /// Does what the connections have asked for, and takes the handshakes that can go on one step further.
    pub fn settle(&mut self, cx: &mut Cx) {
        loop {
            let handshakes = &mut self.connector.handshakes;
            if let Some(id) = cx.next_to_wire_up() {
                self.review(cx, id);
            } else if let Some((step, error)) = handshakes.failed.pop_front() {
                self.on_failure(cx, step, error);
            } else if let Some(id) = handshakes.begun.pop_front() {
                self.advance(cx, id);
            } else {
                return;
            }
        }
    }

    fn review(&mut self, cx: &mut Cx, id: ConnId) {
        match cx.conns.get(id) {
            Some(conn) if conn.link.is_none() && conn.error().is_none() => {
                _ = (!conn.is_private).then(|| self.connector.dial(cx, id))
            }
            _ => {
                if cx.link(id).is_some() {
                    let Connector { site, handshakes, shortage, .. } = &mut self.connector;
                    shortage.note_connected(cx, id);
                    self.comebacks.note_connected(cx, site, handshakes, id);
                }
                self.connector.abandon(cx, id);
                // A descriptor has come free, or is about to.
                self.acceptor.resume();
            }
        }
    }

    /// Follows an event of that interface's.
    #[inline]
    pub fn note_lost_sockets(&mut self, cx: &mut Cx, iface: IfaceId) {
        while let Some((peer, name)) = cx.ifaces.rma(iface).and_then(|device| device.next_lost_socket()) {
            self.renewals.note_lost(cx, &mut self.connector.handshakes, ConnId(peer.0), name);
        }
    }

    pub fn on_ready(&mut self, cx: &mut Cx, event: Ready) {
        let handshakes = &mut self.connector.handshakes;
        match event.source {
            ACCEPTOR => {
                let relief = self.connector.make_room(cx).relief;
                self.acceptor.accept(cx, &mut self.connector.handshakes, event.token, relief)
            }
            HANDSHAKES => handshakes.begun.extend(handshakes.named_by(event.token)),
            _ => self.on_timer(cx),
        }
        self.settle(cx);
        let oldest = |handshakes: &Handshakes| {
            handshakes.unidentified().next().filter(|_| handshakes.unidentified().len() > MAX_UNIDENTIFIED)
        };
        while let Some(id) = oldest(&self.connector.handshakes) {
            self.end_if_silent(cx, id, Status::ExceedsLimit.because("too many connections are silent"));
        }
    }

    fn on_timer(&mut self, cx: &mut Cx) {
        let now = Instant::now();
        self.connector.handshakes.stop_timer();
        self.acceptor.resume();
        while let Some((_, id)) = self.connector.handshakes.first_deadline().filter(|(at, _)| *at <= now) {
            self.end_if_silent(cx, id, Status::EndpointTimeout.because("there was no answer in time"));
        }
        self.connector.resume(cx, now);
        self.comebacks.on_timer(cx, &mut self.connector.handshakes, now);
        self.renewals.on_timer(cx, &mut self.connector.handshakes, now);
        if let Some((at, _)) = self.connector.handshakes.first_deadline() {
            self.connector.handshakes.schedule(at);
        }
    }

    fn end_if_silent(&mut self, cx: &mut Cx, id: HandshakeId, error: Error) {
        // If this process was the one that stood still, the answer is waiting.
        self.advance(cx, id);
        match self.connector.handshakes.remove(id) {
            Some(Handshake { control, step: Step::Proving { trial, route, pause }, .. }) => {
                self.connector.prove(cx, trial, route, pause, control)
            }
            Some(Handshake { control, step: Step::Resting { peer, route }, .. }) => {
                self.connector.say_hello(cx, peer, route, control)
            }
            Some(silent) => self.on_failure(cx, silent.step, error),
            None => {}
        }
        self.settle(cx);
    }

    /// Takes a handshake one step further, if it can go on now.
    fn advance(&mut self, cx: &mut Cx, id: HandshakeId) {
        let handshakes = &mut self.connector.handshakes;
        let is_connecting = handshakes.get(id).is_some_and(|it| it.step.is_connecting());
        let Some((control, reader)) = handshakes.input(id) else { return };
        let news = match is_connecting {
            true => sockets::has_connected(control).map(|has| has.then_some(None)),
            false => reader.read(control).map(|frame| frame.map(Some)),
        };
        let Some((news, handshake)) = news.transpose().and_then(|news| Some((news, handshakes.remove(id)?)))
        else {
            return;
        };
        match news {
            Ok(None) => self.speak_first(cx, handshake),
            Ok(Some(frame)) => self.on_frame(cx, handshake, frame),
            Err(error) => {
                // Another version of rucx reads only the answer's head, and that tells it which this is.
                if matches!(handshake.step, Step::Unidentified { .. }) && handshake.reader.is_other_version()
                {
                    frame::refuse(&handshake.control, &error);
                }
                self.on_failure(cx, handshake.step, error);
            }
        }
    }

    fn speak_first(&mut self, cx: &mut Cx, Handshake { control, step, .. }: Handshake) {
        let connector = &mut self.connector;
        control.watch_for_partition(&connector.site.context.config);
        match step {
            Step::Connecting { peer, route } if route.via == Via::Unix => {
                connector.knock(cx, peer, route, control)
            }
            Step::Connecting { peer, route } => connector.say_hello(cx, peer, route, control),
            Step::Calling { peer, client_id } => {
                listener::request_admission(connector, cx, peer, client_id, control)
            }
            Step::Redialling { peer } => renewal::knock(cx, &mut connector.handshakes, peer, control),
            _ => {}
        }
    }

    fn on_frame(
        &mut self,
        cx: &mut Cx,
        Handshake { control, mut reader, step, .. }: Handshake,
        frame: Frame,
    ) {
        let connector = &mut self.connector;
        match (step, frame) {
            (Step::Knocked { peer, route }, Frame::Proceed) => connector.say_hello(cx, peer, route, control),
            (step @ Step::Greeted { .. }, Frame::Lent { loans }) => {
                let borrowed =
                    connector.handshakes.admit_loan().and_then(|()| reader.borrow(&control, &loans));
                match borrowed.and_then(|()| Frame::Borrowed.send(&control, &[])) {
                    Ok(()) => connector.handshakes.await_frame(control, reader, step),
                    Err(error) => self.on_failure(cx, step, error),
                }
            }
            (Step::Greeted { peer, offered, door, .. }, Frame::Welcome { offers }) => {
                connector.on_welcome(cx, peer, (&offered, door), reader.attach_descriptors(offers), &control)
            }
            (Step::Offered { mut trial, route }, Frame::Rails { answers }) => {
                trial.connect(cx, answers);
                connector.prove(cx, trial, route, dial::FIRST_LOOK, control)
            }
            (Step::Offered { trial, route }, Frame::Reordered { places }) if trial.is_tentative => {
                connector.on_reordered(cx, (trial, route), places, control)
            }
            (Step::Offered { trial, route }, Frame::Busy) => {
                let peer = trial.peer;
                trial.withdraw(cx);
                connector.await_queue_pair(cx, peer, route, control)
            }
            (Step::Answered { trial, dialer, link }, Frame::Proven { passed }) => {
                accept::on_proven(connector, cx, (trial, dialer, link), &passed, control)
            }
            (Step::Proved { trial, .. }, Frame::Confirmed) => connector.on_confirmed(cx, trial, &control),
            (step, Frame::Crossed) if step.has_greeted() => {
                self.on_failure(cx, step, Status::NoResource.because("it has another connection to us"))
            }
            (step @ Step::Greeted { .. }, Frame::Congested) => self.on_failure(cx, step, frame::congestion()),
            (step, Frame::Refused { reason })
                if step.has_greeted() || matches!(step, Step::Knocked { .. }) =>
            {
                self.on_failure(
                    cx,
                    step,
                    Status::Unreachable.because(format!("it refused: {}", reason.escape_debug())),
                );
            }
            (Step::Requested { peer }, Frame::Accept { address, link }) => {
                listener::on_admitted(connector, cx, peer, &address, link, control)
            }
            (Step::Requested { peer } | Step::Admitted { peer }, Frame::Refused { reason }) => {
                listener::on_rejected(cx, peer, &reason)
            }
            (Step::Unidentified { socket }, Frame::Request { address, client_id })
                if self.acceptor.is_listening(socket) =>
            {
                match ConnectionRequest::new(&address, client_id, control) {
                    Ok(request) => {
                        self.clients.push_back((socket, request));
                        cx.events.push_surely(QueuedEvent::Client);
                    }
                    Err(error) => connector.handshakes.note_stray(&error),
                }
            }
            (Step::Unidentified { .. }, Frame::Knock { to, secret }) => {
                accept::on_knock(connector, to, secret, control)
            }
            (Step::Unidentified { .. } | Step::Expected, Frame::Hello(hello)) => {
                accept::on_hello(connector, cx, hello, None, reader, control)
            }
            (Step::Invited { peer, .. }, Frame::Hello(hello)) => {
                accept::on_hello(connector, cx, hello, Some(peer), reader, control)
            }
            (Step::Lending(answer), Frame::Borrowed) => accept::on_borrowed(connector, cx, *answer, &control),
            (Step::Renewing { peer }, Frame::Proceed) => self.renewals.on_proceed(cx, peer, &control),
            (Step::Expected, Frame::Renew { name }) => renewal::on_renew(cx, &SocketName(name), &control),
            (step, _) => {
                self.on_failure(cx, step, Status::Unreachable.because("it is not what we were calling"))
            }
        }
    }

    fn on_failure(&mut self, cx: &mut Cx, step: Step, error: Error) {
        cx.ifaces.close(step.offered());
        match step {
            Step::Connecting { peer, route }
            | Step::Knocked { peer, route }
            | Step::Resting { peer, route }
            | Step::Greeted { peer, route, .. } => self.connector.route_failed(cx, peer, route, error),
            Step::Offered { trial, route }
            | Step::Proving { trial, route, .. }
            | Step::Proved { trial, route } => self.connector.route_failed(cx, trial.peer, route, error),
            Step::Answered { trial, link, .. } => {
                accept::end_trial(&self.connector, cx, trial.peer, link, error)
            }
            Step::Calling { peer, .. } | Step::Requested { peer } | Step::Invited { peer, .. } => {
                cx.fail(peer, error)
            }
            Step::Lending(answer) => accept::forget_caller(&mut self.connector, cx, answer.peer, error),
            Step::Unidentified { .. } => self.connector.handshakes.note_stray(&error),
            Step::Redialling { .. } | Step::Renewing { .. } => renewal::note_failure(&error),
            // The other end closes these once it has a connection by another socket.
            Step::Admitted { .. } | Step::Expected => {}
        }
    }
}
