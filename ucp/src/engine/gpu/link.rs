//! A connection to a peer whose device memory can be mapped, and what that peer has offered on it.

use std::collections::HashMap;

use rucx_ucs::Result;
use rucx_ucs::cost::Cost;
use rucx_uct::GpuRole;
use rucx_uct::gpu::Export;

use crate::engine::Core;
use crate::engine::buffer::Bytes;
use crate::engine::inbox::{Destination, landing_block};
use crate::engine::peer::{Lane, PeerId};
use crate::engine::transfer::Share;
use crate::engine::wire::{Message, violation};
use crate::select::GpuModel;

/// A worker has no more shared words for a peer.
const MAX_SHARES: u16 = 128;

/// Which buffer of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum End {
    Source,
    Sink,
}

#[derive(Default)]
pub(crate) struct GpuLink {
    /// A worker needs none to reach itself.
    pub lane: Option<Lane>,
    /// By the transfer's word, so that each replaces the last and a peer cannot pile them up.
    exports: HashMap<(End, u16), (Share, Export)>,
}

impl GpuLink {
    pub fn over(lane: Option<Lane>) -> Box<GpuLink> {
        Box::new(GpuLink { lane, ..GpuLink::default() })
    }
}

impl Core {
    pub(in crate::engine) fn is_gpu_lane(&self, lane: Lane) -> bool {
        self.context.domains()[lane.iface.index()].gpu_role() == Some(GpuRole::Sharing)
    }

    /// The costs of a GPU's memory, if this host has a driver. `shares` says why the peer's cannot be mapped.
    pub(in crate::engine) fn gpu_model(&self, shares: Result<(), String>) -> Option<GpuModel> {
        let path = |role| {
            let domain = self.context.gpu_domain(role)?;
            let attr = domain.iface_attr();
            let name = format!("{}/{}", domain.component(), domain.devices().join(","));
            Some((name, Cost::fixed(attr.latency) + Cost::new(attr.overhead, attr.bandwidth)))
        };
        let ipc = path(GpuRole::Sharing).ok_or_else(|| "UCX_TLS excludes cuda_ipc".to_owned());
        Some(GpuModel { staging: path(GpuRole::Copying)?.1, ipc: ipc.and_then(|ipc| shares.map(|()| ipc)) })
    }

    pub(super) fn send_export(&mut self, peer: PeerId, share: Share, end: End, export: &Export) {
        let message = Message::Exported { share: Some(share), end };
        self.post_with(peer, message, Bytes::of(&export.to_bytes()));
    }

    pub(in crate::engine) fn on_exported(
        &mut self,
        peer: PeerId,
        share: Option<Share>,
        end: End,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        let share = share.filter(|share| share.index < MAX_SHARES && total == Export::SIZE);
        let share = share.ok_or_else(|| violation("its offer of a GPU's memory is malformed"))?;
        self.flow(peer, Destination::Export(share, end, landing_block(total)?), total, part)
    }

    pub(in crate::engine) fn keep_export(
        &mut self,
        peer: PeerId,
        share: Share,
        end: End,
        bytes: &[u8],
    ) -> Result<()> {
        let link = self.peers.get_mut(peer).and_then(|peer| peer.link.as_mut()?.gpu.as_mut());
        let (link, export) = link
            .zip(Export::from_bytes(bytes))
            .ok_or_else(|| violation("it offered a GPU's memory out of turn"))?;
        link.exports.try_reserve(1)?;
        link.exports.insert((end, share.index), (share, export));
        Ok(())
    }

    /// The peer's buffer for a transfer, if that is on a GPU.
    pub(in crate::engine) fn export_for(&self, peer: PeerId, share: Share, end: End) -> Option<&Export> {
        let (owner, export) = self.link(peer)?.gpu.as_ref()?.exports.get(&(end, share.index))?;
        (*owner == share).then_some(export)
    }
}
