//! Connecting to peers, without ever blocking.
//!
//! The dialer opens a socket and sends `Hello` with its offers for one set of lanes. The acceptor
//! answers `Welcome` with its own, and the interface that carries the messages takes over the socket.

pub(crate) mod listener;

mod accept;
mod dial;
mod doors;
mod frame;
#[cfg(feature = "fuzz")]
mod fuzz;
mod lanes;
mod routes;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::timer::Timer;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Interest, Poller, Ready, Registrar, Source, Token};

use self::dial::Dial;
use self::doors::Door;
use self::frame::{Frame, LinkId, Reader};
use self::routes::Route;
use super::Core;
use super::address::Address;
use super::context::Context;
use super::peer::{Lane, PeerId};
use super::slab::{Id, Slab, ids};
use super::types::ListenerId;

const DOORS: Source = Source(253);
const HANDSHAKES: Source = Source(254);
const TIMER: Source = Source(255);

ids! {
    struct HandshakeId;
}

/// What a socket that is not yet a connection is waiting for.
enum Step {
    /// To be connected, and then say `Hello`.
    Connecting { peer: PeerId, route: Route },
    /// The answer to `Hello`.
    Greeted { peer: PeerId, route: Route, offered: Vec<Lane> },
    /// To be connected to a listener, and then say `Request`.
    Calling { peer: PeerId, client_id: Option<u64> },
    /// The listener's verdict.
    Requested { peer: PeerId },
    /// The first words of whoever has come in by a door.
    Stranger { door: ListenerId },
    /// The `Hello` of a client that we have accepted, here or on another socket.
    Invited { peer: PeerId, link: LinkId },
}

impl Step {
    fn peer(&self) -> Option<PeerId> {
        match *self {
            Step::Connecting { peer, .. }
            | Step::Greeted { peer, .. }
            | Step::Calling { peer, .. }
            | Step::Requested { peer }
            | Step::Invited { peer, .. } => Some(peer),
            Step::Stranger { .. } => None,
        }
    }
}

struct Handshake {
    control: Arc<Control>,
    reader: Reader,
    step: Step,
    /// There is none while we wait on a peer that has been reached: a stopped one is not dead.
    deadline: Option<Instant>,
}

pub(crate) struct Wireup {
    pub address: Address,
    doors: Slab<ListenerId, Door>,
    handshakes: Slab<HandshakeId, Handshake>,
    dials: HashMap<PeerId, Dial>,
    door_events: Registrar,
    events: Registrar,
    timer: Timer,
    due: Option<Instant>,
    context: Context,
}

impl Wireup {
    pub fn new(context: &Context, poller: &Poller) -> Result<Wireup> {
        let (mut doors, door_events, timer) = (Slab::default(), poller.registrar(DOORS), Timer::new()?);
        poller.registrar(TIMER).add(&timer, Token(0), Interest::Read)?;
        Ok(Wireup {
            address: doors::open_own(context, &mut doors, &door_events)?,
            doors,
            handshakes: Slab::default(),
            dials: HashMap::new(),
            door_events,
            events: poller.registrar(HANDSHAKES),
            timer,
            due: None,
            context: context.clone(),
        })
    }

    pub fn is_active(&self) -> bool {
        !self.handshakes.is_empty()
    }

    pub fn is_dialling(&self, peer: PeerId) -> bool {
        self.dials.contains_key(&peer) || self.handshakes.iter().any(|(_, h)| h.step.peer() == Some(peer))
    }

    fn schedule(&mut self, at: Instant) {
        if self.due.is_none_or(|due| at < due) {
            self.due = Some(at);
            self.timer.start(at.saturating_duration_since(Instant::now()));
        }
    }

    fn begin(&mut self, control: Arc<Control>, step: Step, deadline: Option<Instant>) -> Result<HandshakeId> {
        let connecting = matches!(step, Step::Connecting { .. } | Step::Calling { .. });
        self.handshakes.reserve()?;
        let token = Token(self.handshakes.next_slot().into());
        self.events.add(&*control, token, if connecting { Interest::ReadWrite } else { Interest::Read })?;
        deadline.into_iter().for_each(|deadline| self.schedule(deadline));
        Ok(self.handshakes.insert(Handshake { control, reader: Reader::default(), step, deadline }))
    }

    /// Has a handshake whose socket has connected wait for an answer.
    fn await_answer(&mut self, id: HandshakeId, step: Step) {
        if let Some(handshake) = self.handshakes.get_mut(id) {
            (handshake.step, handshake.deadline) = (step, None);
            handshake.control.watch_for_partition(self.context.config());
            self.events.change(&*handshake.control, Token(id.slot().into()), Interest::Read);
        }
    }

    fn take(&mut self, id: HandshakeId) -> Option<Handshake> {
        self.handshakes.remove(id).inspect(|handshake| self.events.remove(&*handshake.control))
    }
}

impl Core {
    pub(super) fn on_wireup_event(&mut self, event: Ready) {
        let slot = event.token.0 as u32;
        match event.source {
            DOORS => {
                self.wireup.doors.at(slot).map(|(id, _)| id).into_iter().for_each(|id| self.open_door(id))
            }
            HANDSHAKES => {
                self.wireup.handshakes.at(slot).map(|(id, _)| id).into_iter().for_each(|id| self.shake(id))
            }
            _ => self.on_wireup_timer(),
        }
    }

