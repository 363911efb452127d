//! Who is a member now, kept up to date by the store's notices.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rucx_ucs::identity::Place;
use rucx_ucs::{Error, Result};

use super::carrier::Carrier;
use super::member::Member;
use super::peer::Peer;
use crate::Rank;
use crate::address::Layout;
use crate::ids::SpaceId;
use crate::store::{Listener, wire};

/// On a cache line of its own, so that threads which copy to different ranks share none.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Seat(pub RwLock<Option<Arc<Member>>>);

pub(crate) struct Roster {
    pub id: SpaceId,
    pub layout: Layout,
    pub rank: Rank,
    pub(super) seats: Box<[Seat]>,
}

impl Roster {
    pub fn new(id: SpaceId, layout: Layout, rank: Rank) -> Roster {
        Roster { id, layout, rank, seats: (0..layout.ranks).map(|_| Seat::default()).collect() }
    }

    pub fn member(&self, rank: Rank) -> Option<Arc<Member>> {
        self.seats.get(rank.0 as usize)?.0.read().clone()
    }

    pub fn members(&self) -> impl Iterator<Item = Arc<Member>> {
        self.seats.iter().filter_map(|seat| seat.0.read().clone())
    }

    pub(super) fn seat(&self, rank: Rank, member: Option<Arc<Member>>) {
        let Some(seat) = self.seats.get(rank.0 as usize) else { return };
        let former = std::mem::replace(&mut *seat.0.write(), member);
        former.into_iter().for_each(|former| former.depart());
    }
}

/// Seats the other members for as long as this rank is one.
pub(super) struct Usher {
    roster: Arc<Roster>,
    here: Place,
    /// Taken when this rank leaves, so that a late notice seats nobody.
    carrier: Mutex<Option<Arc<Carrier>>>,
}

impl Usher {
    pub fn new(roster: Arc<Roster>, carrier: Carrier) -> Usher {
        Usher { roster, here: Place::here(), carrier: Mutex::new(Some(Arc::new(carrier))) }
    }

    pub fn carrier(&self) -> Option<Arc<Carrier>> {
        self.carrier.lock().clone()
    }

    /// Empties every seat.
    pub fn clear(&self) {
        let _carrier = self.carrier.lock().take();
        (0..self.roster.layout.ranks as u32).for_each(|rank| self.roster.seat(Rank(rank), None));
    }
}

impl Listener for Usher {
    fn on_notice(&self, notice: &[u8]) -> Result<()> {
        let ((rank, card), roster) = (wire::decode::<(Rank, Option<Vec<u8>>)>(notice)?, &self.roster);
        let carrier = self.carrier.lock();
        let Some(carrier) = carrier.as_ref().filter(|_| rank != roster.rank) else { return Ok(()) };
        rucx_ucs::info!(
            "rank {} has {} {}",
            rank.0,
            if card.is_some() { "joined" } else { "left" },
            roster.id
        );
        let member = card.and_then(|card| {
            wire::decode(&card)
                .and_then(|card| Member::other(rank, card, carrier, self.here))
                .inspect_err(|error| rucx_ucs::warn!("rank {} is left out of {}: {error}", rank.0, roster.id))
                .ok()
        });
        roster.seat(rank, member.map(Arc::new));
        Ok(())
    }

    /// The members carry on, and only their connections can now tell of a death.
    fn without_store(&self, _: &Error) {
        let _no_leaving = self.carrier.lock();
        for member in self.roster.members().filter(|member| member.peer().is_some_and(Peer::has_failed)) {
            self.roster.seat(member.rank, None);
        }
    }

    /// This rank keeps its seat, and so its shares, since the program may use them until it leaves.
    fn on_expulsion(&self) {
        let _no_leaving = self.carrier.lock();
        for member in self.roster.members() {
            if member.peer().is_some() { self.roster.seat(member.rank, None) } else { member.depart() }
        }
    }
}
