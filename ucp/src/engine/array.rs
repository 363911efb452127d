//! Atomics on arrays. The initiator's processor runs one on memory that it has mapped, and otherwise the target's.
#![allow(unsafe_code)]

use rucx_ucs::{Result, Status};
use rucx_uct::{RemoteAddress, Span};

use super::Core;
use super::block::Block;
use super::buffer::{Buffer, Bytes};
use super::channels::Channel;
use super::elements::{self, ArrayOp, Datatype};
use super::inbox::{Destination, landing_block};
use super::key::RemoteKey;
use super::memory::{Access, Bounds, misaligned};
use super::one_sided::GET_PIECE;
use super::peer::PeerId;
use super::region::{RegionId, stale_key};
use super::request::{Job, Request, Stage, done};
use super::types::{Cookie, EndpointId, Issued, RequestId};
use super::wire::{Message, Word, violation};

/// An atomic on an array, less its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Array {
    /// What to do.
    pub op: ArrayOp,
    /// What to do it to.
    pub datatype: Datatype,
    /// The array's length in bytes.
    pub length: usize,
}

impl Array {
    /// The longest, in bytes: as much as a target holds for one answer.
    pub const MAX_LENGTH: usize = GET_PIECE;

    pub(crate) fn check_length(self) -> Result<()> {
        let (length, size) = (self.length, self.datatype.size());
        if length > Array::MAX_LENGTH {
            let cause = format!("an atomic's array has {length} bytes; the limit is {}", Array::MAX_LENGTH);
            return Err(Status::ExceedsLimit.because(cause));
        }
        if !length.is_multiple_of(size) {
            return Err(
                Status::InvalidParam.because(format!("{length} bytes are not whole elements of {size}"))
            );
        }
        Ok(())
    }

    /// Its offset in the region, if a peer may run it at `at`.
    fn admit(self, bounds: Bounds, at: RemoteAddress) -> Result<usize> {
        self.check_length()?;
        if !at.0.is_multiple_of(self.datatype.size() as u64) {
            return Err(misaligned(at, self.datatype.size()));
        }
        bounds.admit(at, self.length, Access::all())
    }

    fn inputs_length(self) -> usize {
        self.length * self.op.inputs()
    }

    /// Runs it on the region at `memory`, and stores the old values unless `old` is empty.
    ///
    /// # Safety
    /// `memory` must be writable and as long as `bounds` says, `inputs` readable and of `inputs_length`, and
    /// `old` writable and empty or of the array's length.
    unsafe fn run(
        self,
        memory: Span,
        bounds: Bounds,
        at: RemoteAddress,
        inputs: Span,
        old: Span,
    ) -> Result<()> {
        self.datatype.check_supported()?;
        let target = memory.skip(self.admit(bounds, at)?).take(self.length);
        // A forged key can give an address whose alignment is not the mapping's.
        if !target.start().addr().is_multiple_of(self.datatype.size()) {
            return Err(misaligned(target.address(), self.datatype.size()));
        }
        // SAFETY: the checks above, and the caller's promise.
        unsafe { elements::apply(self.op, self.datatype, target, inputs, old) };
        Ok(())
    }

    /// [`Array::run`] at the side that started it.
    ///
    /// # Safety
    /// As for that.
    pub(super) unsafe fn run_mapped(
        self,
        memory: Span,
        bounds: Bounds,
        at: RemoteAddress,
        inputs: &Block,
        old: &Buffer,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let run = |old| unsafe { self.run(memory, bounds, at, inputs.span(), old) };
        match old.contiguous() {
            Some(old) => run(old),
            None => Block::new(old.len())
                .and_then(|copy| run(copy.span()).map(|()| old.write(0, Bytes::of(&copy)))),
        }
    }
}

impl Word for Array {
    fn encode(self) -> u64 {
        (self.length as u64) << 16 | (self.datatype as u64) << 8 | self.op as u64
    }

