//! Connecting to peers, without ever blocking.
//!
//! The dialer opens a socket and sends `Hello` with its offers for one set of lanes. The acceptor
//! answers `Welcome` with its own, and the interface that carries the messages takes over the socket.
//! On a Unix socket the offers have descriptors, so the dialer first knocks, and passes none to a peer
//! that is not reading.

pub(crate) mod listener;

mod accept;
mod descriptors;
mod dial;
mod doors;
mod forecast;
mod frame;
#[cfg(feature = "fuzz")]
mod fuzz;
mod handshakes;
mod lanes;
mod routes;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::timer::Timer;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Interest, Poller, Ready, Registrar, Source, Token};

use self::dial::Dial;
use self::doors::Door;
use self::frame::{Frame, Reader};
use self::handshakes::{Handshake, HandshakeId, Handshakes, Step};
use self::routes::Via;
use super::Core;
use super::address::Address;
use super::context::Context;
use super::peer::ConnId;
use super::slab::Slab;
use super::types::ListenerId;

const DOORS: Source = Source(253);
const HANDSHAKES: Source = Source(254);
const TIMER: Source = Source(255);

pub(crate) struct Wireup {
    pub address: Address,
    doors: Slab<ListenerId, Door>,
    /// Those that are not watched just now, for want of descriptors.
    paused_doors: Vec<ListenerId>,
    door_events: Registrar,
    handshakes: Handshakes,
    dials: HashMap<ConnId, Dial>,
    /// When each dial that is waiting goes on.
    resumptions: BTreeSet<(Instant, ConnId)>,
    timer: Timer,
    due: Option<Instant>,
}

impl Wireup {
    pub fn new(context: &Context, poller: &Poller) -> Result<Wireup> {
        let (mut doors, door_events, timer) = (Slab::default(), poller.registrar(DOORS), Timer::new()?);
        poller.registrar(TIMER).add(&timer, Token(0), Interest::Read)?;
        Ok(Wireup {
            address: doors::open_own(context, &mut doors, &door_events)?,
            doors,
            paused_doors: Vec::new(),
            door_events,
            handshakes: Handshakes::new(poller.registrar(HANDSHAKES)),
            dials: HashMap::new(),
            resumptions: BTreeSet::new(),
            timer,
            due: None,
        })
    }

    pub fn is_active(&self) -> bool {
        !self.handshakes.is_empty()
    }

    pub fn is_dialling(&self, peer: ConnId) -> bool {
        self.dials.contains_key(&peer) || self.handshakes.with(peer).next().is_some()
    }

    fn schedule(&mut self, at: Instant) {
        if self.due.is_none_or(|due| at < due) {
            self.due = Some(at);
            self.timer.start(at.saturating_duration_since(Instant::now()));
        }
    }

    fn begin(&mut self, control: Arc<Control>, step: Step, deadline: Option<Instant>) -> Result<HandshakeId> {
        deadline.into_iter().for_each(|deadline| self.schedule(deadline));
        let handshake = Handshake { control, reader: Reader::default(), step, deadline };
        self.handshakes.insert(handshake).map_err(|failed| failed.1)
    }
}

impl Core {
    pub(crate) fn on_wireup_event(&mut self, event: Ready) {
        match event.source {
            DOORS => {
                let door = self.wireup.doors.at(event.token.0 as u32).map(|(id, _)| id);
                door.into_iter().for_each(|id| self.open_door(id))
            }
            HANDSHAKES => {
                self.wireup.handshakes.named_by(event.token).into_iter().for_each(|id| self.shake(id))
            }
            _ => self.on_wireup_timer(),
        }
    }

    /// Takes a handshake one step further, if it can go on now.
    fn shake(&mut self, id: HandshakeId) {
        let is_connecting = self.wireup.handshakes.get(id).is_some_and(|it| it.step.is_connecting());
        let Some((control, reader)) = self.wireup.handshakes.input(id) else { return };
        let news = match is_connecting {
            true => dial::has_connected(control).map(|has| has.then_some(None)),
            false => reader.read(control).map(|frame| frame.map(Some)),
        };
        let Some(news) = news.transpose() else { return };
        let Some(handshake) = self.wireup.handshakes.remove(id) else { return };
        match news {
            Ok(None) => self.speak_first(handshake),
            Ok(Some(frame)) => self.on_frame(handshake, frame),
            Err(error) => {
                // Another version of rucx reads only the answer's head, and that tells it which this is.
                if matches!(handshake.step, Step::Stranger { .. }) && handshake.reader.is_other_version() {
                    frame::refuse(&handshake.control, &error);
                }
                self.handshake_failed(handshake.step, error);
            }
        }
    }

    /// Waits, for as long as it takes, on a peer that has been reached.
    fn await_frame(&mut self, control: Arc<Control>, reader: Reader, step: Step) {
        if let Err(failed) =
            self.wireup.handshakes.insert(Handshake { control, reader, step, deadline: None })
        {
            let (step, error) = *failed;
            self.handshake_failed(step, error);
        }
    }

    fn send_and_await(&mut self, control: Arc<Control>, frame: &Frame, step: Step) {
        match frame.send(&control, &[]) {
            Ok(()) => self.await_frame(control, Reader::default(), step),
            Err(error) => self.handshake_failed(step, error),
        }
    }

