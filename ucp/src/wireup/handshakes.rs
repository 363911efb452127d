//! The sockets that are not yet connections, indexed so that none is found by looking through the others.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::fork::Fd;
use rucx_ucs::timer::Timer;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Interest, Registrar, Token};

use super::descriptors::{MAX_DESCRIPTORS, count_free};
use super::frame::{Frame, LinkId, NamedOffer, PackedOffer, Reader};
use super::lone_rail::Door;
use super::routes::Route;
use super::trial::Trial;
use crate::collections::{Slab, ids};
use crate::conn::Lane;
use crate::types::{ConnId, ListenerId, WorkerId};

ids! {
    pub(crate) struct HandshakeId;
}

/// A `Welcome` that is ready but for joining the lanes.
pub(crate) struct Answer {
    pub peer: ConnId,
    pub ours: Vec<Lane>,
    pub dialer: WorkerId,
    pub theirs: Vec<NamedOffer>,
    pub offers: Vec<PackedOffer>,
    pub descriptors: Vec<Arc<Fd>>,
}

/// What a handshake is waiting for.
pub(crate) enum Step {
    /// To be connected, and then say `Knock` or `Hello`.
    Connecting { peer: ConnId, route: Route },
    /// The answer to `Knock`.
    Knocked { peer: ConnId, route: Route },
    /// The answer to `Hello`. What it has lent stays open until then.
    Greeted { peer: ConnId, route: Route, offered: Vec<Lane>, lent: Vec<Arc<Fd>>, door: Option<Door> },
    /// The answer to a `Hello` that offers rails.
    Offered { trial: Trial, route: Route },
    /// Its deadline, at which to ask after the rails again. The pause until then grows.
    Proving { trial: Trial, route: Route, pause: Duration },
    /// The answer to `Proven`.
    Proved { trial: Trial, route: Route },
    /// Its deadline, at which to say `Hello` again.
    Resting { peer: ConnId, route: Route },
    /// To be connected to a listener, and then say `Request`.
    Calling { peer: ConnId, client_id: Option<u64> },
    /// The listener's verdict.
    Requested { peer: ConnId },
    /// Nothing, unless the server takes its verdict back while we dial it on another socket.
    Admitted { peer: ConnId },
    /// The first words of whoever has been accepted.
    Unidentified { socket: ListenerId },
    /// The `Hello` or `Renew` of a dialer that has knocked.
    Expected,
    /// The `Hello` of a client that we have accepted, here or on another socket.
    Invited { peer: ConnId, link: LinkId },
    /// The dialer's word that it has opened what we have lent.
    Lending(Box<Answer>),
    /// The dialer's word on the rails that we have answered. A listener's client has a `link`.
    Answered { trial: Trial, dialer: WorkerId, link: Option<LinkId> },
    /// To be connected to a peer whose socket has timed out, and then say `Knock`.
    Redialling { peer: ConnId },
    /// The answer to that.
    Renewing { peer: ConnId },
}

impl Step {
    fn peer(&self) -> Option<ConnId> {
        match *self {
            Step::Connecting { peer, .. }
            | Step::Knocked { peer, .. }
            | Step::Greeted { peer, .. }
            | Step::Resting { peer, .. }
            | Step::Calling { peer, .. }
            | Step::Requested { peer }
            | Step::Admitted { peer }
            | Step::Redialling { peer }
            | Step::Renewing { peer }
            | Step::Invited { peer, .. } => Some(peer),
            Step::Lending(ref answer) => Some(answer.peer),
            Step::Offered { ref trial, .. }
            | Step::Proving { ref trial, .. }
            | Step::Proved { ref trial, .. }
            | Step::Answered { ref trial, .. } => Some(trial.peer),
            Step::Unidentified { .. } | Step::Expected => None,
        }
    }

    /// Our halves of the lanes that it has opened.
    pub fn offered(&self) -> Vec<Lane> {
        match self {
            Step::Greeted { offered, .. } => offered.clone(),
            Step::Lending(answer) => answer.ours.clone(),
            Step::Offered { trial, .. }
            | Step::Proving { trial, .. }
            | Step::Proved { trial, .. }
            | Step::Answered { trial, .. } => trial.lanes().collect(),
            _ => Vec::new(),
        }
    }

    /// Whether it is ours, and has come as far as `Hello`.
    pub fn has_greeted(&self) -> bool {
        matches!(
            self,
            Step::Greeted { .. } | Step::Offered { .. } | Step::Proving { .. } | Step::Proved { .. }
        )
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self, Step::Connecting { .. } | Step::Calling { .. } | Step::Redialling { .. })
    }

    fn is_renewal(&self) -> bool {
        matches!(self, Step::Redialling { .. } | Step::Renewing { .. })
    }
}

