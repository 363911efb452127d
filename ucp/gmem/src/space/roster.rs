//! Who is a member now, kept up to date by the store's notices.

use std::sync::Arc;

use rucx_ucs::futex::{Mutex, RwLock};
use rucx_ucs::identity::Place;
use rucx_ucs::tree::{Dir, Source};
use rucx_ucs::{Error, Result};

use super::member::Member;
use super::peer::Peer;
use super::pool_worker::PoolWorker;
use crate::address::Layout;
use crate::ids::SpaceId;
use crate::store::{Listener, wire};
use crate::{Memory, Rank};

/// On a cache line of its own, so that threads which copy to different ranks share none.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Slot(pub RwLock<Option<Arc<Member>>>);

pub(crate) struct Roster {
    pub id: SpaceId,
    pub layout: Layout,
    pub rank: Rank,
    pub(super) slots: Box<[Slot]>,
}

impl Roster {
    pub fn new(id: SpaceId, layout: Layout, rank: Rank) -> Roster {
        Roster { id, layout, rank, slots: (0..layout.ranks).map(|_| Slot::default()).collect() }
    }

    pub fn member(&self, rank: Rank) -> Option<Arc<Member>> {
        self.slots.get(rank.0 as usize)?.0.read().clone()
    }

    pub fn members(&self) -> impl Iterator<Item = Arc<Member>> {
        self.slots.iter().filter_map(|slot| slot.0.read().clone())
    }

    pub(super) fn set(&self, rank: Rank, member: Option<Arc<Member>>) {
        let Some(slot) = self.slots.get(rank.0 as usize) else { return };
        let former = std::mem::replace(&mut *slot.0.write(), member);
        former.into_iter().for_each(|former| former.depart());
    }
}

impl Source for Roster {
    fn describe(&self, dir: &mut Dir) {
        let used = || Memory::ALL.into_iter().filter(|&memory| self.layout.strides[memory as usize] > 0);
        let is_joined = self.member(self.rank).is_some_and(|own| own.is_present());
        dir.file("state", if is_joined { "joined" } else { "not joined" });
        for memory in used() {
            dir.file(&format!("{memory}/base"), format_args!("{:#x}", self.layout.bases[memory as usize]));
            dir.file(&format!("{memory}/stride"), self.layout.strides[memory as usize]);
        }
        for member in self.members() {
            dir.dir(&format!("member/{}", member.rank.0), |dir| {
                dir.file("peer_name", &member.identity);
                used()
                    .for_each(|memory| dir.file(&format!("{memory}_share"), member.shares[memory as usize]));
                dir.file("route", member.route());
                if member.is_neighbour() {
                    dir.link_to_peer("peer", &member.identity);
                }
            });
        }
    }
}

/// Lists the other members for as long as this rank is one.
pub(super) struct RosterUpdater {
    roster: Arc<Roster>,
    here: Place,
    /// Taken when this rank leaves, so that a late notice adds nobody.
    worker: Mutex<Option<Arc<PoolWorker>>>,
}

impl RosterUpdater {
    pub fn new(roster: Arc<Roster>, worker: PoolWorker) -> RosterUpdater {
        RosterUpdater { roster, here: Place::here(), worker: Mutex::new(Some(Arc::new(worker))) }
    }

    pub fn worker(&self) -> Option<Arc<PoolWorker>> {
        self.worker.lock().clone()
    }

    /// Empties every slot.
    pub fn clear(&self) {
        let _worker = self.worker.lock().take();
        (0..self.roster.layout.ranks as u32).for_each(|rank| self.roster.set(Rank(rank), None));
    }
}

impl Listener for RosterUpdater {
    fn on_notice(&self, notice: &[u8]) -> Result<()> {
        let ((rank, info), roster) = (wire::decode::<(Rank, Option<Vec<u8>>)>(notice)?, &self.roster);
        let worker = self.worker.lock();
        let Some(worker) = worker.as_ref().filter(|_| rank != roster.rank) else { return Ok(()) };
        rucx_ucs::info!(
            "rank {} has {} {}",
            rank.0,
            if info.is_some() { "joined" } else { "left" },
            roster.id
        );
        let member = info.and_then(|info| {
            wire::decode(&info)
                .and_then(|info| Member::other(rank, info, worker, self.here))
                .inspect_err(|error| rucx_ucs::warn!("rank {} is left out of {}: {error}", rank.0, roster.id))
                .ok()
        });
        roster.set(rank, member.map(Arc::new));
        Ok(())
    }

    /// The members carry on, and only their connections can now tell of a death.
    fn without_store(&self, _: &Error) {
        let _no_leaving = self.worker.lock();
        for member in self.roster.members().filter(|member| member.peer().is_some_and(Peer::has_failed)) {
            self.roster.set(member.rank, None);
        }
    }

    /// This rank keeps its slot, and so its shares, since the program may use them until it leaves.
    fn on_expulsion(&self) {
        let _no_leaving = self.worker.lock();
        for member in self.roster.members() {
            if member.peer().is_some() { self.roster.set(member.rank, None) } else { member.depart() }
        }
    }
}
