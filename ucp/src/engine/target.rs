//! Put, get and atomics that come as messages. Each is checked here, whatever its sender has checked.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{RemoteAddress, Span};

use super::Core;
use super::buffer::Bytes;
use super::channels::Channel;
use super::inbox::Destination;
use super::memory::{Access, Atomic};
use super::one_sided::{ANSWER_WINDOW, GET_PIECE};
use super::peer::PeerId;
use super::region::{Entry, RegionId, stale_key};
use super::wire::{Message, violation};

/// Where an operation is to take effect, and the peer's endpoint that started it.
pub(super) type Aim = (RegionId, RemoteAddress, Channel);

fn reach(entry: Option<&Entry>, at: RemoteAddress, len: usize, needs: Access) -> Result<Span> {
    let entry = entry.ok_or_else(stale_key)?;
    Ok(entry.memory.skip(entry.bounds.admit(at, len, needs)?).take(len))
}

impl Core {
    pub(super) fn on_put(
        &mut self,
        peer: PeerId,
        (region, at, from): Aim,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        self.served = true;
        let table = self.context.0.regions.read();
        let reached = reach(table.get(&region), at, total, Access::REMOTE_WRITE);
        if let Ok(memory) = reached.as_ref().copied()
            && part.len() == total
            && table.get(&region).is_some_and(|entry| entry.gpu.is_none())
        {
            // SAFETY: the region is writable while the table is being read, and `Bytes` are readable.
            unsafe { memory.copy_from(part.span()) };
            return Ok(());
        }
        drop(table);
        let into = match reached {
            Ok(_) => Destination::Region(region, at, from),
            Err(error) => {
                self.report_fault(peer, (region, at, from), error).map(|()| Destination::Nowhere)?
            }
        };
        self.flow(peer, into, total, part)
    }

    /// Returns once the puts that have come in messages are in the region.
    pub(super) fn settle_region(&self, region: RegionId) -> Result<()> {
        let table = self.context.0.regions.read();
        table.get(&region).and_then(|entry| entry.gpu.as_ref()).map_or(Ok(()), |gpu| gpu.settle())
    }

    pub(super) fn on_get(
        &mut self,
        peer: PeerId,
        region: RegionId,
        at: RemoteAddress,
        length: usize,
    ) -> Result<()> {
        if length > GET_PIECE {
            return Err(violation("it asked for too much at once"));
        }
        let context = self.context.clone();
        let table = context.0.regions.read();
        let mut answer = |bytes: Result<Bytes<'_>>| match bytes {
            Ok(bytes) => self.answer(peer, Ok(0), bytes),
            Err(error) => self.answer(peer, Err(error), Bytes::of(&[])),
        };
        let entry = table.get(&region);
        match (reach(entry, at, length, Access::REMOTE_READ), entry.and_then(|entry| entry.gpu.as_ref())) {
            (Ok(memory), Some(gpu)) => gpu.read(memory, answer),
            // SAFETY: the region is readable while the table is being read.
            (memory, _) => answer(memory.map(|memory| unsafe { Bytes::new(memory) })),
        }
    }

    pub(super) fn on_atomic(
        &mut self,
        peer: PeerId,
        (region, at, from): Aim,
        atomic: Atomic,
        fetches: bool,
    ) -> Result<()> {
        self.served = true;
        let old = self.context.0.regions.read().get(&region).ok_or_else(stale_key).and_then(|entry| {
            entry.bounds.admit_atomic(at, atomic)?;
            // SAFETY: it was admitted, and the region is valid while the table is being read.
            let apply = |memory| unsafe { entry.bounds.apply(memory, at, atomic) };
            entry.update(at.0.wrapping_sub(entry.bounds.start.0) as usize, atomic.width.bytes(), apply)
        });
        match old {
            old if fetches => self.answer(peer, old, Bytes::of(&[])),
            Err(error) => self.report_fault(peer, (region, at, from), error),
            Ok(_) => Ok(()),
        }
    }

    /// Messages take effect as they arrive, so all before it have.
    pub(super) fn on_flush(&mut self, peer: PeerId) -> Result<()> {
        self.answer(peer, Ok(0), Bytes::of(&[]))
    }

    pub(super) fn answer(&mut self, id: PeerId, result: Result<u64>, data: Bytes<'_>) -> Result<()> {
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        if peer.outbox.answer_bytes > ANSWER_WINDOW {
            return Err(violation("it keeps asking without reading the answers"));
        }
        if !peer.faulted.is_empty() {
            peer.faulted = Default::default();
        }
        self.served = true;
        let (failure, value) = (result.as_ref().err().map(Error::status), result.unwrap_or(0));
        self.post_with(id, Message::Answer { failure, value }, data);
        Ok(())
    }

    /// Tells the peer, where the next flush of the endpoint `of` then fails.
    #[cold]
    pub(super) fn report_fault(&mut self, id: PeerId, (region, at, of): Aim, error: Error) -> Result<()> {
        let peer = self.peers.get_mut(id).ok_or(Status::NotConnected)?;
        rucx_ucs::debug!("refused a one-sided operation of {peer}: {error}");
        // That flush needs an answer first, so one report between two answers is enough.
        let is_told = peer.faulted.remove(of);
        peer.faulted.insert(of..of.next());
        if !is_told {
            self.post(id, Message::Fault { failure: Some(error.status()), region, at, of });
        }
        Ok(())
    }
}
