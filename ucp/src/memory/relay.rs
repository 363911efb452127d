//! Slots of the host's memory that a GPU and an RDMA device both reach, for when they cannot reach each other.
#![allow(unsafe_code)]

use std::ops::Range;
use std::task::Poll;

use rucx_ucs::{Result, Status};
use rucx_uct::gpu::{Copying, Direction, Pinnable};
use rucx_uct::registration::{Access, Attributes, Region};
use rucx_uct::{Bytes, GpuRole, Mapping, Piece, Placement, Span};

use super::domains::Memory;
use crate::datatype::{Buffer, extent};
use crate::types::IfaceId;

/// Its fields drop in the order needed: neither a GPU nor a device is left with memory that has gone.
pub(crate) struct Relay {
    copies: [Option<Copying>; Relay::SLOTS],
    pins: Vec<(IfaceId, Region)>,
    _pinnable: Option<Pinnable>,
    memory: Mapping,
}

impl Relay {
    /// One for each stage of a transfer, and one to spare.
    pub const SLOTS: usize = 4;
    /// Long enough to hide the cost of starting a copy and of two messages.
    pub const SLOT: usize = 512 << 10;

    pub fn new(context: &Memory) -> Result<Relay> {
        let memory = Mapping::private(Relay::SLOTS * Relay::SLOT, Placement::ANYWHERE)?;
        let _pinnable = context.gpu_domain(GpuRole::Copying).map(|gpu| Pinnable::eager(gpu, memory.span()));
        Ok(Relay { copies: Default::default(), pins: Vec::new(), _pinnable, memory })
    }

    fn slot(&self, slot: usize) -> Span {
        self.memory.span().skip(slot * Relay::SLOT).take(Relay::SLOT)
    }

    /// The first `len` bytes of a slot, registered with a device.
    pub fn piece(&mut self, context: &Memory, iface: IfaceId, slot: usize, len: usize) -> Result<Piece> {
        let (all, access) = ([extent(self.memory.span())], Access::READ | Access::REMOTE_READ);
        let refusal =
            |error: rucx_uct::registration::RegistrationError| error.status().because(error.to_string());
        if self.pins.iter().all(|(pinned_for, _)| *pinned_for != iface) {
            let mut attributes = Attributes::new(&all, access);
            // So that the device has let go of it by the time that it is unmapped.
            attributes.unshared = true;
            let registry = context.domain(iface).registry().ok_or(Status::Unsupported)?;
            self.pins.try_reserve(1)?;
            self.pins.push((iface, registry.register_with(&attributes).map_err(refusal)?));
        }
        let (_, pin) = self.pins.iter().find(|(pinned_for, _)| *pinned_for == iface).ok_or(Status::NoElem)?;
        Ok(Piece { span: self.slot(slot).take(len), keys: pin.authorize(all[0], access).map_err(refusal)? })
    }

    /// Starts copying `range` of a request's buffer to or from a slot. The request may end only once
    /// [`Relay::poll`] has given the outcome, or after [`Relay::wait`].
    pub fn start(
        &mut self,
        slot: usize,
        buffer: &Buffer,
        range: Range<usize>,
        direction: Direction,
    ) -> Result<()> {
        let host = self.slot(slot).take(range.len());
        let Some(staged) = buffer.staged() else {
            (direction == Direction::ToDevice).then_some(()).ok_or(Status::Unsupported)?;
            // SAFETY: the slot is ours.
            buffer.write(range.start, unsafe { Bytes::new(host) });
            return Ok(());
        };
        // SAFETY: the copy is dropped before the slot, and `rndv_staged` sees to the buffer.
        self.copies[slot] = Some(unsafe { staged.start_copy(range.start, host, direction) }?);
        Ok(())
    }

    /// The outcome of the slot's copy.
    pub fn poll(&mut self, slot: usize) -> Poll<Result<()>> {
        let outcome = self.copies[slot].as_mut().map_or(Poll::Ready(Ok(())), Copying::poll);
        self.copies[slot].take_if(|_| outcome.is_ready());
        outcome
    }

    /// Returns once the GPU has finished with the slot, which takes no longer than one copy.
    pub fn wait(&mut self, slot: usize) {
        self.copies[slot] = None;
    }
}
