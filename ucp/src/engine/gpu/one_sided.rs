//! Put and get through a mapping of a peer's device memory. Atomics always go to the owner.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use rucx_ucs::{Result, Status};
use rucx_uct::gpu::{Export, Gate, Gpu, Import, Pass};
use rucx_uct::{Attachment, MemoryType, RemoteAddress};

use super::GpuPart;
use crate::engine::Core;
use crate::engine::key::RemoteKey;
use crate::engine::one_sided::can_map;
use crate::engine::peer::PeerId;
use crate::engine::region::stale_key;
use crate::engine::request::{Job, Request};
use crate::engine::types::RequestId;
use crate::select::Protocol;

/// A key's hold on a GPU's memory.
pub(crate) struct GpuKey {
    part: GpuPart,
    export: Option<Export>,
    /// The gate's page, or `None` if mapping it was tried and failed.
    gate: OnceLock<Option<Attachment>>,
    /// Keeps the memory mapped once a pointer to it has been given out.
    lent: OnceLock<Import>,
}

impl GpuKey {
    pub fn unpack(bytes: &[u8]) -> Result<Box<GpuKey>> {
        let part: GpuPart = postcard::from_bytes(bytes)
            .map_err(|_| Status::InvalidParam.because("the remote key names an unknown kind of memory"))?;
        let export = part.shared.as_ref().and_then(|(export, _)| Export::from_bytes(export));
        Ok(Box::new(GpuKey { part, export, gate: OnceLock::new(), lent: OnceLock::new() }))
    }

    pub fn kind(&self) -> MemoryType {
        self.part.kind
    }
}

impl Drop for GpuKey {
    fn drop(&mut self) {
        // A mapping would keep the memory on the device after its region has gone.
        self.export.iter().filter(|_| self.part.is_allocated).for_each(Export::forget);
    }
}

impl Core {
    /// The peer's region mapped for `gpu`, if it is device memory that can be.
    fn import(&mut self, id: PeerId, key: &RemoteKey, gpu: Option<Gpu>) -> Result<Option<Import>> {
        let link = self.peers.get(id).filter(|peer| can_map(peer, key)).and_then(|peer| peer.link.as_ref());
        let (Some(key), Some(gpu), Some(link)) = (&key.0.gpu, gpu, link.filter(|link| link.gpu.is_some()))
        else {
            return Ok(None);
        };
        let (Some(export), Some((_, gate_key)), lane) = (&key.export, &key.part.shared, link.messages) else {
            return Ok(None);
        };
        let attach =
            || self.ifaces[lane.iface.index()].attach(lane.ep, gate_key).ok().filter(|_| Gate::works_here());
        match key.gate.get_or_init(attach) {
            Some(gate) => gate
                .span()
                .ok_or_else(stale_key)
                .map(|_| export.import(gpu, super::idle::remind_workers).ok()),
            None => Ok(None),
        }
    }

    /// The same for a put or a get that has yet to begin.
    pub(in crate::engine) fn import_for(&mut self, id: RequestId, key: &RemoteKey) -> Result<Option<Import>> {
        let is_fresh = |request: &&Request| match request.job {
            Job::Put { .. } | Job::Notice { .. } => request.done == 0 && request.end > 0,
            Job::Get { asked, .. } => asked == 0,
            _ => false,
        };
        match self.requests.get(id).filter(|_| key.0.gpu.is_some()).filter(is_fresh) {
            Some(request) => self.import(request.peer, key, request.buffer.gpu_to_copy()),
            None => Ok(None),
        }
    }

    /// Carries out the copy of a put or a get, through what [`Core::import_for`] gave.
    pub(in crate::engine) fn copy_imported(
        &mut self,
        id: RequestId,
        key: &RemoteKey,
        import: &Import,
    ) -> Result<()> {
        let Request { job, buffer, peer, endpoint, .. } = self.requests.get(id).ok_or(Status::NoElem)?;
        let gate = key.0.gpu.as_ref().and_then(|key| key.gate.get()?.as_ref()).ok_or_else(stale_key)?;
        let _inside = Pass::enter(gate)?.ok_or_else(stale_key)?;
        // SAFETY: it was admitted as it was started, and the owner keeps the memory while we are inside.
        unsafe {
            match *job {
                Job::Put { at, .. } | Job::Notice { at, .. } => {
                    buffer.copy_out(0, import.part(at, buffer.len())?)
                }
                Job::Get { at, .. } => buffer.copy_in(0, import.part(at, buffer.len())?),
                _ => Ok(()),
            }
        }?;
        self.count_sent(*peer, *endpoint, Protocol::Ipc, buffer.len());
        Ok(())
    }

    /// Where a peer's device address lies on this process's GPU.
    pub(in crate::engine) fn gpu_pointer(
        &mut self,
        id: PeerId,
        key: &RemoteKey,
        at: RemoteAddress,
    ) -> Result<*mut u8> {
        let import = self.import(id, key, Gpu::at_hand())?.zip(key.0.gpu.as_ref());
        let (import, key) = import.ok_or_else(|| {
            Status::Unreachable
                .because("a GPU's memory is mapped only on its host, by a process that uses CUDA")
        })?;
        Ok(key.lent.get_or_init(|| import).part(at, 1)?.start())
    }
}
