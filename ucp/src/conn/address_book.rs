//! Addresses that are kept for later, in little memory: the workers of one host share all that they have in common.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use rucx_ucs::identity::{Pid, Rank};
use rucx_ucs::{Result, Status};

use crate::types::{ContextId, WorkerId};
use crate::wire::{Address, Contents, Places, Secret};

/// What tells a worker's address from those of its host's other workers.
#[derive(Clone, Copy)]
struct Own {
    worker: WorkerId,
    context: ContextId,
    secret: Secret,
    pid: Pid,
    rank: Option<Rank>,
    port: Option<u16>,
    places: Places,
}

impl Own {
    const BLANK: Own = Own {
        worker: WorkerId(0),
        context: ContextId(0),
        secret: Secret(0),
        pid: Pid(0),
        rank: None,
        port: None,
        places: Places::NONE,
    };

    /// Puts itself into an address, and gives what was there.
    fn swap(self, Contents { profile, secret, port, ports, .. }: &mut Contents) -> Own {
        Own {
            worker: mem::replace(&mut profile.worker, self.worker),
            context: mem::replace(&mut profile.context, self.context),
            secret: mem::replace(secret, self.secret),
            pid: mem::replace(&mut profile.identity.pid, self.pid),
            rank: mem::replace(&mut profile.identity.rank, self.rank),
            port: mem::replace(port, self.port),
            places: mem::replace(&mut ports.places, self.places),
        }
    }
}

/// One address. It goes back to the book that made it.
pub(super) struct Entry {
    own: Own,
    /// The rest, serialised.
    shared: Arc<[u8]>,
}

impl Entry {
    pub fn worker(&self) -> WorkerId {
        self.own.worker
    }

    pub fn address(&self) -> Result<Address> {
        let mut contents = postcard::from_bytes(&self.shared).map_err(|_| Status::InvalidParam)?;
        self.own.swap(&mut contents);
        Address::new(contents)
    }
}

#[derive(Default)]
pub(super) struct AddressBook {
    hosts: HashSet<Arc<[u8]>>,
}

impl AddressBook {
    pub fn add(&mut self, address: &Address) -> Result<Entry> {
        self.hosts.try_reserve(1)?;
        let mut contents = address.contents().clone();
        let own = Own::BLANK.swap(&mut contents);
        let rest = postcard::to_allocvec(&contents).map_err(|_| Status::NoMemory)?;
        let shared = self.hosts.get(&rest[..]).cloned().unwrap_or_else(|| rest.into());
        self.hosts.insert(shared.clone());
        Ok(Entry { own, shared })
    }

    pub fn remove(&mut self, entry: Entry) {
        const ENTRY_AND_BOOK: usize = 2;
        if Arc::strong_count(&entry.shared) == ENTRY_AND_BOOK {
            self.hosts.remove(&entry.shared);
        }
    }

    pub fn bytes_held(&self) -> usize {
        self.hosts.iter().map(|host| size_of::<Arc<[u8]>>() + host.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_that_prefer_different_cards_share_their_hosts_entry() {
        let (mut book, plain) =
            (AddressBook::default(), include_bytes!("../../../fuzz/inputs/addresses/plain"));
        for places in [0x10u64, 0x01] {
            let mut contents: Contents = postcard::from_bytes(plain).unwrap();
            contents.ports.places = postcard::from_bytes(&postcard::to_allocvec(&places).unwrap()).unwrap();
            let address = Address::new(contents).unwrap();
            assert_eq!(book.add(&address).unwrap().address().unwrap().to_bytes(), address.to_bytes());
        }
        assert_eq!(book.hosts.len(), 1);
    }
}
