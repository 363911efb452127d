//! A worker's endpoints. One to a peer that has no connection is *dormant*: it is only an id and an address.
//!
//! An MPI makes an endpoint to every rank, and uses few. All of a peer's dormant endpoints wake when its connection is
//! made, so no code that has a connection ever meets one.

use std::collections::HashMap;

use rucx_ucs::{Result, Status};

use super::address_book::{AddressBook, Entry};
use super::connection::Connection;
use super::endpoint::Endpoint;
use crate::collections::{Id, Slab, Sparse};
use crate::types::{Channel, ConnId, EndpointId, WorkerId};
use crate::wire::Address;

struct Dormant {
    address: Entry,
    /// For its name.
    number: u64,
    channel: Channel,
    /// The slot of the one that was made to the same peer before it, or else its own.
    earlier: u32,
}

pub(super) fn default_name(number: u64) -> String {
    format!("endpoint-{number}")
}

#[derive(Default)]
pub(crate) struct EndpointTable {
    awake: Sparse<EndpointId, Endpoint>,
    /// Gives out the ids. It has `None` for an endpoint that is awake.
    all: Slab<EndpointId, Option<Dormant>>,
    /// The slot of each peer's last dormant endpoint.
    latest: HashMap<WorkerId, u32>,
    /// Of those dormant ones that were given a name.
    names: HashMap<EndpointId, String>,
    addresses: AddressBook,
}

impl EndpointTable {
    /// It finds only those that are awake.
    #[inline(always)]
    pub fn get(&self, ep: EndpointId) -> Option<&Endpoint> {
        self.awake.get(ep)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, ep: EndpointId) -> Option<&mut Endpoint> {
        self.awake.get_mut(ep)
    }

    /// With the dormant ones.
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = EndpointId> {
        self.all.iter().map(|(ep, _)| ep)
    }

    /// The first that is awake, from slot `cursor` on, and that `wanted` picks.
    pub fn next_where(&self, cursor: &mut u32, wanted: impl Fn(&Endpoint) -> bool) -> Option<EndpointId> {
        std::iter::from_fn(|| self.all.next_where(cursor, Option::is_none))
            .find(|ep| self.get(*ep).is_some_and(&wanted))
    }

    pub(super) fn count_awake(&self) -> usize {
        self.awake.len()
    }

    pub(super) fn insert(&mut self, endpoint: Endpoint) -> Result<EndpointId> {
        self.all.reserve()?;
        self.awake.reserve(self.all.next_slot())?;
        let ep = self.all.insert(None);
        self.awake.insert(ep, endpoint);
        Ok(ep)
    }

    pub(super) fn remove(&mut self, ep: EndpointId) -> Option<Endpoint> {
        self.awake.remove(ep).inspect(|_| self.all.discard(ep))
    }

    pub fn bytes_held(&self) -> usize {
        let index = self.latest.capacity() * size_of::<(WorkerId, u32)>();
        self.awake.bytes_held() + self.all.bytes_held() + index + self.addresses.bytes_held()
    }

    fn dormant(&self, ep: EndpointId) -> Option<&Dormant> {
        self.all.get(ep)?.as_ref()
    }

    pub fn is_dormant(&self, ep: EndpointId) -> bool {
        self.dormant(ep).is_some()
    }

    /// A peer's dormant endpoints, the last first.
    fn dormant_to(&self, peer: WorkerId) -> impl Iterator<Item = (EndpointId, &Dormant)> {
        let at = |slot| self.all.at(slot).and_then(|(ep, dormant)| Some((ep, dormant.as_ref()?)));
        std::iter::successors(self.latest.get(&peer).copied().and_then(at), move |(ep, dormant)| {
            Some(dormant.earlier).filter(|earlier| *earlier != ep.slot()).and_then(at)
        })
    }

    /// The channels of a peer's dormant endpoints.
    pub(super) fn dormant_channels(&self, peer: WorkerId) -> impl Iterator<Item = Channel> {
        self.dormant_to(peer).map(|(_, dormant)| dormant.channel)
    }

