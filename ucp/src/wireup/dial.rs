//! Trying a peer's routes in turn.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Role};
use socket2::SockAddr;

use super::frame::{self, Frame, Hello, LinkId, NamedOffer, RailOffer, Reader};
use super::handshakes::{Handshakes, Step};
use super::lone_rail::{self, Door};
use super::pairing::{History, Pairing};
use super::routes::{Route, Site, Via};
use super::shortage::{Outlook, Relief, Shortage};
use super::trial::Trial;
use super::{acceptor, descriptors, fallback, lanes, ports, sockets};
use crate::conn::{Cx, Lane, WayBack};
use crate::types::{ConnId, IfaceId};
use crate::wire::{Address, Places};

/// An address that has not answered by then is not given up, but the next is tried beside it: the more
/// are silent, the sooner, since a host may have hundreds.
const STAGGER: Duration = Duration::from_millis(100);
/// What has taken a connection and is silent may not be the peer, so after this long another address is tried.
const SECOND_OPINION: Duration = Duration::from_secs(1);
/// But a stopped peer takes connections at each of its addresses, and they stay in its backlog.
const MAX_UNANSWERED: usize = 2;
/// The pause before a route is tried again doubles from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LAST_PAUSE: Duration = Duration::from_millis(320);
/// The most failures kept for one peer, which may have hundreds of addresses.
const MAX_REASONS: usize = 12;
/// The pause between two looks at a proof doubles from the first to the last.
pub(super) const FIRST_LOOK: Duration = Duration::from_micros(20);
const LAST_LOOK: Duration = Duration::from_millis(50);

struct Dial {
    address: Address,
    /// The connection that a listener has accepted, and the socket on which it did.
    call: Option<(LinkId, Arc<Control>)>,
    routes: VecDeque<Route>,
    /// Made once a route for RDMA has reached the peer.
    pairing: Option<Pairing>,
    /// Whether the peer has been offered a rail since the pairing last started.
    has_offered: bool,
    /// How many are being tried, all for this interface.
    attempts: usize,
    iface: Option<IfaceId>,
    resume_at: Option<Instant>,
    pause: Duration,
    /// The sum of the pauses that trouble has cost. A clock would also count the time that either end stood still.
    waited: Duration,
    /// How many connections the worker had given up by the last pause.
    suspended: u64,
}

impl Dial {
    /// The worker's own port, at the IP address that has answered. A listener may be gone by the time that it is needed.
    fn way_back(&self, control: &Control) -> Option<WayBack> {
        let ((_, mut at), contents) = (control.addresses()?, self.address.contents());
        at.set_port(contents.port?);
        Some(WayBack { at, worker: contents.profile.worker, secret: contents.secret })
    }
}

/// Owns the handshakes too, since it starts and counts them.
pub(crate) struct Connector {
    pub site: Site,
    pub handshakes: Handshakes,
    pub shortage: Shortage,
    dials: HashMap<ConnId, Dial>,
    history: History,
    /// When each dial that is waiting goes on.
    resumptions: BTreeSet<(Instant, ConnId)>,
}

impl Connector {
    pub fn new(site: Site, handshakes: Handshakes) -> Connector {
        Connector {
            site,
            handshakes,
            shortage: Shortage::default(),
            dials: HashMap::new(),
            history: History::default(),
            resumptions: BTreeSet::new(),
        }
    }

    pub fn is_dialling(&self, peer: ConnId) -> bool {
        self.dials.contains_key(&peer) || self.handshakes.with(peer).next().is_some()
    }

    /// Has idle connections given up, if descriptors are short.
    pub fn make_room(&mut self, cx: &mut Cx) -> Outlook {
        self.shortage.make_room(cx, &self.handshakes)
    }

    /// Ends all attempts to connect to a peer.
    pub fn abandon(&mut self, cx: &mut Cx, peer: ConnId) {
        self.cancel_resumption(peer);
        self.dials.remove(&peer);
        let first = |handshakes: &Handshakes| handshakes.with(peer).next().map(|(id, _)| id);
        while let Some(handshake) = first(&self.handshakes).and_then(|id| self.handshakes.remove(id)) {
            cx.ifaces.close(handshake.step.offered());
        }
    }