pub(crate) struct Handshake {
    pub control: Arc<Control>,
    pub reader: Reader,
    pub step: Step,
    /// Since when it has kept descriptors open, which it has lent or borrowed, until it is answered.
    loans_since: Option<Instant>,
    /// There is none while we wait on a peer that has been reached: a stopped one is not dead.
    pub deadline: Option<Instant>,
}

pub(crate) struct Handshakes {
    all: Slab<HandshakeId, Handshake>,
    by_peer: BTreeSet<(ConnId, HandshakeId)>,
    by_deadline: BTreeSet<(Instant, HandshakeId)>,
    /// The oldest first.
    unidentified: BTreeSet<(Option<Instant>, HandshakeId)>,
    invitations: BTreeMap<LinkId, ConnId>,
    by_loans: BTreeSet<(Instant, HandshakeId)>,
    renewals: usize,
    events: Registrar,
    /// Those to look at without waiting for their sockets, and those that have failed.
    pub begun: VecDeque<HandshakeId>,
    pub failed: VecDeque<(Step, Error)>,
    timer: Timer,
    due: Option<Instant>,
    /// How many connections were dropped because they were not from a peer.
    pub strays: u64,
}

impl Handshakes {
    pub fn new(events: Registrar, timer: Timer) -> Handshakes {
        Handshakes {
            all: Slab::default(),
            by_peer: BTreeSet::new(),
            by_deadline: BTreeSet::new(),
            unidentified: BTreeSet::new(),
            invitations: BTreeMap::new(),
            by_loans: BTreeSet::new(),
            renewals: 0,
            events,
            timer,
            begun: VecDeque::new(),
            failed: VecDeque::new(),
            due: None,
            strays: 0,
        }
    }

    /// Whether any is worth a system call in each round of progress. Renewals go on for as long as an outage does.
    pub fn is_any_urgent(&self) -> bool {
        self.all.len() > self.renewals
    }

    /// Has each looked at without waiting for its socket.
    #[cfg(feature = "fuzz")]
    pub fn look_at_all(&mut self) {
        self.begun.extend(self.all.iter().map(|(id, _)| id));
    }

    /// Refuses another loan for now if those that are open would then leave no descriptors for their answers.
    pub fn admit_loan(&self) -> Result<()> {
        /// A peer that has not answered by then may be stopped, and is no reason for others to wait.
        const ANSWERED_WITHIN: Duration = Duration::from_secs(1);
        let is_one_due_back =
            self.by_loans.last().is_some_and(|(since, _)| since.elapsed() < ANSWERED_WITHIN);
        if is_one_due_back && count_free(MAX_DESCRIPTORS) < MAX_DESCRIPTORS {
            return Err(Status::NoResource.because("the last descriptors are on loan in other handshakes"));
        }
        Ok(())
    }

    /// Has the timer fire by then.
    pub fn schedule(&mut self, at: Instant) {
        if self.due.is_none_or(|due| at < due) {
            self.due = Some(at);
            self.timer.start(at.saturating_duration_since(Instant::now()));
        }
    }

    pub fn stop_timer(&mut self) {
        self.due = None;
        self.timer.stop();
    }

    pub fn begin(&mut self, control: Arc<Control>, step: Step, deadline: Option<Instant>) -> Result<()> {
        if let Some(deadline) = deadline {
            self.schedule(deadline);
        }
        let id = self
            .insert(Handshake { control, reader: Reader::default(), step, loans_since: None, deadline })
            .map_err(|failed| failed.1)?;
        self.begun.push_back(id);
        Ok(())
    }

    /// Waits, for as long as it takes, on a peer that has been reached.
    pub fn await_frame(&mut self, control: Arc<Control>, reader: Reader, step: Step) {
        let has_loans =
            matches!(&step, Step::Greeted { lent, .. } if !lent.is_empty() || reader.has_descriptors());
        let loans_since = has_loans.then(Instant::now);
        if let Err(failed) = self.insert(Handshake { control, reader, step, loans_since, deadline: None }) {
            self.failed.push_back(*failed);
        }
    }

    /// Waits for a step's `pause`, unless the peer speaks or hangs up first.
    pub fn await_time(&mut self, control: Arc<Control>, step: Step, pause: Duration) {
        let at = Instant::now() + pause;
        self.schedule(at);
        let handshake =
            Handshake { control, reader: Reader::default(), step, loans_since: None, deadline: Some(at) };
        if let Err(failed) = self.insert(handshake) {
            self.failed.push_back(*failed);
        }
    }

