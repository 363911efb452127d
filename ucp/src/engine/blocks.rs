//! A list of puts or of gets that ends as one operation.
//!
//! Each block is an ordinary request, so it takes whichever way a single one would, under the same flow control. The
//! list's own request is a checkpoint behind them in the peer's queue: it ends once they have all taken effect.
//!
//! A put has no answer, and its target reports only the first refusal after each answer. So a list of puts also has a
//! checkpoint before it, and whatever is refused between the two is the list's.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{RemoteAddress, Span};

use super::Core;
use super::buffer::{Buffer, Data};
use super::calls::Entered;
use super::key::RemoteKey;
use super::memory::{Access, Bounds};
use super::notice::Notice;
use super::peer::PeerId;
use super::region::RegionId;
use super::request::{Job, Owner, Request, Stage};
use super::source::Source;
use super::types::{Cookie, EndpointId, Issued, RequestId};

/// One block of a list: memory of ours, and as many bytes of a peer's region.
pub struct BlockTransfer<'a> {
    /// Our side. It may be in pieces.
    pub local: &'a [Span],
    /// Where the peer's side starts.
    pub remote: RemoteAddress,
    /// The region that it lies in.
    pub key: &'a RemoteKey,
}

/// Which way the blocks of a list go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Into the peer's regions.
    Put,
    /// Out of them.
    Get,
}

impl Direction {
    fn needs(self) -> Access {
        if self == Direction::Put { Access::REMOTE_WRITE } else { Access::REMOTE_READ }
    }
}

/// A request that ends once the one-sided operations queued before it have taken effect.
pub(crate) enum Checkpoint {
    /// Before the blocks of this list of puts.
    Before(RequestId),
    After(Box<List>),
}

#[derive(Default)]
pub(crate) struct List {
    /// Where each block lies at the peer.
    places: Vec<(RegionId, Bounds)>,
    /// The requests that outlasted their start, and the block that each is for.
    parts: Vec<(RequestId, usize)>,
    /// The first failure.
    error: Option<Error>,
}

impl List {
    fn fail(&mut self, block: impl FnOnce(&List) -> Option<usize>, error: Error) {
        if self.error.is_none() {
            self.error = Some(block(self).map_or(error.clone(), |block| in_block(block, &error)));
        }
    }
}

/// The failure of a list, given that of its block number `index`.
#[cold]
pub(crate) fn in_block(index: usize, error: &Error) -> Error {
    error.context(format_args!("block {index}"))
}

/// Our side of a block.
enum Local<'a> {
    Source(Source<'a>),
    Sink(Buffer),
}

impl Entered<'_> {
    /// Puts or gets each of `blocks`, and ends once all have landed. If one lies outside its region or lacks the right,
    /// none starts. An error names the block that failed, counting from 0.
    ///
    /// # Safety
    /// As for [`Entered::put`] and [`Entered::get`].
    pub unsafe fn transfer_blocks<'a>(
        &self,
        ep: EndpointId,
        direction: Direction,
        blocks: impl ExactSizeIterator<Item = BlockTransfer<'a>>,
        cookie: Cookie,
    ) -> Result<Issued> {
        let (mut list, mut ready) = (Box::<List>::default(), Vec::new());
        ready.try_reserve_exact(blocks.len())?;
        list.places.try_reserve_exact(blocks.len())?;
        for (index, BlockTransfer { local, remote, key }) in blocks.enumerate() {
            let place = Bounds { start: remote, len: Span::total(local), access: direction.needs() };
            // As for a single operation, an empty block may lie anywhere.
            if place.len > 0 {
                key.0
                    .bounds
                    .admit(remote, place.len, place.access)
                    .map_err(|error| in_block(index, &error))?;
            }
            // SAFETY: the caller's promise.
            let local = unsafe {
                match direction {
                    Direction::Put => Source::new(Data::Pieces(local)).map(Local::Source),
                    Direction::Get => Buffer::sink(Data::Pieces(local)).map(Local::Sink),
                }
            };
            ready.push((local.map_err(|error| in_block(index, &error))?, place, key));
            list.places.push((key.0.packed.region, place));
        }
        self.act(|core| core.start_list(ep, direction, list, &mut ready, cookie))
    }
}