    /// Goes on with the dials whose pauses are over, and sets the timer for the next.
    pub fn resume(&mut self, cx: &mut Cx, now: Instant) {
        while let Some(&(_, peer)) = self.resumptions.first().filter(|(at, _)| *at <= now) {
            self.resumptions.pop_first();
            self.try_next_route(cx, peer);
        }
        if let Some(&(at, _)) = self.resumptions.first() {
            self.handshakes.schedule(at);
        }
    }

    fn cancel_resumption(&mut self, peer: ConnId) {
        if let Some(at) = self.dials.get_mut(&peer).and_then(|dial| dial.resume_at.take()) {
            self.resumptions.remove(&(at, peer));
        }
    }

    fn resume_in(&mut self, peer: ConnId, delay: Duration) {
        self.cancel_resumption(peer);
        if let Some(dial) = self.dials.get_mut(&peer).filter(|dial| !dial.routes.is_empty()) {
            let at = *dial.resume_at.insert(Instant::now() + delay);
            self.resumptions.insert((at, peer));
            self.handshakes.schedule(at);
        }
    }

    /// Starts to connect to a peer by its address, unless that has been done.
    pub fn dial(&mut self, cx: &mut Cx, id: ConnId) {
        match cx.conns.get(id).and_then(|conn| Some((conn.is_self, conn.address.clone()?))) {
            Some((true, _)) => lanes::connect_to_self(cx, id).unwrap_or_else(|error| cx.fail(id, error)),
            Some((_, address)) if !self.dials.contains_key(&id) => self.start_dial(cx, id, address, None),
            _ => {}
        }
    }

    pub(crate) fn start_dial(
        &mut self,
        cx: &mut Cx,
        id: ConnId,
        address: Address,
        call: Option<(LinkId, Arc<Control>)>,
    ) {
        let (mut routes, rejected) = self.site.routes(cx, address.contents(), call.is_some());
        // The routes of one RDMA device stand for those of all, since the pairing chooses the devices.
        let device = routes.iter().map(|route| route.iface).find(|iface| lanes::is_device(cx, *iface));
        routes.retain(|route| Some(route.iface) == device || !lanes::is_device(cx, route.iface));
        if let Some(conn) = cx.conns.get_mut(id) {
            conn.rejected = rejected;
        }
        let (pause, waited) = (FIRST_PAUSE, Duration::ZERO);
        let dial = Dial {
            address,
            call,
            routes,
            pairing: None,
            has_offered: false,
            attempts: 0,
            iface: None,
            resume_at: None,
            pause,
            waited,
            suspended: cx.counters.connections_suspended,
        };
        self.dials.insert(id, dial);
        self.try_next_route(cx, id);
    }

    pub(crate) fn try_next_route(&mut self, cx: &mut Cx, id: ConnId) {
        self.cancel_resumption(id);
        if self.handshakes.greetings(id) >= MAX_UNANSWERED {
            return;
        }
        while let Some(dial) = self.dials.get_mut(&id) {
            // A slower transport is tried only once the quicker has failed.
            let may_start = |route: &&Route| dial.attempts == 0 || dial.iface == Some(route.iface);
            let Some(&route) = dial.routes.front().filter(may_start) else {
                if dial.attempts == 0 {
                    self.give_up(cx, id);
                }
                return;
            };
            dial.routes.pop_front();
            (dial.attempts, dial.iface) = (dial.attempts + 1, Some(route.iface));
            let stagger = STAGGER / dial.attempts as u32;
            match self.open_route(cx, id, route) {
                Ok(()) => {
                    if matches!(route.via, Via::Ip(_)) {
                        self.resume_in(id, stagger);
                    }
                    return;
                }
                Err(error) => {
                    if !self.note_failed_route(cx, id, route, error) {
                        return;
                    }
                }
            }
        }
    }

