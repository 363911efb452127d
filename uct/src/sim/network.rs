//! The test's handles on a simulated network.

use std::ops::Add;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::Status;
use rucx_ucs::sync::Mutex;

use super::domain;
use super::spec::{Conditions, Count, Counters, Spec};
use super::state::{End, EndId, State};
use crate::api::Domain;
use crate::types::PeerToken;

/// The lanes between some interfaces, and their clock. A clone is the same network.
#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    /// A new domain, of the component `sim`. It is not shown in the tree.
    pub fn domain(&self, spec: Spec) -> Arc<Domain> {
        Arc::new(domain::open(spec, &self.0))
    }

    /// The time since the network was made.
    pub fn now(&self) -> Duration {
        self.0.lock().now
    }

    /// Moves the clock on.
    pub fn advance(&self, time: Duration) {
        let mut state = self.0.lock();
        state.now = state.now.saturating_add(time);
    }

    /// How long it is until the next message or transfer that is on its way, and not stalled, is due.
    pub fn next_due(&self) -> Option<Duration> {
        let state = self.0.lock();
        let is_driven =
            |end: &&End| !end.is_closed || end.other.is_some_and(|other| !state.ends[other.0].is_closed);
        state
            .ends
            .iter()
            .filter(is_driven)
            .filter_map(End::next_due)
            .min()
            .map(|due| due.saturating_sub(state.now))
    }

    /// Every lane, closed or not, in the order of their offers.
    pub fn lanes(&self) -> Vec<Lane> {
        (0..self.0.lock().ends.len()).map(|id| Lane { network: self.clone(), id: EndId(id) }).collect()
    }

    /// The sum over the lanes of the domains called `name`.
    pub fn counters(&self, name: &str) -> Counters {
        let state = self.0.lock();
        state
            .ends
            .iter()
            .filter(|end| end.spec.name == name)
            .map(|end| end.counters)
            .fold(Counters::default(), Add::add)
    }

    /// The pins that the domains called `name` have ever made, and their bytes. A hit in a cache makes none.
    pub fn pins(&self, name: &str) -> Count {
        self.0.lock().device(name).0.lock().made
    }

    /// Has the domains called `name` refuse further pins with `NoMemory`, or make them again.
    pub fn refuse_pins(&self, name: &str, refuses: bool) {
        self.0.lock().device(name).0.lock().refuses = refuses;
    }
}

/// One end of a connection, with what that end sends.
#[derive(Clone)]
pub struct Lane {
    network: Network,
    id: EndId,
}

impl Lane {
    fn with<T>(&self, action: impl FnOnce(&mut End) -> T) -> T {
        action(&mut self.network.0.lock().ends[self.id.0])
    }

    /// The name of its domain.
    pub fn name(&self) -> String {
        self.with(|end| end.spec.name.clone())
    }

    /// What its interface was told to call the peer.
    pub fn peer(&self) -> PeerToken {
        self.with(|end| end.peer)
    }

    /// The other end, once this one has connected.
    pub fn reverse(&self) -> Option<Lane> {
        self.with(|end| end.other).map(|id| Lane { network: self.network.clone(), id })
    }

    /// Changes how it treats what is sent from now on.
    pub fn set(&self, change: impl FnOnce(&mut Conditions)) {
        let mut conditions = self.with(|end| end.conditions);
        change(&mut conditions);
        self.with(|end| end.conditions = conditions);
    }

    /// Breaks the connection in both directions. What has not arrived is lost, transfers fail, and each end reports
    /// `ConnectionReset` after what has arrived.
    pub fn cut(&self) {
        self.network.0.lock().cut(self.id, &Status::ConnectionReset.because("the simulated lane was cut"));
    }

    /// Whether its endpoint has been closed, or its interface dropped.
    pub fn is_closed(&self) -> bool {
        self.with(|end| end.is_closed)
    }

    /// How much of [`Conditions::room`] is taken.
    pub fn used(&self) -> usize {
        self.with(|end| end.used)
    }

    /// What this end has sent, copied and posted.
    pub fn counters(&self) -> Counters {
        self.with(|end| end.counters)
    }
}
