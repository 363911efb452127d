//! Reaching a peer's region with no message: by loads and stores, or by a GPU's copy.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use rucx_ucs::{Result, Status};
use rucx_uct::{MemoryType, RemoteAddress, Span};

use crate::engine::Core;
use crate::engine::key::RemoteKey;
use crate::engine::memory::{Access, Atomic};
use crate::engine::peer::{Peer, PeerId};
use crate::engine::region::stale_key;
use crate::engine::request::{Job, Request};
use crate::engine::types::{EndpointId, RequestId};
use crate::select::Protocol;

/// A peer's region, within this process's reach.
pub(in crate::engine) enum Direct {
    Mapped(Span),
    Imported(rucx_uct::gpu::Import),
}

impl Core {
    /// The peer's region, mapped here, if it can be.
    #[inline(always)]
    pub(in crate::engine) fn mapped(&mut self, id: PeerId, key: &RemoteKey) -> Result<Option<Span>> {
        let Some(peer) = self.peers.get(id).filter(|peer| can_map(peer, key)) else { return Ok(None) };
        let attachment = key.0.attachment.get_or_init(|| {
            let lane = peer.link.as_ref()?.messages;
            let transport = self.context.domains()[lane.iface.index()].component();
            let attached = self.ifaces[lane.iface.index()].attach(lane.ep, key.part_for(transport)?);
            attached
                .inspect_err(|error| rucx_ucs::info!("reaching a region of {peer} by messages: {error}"))
                .ok()
                .filter(|attachment| attachment.span().is_none_or(|memory| memory.len() >= key.len()))
                .filter(|_| key.address().0.is_multiple_of(8))
                .inspect(|attachment| {
                    key.0.pinnable.get_or_init(|| self.context.pinnable(attachment.span()?));
                })
        });
        attachment.as_ref().map(|attachment| attachment.span().ok_or_else(stale_key)).transpose()
    }

    /// The same, if an operation of `len` bytes may use it now, in which case that is counted.
    #[inline(always)]
    pub(super) fn mapped_now(&mut self, ep: EndpointId, key: &RemoteKey, len: usize) -> Result<Option<Span>> {
        let id = self.endpoint(ep)?.peer;
        if !self.peers.get(id).is_some_and(is_unobstructed) {
            return Ok(None);
        }
        Ok(self.mapped(id, key)?.inspect(|_| self.count_sent(id, ep, Protocol::Mapped, len)))
    }

