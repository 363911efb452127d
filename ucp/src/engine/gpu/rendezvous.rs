//! Rendezvous through a mapping of the peer's device memory.
//!
//! A receiver copies from a sender's device buffer. A sender copies pinned host memory into a receiver's. Whenever
//! either cannot, the data is pulled in messages.
#![allow(unsafe_code)]

use std::ops::Range;

use rucx_ucs::{Result, Status};
use rucx_uct::RemoteAddress;
use rucx_uct::gpu::{self, Export};

use super::End;
use crate::engine::Core;
use crate::engine::peer::{Link, PeerId};
use crate::engine::request::Request;
use crate::engine::transfer::{Copier, GpuUse, Share};
use crate::engine::types::RequestId;
use crate::select::{Operation, Protocol};

fn prefers_mapping(link: &Link) -> bool {
    link.gpu.is_some() && link.tables.protocol(Operation::GpuMessage, usize::MAX) == Protocol::RendezvousIpc
}

/// A request's device buffer, and what lets a peer map it.
fn export(request: &Request) -> Option<(RemoteAddress, Export)> {
    let memory = request.buffer.staged()?.whole()?;
    let export =
        Export::of(memory).inspect_err(|error| rucx_ucs::debug!("staging {} bytes: {error}", memory.len()));
    Some((memory.address(), export.ok()?))
}

impl Core {
    /// What a GPU can do for a send that is about to be announced; with its buffer, if that is a device's.
    pub(in crate::engine) fn gpu_use(&self, send: RequestId) -> (GpuUse, Option<(RemoteAddress, Export)>) {
        let usable = |request: &&Request| self.link(request.peer).is_some_and(prefers_mapping);
        let Some(request) = self.requests.get(send).filter(usable) else { return (GpuUse::None, None) };
        if let Some(export) = export(request) {
            return (GpuUse::Read, Some(export));
        }
        let memory = request.buffer.plain().zip(request.buffer.gpu_to_copy());
        let can_write = memory.is_some_and(|(memory, gpu)| gpu::is_pinnable(gpu, memory));
        (if can_write { GpuUse::Write } else { GpuUse::None }, None)
    }

    pub(in crate::engine) fn offer_source(&mut self, peer: PeerId, share: Share, export: &Export) {
        self.send_export(peer, share, End::Source, export);
    }

    /// Offers a receive's device buffer to a sender that can write it, and gives its address.
    pub(in crate::engine) fn offer_sink(
        &mut self,
        receive: RequestId,
        share: Share,
    ) -> Option<RemoteAddress> {
        let request = self.requests.get(receive).filter(|_| share.gpu == GpuUse::Write)?;
        let peer = request.peer;
        let (address, export) =
            self.link(peer).filter(|link| prefers_mapping(link)).and_then(|_| export(request))?;
        self.send_export(peer, share, End::Sink, &export);
        Some(address)
    }

    /// Copies one chunk between a request's buffer and the peer's, which starts at `remote`.
    pub(in crate::engine) fn copy_on_gpu(
        &self,
        id: RequestId,
        (share, copier): (Share, Copier),
        chunk: Range<usize>,
        remote: RemoteAddress,
    ) -> Result<()> {
        let Request { peer, buffer, .. } = self.requests.get(id).ok_or(Status::NoElem)?;
        let end = if copier == Copier::Receiver { End::Source } else { End::Sink };
        let export = self.export_for(*peer, share, end).ok_or(Status::NoElem)?;
        let import =
            export.import(buffer.gpu_to_copy().ok_or(Status::NoDevice)?, super::idle::remind_workers)?;
        let there = import.part(remote.offset(chunk.start), chunk.len())?;
        // SAFETY: the import keeps the peer's side mapped, and the peer has offered it.
        unsafe {
            match copier {
                Copier::Receiver => buffer.copy_in(chunk.start, there),
                Copier::Sender => buffer.copy_out(chunk.start, there),
            }
        }
    }
}