    fn open_route(&mut self, cx: &mut Cx, id: ConnId, route: Route) -> Result<()> {
        let is_deferred = route.via != Via::Call && self.make_room(cx).defers_dials();
        let dial = self.dials.get(&id).ok_or(Status::NotConnected)?;
        if is_deferred && dial.waited < cx.tuning().connect_timeout {
            return Err(Status::NoResource.because("idle connections have yet to free their descriptors"));
        }
        let open = |to: io::Result<SockAddr>| {
            let opened = to.and_then(|to| Ok((Control::new(sockets::socket(to.domain())?), to)));
            let (control, to) = opened.map_err(|error| Error::os("open a socket", error))?;
            sockets::start_connecting(control.socket(), &to).map(|()| Arc::new(control))
        };
        let control = match route.via {
            Via::Unix => open(acceptor::unix_address(dial.address.worker_id()))?,
            Via::Ip(to) => open(Ok(to.into()))?,
            Via::Call => dial.call.as_ref().ok_or(Status::NotConnected)?.1.clone(),
        };
        if route.via == Via::Call {
            let is_watch = |(watch, step): (_, &Step)| matches!(step, Step::Admitted { .. }).then_some(watch);
            let watch = self.handshakes.with(id).find_map(is_watch);
            watch.and_then(|watch| self.handshakes.remove(watch));
        }
        let deadline = Instant::now() + cx.tuning().connect_timeout;
        self.handshakes.begin(control, Step::Connecting { peer: id, route }, Some(deadline))
    }

    pub(crate) fn knock(&mut self, cx: &mut Cx, id: ConnId, route: Route, control: Arc<Control>) {
        let Some(Dial { address, .. }) = self.dials.get(&id) else { return };
        let knock = Frame::Knock { to: address.worker_id(), secret: address.contents().secret };
        match control.credentials() {
            Ok(peer) if peer.same_user => {
                self.handshakes.send_and_await(control, &knock, Step::Knocked { peer: id, route })
            }
            Ok(_) => self.route_failed(
                cx,
                id,
                route,
                Status::Unreachable.because("the peer belongs to another user"),
            ),
            Err(error) => self.route_failed(cx, id, route, error),
        }
    }

    pub(crate) fn say_hello(&mut self, cx: &mut Cx, id: ConnId, route: Route, control: Arc<Control>) {
        let sent = match lanes::is_device(cx, route.iface) {
            true => self.send_rails(cx, id, route, &control),
            false => self.send_offers(cx, id, route, &control).map(Some),
        };
        match sent {
            Ok(None) => self.on_rails_spent(cx, id, route, control),
            Ok(Some(step)) => {
                if matches!(route.via, Via::Ip(_)) {
                    self.resume_in(id, SECOND_OPINION);
                }
                self.handshakes.await_frame(control, Reader::default(), step)
            }
            Err(error) if error.status() == Status::Busy => self.await_queue_pair(cx, id, route, control),
            Err(error) => self.route_failed(cx, id, route, error),
        }
    }

    /// Says hello again after a pause, in which a device at either end may make room.
    pub(crate) fn await_queue_pair(&mut self, cx: &mut Cx, id: ConnId, route: Route, control: Arc<Control>) {
        let Some(dial) = self.dials.get_mut(&id).filter(|dial| dial.waited < cx.tuning().connect_timeout)
        else {
            let error =
                Status::NoMemory.because("no idle queue pair was given up within UCX_CONNECT_TIMEOUT");
            return self.route_failed(cx, id, route, error);
        };
        let pause = dial.pause;
        (dial.pause, dial.waited) = ((2 * pause).min(LAST_PAUSE), dial.waited + pause);
        // The peer's other addresses lead to the same devices.
        self.cancel_resumption(id);
        self.handshakes.await_time(control, Step::Resting { peer: id, route }, pause);
    }

    /// A `Hello` that offers nothing yet.
    fn hello(&self, cx: &Cx, id: ConnId) -> Result<Hello> {
        let Dial { address, call, .. } = self.dials.get(&id).ok_or(Status::NotConnected)?;
        Ok(Hello {
            to: address.worker_id(),
            secret: address.contents().secret,
            link: call.as_ref().map(|(link, _)| *link),
            from: self.site.address.contents().profile.clone(),
            offers: Vec::new(),
            rails: Vec::new(),
            rejected: cx.conns.get(id).map(|peer| peer.rejected.clone()).unwrap_or_default(),
            loans: Vec::new(),
        })
    }