    /// Takes a handshake as far as it can go now.
    fn shake(&mut self, id: HandshakeId) {
        let Some(handshake) = self.wireup.handshakes.get_mut(id) else { return };
        let stepped = match handshake.step {
            Step::Connecting { .. } | Step::Calling { .. } => match is_connected(&handshake.control) {
                Ok(true) => self.speak_first(id),
                other => other.map(drop),
            },
            _ => handshake.reader.read(&handshake.control).map(|frame| {
                if let Some((frame, handshake)) = frame.and_then(|frame| Some((frame, self.wireup.take(id)?)))
                {
                    self.on_frame(handshake, frame);
                }
            }),
        };
        if let Some((error, handshake)) = stepped.err().and_then(|error| Some((error, self.wireup.take(id)?)))
        {
            // Another version of rucx reads only the answer's head, and that tells it which this is.
            if matches!(handshake.step, Step::Stranger { .. }) && handshake.reader.is_other_version() {
                let _ = Frame::Refused { reason: error.to_string() }.send(&handshake.control, &[]);
            }
            self.handshake_failed(handshake.step, error);
        }
    }

    fn speak_first(&mut self, id: HandshakeId) -> Result<()> {
        let Some(handshake) = self.wireup.handshakes.get(id) else { return Ok(()) };
        let control = handshake.control.clone();
        let step = match handshake.step {
            Step::Connecting { peer, route } => {
                Step::Greeted { peer, route, offered: self.say_hello(peer, route, &control)? }
            }
            Step::Calling { peer, client_id } => {
                self.request_admission(peer, client_id, &control).map(|()| Step::Requested { peer })?
            }
            _ => return Ok(()),
        };
        self.wireup.await_answer(id, step);
        Ok(())
    }

    fn on_frame(&mut self, Handshake { control, reader, step, .. }: Handshake, frame: Frame) {
        match (step, frame) {
            (Step::Greeted { peer, offered, .. }, Frame::Welcome { offers }) => {
                self.on_welcome(peer, &offered, reader.attach_descriptors(offers), &control);
            }
            (step @ Step::Greeted { .. }, Frame::Crossed) => {
                self.handshake_failed(step, Status::NoResource.because("it has another connection to us"));
            }
            (step @ Step::Greeted { .. }, Frame::Refused { reason }) => {
                self.handshake_failed(
                    step,
                    Status::Unreachable.because(format!("it refused: {}", reason.escape_debug())),
                );
            }
            (Step::Requested { peer }, Frame::Accept { address, link }) => {
                self.on_admitted(peer, &address, link, control)
            }
            (step @ Step::Requested { .. }, Frame::Refused { .. }) => {
                self.handshake_failed(step, Status::Rejected.because("it has rejected the connection"));
            }
            (Step::Stranger { door }, Frame::Request { address, client_id })
                if self.wireup.is_listening(door) =>
            {
                self.on_client(door, &address, client_id, control);
            }
            (Step::Stranger { .. }, Frame::Hello(hello)) => self.on_hello(hello, None, reader, control),
            (Step::Invited { peer, .. }, Frame::Hello(hello)) => {
                self.on_hello(hello, Some(peer), reader, control)
            }
            (step, _) => {
                self.handshake_failed(step, Status::Unreachable.because("it is not what we were calling"))
            }
        }
    }

    fn handshake_failed(&mut self, step: Step, error: Error) {
        match step {
            Step::Connecting { peer, route } => self.route_failed(peer, route, error),
            Step::Greeted { peer, route, offered } => {
                self.close_lanes(&offered);
                self.route_failed(peer, route, error);
            }
            Step::Calling { peer, .. } | Step::Requested { peer } | Step::Invited { peer, .. } => {
                self.fail_peer(peer, error);
            }
            Step::Stranger { .. } => self.note_stray(&error),
        }
    }

    fn note_stray(&mut self, error: &Error) {
        self.counters.strays += 1;
        rucx_ucs::debug!("dropped a connection that is not from a peer: {error}");
    }

    /// Ends all attempts to connect to a peer.
    pub(super) fn abandon_handshakes(&mut self, peer: PeerId) {
        self.wireup.dials.remove(&peer);
        let mut cursor = 0;
        while let Some(id) = self.wireup.handshakes.next_where(&mut cursor, |h| h.step.peer() == Some(peer)) {
            if let Some(Handshake { step: Step::Greeted { offered, .. }, .. }) = self.wireup.take(id) {
                self.close_lanes(&offered);
            }
        }
    }

    fn on_wireup_timer(&mut self) {
        let (now, mut cursor) = (Instant::now(), 0);
        self.wireup.due = None;
        self.wireup.timer.stop();
        self.wireup.reopen_doors();
        let is_late = |handshake: &Handshake| handshake.deadline.is_some_and(|deadline| deadline <= now);
        while let Some(id) = self.wireup.handshakes.next_where(&mut cursor, is_late) {
            // If this process was the one that stood still, the answer is waiting.
            self.shake(id);
            if let Some(late) =
                self.wireup.handshakes.get(id).is_some_and(is_late).then(|| self.wireup.take(id)).flatten()
            {
                self.handshake_failed(
                    late.step,
                    Status::EndpointTimeout.because("there was no answer in time"),
                );
            }
        }
        self.resume_dials(now);
        let deadlines = self.wireup.handshakes.iter().filter_map(|(_, handshake)| handshake.deadline);
        let next = deadlines.chain(self.wireup.dials.values().filter_map(|dial| dial.resume_at)).min();
        next.into_iter().for_each(|next| self.wireup.schedule(next));
    }
}

fn is_connected(control: &Control) -> Result<bool> {
    match control.socket().take_error() {
        Ok(None) => Ok(control.socket().peer_addr().is_ok()),
        Ok(Some(error)) | Err(error) => Err(Error::os("connect", error)),
    }
}