    pub fn send_and_await(&mut self, control: Arc<Control>, frame: &Frame, step: Step) {
        match frame.send(&control, &[]) {
            Ok(()) => self.await_frame(control, Reader::default(), step),
            Err(error) => self.failed.push_back((step, error)),
        }
    }

    pub fn note_stray(&mut self, error: &Error) {
        self.strays += 1;
        rucx_ucs::debug!("dropped a connection that is not from a peer: {error}");
    }

    /// How many of our `Hello`s to the peer may yet make a connection.
    pub fn greetings(&self, peer: ConnId) -> usize {
        self.with(peer).filter(|(_, step)| step.has_greeted()).count()
    }

    /// Starts to watch a handshake's socket. If it cannot, it gives the step back.
    fn insert(&mut self, handshake: Handshake) -> Result<HandshakeId, Box<(Step, Error)>> {
        let interest = if handshake.step.is_connecting() { Interest::ReadWrite } else { Interest::Read };
        let watched = self.all.reserve().and_then(|()| {
            self.events.add(&*handshake.control, Token(self.all.next_slot().into()), interest)
        });
        if let Err(error) = watched {
            return Err(Box::new((handshake.step, error)));
        }
        let id = self.all.next_id();
        self.by_peer.extend(handshake.step.peer().map(|peer| (peer, id)));
        self.by_deadline.extend(handshake.deadline.map(|deadline| (deadline, id)));
        match handshake.step {
            Step::Unidentified { .. } => _ = self.unidentified.insert((handshake.deadline, id)),
            Step::Invited { peer, link } => _ = self.invitations.insert(link, peer),
            _ => {}
        }
        self.by_loans.extend(handshake.loans_since.map(|since| (since, id)));
        self.renewals += usize::from(handshake.step.is_renewal());
        Ok(self.all.insert(handshake))
    }

    pub fn remove(&mut self, id: HandshakeId) -> Option<Handshake> {
        let handshake = self.all.remove(id)?;
        self.events.remove(&*handshake.control);
        self.renewals -= usize::from(handshake.step.is_renewal());
        if let Some(since) = handshake.loans_since {
            self.by_loans.remove(&(since, id));
        }
        if let Some(peer) = handshake.step.peer() {
            self.by_peer.remove(&(peer, id));
        }
        if let Some(deadline) = handshake.deadline {
            self.by_deadline.remove(&(deadline, id));
        }
        self.unidentified.remove(&(handshake.deadline, id));
        if let Step::Invited { link, .. } = handshake.step {
            self.invitations.remove(&link);
        }
        Some(handshake)
    }

    pub fn get(&self, id: HandshakeId) -> Option<&Handshake> {
        self.all.get(id)
    }

    pub fn named_by(&self, token: Token) -> Option<HandshakeId> {
        self.all.at(token.0 as u32).map(|(id, _)| id)
    }

    /// The socket of a handshake, and what has been read from it.
    pub fn input(&mut self, id: HandshakeId) -> Option<(&Control, &mut Reader)> {
        self.all.get_mut(id).map(|handshake| (&*handshake.control, &mut handshake.reader))
    }

    pub fn with(&self, peer: ConnId) -> impl Iterator<Item = (HandshakeId, &Step)> {
        let range = self.by_peer.range((peer, HandshakeId(0))..=(peer, HandshakeId(u64::MAX)));
        range.filter_map(|&(_, id)| Some((id, &self.get(id)?.step)))
    }

    /// The connections that they are for.
    pub fn peers(&self) -> impl Iterator<Item = ConnId> {
        self.by_peer.iter().map(|&(peer, _)| peer)
    }

    /// The oldest first.
    pub fn unidentified(&self) -> impl ExactSizeIterator<Item = HandshakeId> {
        self.unidentified.iter().map(|&(_, id)| id)
    }

    pub fn invitations(&self) -> &BTreeMap<LinkId, ConnId> {
        &self.invitations
    }

    pub fn first_deadline(&self) -> Option<(Instant, HandshakeId)> {
        self.by_deadline.first().copied()
    }

    /// Drops those that have been accepted and are no peer's yet.
    pub fn remove_peerless(&mut self) {
        let mut cursor = 0;
        while let Some(id) = self.all.next_where(&mut cursor, |handshake| handshake.step.peer().is_none()) {
            self.remove(id);
        }
    }
}