    fn send_offers(&mut self, cx: &mut Cx, id: ConnId, route: Route, control: &Control) -> Result<Step> {
        if route.lends {
            self.handshakes.admit_loan()?;
        }
        let (offered, mut offers) =
            lanes::make_offers(cx, &self.site, id, route.iface, Role::Dialer, control)?;
        let has_rail = offered.iter().any(|lane| lanes::is_device(cx, lane.iface));
        let opened = has_rail.then(Door::open).and_then(|it| it.inspect_err(lone_rail::note_failure).ok());
        let (door, offer) = opened.unzip();
        offers.extend(offer);
        let (offers, ours) = frame::pack(offers);
        let (lent, passed) = if route.lends { (ours, Vec::new()) } else { (Vec::new(), ours) };
        let sent = descriptors::lend(&lent).and_then(|loans| {
            Frame::Hello(Hello { offers, loans, ..self.hello(cx, id)? }).send(control, &passed)
        });
        sent.inspect_err(|_| cx.ifaces.close(offered.iter().copied()))?;
        Ok(Step::Greeted { peer: id, route, offered, lent, door })
    }

    /// Offers the next pairs of devices. `None` if there are no more.
    fn send_rails(
        &mut self,
        cx: &mut Cx,
        id: ConnId,
        route: Route,
        control: &Control,
    ) -> Result<Option<Step>> {
        let (hello, mut trial) = (self.hello(cx, id)?, Trial::new(id));
        let rails =
            self.open_rails(cx, &mut trial, control).inspect_err(|_| cx.ifaces.close(trial.lanes()))?;
        if rails.is_empty() {
            return Ok(None);
        }
        Frame::Hello(Hello { rails, ..hello })
            .send(control, &[])
            .inspect_err(|_| cx.ifaces.close(trial.lanes()))?;
        self.dials.entry(id).and_modify(|dial| dial.has_offered = true);
        Ok(Some(Step::Offered { trial, route }))
    }

    fn open_rails(&mut self, cx: &mut Cx, trial: &mut Trial, control: &Control) -> Result<Vec<RailOffer>> {
        let Dial { address, call, pairing, .. } =
            self.dials.get_mut(&trial.peer).ok_or(Status::NotConnected)?;
        let pairing = pairing.get_or_insert_with(|| {
            let mut ours = ports::for_connection(cx, &self.site.address.contents().ports, trial.peer);
            if let Some((local, _)) = call.as_ref().and_then(|(_, control)| control.addresses()) {
                ours = ports::called_at(&cx.memory, ours, local.ip());
            }
            Pairing::new(ours, address.contents().ports.clone(), address.contents().profile.place)
        });
        trial.is_tentative = !pairing.is_reordered;
        let mut offers = Vec::new();
        while offers.is_empty()
            && let pairs @ [_, ..] = &pairing.next(&self.history)[..]
        {
            for pair in pairs {
                match trial.offer(cx, pair, control) {
                    Ok(offer) => offers.push(offer),
                    // A connection never gets a rail that it began without.
                    Err(error) if error.status() == Status::Busy => return Err(error),
                    // No other device would fare better.
                    Err(error)
                        if offers.is_empty()
                            && matches!(error.status(), Status::ExceedsLimit | Status::NoResource) =>
                    {
                        return Err(error);
                    }
                    Err(error) => {
                        self.history.note(pair, pairing.towards, false);
                        pairing.failures.push((pair.clone(), error));
                    }
                }
            }
        }
        Ok(offers)
    }

