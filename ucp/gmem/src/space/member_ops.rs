//! A job's dealings with one member.
//!
//! Bytes that have left cannot be called back, and a stopped owner stores them when it runs again. So puts are held
//! until the owner has answered a probe. They may time out until then, and never afterwards.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucp::raw::{Data, EndpointId, Span};
use rucx_ucs::{Result, Status};

use super::member::Member;
use super::peer::Peer;
use super::pool_worker::BatchId;
use crate::Memory;

/// A copy goes in pieces, so that one which is merely long is seen to make headway.
const PIECE: usize = 16 << 20;
/// How long the start of a put waits for its probe. After that the put leaves with the job's next call.
const BRIEFLY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    Put,
    Get,
}

/// A place in the member's memory.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub memory: Memory,
    pub offset: usize,
}

/// Operations on one endpoint that are waited for together.
#[derive(Clone, Copy)]
struct Route {
    endpoint: EndpointId,
    batch_id: BatchId,
}

/// A get of one byte from where a put goes. It takes the same way, and so comes after every earlier put.
struct Probe {
    route: Route,
    started: Result<Instant>,
    _byte: Box<[u8]>,
}

/// It keeps the member's memory mapped, and uses at most one endpoint. It must be ended with [`MemberOps::wait`].
pub(super) struct MemberOps {
    pub member: Arc<Member>,
    /// A flush of a later endpoint would say nothing of the puts on this one.
    route: Option<Route>,
    probe: Option<Probe>,
    /// The puts that wait for the probe.
    held: Vec<(Position, Span)>,
    /// Where one of the puts that have left goes.
    put_at: Option<Position>,
    outcome: Result<()>,
}

impl MemberOps {
    pub fn new(member: Arc<Member>, endpoint: Option<EndpointId>) -> MemberOps {
        let route = member.peer().zip(endpoint).map(|(peer, endpoint)| Route::open(peer, endpoint));
        MemberOps { member, route, probe: None, held: Vec::new(), put_at: None, outcome: Ok(()) }
    }

    pub fn endpoint(&self) -> Option<EndpointId> {
        self.route.map(|route| route.endpoint)
    }

    /// # Safety
    /// `local` must stay valid until [`MemberOps::wait`] has returned.
    pub unsafe fn send(&mut self, way: Operation, at: Position, local: Span) -> Result<()> {
        let (peer, route) = self.member.peer().zip(self.route).ok_or(Status::InvalidParam)?;
        let needs_probe = self.put_at.is_none() && !peer.is_served_by_device(at.memory);
        if way == Operation::Put && (needs_probe || self.probe.is_some()) {
            self.held.try_reserve(1)?;
            self.held.push((at, local));
            self.probe.get_or_insert_with(|| Probe::start(peer, route.endpoint, at));
            return Ok(());
        }
        if way == Operation::Put {
            self.put_at = Some(at);
        }
        // SAFETY: the caller's promise.
        unsafe { route.issue(peer, way, at, local) }
    }

    /// Lets the held puts go if the owner answers soon.
    pub fn advance(&mut self) {
        let Some((peer, probe)) = self.member.peer().zip(self.probe.as_ref()) else { return };
        let is_answered = || peer.worker.pending(probe.route.batch_id) == 0;
        peer.worker.progress();
        peer.worker.drive(|| is_answered() || !probe.started.as_ref().is_ok_and(|at| at.elapsed() < BRIEFLY));
        if is_answered() {
            self.release();
        }
    }

    /// Waits for the probe, and lets the held puts go unless it has failed.
    fn release(&mut self) {
        let (Some(peer), Some(probe)) = (self.member.peer(), self.probe.take()) else { return };
        let (held, answered) =
            (std::mem::take(&mut self.held), probe.wait(&self.member, peer, Patience::Limited));
        let sent = answered.inspect(|()| peer.note_lanes()).and_then(|()| {
            held.into_iter().try_for_each(|(at, local)| {
                self.put_at = Some(at);
                // SAFETY: the promise made to `send`.
                self.route.map_or(Ok(()), |route| unsafe { route.issue(peer, Operation::Put, at, local) })
            })
        });
        self.outcome = self.outcome.clone().and(sent);
    }

