//! Registering the memory that peers put to and get from.

use rucx_ucs::{Result, Status, memcheck};
use rucx_uct::Span;
use rucx_uct::registration::{self, Attributes};

use super::{extent, label};
use crate::engine::context::Context;
use crate::engine::memory::Access;
use crate::engine::peer::IfaceId;
use crate::tuning::AtomicMode;

/// A key has room for no more.
const MAX_DEVICES: usize = 12;

/// A region's registrations, and what they add to its key.
#[derive(Default)]
pub(crate) struct Pinned {
    pub pins: Vec<registration::Region>,
    /// Each device's label and remote key.
    pub keys: Vec<(String, Vec<u8>)>,
    /// The label of the device that runs all its atomics, unless processors do.
    pub atomics: Option<String>,
}

impl Context {
    /// The device that runs the atomics on this context's regions, unless processors do.
    pub(super) fn atomic_device(&self) -> Option<IfaceId> {
        let has_atomics =
            |attr: rucx_uct::IfaceAttr| attr.transfers.is_some_and(|transfers| transfers.atomics.is_some());
        let index = self.domains().iter().position(|domain| has_atomics(domain.iface_attr()));
        index.filter(|_| self.0.tuning.atomics == AtomicMode::Device).map(|index| IfaceId(index as u8))
    }
}

/// Registers `memory` with every device that will have it. Peers on the others reach it by messages.
pub(crate) fn pin_region(context: &Context, memory: Span, access: Access) -> Result<Pinned> {
    let mut rights = registration::Access::empty();
    rights.set(registration::Access::REMOTE_READ, access.contains(Access::REMOTE_READ));
    rights.set(registration::Access::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE));
    let (mut pinned, buffers) = (Pinned::default(), [extent(memory)]);
    if memory.is_empty() || rights.is_empty() {
        return Ok(pinned);
    }
    let mut attributes = Attributes::new(&buffers, rights);
    // A cached registration would let a stale key write to whatever has the memory next.
    attributes.unshared = true;
    let atomic_device = context.atomic_device().filter(|_| access == Access::all());
    let devices = context
        .domains()
        .iter()
        .enumerate()
        .filter(|(_, domain)| domain.gpu_role().is_none())
        .filter_map(|(index, domain)| Some((index, domain, domain.registry()?)));
    for (index, domain, registry) in devices.take(MAX_DEVICES) {
        let runs_atomics = atomic_device.is_some_and(|iface| iface.index() == index);
        match registry
            .register_with(&attributes)
            .and_then(|pin| Ok((pin.authorize(buffers[0], rights)?, pin)))
        {
            Ok((keys, pin)) => {
                pinned.pins.push(pin);
                pinned.keys.push((label(domain), keys.remote.to_le_bytes().into()));
                pinned.atomics = pinned.atomics.or(runs_atomics.then(|| label(domain)));
            }
            Err(error) if runs_atomics => {
                return Err(Status::because(error.status(), format!("UCX_ATOMIC_MODE=device: {error}")));
            }
            Err(error) => {
                rucx_ucs::debug!("peers on {} will reach a region by messages: {error}", domain.name())
            }
        }
    }
    // Nothing tells us when a device has applied a peer's put.
    if !pinned.pins.is_empty() && access.contains(Access::REMOTE_WRITE) {
        memcheck::mark_defined(memory.start(), memory.len());
    }
    Ok(pinned)
}