    /// Pairs the devices anew, by the order that the acceptor has given.
    pub(crate) fn on_reordered(
        &mut self,
        cx: &mut Cx,
        (trial, route): (Trial, Route),
        places: Places,
        control: Arc<Control>,
    ) {
        let id = trial.peer;
        trial.withdraw(cx);
        if let Some(pairing) = self.dials.get_mut(&id).and_then(|dial| dial.pairing.as_mut()) {
            pairing.reorder(places);
        }
        self.say_hello(cx, id, route, control);
    }

    /// Looks at the proofs, and tells the acceptor once all have ended.
    pub(crate) fn prove(
        &mut self,
        cx: &mut Cx,
        mut trial: Trial,
        route: Route,
        pause: Duration,
        control: Arc<Control>,
    ) {
        let id = trial.peer;
        // It is the peer that has answered, so its other addresses have nothing to add.
        self.cancel_resumption(id);
        let Some(passed) = trial.prove(cx) else {
            let step = Step::Proving { trial, route, pause: (2 * pause).min(LAST_LOOK) };
            return self.handshakes.await_time(control, step, pause);
        };
        if let Some(pairing) = self.dials.get_mut(&id).and_then(|dial| dial.pairing.as_mut()) {
            for (pair, outcome) in trial.outcomes() {
                self.history.note(pair, pairing.towards, outcome == Some(Ok(())));
                pairing.failures.extend(outcome.and_then(Result::err).map(|error| (pair.clone(), error)));
            }
        }
        let (has_rail, verdict) = (passed.contains(&true), Frame::Proven { passed });
        if has_rail {
            return self.handshakes.send_and_await(control, &verdict, Step::Proved { trial, route });
        }
        match verdict.send(&control, &[]) {
            Ok(()) => self.say_hello(cx, id, route, control),
            Err(error) => self.route_failed(cx, id, route, error),
        }
    }

    pub(crate) fn on_confirmed(&mut self, cx: &mut Cx, trial: Trial, control: &Arc<Control>) {
        let id = trial.peer;
        if let Err(error) = trial.hand_over(cx, control) {
            cx.ifaces.close(trial.lanes());
            return cx.fail(id, error);
        }
        trial.establish(cx, self.site.distance_of(cx, id));
        if let Some(rails) = cx.link_mut(id).and_then(|link| link.rails.as_mut()) {
            rails.way_back = self.dials.get(&id).and_then(|dial| dial.way_back(control));
        }
        if let Some(pairing) = self.dials.get(&id).and_then(|dial| dial.pairing.as_ref()) {
            fallback::check_rails(cx, id, pairing);
        }
    }

    /// Goes on to the next transport. If there is none, it waits a while for a link to come back.
    fn on_rails_spent(&mut self, cx: &mut Cx, id: ConnId, route: Route, control: Arc<Control>) {
        let Some(Dial { pairing: Some(pairing), has_offered, routes, attempts, .. }) =
            self.dials.get_mut(&id)
        else {
            return;
        };
        routes.retain(|other| other.iface != route.iface);
        // The peer's other addresses lead to the same devices, and one that is silent would hold up the next transport.
        let is_silent = |(other, step): (_, &Step)| {
            matches!(step, Step::Connecting { .. } | Step::Offered { .. }).then_some(other)
        };
        let silent = |handshakes: &Handshakes| handshakes.with(id).find_map(is_silent);
        while let Some(handshake) = silent(&self.handshakes).and_then(|other| self.handshakes.remove(other)) {
            cx.ifaces.close(handshake.step.offered());
            *attempts -= 1;
        }
        // Waiting cures nothing if we could not even make an offer.
        if routes.is_empty() && std::mem::take(has_offered) && pairing.start_over(cx.tuning().connect_timeout)
        {
            return self.handshakes.await_time(control, Step::Resting { peer: id, route }, LAST_PAUSE);
        }
        *attempts -= 1;
        let mut causes = pairing.describe_failures();
        causes.extend(pairing.describe_mismatches());
        causes.extend_from_slice(cx.memory.domain(route.iface).unused_devices());
        let reason = format!("no device reaches the peer ({}); see UCX_NET_DEVICES", causes.join("; "));
        lanes::reject(cx, id, route.iface, reason);
        self.try_next_route(cx, id);
    }