    fn decode(word: u64) -> Option<Array> {
        Some(Array {
            op: *ArrayOp::ALL.get(usize::from(word as u8))?,
            datatype: *Datatype::ALL.get(usize::from((word >> 8) as u8))?,
            length: Some((word >> 16) as usize).filter(|length| *length <= Array::MAX_LENGTH)?,
        })
    }
}

/// What a peer has asked for.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub region: RegionId,
    pub at: RemoteAddress,
    pub array: Array,
    pub fetches: bool,
    pub from: Channel,
}

impl Core {
    /// `old` is empty unless the old values are wanted.
    pub(super) fn array_atomic(
        &mut self,
        ep: EndpointId,
        (array, inputs): (Array, Block),
        at: RemoteAddress,
        key: &RemoteKey,
        old: &mut Buffer,
        cookie: Cookie,
    ) -> Result<Issued> {
        array.admit(key.0.bounds, at)?;
        let length = array.length;
        if inputs.len() != array.inputs_length() || ![0, length].contains(&old.len()) {
            let cause = format!(
                "{:?} on {length} bytes needs {} of inputs, and room for {length}",
                array.op,
                array.inputs_length()
            );
            return Err(Status::InvalidParam.because(cause));
        }
        if key.0.packed.atomics.is_some() {
            return Err(Status::Unsupported.because(
                "the region's atomics are run by a device (UCX_ATOMIC_MODE=device), which has none on arrays",
            ));
        }
        if length == 0 {
            return Ok(done(0));
        }
        old.prepare(length)?;
        self.enqueue_into(ep, old, cookie, Job::Array { key: key.clone(), at, array, inputs })
    }

    /// Gives the array's length, unless it must wait.
    pub(super) fn send_array(&mut self, id: RequestId, region: RegionId) -> Option<usize> {
        let &Request { job: Job::Array { at, array, .. }, peer, endpoint, end, .. } =
            self.requests.get(id)?
        else {
            return None;
        };
        let fetches = end > 0;
        if fetches {
            self.await_answer(peer, id, end)?;
        } else {
            self.note_unconfirmed(peer, endpoint);
        }
        let request = self.requests.get_mut(id)?;
        let Job::Array { inputs, .. } = &mut request.job else { return None };
        let inputs = std::mem::take(inputs);
        request.stage = Stage::Asked;
        self.post_with(
            peer,
            Message::Array { region, at, array, fetches, from: self.origin(endpoint) },
            Bytes::of(&inputs),
        );
        if !fetches {
            self.complete_after_post(peer, id);
        }
        Some(array.length)
    }

    pub(super) fn on_array(
        &mut self,
        peer: PeerId,
        order: Order,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        if total != order.array.inputs_length() {
            return Err(violation("an atomic's inputs do not suit its array"));
        }
        if part.len() == total {
            return self.serve_array(peer, order, part);
        }
        self.flow(peer, Destination::Array(order, landing_block(total)?), total, part)
    }

    /// `inputs` must be the whole payload that `on_array` has accepted.
    pub(super) fn serve_array(&mut self, peer: PeerId, order: Order, inputs: Bytes<'_>) -> Result<()> {
        let Order { region, at, array, fetches, from } = order;
        self.served = true;
        let old = Block::new(if fetches { array.length } else { 0 }).and_then(|old| {
            let table = self.context.0.regions.read();
            let entry = table.get(&region).ok_or_else(stale_key)?;
            // SAFETY: the region is valid while the table is being read, and the lengths are the array's.
            let run = |memory| unsafe { array.run(memory, entry.bounds, at, inputs.span(), old.span()) };
            entry.update(array.admit(entry.bounds, at)?, array.length, run)?.map(|()| old)
        });
        match old {
            Ok(old) if fetches => self.answer(peer, Ok(0), Bytes::of(&old)),
            Ok(_) => Ok(()),
            Err(error) if fetches => self.answer(peer, Err(error), Bytes::of(&[])),
            Err(error) => self.report_fault(peer, (region, at, from), error),
        }
    }
}