    /// Its channel follows those of the others to that peer, and is at least what `lead` gives.
    pub(super) fn insert_dormant(
        &mut self,
        to: &Address,
        (number, name): (u64, Option<String>),
        lead: impl FnOnce() -> Channel,
    ) -> Result<EndpointId> {
        self.all.reserve()?;
        self.latest.try_reserve(1)?;
        self.names.try_reserve(name.iter().count())?;
        let (address, slot) = (self.addresses.add(to)?, self.all.next_slot());
        let last = self.dormant_channels(address.worker()).next();
        let (channel, earlier) = (
            last.map(Channel::next).unwrap_or_default().max(lead()),
            self.latest.insert(address.worker(), slot),
        );
        let ep =
            self.all.insert(Some(Dormant { address, number, channel, earlier: earlier.unwrap_or(slot) }));
        self.names.extend(name.map(|name| (ep, name)));
        Ok(ep)
    }

    /// Whether it is its peer's only dormant endpoint.
    pub fn is_lone_dormant(&self, ep: EndpointId) -> bool {
        self.dormant(ep).is_some_and(|dormant| self.dormant_to(dormant.address.worker()).nth(1).is_none())
    }

    /// Frees a dormant endpoint, and gives its peer and its channel.
    pub(super) fn remove_dormant(&mut self, ep: EndpointId) -> Option<(WorkerId, Channel)> {
        let peer = self.dormant(ep)?.address.worker();
        let later = self.dormant_to(peer).map(|(other, _)| other).take_while(|other| *other != ep).last();
        let Dormant { address, channel, earlier, .. } = self.all.remove(ep)??;
        match (later, Some(earlier).filter(|earlier| *earlier != ep.slot())) {
            (Some(later), earlier) => {
                self.all.get_mut(later)?.as_mut()?.earlier = earlier.unwrap_or(later.slot());
            }
            (None, Some(earlier)) => *self.latest.get_mut(&peer)? = earlier,
            (None, None) => _ = self.latest.remove(&peer),
        }
        self.names.remove(&ep);
        self.addresses.remove(address);
        Some((peer, channel))
    }

    /// A dormant endpoint as it would be on waking, and its peer's address.
    pub fn preview(&self, ep: EndpointId) -> Result<(Endpoint, Address)> {
        let dormant = self.dormant(ep).ok_or(Status::NoElem)?;
        Ok((woken(dormant, self.names.get(&ep).cloned()), dormant.address.address()?))
    }

    /// Makes the room that [`EndpointTable::wake`] needs, here and in the peer's new connection, and gives that the
    /// peer's address. Says how many will wake.
    pub(super) fn prepare_to_wake(&mut self, peer: WorkerId, conn: &mut Connection) -> Result<usize> {
        let Some((_, last)) = self.dormant_to(peer).next() else { return Ok(0) };
        (conn.address, conn.next_channel) =
            (Some(last.address.address()?), conn.next_channel.max(last.channel.next()));
        let (count, highest) = self
            .dormant_to(peer)
            .fold((0, 0), |(count, highest), (ep, _)| (count + 1, ep.slot().max(highest)));
        conn.channels.try_reserve(count)?;
        self.awake.reserve(highest).map(|()| count)
    }

    pub(super) fn wake(&mut self, peer: WorkerId, id: ConnId, conn: &mut Connection) {
        let mut next = self.latest.remove(&peer);
        while let Some((ep, _)) = next.and_then(|slot| self.all.at(slot)) {
            // The earliest leads to itself, and is then found awake.
            let Some(dormant) = self.all.get_mut(ep).and_then(Option::take) else { return };
            self.awake.insert(ep, Endpoint { conn: id, ..woken(&dormant, self.names.remove(&ep)) });
            conn.channels.insert(dormant.channel, ep);
            next = Some(dormant.earlier);
            self.addresses.remove(dormant.address);
        }
    }
}

fn woken(&Dormant { number, channel, .. }: &Dormant, name: Option<String>) -> Endpoint {
    let name = name.unwrap_or_else(|| default_name(number));
    Endpoint { channel, listed_as: channel, name, is_claimed: true, ..Endpoint::default() }
}
