//! The receiving half of a byte stream: what has arrived, and who waits to read it.

use std::collections::VecDeque;

use rucx_ucs::{Error, Result};

use super::block::Block;
use super::buffer::{Buffer, Bytes};
use super::credit::Need;
use super::peer::PeerId;
use super::request::{Job, Request, Stage};
use super::types::{Cookie, EndpointId, Issued, RequestId};
use super::{Core, try_push};

/// The receiving half. Bytes wait only while no reader does.
#[derive(Default)]
pub(crate) struct Stream {
    arrived: VecDeque<Block>,
    /// How much of the first block has been read, and how much of all has not.
    read: usize,
    unread: usize,
    readers: VecDeque<RequestId>,
    /// Why no more will come.
    end: Option<Error>,
    is_listed: bool,
}

impl Request {
    /// How many of `available` bytes a reader takes, and whether it then has enough.
    fn appetite(&self, available: usize) -> (usize, bool) {
        let Job::StreamReceive { granule } = self.job else { return (0, true) };
        match self.end.min(self.done + available) {
            total if total == self.end => (total - self.done, true),
            total if total < granule => (available, false),
            total => (total - total % granule - self.done, true),
        }
    }
}

impl Core {
    pub(super) fn append_to_stream(&mut self, ep: EndpointId, mut part: Bytes<'_>) -> Result<()> {
        while let Some(endpoint) = self.endpoints.get_mut(ep).filter(|_| part.len() > 0) {
            let stream = &mut endpoint.stream;
            let Some(&id) = stream.readers.front() else {
                try_push(&mut stream.arrived, part.to_block()?)?;
                stream.unread += part.len();
                if let Some(peer) = self.peers.get_mut(endpoint.peer) {
                    self.budget.hold(&mut peer.account, part.len(), Need::Must);
                }
                if endpoint.is_claimed && !std::mem::replace(&mut stream.is_listed, true) {
                    try_push(&mut self.streams_ready, ep)?;
                }
                break;
            };
            let has_enough = self.requests.get_mut(id).is_none_or(|reader| {
                let (taken, has_enough) = reader.appetite(part.len());
                reader.buffer.write(reader.done, part.take(taken));
                (reader.done, part) = (reader.done + taken, part.skip(taken));
                has_enough
            });
            if has_enough {
                stream.readers.pop_front();
                self.complete(id);
            }
        }
        Ok(())
    }

    /// Lists a stream whose bytes came before its endpoint was made.
    pub(super) fn list_if_ready(&mut self, ep: EndpointId) -> Result<()> {
        match self
            .endpoints
            .get_mut(ep)
            .map(|endpoint| &mut endpoint.stream)
            .filter(|s| s.unread > 0 && !s.is_listed)
        {
            Some(stream) => try_push(&mut self.streams_ready, ep).map(|()| stream.is_listed = true),
            None => Ok(()),
        }
    }

    /// Receives a multiple of `granule` bytes, or fills the buffer.
    pub(super) fn stream_recv(
        &mut self,
        ep: EndpointId,
        into: &mut Buffer,
        granule: usize,
        cookie: Cookie,
    ) -> Result<Issued> {
        let peer = self.endpoint(ep)?.peer;
        self.dial(peer);
        into.prepare(into.len())?;
        self.endpoint_mut(ep)?.stream.readers.try_reserve(1)?;
        let id = self.add_receive(cookie, into, Job::StreamReceive { granule: granule.max(1) })?;
        let unread = self.endpoint(ep)?.stream.unread;
        let (wanted, has_enough) = self.requests.get_mut(id).map_or((0, true), |reader| {
            (reader.peer, reader.endpoint, reader.stage) = (peer, ep, Stage::Arriving { confirm: None });
            reader.appetite(unread)
        });
        self.read_arrived(ep, id, wanted);
        let stream = &mut self.endpoint_mut(ep)?.stream;
        match stream.end.clone() {
            _ if has_enough => self.complete(id),
            Some(error) => self.abort(id, error),
            None => stream.readers.push_back(id),
        }
        Ok(self.issued_into(id, into))
    }

    fn read_arrived(&mut self, ep: EndpointId, id: RequestId, wanted: usize) -> Option<()> {
        loop {
            let (endpoint, reader) = (self.endpoints.get_mut(ep)?, self.requests.get_mut(id)?);
            let (peer, stream) = (endpoint.peer, &mut endpoint.stream);
            let first = stream.arrived.front().filter(|_| reader.done < wanted)?;
            let (part, whole) = (Bytes::of(first).skip(stream.read).take(wanted - reader.done), first.len());
            reader.buffer.write(reader.done, part);
            reader.done += part.len();
            (stream.read, stream.unread) = (stream.read + part.len(), stream.unread - part.len());
            if stream.read == whole {
                stream.arrived.pop_front();
                stream.read = 0;
                self.release(peer, whole, Need::Must);
            }
        }
    }

    /// The next bytes as they lie, if any have come.
    pub(super) fn stream_take(&mut self, ep: EndpointId) -> Result<Option<Block>> {
        let peer = self.endpoint(ep)?.peer;
        self.dial(peer);
        let stream = &mut self.endpoint_mut(ep)?.stream;
        let Some(first) = stream.arrived.front_mut() else { return stream.end.clone().map_or(Ok(None), Err) };
        let whole = first.len();
        let block = if stream.read == 0 {
            std::mem::take(first)
        } else {
            Bytes::of(&first[stream.read..]).to_block()?
        };
        stream.arrived.pop_front();
        (stream.read, stream.unread) = (0, stream.unread - block.len());
        self.release(peer, whole, Need::Must);
        Ok(Some(block))
    }

    /// An endpoint on which bytes have come since it was last given, and are still unread.
    pub(super) fn stream_ready(&mut self) -> Option<EndpointId> {
        loop {
            let ep = self.streams_ready.pop_front()?;
            if let Some(stream) = self.endpoints.get_mut(ep).map(|endpoint| &mut endpoint.stream) {
                stream.is_listed = false;
                if stream.unread > 0 {
                    return Some(ep);
                }
            }
        }
    }

    /// Fails the waiting readers, and later ones once the bytes that have come are read.
    pub(super) fn end_stream(&mut self, ep: EndpointId, error: Error) {
        let Some(stream) = self.endpoints.get_mut(ep).map(|endpoint| &mut endpoint.stream) else { return };
        let error = stream.end.get_or_insert(error).clone();
        self.abort_readers(ep, &error);
    }

    pub(super) fn abort_readers(&mut self, ep: EndpointId, error: &Error) {
        let readers = self.endpoints.get_mut(ep).map(|endpoint| std::mem::take(&mut endpoint.stream.readers));
        readers.into_iter().flatten().for_each(|reader| self.abort(reader, error.clone()));
    }

    /// Gives back the credit of what a closed endpoint had not read.
    pub(super) fn discard_stream(&mut self, peer: PeerId, stream: Stream) {
        stream.arrived.into_iter().for_each(|block| self.release(peer, block.len(), Need::Must));
    }
}
