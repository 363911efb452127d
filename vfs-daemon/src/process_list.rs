//! The processes that exist now. It is brought up to date only when somebody looks.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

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
}

impl ProcessList {
    /// Waits for no process.
    pub fn refresh(&mut self) {
        let Ok(listed) = tree::discover() else { return };
        let mut new: HashSet<Listing> = listed.into_iter().collect();
        self.foreign.retain(|listing| new.remove(listing));
        self.processes.retain(|_, subject| subject.listing.is_some_and(|listing| new.remove(&listing)));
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

    /// The pid that we see for a process that calls itself `peer`.
    pub fn find(&self, peer: &Identity) -> Option<Pid> {
        let is_peer = |listing: Listing| (listing.pid, listing.rank) == (peer.pid, peer.rank);
        self.processes.iter().find(|(_, subject)| subject.listing.is_some_and(is_peer)).map(|(pid, _)| *pid)
    }
}
