//! Ordering each peer's earlier operations before its later ones.
//!
//! They leave in order anyway. But a get or an atomic ends only with its answer, and a class of traffic that is
//! refused credit lets the others pass; a fence in the peer's queue waits for both.

use std::sync::atomic::{Ordering, fence};

use super::Core;
use super::peer::PeerId;

impl Core {
    /// Notes that an operation has been queued for a peer, so that the next fence looks there.
    #[inline]
    pub(super) fn note_unfenced(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| !peer.is_unfenced) else { return };
        match self.unfenced.try_reserve(1) {
            Ok(()) => peer.is_unfenced = self.unfenced.insert(id),
            Err(error) => self.doom(id, error.into()),
        }
    }

    #[inline]
    pub(super) fn fence(&mut self) {
        // For the loads and stores to mapped memory.
        fence(Ordering::SeqCst);
        if !self.unfenced.is_empty() {
            self.fence_peers();
        }
    }

    #[inline(never)]
    fn fence_peers(&mut self) {
        for id in std::mem::take(&mut self.unfenced) {
            let Some(peer) = self.peers.get_mut(id) else { continue };
            peer.is_unfenced = false;
            if peer.error.is_none() && (peer.outbox.has_operations() || peer.remote.is_reading()) {
                self.enqueue_fence(id);
            }
        }
    }
}