    fn speak_first(&mut self, Handshake { control, step, .. }: Handshake) {
        control.watch_for_partition(self.context.config());
        match step {
            Step::Connecting { peer, route } if route.via == Via::Unix => self.knock(peer, route, control),
            Step::Connecting { peer, route } => self.say_hello(peer, route, control),
            Step::Calling { peer, client_id } => self.request_admission(peer, client_id, control),
            _ => {}
        }
    }

    fn on_frame(&mut self, Handshake { control, mut reader, step, .. }: Handshake, frame: Frame) {
        match (step, frame) {
            (Step::Knocked { peer, route }, Frame::Proceed) => self.say_hello(peer, route, control),
            (step @ Step::Greeted { .. }, Frame::Lent { loans }) => {
                match reader.borrow(&control, &loans).and_then(|()| Frame::Borrowed.send(&control, &[])) {
                    Ok(()) => self.await_frame(control, reader, step),
                    Err(error) => self.handshake_failed(step, error),
                }
            }
            (Step::Greeted { peer, offered, .. }, Frame::Welcome { offers }) => {
                self.on_welcome(peer, &offered, reader.attach_descriptors(offers), &control);
            }
            (step @ Step::Greeted { .. }, Frame::Crossed) => {
                self.handshake_failed(step, Status::NoResource.because("it has another connection to us"));
            }
            (step @ Step::Greeted { .. }, Frame::Congested) => {
                self.handshake_failed(step, frame::congestion())
            }
            (step @ (Step::Knocked { .. } | Step::Greeted { .. }), Frame::Refused { reason }) => {
                self.handshake_failed(
                    step,
                    Status::Unreachable.because(format!("it refused: {}", reason.escape_debug())),
                );
            }
            (Step::Requested { peer }, Frame::Accept { address, link }) => {
                self.on_admitted(peer, &address, link, control)
            }
            (Step::Requested { peer } | Step::Admitted { peer }, Frame::Refused { reason }) => {
                self.on_rejected(peer, &reason)
            }
            (Step::Stranger { door }, Frame::Request { address, client_id })
                if self.wireup.is_listening(door) =>
            {
                self.on_client(door, &address, client_id, control);
            }
            (Step::Stranger { .. }, Frame::Knock { to, secret }) => self.on_knock(to, secret, control),
            (Step::Stranger { .. } | Step::Expected, Frame::Hello(hello)) => {
                self.on_hello(hello, None, reader, control)
            }
            (Step::Invited { peer, .. }, Frame::Hello(hello)) => {
                self.on_hello(hello, Some(peer), reader, control)
            }
            (Step::Lending(answer), Frame::Borrowed) => self.on_borrowed(*answer, &control),
            (step, _) => {
                self.handshake_failed(step, Status::Unreachable.because("it is not what we were calling"))
            }
        }
    }

    fn handshake_failed(&mut self, step: Step, error: Error) {
        self.close_lanes(step.offered());
        match step {
            Step::Connecting { peer, route }
            | Step::Knocked { peer, route }
            | Step::Greeted { peer, route, .. } => self.route_failed(peer, route, error),
            Step::Calling { peer, .. } | Step::Requested { peer } | Step::Invited { peer, .. } => {
                self.fail_peer(peer, error);
            }
            Step::Lending(answer) => self.forget_caller(answer.peer, error),
            Step::Stranger { .. } => self.note_stray(&error),
            // The other end closes these once it has a connection by another socket.
            Step::Admitted { .. } | Step::Expected => {}
        }
    }

    fn note_stray(&mut self, error: &Error) {
        self.counters.strays += 1;
        rucx_ucs::debug!("dropped a connection that is not from a peer: {error}");
    }

    /// Ends all attempts to connect to a peer.
    pub(crate) fn abandon_handshakes(&mut self, peer: ConnId) {
        self.wireup.cancel_resumption(peer);
        self.wireup.dials.remove(&peer);
        let first = |wireup: &Wireup| wireup.handshakes.with(peer).next().map(|(id, _)| id);
        while let Some(handshake) = first(&self.wireup).and_then(|id| self.wireup.handshakes.remove(id)) {
            self.close_lanes(handshake.step.offered());
        }
        // A descriptor has come free, or is about to.
        self.wireup.reopen_doors();
    }

    fn on_wireup_timer(&mut self) {
        let now = Instant::now();
        self.wireup.due = None;
        self.wireup.timer.stop();
        self.wireup.reopen_doors();
        while let Some((_, id)) = self.wireup.handshakes.first_deadline().filter(|(at, _)| *at <= now) {
            self.end_if_silent(id, Status::EndpointTimeout.because("there was no answer in time"));
        }
        while let Some(&(_, peer)) = self.wireup.resumptions.first().filter(|(at, _)| *at <= now) {
            self.wireup.resumptions.pop_first();
            self.try_next_route(peer);
        }
        let deadline = self.wireup.handshakes.first_deadline().map(|(at, _)| at);
        let resumption = self.wireup.resumptions.first().map(|(at, _)| *at);
        deadline.into_iter().chain(resumption).for_each(|at| self.wireup.schedule(at));
    }

    fn end_if_silent(&mut self, id: HandshakeId, error: Error) {
        // If this process was the one that stood still, the answer is waiting.
        self.shake(id);
        if let Some(silent) = self.wireup.handshakes.remove(id) {
            self.handshake_failed(silent.step, error);
        }
    }
}
