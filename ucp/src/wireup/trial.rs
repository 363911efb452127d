//! The rails of one handshake, from their offers until both ends trust them.
//!
//! Setting up a queue pair sends no packet, so it says nothing of whether the peer can be reached. The dialer therefore
//! proves each rail before any message depends on it, and tells the acceptor which have passed.

use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Offer, PeerToken, RailIndex, Role};

use super::frame::{RailAnswer, RailOffer, printable};
use super::lanes::{self, Joined};
use super::pairing::Pair;
use super::ports;
use super::routes::Distance;
use crate::conn::{Cx, Lane};
use crate::types::ConnId;
use crate::wire::MAX_RAILS;

enum State {
    Offered(Lane),
    Connected(Joined),
    Proven(Joined),
    /// Its lane has been closed.
    Failed(Error),
}

impl State {
    fn lane(&self) -> Option<Lane> {
        match self {
            State::Offered(lane) => Some(*lane),
            State::Connected(joined) | State::Proven(joined) => Some(joined.lane),
            State::Failed(_) => None,
        }
    }

    fn fail(&mut self, cx: &mut Cx, error: Error) {
        if let Some(lane) = self.lane() {
            cx.ifaces.close([lane]);
            if let Some(device) = cx.ifaces.rma(lane.iface) {
                device.release_if_unused();
            }
        }
        *self = State::Failed(error);
    }

    /// Takes a rail that has been offered one step further. If that fails, so does the rail.
    fn connect(&mut self, cx: &mut Cx, theirs: Result<Vec<u8>>) {
        let &mut State::Offered(lane) = self else { return };
        match theirs.and_then(|bytes| lanes::connect(cx, lane, Offer { bytes, fds: Vec::new() }, None)) {
            Ok(joined) => *self = State::Connected(joined),
            Err(error) => self.fail(cx, error),
        }
    }
}

/// Its rails are in the order of the offers, at both ends.
pub(crate) struct Trial {
    pub peer: ConnId,
    /// See [`RailOffer::is_tentative`].
    pub is_tentative: bool,
    rails: Vec<(Pair, State)>,
}

