//! Telling a region's owner of a one-sided operation, once that has taken effect.
//!
//! A notice is the header of a put's last message. After stores to mapped memory, or any other operation, it
//! travels alone. It waits for the owner as an active message does, and so needs credit.

use rucx_ucs::{Result, Status};
use rucx_uct::RemoteAddress;

use super::active::Parked;
use super::buffer::Bytes;
use super::channels::Channel;
use super::credit::{Need, OVERHEAD};
use super::inbox::Destination;
use super::key::RemoteKey;
use super::memory::Access;
use super::one_sided::PUT_PIECE;
use super::peer::PeerId;
use super::region::{RegionId, stale_key};
use super::request::{Job, Request};
use super::source::Source;
use super::target::Aim;
use super::types::{Cookie, EndpointId, Issued, RemoteAccess, RemoteData, RequestId};
use super::wire::{Message, NoticeForm, violation};
use super::{Core, try_push};

/// What was done, apart from where.
#[derive(Clone, Copy)]
pub(crate) struct Notice {
    pub length: usize,
    pub access: Access,
    pub data: Option<RemoteData>,
}

impl Notice {
    fn message(self, region: RegionId, at: RemoteAddress, from: Channel) -> Message {
        let form = NoticeForm { access: self.access, has_data: self.data.is_some() };
        Message::Notice { region, at, length: self.length, form, data: self.data.unwrap_or_default(), from }
    }
}

impl Core {
    /// Puts `source`, which is empty or as long as the notice says, and then gives notice.
    pub(super) fn notify(
        &mut self,
        ep: EndpointId,
        source: &mut Source<'_>,
        at: RemoteAddress,
        key: &RemoteKey,
        notice: Notice,
        cookie: Cookie,
    ) -> Result<Issued> {
        key.0.bounds.admit(at, notice.length, notice.access)?;
        self.send(ep, None, source, cookie, || Ok(Job::Notice { key: key.clone(), at, notice }))
    }

    /// The notice that waits behind an operation which has yet to take effect.
    pub(super) fn notice_of(&self, id: RequestId) -> Option<RequestId> {
        let Request { job, peer, .. } = self.requests.get(id)?;
        let (Job::Put { key, at }
        | Job::Get { key, at, .. }
        | Job::Atomic { key, at, .. }
        | Job::Array { key, at, .. }) = job
        else {
            return None;
        };
        let next = self.peers.get(*peer)?.outbox.operations.second_after(id).filter(|_| key.is_counted())?;
        let is_its_notice = matches!(
            self.requests.get(next)?.job,
            Job::Notice { at: told, notice: Notice { data: None, .. }, .. } if told == *at
        );
        is_its_notice.then_some(next)
    }

    pub(super) fn start_notice(&mut self, id: RequestId) -> Option<bool> {
        let &Request { job: Job::Notice { ref key, at, notice }, peer, endpoint, done, end, .. } =
            self.requests.get(id)?
        else {
            return None;
        };
        let (key, left) = (key.clone(), end - done);
        // A message could overtake what a device is still doing.
        (self.peers.get(peer)?.remote.underway.all == 0).then_some(())?;
        let memory = match if left > 0 { self.direct_way(id, peer, &key) } else { Ok(None) } {
            Ok(memory) => memory,
            Err(error) => {
                self.abort(id, error);
                return Some(true);
            }
        };
        if memory.is_none() && left > PUT_PIECE {
            return self.send_one_sided(id, peer, &key);
        }
        (memory.is_none() || self.settle_messages(peer)).then_some(())?;
        self.await_credit(peer, id, 0, Need::OneSided)?;
        let message = notice.message(key.0.packed.region, at, self.origin(endpoint));
        if let Some(Err(error)) = memory.as_ref().map(|way| self.apply_directly(id, &key, way)) {
            self.abort(id, error);
            return Some(true);
        }
        if memory.is_none() && left > 0 {
            self.emit_put(id, peer, message, left)?;
            self.count_sent(peer, endpoint, self.link(peer)?.tables.eager(left).0, left);
        } else {
            self.post(peer, message);
            self.complete_after_post(peer, id);
        }
        self.peers.get_mut(peer)?.credit.available -= OVERHEAD;
        Some(true)
    }

    /// The payload, of `total` bytes, is the end of what the notice covers.
    pub(super) fn on_notice(
        &mut self,
        peer: PeerId,
        (region, at, from): Aim,
        Notice { length, access, data }: Notice,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        if total > length || (total > 0 || data.is_some()) && access != Access::REMOTE_WRITE {
            return Err(violation("a notice does not cover its payload"));
        }
        let is_low = self.admit(peer, 0)?;
        self.served = true;
        let bounds = self.context.0.regions.read().get(&region).map(|entry| entry.bounds);
        let into = match bounds.ok_or_else(stale_key).and_then(|bounds| bounds.admit(at, length, access)) {
            Ok(offset) => Destination::Noticed(
                RemoteAccess { region, offset, length, access, data },
                at.offset(length - total),
                from,
            ),
            Err(error) if total > 0 => {
                self.report_fault(peer, (region, at, from), error).map(|()| Destination::Nowhere)?
            }
            // The operation itself has succeeded or failed already.
            Err(_) => Destination::Nowhere,
        };
        self.flow(peer, into, total, part)?;
        if is_low {
            self.top_up(peer);
        }
        Ok(())
    }

    pub(super) fn park_notice(&mut self, id: PeerId, access: RemoteAccess) -> Result<()> {
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        try_push(&mut self.events, Parked::Notice(id, access))?;
        self.budget.hold(&mut peer.account, 0, Need::OneSided);
        Ok(())
    }
}