    /// Asks for word that the puts have taken effect.
    pub fn flush(&mut self) {
        self.release();
        if let (Some(peer), Some(route), Some(_)) = (self.member.peer(), self.route, self.put_at) {
            let asked = peer
                .worker
                .issue(route.batch_id, |entered, user_data| entered.flush(Some(route.endpoint), user_data));
            self.outcome = self.outcome.clone().and(asked);
        }
    }

    /// Follows [`MemberOps::flush`].
    pub fn wait(&self) -> Result<()> {
        let Some((peer, route)) = self.member.peer().zip(self.route) else { return Ok(()) };
        let patience = if self.put_at.is_some() { Patience::Endless } else { Patience::Limited };
        let outcome = self.outcome.clone().and(route.wait(&self.member, peer, patience));
        // Another copy's timeout has closed the endpoint, but what had left by it is still on its way.
        let mut settled = outcome.clone();
        while let Some(at) = self.put_at.filter(|_| self.member.is_present())
            && settled.is_err_and(|error| matches!(error.status(), Status::Canceled | Status::NotConnected))
            && let Ok(endpoint) = peer.endpoint()
        {
            settled = Probe::start(peer, endpoint, at).wait(&self.member, peer, Patience::Endless);
            if peer.has_failed() {
                break;
            }
        }
        outcome
    }
}

/// How long to wait for a member that makes no headway.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Patience {
    /// The group's timeout.
    Limited,
    /// Until it answers or has gone, or the connection fails.
    Endless,
}

impl Probe {
    fn start(peer: &Peer, endpoint: EndpointId, at: Position) -> Probe {
        let (route, mut byte) = (Route::open(peer, endpoint), Box::<[u8]>::from([0]));
        // SAFETY: the byte does not move, and every probe is waited for.
        let started = unsafe { route.issue(peer, Operation::Get, at, Span::of_mut(&mut byte)) };
        Probe { route, started: started.map(|()| Instant::now()), _byte: byte }
    }

    fn wait(self, member: &Member, peer: &Peer, patience: Patience) -> Result<()> {
        self.started.and(self.route.wait(member, peer, patience))
    }
}

impl Route {
    fn open(peer: &Peer, endpoint: EndpointId) -> Route {
        Route { endpoint, batch_id: peer.worker.open() }
    }

    /// # Safety
    /// `local` must stay valid until [`Route::wait`] has returned.
    unsafe fn issue(self, peer: &Peer, way: Operation, at: Position, local: Span) -> Result<()> {
        let key = peer.keys[at.memory as usize].as_ref().ok_or(Status::InvalidParam)?;
        (0..local.len()).step_by(PIECE).try_for_each(|done| {
            let (data, at) =
                (Data::Bytes(local.skip(done).take(PIECE)), key.address().offset(at.offset + done));
            // SAFETY: the caller's promise.
            peer.worker.issue(self.batch_id, |entered, user_data| unsafe {
                match way {
                    Operation::Put => entered.put(self.endpoint, data, at, key, || Ok(user_data)),
                    Operation::Get => entered.get(self.endpoint, data, at, key, user_data),
                }
            })
        })
    }

    fn wait(self, member: &Member, peer: &Peer, patience: Patience) -> Result<()> {
        let (worker, mut outcome, mut has_warned) = (&peer.worker, Ok(()), false);
        while let pending @ 1.. = worker.pending(self.batch_id) {
            // It may have left just before an operation began, too early for its departure to cancel that.
            let is_hopeless = || !member.is_present();
            if !worker.drive(|| worker.pending(self.batch_id) < pending || is_hopeless()) {
                let late = Status::TimedOut.because(format!("nothing has moved for {:?}", worker.patience));
                if patience == Patience::Limited {
                    outcome = Err(late);
                } else if !std::mem::replace(&mut has_warned, true) {
                    rucx_ucs::warn!("a put waits until rank {} runs again or dies: {late}", member.rank.0);
                }
            }
            if outcome.is_err() || is_hopeless() {
                peer.close(self.endpoint);
                worker.drive(|| worker.pending(self.batch_id) == 0);
            }
        }
        outcome.and(worker.close(self.batch_id))
    }
}