impl Trial {
    pub fn new(peer: ConnId) -> Trial {
        Trial { peer, is_tentative: false, rails: Vec::new() }
    }

    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.rails.iter().filter_map(|(_, state)| state.lane())
    }

    fn open(&self, cx: &mut Cx, pair: &Pair, role: Role, control: &Control) -> Result<(Lane, Vec<u8>)> {
        let iface =
            ports::find(&cx.memory, &pair.ours).filter(|iface| self.lanes().all(|it| it.iface != *iface));
        let iface = iface.ok_or_else(|| Status::NoDevice.because("there is no such device to spare"))?;
        let is_called = self.rails.is_empty() && cx.conns.get(self.peer).is_some_and(|conn| conn.is_private);
        let (ep, offer) =
            cx.ifaces.get_mut(iface).offer(role, PeerToken(self.peer.0), is_called.then_some(control))?;
        Ok((Lane { iface, ep }, offer.bytes))
    }

    /// Adds the dialer's half of a rail.
    pub fn offer(&mut self, cx: &mut Cx, pair: &Pair, control: &Control) -> Result<RailOffer> {
        let (lane, bytes) = self.open(cx, pair, Role::Dialer, control)?;
        self.rails.push((pair.clone(), State::Offered(lane)));
        Ok(RailOffer {
            from: pair.ours.clone(),
            to: pair.theirs.clone(),
            bytes,
            is_tentative: self.is_tentative,
        })
    }

    /// Makes and connects the acceptor's halves.
    pub fn answer(&mut self, cx: &mut Cx, offers: Vec<RailOffer>, control: &Control) -> Vec<RailAnswer> {
        let answer = |RailOffer { from, to, bytes, .. }| {
            let pair = Pair { ours: to, theirs: from };
            let (mut state, ours) = match self.open(cx, &pair, Role::Acceptor, control) {
                Ok((lane, ours)) => (State::Offered(lane), ours),
                Err(error) => (State::Failed(error), Vec::new()),
            };
            state.connect(cx, Ok(bytes));
            let answer = if let State::Failed(error) = &state { Err(error.to_string()) } else { Ok(ours) };
            self.rails.push((pair, state));
            answer
        };
        offers.into_iter().take(MAX_RAILS).map(answer).collect()
    }

    /// Connects the dialer's halves.
    pub fn connect(&mut self, cx: &mut Cx, answers: Vec<RailAnswer>) {
        let mut answers = answers.into_iter();
        for (_, state) in &mut self.rails {
            let refusal =
                |why: String| Status::Unreachable.because(format!("at the peer's end: {}", printable(&why)));
            state.connect(
                cx,
                answers.next().unwrap_or_else(|| Err("it gave no answer".into())).map_err(refusal),
            );
        }
    }

    /// Whether a device is making room for one of the acceptor's halves.
    pub fn is_busy(&self) -> bool {
        self.rails
            .iter()
            .any(|(_, state)| matches!(state, State::Failed(error) if error.status() == Status::Busy))
    }

    /// Gives up our halves, of which the peer will hear no more.
    pub fn withdraw(mut self, cx: &mut Cx) {
        self.rails.iter_mut().for_each(|(_, state)| state.fail(cx, Status::Canceled.into()));
    }

    /// Asks after the rails that are still unproven. Once none is, it says for each whether it has passed.
    pub fn prove(&mut self, cx: &mut Cx) -> Option<Vec<bool>> {
        for (_, state) in &mut self.rails {
            let State::Connected(joined) = state else { continue };
            let device = cx.ifaces.rma(joined.lane.iface).ok_or(Error::from(Status::Unsupported));
            match device.and_then(|device| device.prove(joined.lane.ep)) {
                Ok(true) => *state = State::Proven(joined.clone()),
                Ok(false) => {}
                Err(error) => state.fail(cx, error),
            }
        }
        self.outcomes().map(|(_, outcome)| Some(outcome?.is_ok())).collect()
    }

    /// Takes the dialer's word for which have passed. False if that is none.
    pub fn believe(&mut self, cx: &mut Cx, passed: &[bool]) -> Result<bool> {
        for (index, (_, state)) in self.rails.iter_mut().enumerate() {
            match (&*state, passed.get(index)) {
                (State::Connected(joined), Some(true)) => *state = State::Proven(joined.clone()),
                (_, Some(false)) => state.fail(cx, Status::Unreachable.into()),
                _ => return Err(Status::Unreachable.because("the handshake makes no sense")),
            }
        }
        Ok(self.lanes().next().is_some())
    }

    pub fn outcomes(&self) -> impl Iterator<Item = (&Pair, Option<Result<()>>)> {
        self.rails.iter().map(|(pair, state)| match state {
            State::Offered(_) | State::Connected(_) => (pair, None),
            State::Proven(_) => (pair, Some(Ok(()))),
            State::Failed(error) => (pair, Some(Err(error.clone()))),
        })
    }

    /// Has the first rail that passed carry the messages, and take over the socket. The others join it.
    pub fn hand_over(&self, cx: &mut Cx, control: &Arc<Control>) -> Result<()> {
        let lane = self.lanes().next().ok_or(Status::NotConnected)?;
        let bond = cx.ifaces.rma(lane.iface).ok_or(Status::Unsupported)?.carry_messages(lane.ep, control)?;
        for (index, lane) in (0..).zip(self.lanes()).skip(1) {
            cx.ifaces.rma(lane.iface).ok_or(Status::Unsupported)?.join(lane.ep, &bond, RailIndex(index));
        }
        Ok(())
    }

    /// Puts the rails that passed to use.
    pub fn establish(self, cx: &mut Cx, distance: Distance) {
        let passed = self.rails.into_iter().filter_map(|(pair, state)| match state {
            State::Proven(joined) => Some((pair, joined)),
            _ => None,
        });
        let joined = passed.enumerate().map(|(slot, (pair, joined))| joined.into_rail(slot, pair.theirs));
        lanes::establish(cx, self.peer, joined.collect(), distance);
    }
}