    pub(crate) fn on_welcome(
        &mut self,
        cx: &mut Cx,
        id: ConnId,
        (ours, door): (&[Lane], Option<Door>),
        mut theirs: Vec<NamedOffer>,
        control: &Arc<Control>,
    ) {
        let door = lone_rail::find_offer(&mut theirs).and(door);
        // The peer may have sent messages already, so no other route can take this one's place.
        match lanes::join(cx, id, ours, theirs, Some(control)) {
            Ok(mut joined) => {
                if let Some((rail, door)) = lanes::lone_rail_of(&joined).zip(door)
                    && let Err(error) = door.let_in(cx, rail)
                {
                    joined.retain(|it| it.lane != rail);
                    cx.ifaces.close([rail]);
                    lanes::reject(cx, id, rail.iface, error.to_string());
                }
                lanes::establish(cx, id, joined, self.site.distance_of(cx, id));
                fallback::check_transport(&self.site, cx, id);
            }
            Err(error) => cx.fail(id, error),
        }
    }

    pub(crate) fn route_failed(&mut self, cx: &mut Cx, id: ConnId, route: Route, error: Error) {
        if self.note_failed_route(cx, id, route, error) {
            self.try_next_route(cx, id);
        }
    }

    /// False if the route will be tried again shortly.
    fn note_failed_route(&mut self, cx: &mut Cx, id: ConnId, route: Route, error: Error) -> bool {
        let may_pass = error.status() == Status::ExceedsLimit && self.make_room(cx).relief != Relief::Never;
        let Some(dial) = self.dials.get_mut(&id) else { return false };
        dial.attempts -= 1;
        // It may be one of thousands that take their turns at the descriptors.
        let suspended = cx.counters.connections_suspended;
        if std::mem::replace(&mut dial.suspended, suspended) != suspended {
            dial.waited = Duration::ZERO;
        }
        // A peer whose own dial has crossed ours turns us away for as long as it is trying its rails.
        let is_on_trial = self.handshakes.with(id).any(|(_, step)| matches!(step, Step::Answered { .. }));
        let (is_patient, is_unix) = (dial.waited < cx.tuning().connect_timeout, route.via == Via::Unix);
        // A full backlog and a congestion last for as long as some process is stopped, so neither fails a peer.
        let retry = match error.status() {
            _ if route.via == Via::Call => None,
            Status::Busy if is_unix => Some(route),
            Status::NoProgress if is_patient || dial.routes.is_empty() => {
                Some(Route { lends: !route.lends, ..route })
            }
            Status::NoResource if is_patient => Some(route),
            Status::ExceedsLimit if is_patient && may_pass => Some(route),
            // A live peer hangs up if we were too slow for it, or if it had no room for our descriptors.
            Status::ConnectionReset if is_patient && (is_unix || !route.was_retried) => {
                Some(Route { was_retried: true, ..route })
            }
            _ => None,
        };
        if let Some(route) = retry {
            let pause = dial.pause;
            dial.routes.push_front(route);
            dial.pause = (2 * pause).min(LAST_PAUSE);
            if error.status() != Status::Busy && !is_on_trial {
                dial.waited += pause;
            }
            self.resume_in(id, pause);
            return false;
        }
        if error.status() == Status::ExceedsLimit {
            // Falling back would hide a limit that is about to stop everything else too.
            cx.fail(id, error);
            return false;
        }
        if cx.conns.get(id).is_some_and(|peer| peer.rejected.len() < MAX_REASONS) {
            let reason = match route.via {
                Via::Ip(to) => format!("{to}: {error}"),
                _ => error.to_string(),
            };
            lanes::reject(cx, id, route.iface, reason);
        }
        true
    }

    fn give_up(&mut self, cx: &mut Cx, id: ConnId) {
        let reasons = cx.conns.get(id).map(|peer| lanes::describe(&peer.rejected)).unwrap_or_default();
        let remedy = "if it is running, check UCX_TLS and UCX_NET_DEVICES on both sides";
        cx.fail(id, Status::Unreachable.because(format!("{reasons}; {remedy}")));
    }
}
