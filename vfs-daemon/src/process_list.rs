//! The processes that exist now. It is brought up to date only when somebody looks.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::Status;
use rucx_ucs::identity::{Identity, Pid};
use rucx_ucs::tree::{self, Client, Listing};

use crate::subject::Subject;

#[derive(Default)]
pub(crate) struct ProcessList {
    /// By the pid that we see.
    pub processes: BTreeMap<Pid, Arc<Subject>>,
    /// Sockets of other users, which are not tried twice.
    foreign: HashSet<Listing>,
    refreshed: Option<Instant>,
    has_shrunk: bool,
}

impl ProcessList {
    /// Waits for no process.
    pub fn refresh(&mut self) {
        let Ok(listed) = tree::discover() else { return };
        self.refreshed = Some(Instant::now());
        let mut new: HashSet<Listing> = listed.into_iter().collect();
        self.foreign.retain(|listing| new.remove(listing));
        let before = self.processes.len();
        self.processes.retain(|_, subject| subject.listing.is_some_and(|listing| new.remove(&listing)));
        self.has_shrunk |= self.processes.len() < before;
        for listing in new {
            match Client::connect(listing) {
                Ok(client) => {
                    let pid = client.pid();
                    self.processes
                        .extend(Subject::start(Some(client)).map(|subject| (pid, Arc::new(subject))));
                }
                Err(error) if error.status() == Status::Rejected => drop(self.foreign.insert(listing)),
                Err(_) => {}
            }
        }
    }

    /// Whether a process has gone since the last call.
    pub fn take_has_shrunk(&mut self) -> bool {
        std::mem::take(&mut self.has_shrunk)
    }

    /// A process that was there within `age`, or whose answer to a walk is still fresh, is taken to be there still.
    /// A refresh reads the table of all sockets.
    pub fn get(&mut self, pid: Pid, age: Duration) -> Option<&Arc<Subject>> {
        let is_fresh = self.refreshed.is_some_and(|time| time.elapsed() < age);
        if self.processes.get(&pid).is_none_or(|subject| !is_fresh && subject.recall("").is_none()) {
            self.refresh();
        }
        self.processes.get(&pid)
    }

    /// The process that is listed just before `subject`, and up to `count` that are listed after it.
    pub fn around(&self, subject: &Subject, count: usize) -> Option<(Arc<Subject>, Vec<Arc<Subject>>)> {
        let (_, previous) = self.processes.range(..subject.pid?).next_back()?;
        let next = self.processes.range(subject.pid?..).skip(1).take(count);
        Some((previous.clone(), next.map(|(_, subject)| subject.clone()).collect()))
    }

    /// The pid that we see for a process that calls itself `peer`.
    pub fn find(&self, peer: &Identity) -> Option<Pid> {
        let is_peer = |listing: Listing| (listing.pid, listing.rank) == (peer.pid, peer.rank);
        self.processes.iter().find(|(_, subject)| subject.listing.is_some_and(is_peer)).map(|(pid, _)| *pid)
    }
}
