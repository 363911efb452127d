//! The peers that copy a region by themselves: their gate at the region's owner, and their permit.

use std::sync::Arc;

use rucx_ucs::{Result, Status};
use rucx_uct::{Attachment, Domain, Gate, Placement};

use crate::access::Bounds;
use crate::types::{ConnId, WorkerId};

/// One of our workers' connections.
pub(crate) type Guest = (WorkerId, ConnId);

/// The gate lasts from the first guest's coming until the last has gone. Dropping it waits for those that are
/// writing, unless they are stopped.
#[derive(Default)]
pub(crate) struct Guests {
    gate: Option<Gate>,
    guests: Vec<Guest>,
}

impl Guests {
    /// Gives the key of the gate, which `sharer` allocates.
    pub fn admit(&mut self, guest: Guest, sharer: &Domain) -> Result<Vec<u8>> {
        self.guests.try_reserve(1)?;
        self.free_if_unused();
        let gate = match &mut self.gate {
            Some(_) if self.guests.is_empty() => {
                return Err(Status::Busy.because("a peer whose connection has ended is still copying"));
            }
            Some(gate) => gate,
            none => none.insert(Gate::open(sharer.allocate(Gate::SIZE, Placement::ANYWHERE)?)?),
        };
        if !self.guests.contains(&guest) {
            self.guests.push(guest);
        }
        Ok(gate.packed_key())
    }

    pub fn dismiss(&mut self, guest: Guest) {
        self.guests.retain(|other| *other != guest);
        self.free_if_unused();
    }

    /// Whether a guest that is writing could still be stopped short of the end, and then be barred.
    pub fn may_fall_short(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| !gate.has_only_peers_that_finish())
    }

    fn free_if_unused(&mut self) {
        self.gate.take_if(|gate| self.guests.is_empty() && gate.shut());
    }
}

impl Drop for Guests {
    fn drop(&mut self) {
        if let Some(gate) = self.gate.take() {
            gate.bar();
        }
    }
}

/// An owner's leave to copy to and from its region with no message.
pub(crate) struct Permit {
    /// As the owner knows them, whatever the key says.
    pub bounds: Bounds,
    pub gate: Attachment,
}

/// What a region's owner has said of that.
#[derive(Clone, Default)]
pub(crate) enum Answer {
    /// It has not been asked, or has shut the gate since.
    #[default]
    Unknown,
    No,
    Yes(Arc<Permit>),
}