impl Core {
    fn start_list(
        &mut self,
        ep: EndpointId,
        direction: Direction,
        list: Box<List>,
        blocks: &mut [(Local<'_>, Bounds, &RemoteKey)],
        cookie: Cookie,
    ) -> Result<Issued> {
        let peer = self.endpoint(ep)?.peer;
        let checkpoint = |job| Request::new(cookie, Buffer::default(), Job::Checkpoint(job), peer, ep);
        self.reserve_request()?;
        let whole = self.requests.insert(checkpoint(Checkpoint::After(list)));
        if direction == Direction::Put {
            match self.reserve_operation(peer) {
                Ok(()) => {
                    self.enqueue(Request { owner: Owner::Worker, ..checkpoint(Checkpoint::Before(whole)) });
                }
                Err(error) => self.abort(whole, error),
            }
        }
        for (index, (local, place, key)) in blocks.iter_mut().enumerate() {
            if self.list(whole).is_none_or(|list| list.error.is_some()) {
                break;
            }
            if let Err(error) = self.start_block(ep, (whole, index), local, *place, key) {
                self.list(whole).into_iter().for_each(|list| list.fail(|_| Some(index), error.clone()));
            }
        }
        // For the stores to mapped memory.
        fence(Ordering::SeqCst);
        match self.reserve_operation(peer) {
            Ok(()) => self.queue_up(whole),
            Err(error) => self.abort(whole, error),
        }
        Ok(self.issued(whole))
    }

    fn start_block(
        &mut self,
        ep: EndpointId,
        block @ (whole, _): (RequestId, usize),
        local: &mut Local<'_>,
        Bounds { start, len, access }: Bounds,
        key: &RemoteKey,
    ) -> Result<()> {
        // A request that has started must be adopted.
        self.list(whole).ok_or(Status::NoElem)?.parts.try_reserve(2)?;
        let issued = match local {
            Local::Source(source) => self.put(ep, source, start, key, Cookie::default()),
            Local::Sink(buffer) => self.get(ep, buffer, start, key, Cookie::default()),
        };
        self.adopt(block, issued?)?;
        if key.is_counted() && len > 0 {
            // SAFETY: there is no buffer.
            let nothing = &mut unsafe { Source::new(Data::Bytes(Span::EMPTY)) }?;
            let notice = Notice { length: len, access, data: None };
            let issued = self.notify(ep, nothing, start, key, notice, Cookie::default())?;
            self.adopt(block, issued)?;
        }
        Ok(())
    }

    /// Makes an operation that has just been started a part of a list.
    fn adopt(&mut self, (whole, index): (RequestId, usize), issued: Issued) -> Result<()> {
        match issued {
            Issued::Done(outcome) => outcome.error.map_or(Ok(()), Err),
            Issued::Pending(id) => {
                let part = self.requests.get_mut(id).ok_or(Status::NoElem)?;
                (part.is_part, part.cookie) = (true, Cookie(whole.0 as usize));
                self.list(whole).ok_or(Status::NoElem)?.parts.push((id, index));
                Ok(())
            }
        }
    }

    fn list(&mut self, whole: RequestId) -> Option<&mut List> {
        match &mut self.requests.get_mut(whole)?.job {
            Job::Checkpoint(Checkpoint::After(list)) => Some(list),
            _ => None,
        }
    }

    /// Tells a list that its part `id`, which had this `cookie`, has failed.
    #[cold]
    pub(super) fn fail_part(&mut self, id: RequestId, cookie: Cookie, error: Error) {
        if let Some(list) = self.list(RequestId(cookie.0 as u64)) {
            list.fail(|list| list.parts.iter().find(|part| part.0 == id).map(|part| part.1), error);
        }
    }

    /// Tells the list of puts that the peer is applying of a refusal. Gives that back if there is none.
    pub(super) fn refuse_block(
        &mut self,
        peer: PeerId,
        (region, at): (RegionId, RemoteAddress),
        error: Error,
    ) -> Option<Error> {
        // The peer has had all that came before, so no checkpoint may still seem to wait for the transport.
        self.end_departed(peer);
        let Some(list) = self.peers.get(peer).map(|peer| peer.applying).and_then(|whole| self.list(whole))
        else {
            return Some(error);
        };
        let is_hit = |(id, place): &(RegionId, Bounds)| *id == region && place.holds(at);
        list.fail(|list| list.places.iter().position(is_hit), error);
        None
    }

    /// Gives a list's parts the owner that the list has just been given.
    pub(super) fn disown_parts(&mut self, whole: RequestId, owner: Owner) {
        let mut next = 0;
        while let Some(&(part, _)) = self.list(whole).and_then(|list| list.parts.get(next)) {
            if let Some(part) = self.requests.get_mut(part) {
                part.owner = owner;
            }
            next += 1;
        }
    }

    /// The failure of a checkpoint that has ended, perhaps by an abort. No part of its list outlives this.
    pub(super) fn end_checkpoint(
        &mut self,
        request: &Request,
        checkpoint: &Checkpoint,
        error: Option<Error>,
    ) -> Option<Error> {
        let list = match checkpoint {
            Checkpoint::After(list) => list,
            Checkpoint::Before(whole) => {
                // One that was aborted says nothing of how far the peer has come.
                self.peers.get_mut(request.peer).filter(|_| error.is_none())?.applying = *whole;
                return None;
            }
        };
        let mut failure = list.error.clone();
        for &(part, index) in &list.parts {
            match (self.requests.get(part).map(|part| part.stage), &error) {
                (None, _) => {}
                (Some(Stage::Held), None) => self.complete(part),
                (Some(_), error) => {
                    let error = error.clone().unwrap_or_else(|| Status::Canceled.into());
                    failure.get_or_insert_with(|| in_block(index, &error));
                    self.abort(part, error);
                }
            }
        }
        // A peer that says goodbye has not answered, but has told how much it applied.
        let has_lost = self.endpoints.get(request.endpoint).is_none_or(|endpoint| endpoint.has_lost);
        let departed = self.peers.get(request.peer).filter(|peer| peer.error.is_some());
        failure.or(error.and_then(|error| departed.map_or(Some(error), |peer| peer.loss(has_lost))))
    }
}