    /// [`Core::put`], if the region is already mapped here and nothing is in the way.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub(in crate::engine) unsafe fn put_mapped(
        &mut self,
        ep: EndpointId,
        data: Span,
        at: RemoteAddress,
        key: &RemoteKey,
    ) -> Option<()> {
        let offset =
            key.0.bounds.admit(at, data.len(), Access::REMOTE_WRITE).ok().filter(|_| !data.is_empty())?;
        let memory = self.mapped_already(ep, key, data.len())?;
        // SAFETY: the key keeps the region mapped, and the caller vouches for `data`.
        unsafe { memory.skip(offset).copy_from(data) };
        // The general path then finds the key stale, and says so.
        is_still_mapped(key).then_some(())
    }

    /// The same for [`Core::atomic`]. Gives the old value.
    #[inline(always)]
    pub(in crate::engine) fn atomic_mapped(
        &mut self,
        ep: EndpointId,
        atomic: Atomic,
        at: RemoteAddress,
        key: &RemoteKey,
    ) -> Option<u64> {
        key.0.bounds.admit_atomic(at, atomic).ok()?;
        let memory = self.mapped_already(ep, key, atomic.width.bytes())?;
        // SAFETY: it was admitted, and the key keeps the region mapped.
        Some(unsafe { key.0.bounds.apply(memory, at, atomic) }).filter(|_| is_still_mapped(key))
    }

    /// [`Core::mapped_now`], unless that would have to map it or fail.
    #[inline(always)]
    fn mapped_already(&mut self, ep: EndpointId, key: &RemoteKey, len: usize) -> Option<Span> {
        let (memory, endpoint) = (key.0.attachment.get()?.as_ref()?.span()?, self.endpoints.get_mut(ep)?);
        let peer = self.peers.get_mut(endpoint.peer)?;
        if !(is_unobstructed(peer) && can_map(peer, key)) {
            return None;
        }
        peer.sent += 1;
        endpoint.sent[Protocol::Mapped as usize].add(len);
        Some(memory)
    }

    /// Where a peer's address lies in this process.
    pub(in crate::engine) fn key_pointer(
        &mut self,
        ep: EndpointId,
        key: &RemoteKey,
        at: RemoteAddress,
    ) -> Result<*mut u8> {
        let id = self.endpoint(ep)?.peer;
        let offset = key.0.bounds.admit(at, 1, Access::all())?;
        let is_ours = self
            .peers
            .get(id)
            .and_then(|peer| peer.profile.as_ref())
            .is_some_and(|profile| profile.worker == self.wireup.address.worker_id());
        if key.memory_type() == MemoryType::Cuda && !is_ours {
            return self.gpu_pointer(id, key, at);
        }
        let memory = if is_ours {
            let backing = self
                .context
                .0
                .regions
                .read()
                .get(&key.0.packed.region)
                .ok_or_else(stale_key)?
                .backing
                .clone();
            backing
                .filter(|backing| backing.span().len() >= key.len())
                .map(|backing| key.0.own.get_or_init(|| backing).span())
        } else {
            self.mapped(id, key)?
        };
        let unmapped =
            || Status::Unreachable.because("only memory that rucx allocated on this host can be mapped");
        Ok(memory.ok_or_else(unmapped)?.skip(offset).start())
    }

    /// How a queued operation can reach the peer's region with no message, if it can.
    pub(in crate::engine) fn direct_way(
        &mut self,
        id: RequestId,
        peer: PeerId,
        key: &RemoteKey,
    ) -> Result<Option<Direct>> {
        match key.0.gpu {
            Some(_) => Ok(self.import_for(id, key)?.map(Direct::Imported)),
            None => Ok(self.mapped(peer, key)?.map(Direct::Mapped)),
        }
    }

    /// Carries out a queued operation, but does not end it.
    pub(in crate::engine) fn apply_directly(
        &mut self,
        id: RequestId,
        key: &RemoteKey,
        way: &Direct,
    ) -> Result<()> {
        let memory = match way {
            Direct::Imported(import) => return self.copy_imported(id, key, import),
            Direct::Mapped(memory) => *memory,
        };
        let Request { job, buffer, peer, endpoint, done, .. } =
            self.requests.get(id).ok_or(Status::NoElem)?;
        let (bounds, mut len) = (key.0.bounds, buffer.len());
        let place =
            |at: &RemoteAddress| memory.skip(at.0.wrapping_sub(bounds.start.0) as usize).take(buffer.len());
        // SAFETY: each was admitted as it was started, and the key keeps the region mapped.
        unsafe {
            match job {
                Job::Put { at, .. } | Job::Notice { at, .. } => {
                    buffer.copy_out(*done, place(at).skip(*done))?
                }
                Job::Get { at, .. } => buffer.copy_in(0, place(at))?,
                Job::Atomic { at, atomic, .. } => {
                    atomic.width.store(bounds.apply(memory, *at, *atomic), buffer);
                    len = atomic.width.bytes();
                }
                Job::Array { at, array, inputs, .. } => {
                    array.run_mapped(memory, bounds, *at, inputs, buffer)?;
                    len = array.length;
                }
                _ => {}
            }
        }
        self.count_sent(*peer, *endpoint, Protocol::Mapped, len);
        check_still_mapped(key)
    }

    /// Whether an operation through `key` would now be a load or a store. If it needs a connection, that is started.
    pub(in crate::engine) fn is_mapped_now(&mut self, ep: EndpointId, key: &RemoteKey) -> Result<bool> {
        let id = self.endpoint(ep)?.peer;
        self.dial(id);
        let peer = self.peers.get(id).ok_or(Status::NotConnected)?;
        let is_free = peer.error.clone().map_or(Ok(is_unobstructed(peer)), Err)?;
        Ok(is_free && self.mapped(id, key)?.is_some())
    }
}

#[inline(always)]
pub(in crate::engine) fn can_map(peer: &Peer, key: &RemoteKey) -> bool {
    peer.link.as_ref().is_some_and(|link| link.model.messages.attr.mapped.is_some())
        && peer.profile.as_ref().is_some_and(|profile| profile.context == key.0.packed.context)
}

/// Whether the region outlived the access that has just been made. Its owner may unmap it at any moment.
#[inline(always)]
fn is_still_mapped(key: &RemoteKey) -> bool {
    fence(Ordering::Acquire);
    key.0.attachment.get().and_then(Option::as_ref).is_some_and(|attachment| attachment.span().is_some())
}

#[inline(always)]
pub(super) fn check_still_mapped(key: &RemoteKey) -> Result<()> {
    if is_still_mapped(key) { Ok(()) } else { Err(stale_key()) }
}

/// Whether a load or store would overtake no earlier operation.
#[inline(always)]
fn is_unobstructed(peer: &Peer) -> bool {
    peer.outbox.is_clear && peer.remote.is_settled()
}
