//! The receiving half of a byte stream: what has arrived, and who waits to read it.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use rucx_ucs::{Error, Result, Status};

use super::block::HeapBuf;
use super::buffer::{Buffer, Bytes};
use super::completions::Completions;
use super::credit::Class;
use super::matcher::{Ordinal, reserve_among_live};
use super::peer::ConnId;
use super::request::{Job, Request, Stage};
use super::types::{UserData, EndpointId, Started, RequestId};
use super::{Core, try_push};

/// A stream's bytes wait on the heap until so much is buffered. They are freed in order, and so leave no holes.
const ON_HEAP: usize = 2 << 20;
/// Only a read whose output is still untaken needs its jumps, so the oldest are forgotten.
const KEPT_JUMPS: usize = 1024;

/// The receiving half. Bytes wait only while no reader does.
#[derive(Default)]
pub(crate) struct Stream {
    arrived: VecDeque<HeapBuf>,
    /// How much of the first block has been read, and how much of all has not.
    read: usize,
    unread: usize,
    /// Some may have been cancelled. Only the first can have bytes.
    readers: VecDeque<RequestId>,
    /// How many bytes have been read for the first time.
    passed: u64,
    /// What dropped reads have put back, with how much of each block has been read again. It is charged to no peer.
    returned: BTreeMap<Ordinal, (HeapBuf, usize)>,
    /// Where a reader's bytes broke off, since another read had the next ones, and where they went on.
    jumps: BTreeMap<Ordinal, Ordinal>,
    /// The byte after the last that a reader was given.
    read_to: Ordinal,
    /// Whether bytes could not be put back, so that no later ones may be read.
    has_gap: bool,
    /// Why no more will come.
    end: Option<Error>,
    is_listed: bool,
}

impl Ordinal {
    fn after(self, bytes: usize) -> Ordinal {
        Ordinal(self.0 + bytes as u64)
    }
}

impl Stream {
    /// Counts `len` bytes as read for the first time, and gives the ordinal of the first.
    #[inline(always)]
    fn pass(&mut self, len: usize) -> Ordinal {
        let first = Ordinal(self.passed + 1);
        self.passed += len as u64;
        first
    }

    /// Gives a reader the bytes from `first` on, and notes where in the stream they lay.
    #[inline(always)]
    fn give(
        &mut self,
        (id, reader): (RequestId, &mut Request),
        first: Ordinal,
        part: Bytes<'_>,
        ends: &mut Completions,
    ) {
        if reader.done == 0 && part.len() > 0 {
            ends.set_ordinal(id, first);
        } else if reader.done > 0 && first != self.read_to {
            self.jumps.insert(self.read_to, first);
            if self.jumps.len() > KEPT_JUMPS {
                self.jumps.pop_first();
            }
        }
        reader.buffer.write(reader.done, part);
        (reader.done, self.read_to) = (reader.done + part.len(), first.after(part.len()));
    }

    /// Puts the bytes of one read back where they lay.
    fn put_back(&mut self, mut first: Ordinal, block: HeapBuf) -> Result<()> {
        let mut done = 0;
        self.unread += block.len();
        while done < block.len() {
            let jump = self.jumps.range(first.after(1)..first.after(block.len() - done)).next();
            let Some((&from, &to)) = jump else {
                self.returned.insert(first, (block, done));
                break;
            };
            let len = (from.0 - first.0) as usize;
            self.jumps.remove(&from);
            self.returned.insert(first, (Bytes::of(&block).skip(done).take(len).to_block()?, 0));
            (first, done) = (to, done + len);
        }
        Ok(())
    }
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

/// What is left of a block of which some may have been `read`. The block may be left empty.
fn rest_of(block: &mut HeapBuf, read: usize) -> Result<HeapBuf> {
    if read == 0 { Ok(mem::take(block)) } else { Bytes::of(&block[read..]).to_block() }
}

impl Core {
    pub(crate) fn append_to_stream(&mut self, ep: EndpointId, mut part: Bytes<'_>) -> Result<()> {
        while let Some(endpoint) = self.endpoints.get_mut(ep).filter(|e| part.len() > 0 && !e.stream.has_gap)
        {
            let stream = &mut endpoint.stream;
            let Some(&id) = stream.readers.front() else { return self.keep_for_stream(ep, part) };
            let has_enough = self.requests.get_mut(id).is_none_or(|reader| {
                let (taken, has_enough) = reader.appetite(part.len());
                let first = stream.pass(taken);
                stream.give((id, reader), first, part.take(taken), &mut self.completed);
                part = part.skip(taken);
                has_enough
            });
            if has_enough {
                stream.readers.pop_front();
                self.complete(id);
            }
        }
        Ok(())
    }

    fn keep_for_stream(&mut self, ep: EndpointId, part: Bytes<'_>) -> Result<()> {
        let block = self.waiting_block(part.len(), part, ON_HEAP)?;
        let Some(endpoint) = self.endpoints.get_mut(ep) else { return Ok(()) };
        try_push(&mut endpoint.stream.arrived, block)?;
        endpoint.stream.unread += part.len();
        if let Some(peer) = self.peers.get_mut(endpoint.peer) {
            self.budget.hold(&mut peer.account, part.len(), Class::Stream);
        }
        if endpoint.is_claimed { self.list_if_ready(ep) } else { Ok(()) }
    }

    /// Puts back what a read that has ended took from `first` on. The waiting readers start again from there.
    pub(crate) fn return_to_stream(&mut self, ep: EndpointId, first: Ordinal, data: Result<HeapBuf>) {
        let returned = self.endpoint_mut(ep).and_then(|endpoint| match endpoint.stream.has_gap {
            true => Ok(()),
            false => endpoint.stream.put_back(first, data?),
        });
        let rewound = returned.and_then(|()| self.rewind_reader(ep));
        self.resume_stream(ep, rewound);
    }

    /// Cancels the reader that has some of its bytes, and puts those back.
    pub(crate) fn recall_reader(&mut self, ep: EndpointId, id: RequestId) {
        let rewound = self.rewind_reader(ep);
        self.abort(id, Status::Canceled.into());
        self.resume_stream(ep, rewound);
    }

    fn rewind_reader(&mut self, ep: EndpointId) -> Result<()> {
        let Some(stream) = self.endpoints.get_mut(ep).map(|endpoint| &mut endpoint.stream) else {
            return Ok(());
        };
        let first = stream.readers.front().and_then(|&id| Some((id, self.requests.get_mut(id)?)));
        let Some((id, reader)) = first.filter(|(_, reader)| reader.done > 0) else { return Ok(()) };
        let (first, len) = (self.completed.set_ordinal(id, Ordinal::NONE), mem::take(&mut reader.done));
        stream.put_back(first, HeapBuf::copy_of_sink(&reader.buffer, len)?)
    }

    /// Serves the waiting readers from what was put back, or ends the stream if that has failed.
    fn resume_stream(&mut self, ep: EndpointId, returned: Result<()>) -> Option<()> {
        if let Err(error) = returned {
            let endpoint = self.endpoints.get_mut(ep)?;
            let error = error.context("a dropped read could not put its bytes back");
            let (peer, readers) = (endpoint.peer, mem::take(&mut endpoint.stream.readers));
            let ended = Stream { readers, end: Some(error.clone()), has_gap: true, ..Stream::default() };
            let unread = mem::replace(&mut endpoint.stream, ended);
            self.abort_readers(ep, &error);
            self.discard_stream(peer, unread);
            return None;
        }
        loop {
            let stream = &mut self.endpoints.get_mut(ep)?.stream;
            let Some(&id) = stream.readers.front().filter(|_| stream.unread > 0) else {
                return self.list_if_ready(ep).ok();
            };
            let (wanted, has_enough) =
                self.requests.get(id).map_or((0, true), |reader| reader.appetite(stream.unread));
            if has_enough {
                stream.readers.pop_front();
            }
            self.read_arrived(ep, id, wanted);
            if !has_enough {
                return None;
            }
            self.complete(id);
        }
    }

    /// Lists a stream that has unread bytes.
    pub(crate) fn list_if_ready(&mut self, ep: EndpointId) -> Result<()> {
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
    pub(crate) fn stream_recv(
        &mut self,
        ep: EndpointId,
        into: &mut Buffer,
        granule: usize,
        user_data: UserData,
    ) -> Result<Started> {
        let peer = self.endpoint(ep)?.peer;
        self.dial(peer);
        into.prepare(into.len())?;
        if let Some(endpoint) = self.endpoints.get_mut(ep) {
            reserve_among_live(&mut endpoint.stream.readers, |id| self.requests.get(id).is_some())?;
        }
        let id = self.add_receive(user_data, into, Job::StreamReceive { granule: granule.max(1) })?;
        let unread = self.endpoint(ep)?.stream.unread;
        let (wanted, has_enough) = self.requests.get_mut(id).map_or((0, true), |reader| {
            (reader.peer, reader.endpoint, reader.stage) = (peer, ep, Stage::Arriving { confirm: None });
            reader.appetite(unread)
        });
        self.read_arrived(ep, id, wanted);
        self.completed.taken_at_once = self.completed.ordinal(id);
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
            let room = wanted.checked_sub(reader.done).filter(|room| *room > 0)?;
            if let Some((first, (block, read))) = stream.returned.pop_first() {
                let part = Bytes::of(&block).skip(read).take(room);
                let len = part.len();
                stream.give((id, reader), first, part, &mut self.completed);
                stream.unread -= len;
                if read + len < block.len() {
                    stream.returned.insert(first.after(len), (block, read + len));
                }
                continue;
            }
            let block = mem::take(stream.arrived.front_mut()?);
            let part = Bytes::of(&block).skip(stream.read).take(room);
            let first = stream.pass(part.len());
            stream.give((id, reader), first, part, &mut self.completed);
            (stream.read, stream.unread) = (stream.read + part.len(), stream.unread - part.len());
            if stream.read < block.len() {
                stream.arrived[0] = block;
            } else {
                stream.arrived.pop_front();
                stream.read = 0;
                self.release(peer, block.len(), Class::Stream);
                self.unexpected.pool.trim_below(self.budget.buffered);
            }
        }
    }

    /// The next bytes as they lie, if any have come.
    pub(crate) fn stream_take(&mut self, ep: EndpointId) -> Result<Option<HeapBuf>> {
        let peer = self.endpoint(ep)?.peer;
        self.dial(peer);
        let stream = &mut self.endpoint_mut(ep)?.stream;
        if let Some(mut entry) = stream.returned.first_entry() {
            let (first, read) = entry.get_mut();
            let block = rest_of(first, *read)?;
            entry.remove();
            stream.unread -= block.len();
            return Ok(Some(block));
        }
        let Some(first) = stream.arrived.front_mut() else { return stream.end.clone().map_or(Ok(None), Err) };
        let (whole, block) = (first.len(), rest_of(first, stream.read)?);
        stream.pass(block.len());
        stream.arrived.pop_front();
        (stream.read, stream.unread) = (0, stream.unread - block.len());
        self.release(peer, whole, Class::Stream);
        self.unexpected.pool.trim_below(self.budget.buffered);
        Ok(Some(block))
    }

    /// An endpoint on which bytes have come since it was last given, and are still unread.
    pub(crate) fn stream_ready(&mut self) -> Option<EndpointId> {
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
    pub(crate) fn end_stream(&mut self, ep: EndpointId, error: Error) {
        let Some(stream) = self.endpoints.get_mut(ep).map(|endpoint| &mut endpoint.stream) else { return };
        let error = stream.end.get_or_insert(error).clone();
        self.abort_readers(ep, &error);
    }

    pub(crate) fn abort_readers(&mut self, ep: EndpointId, error: &Error) {
        let readers = self.endpoints.get_mut(ep).map(|endpoint| mem::take(&mut endpoint.stream.readers));
        readers.into_iter().flatten().for_each(|reader| self.abort(reader, error.clone()));
    }

    /// Gives `to`, which has had nothing yet, the bytes that wait unread at `from`.
    pub(crate) fn move_unread(&mut self, from: EndpointId, to: EndpointId) -> Option<()> {
        let stream = &mut self.endpoints.get_mut(from)?.stream;
        let unread =
            (mem::take(&mut stream.arrived), mem::take(&mut stream.read), mem::take(&mut stream.unread));
        let stream = &mut self.endpoints.get_mut(to)?.stream;
        (stream.arrived, stream.read, stream.unread) = unread;
        self.list_if_ready(to).ok()
    }

    /// Gives back the credit of what a closed endpoint had not read.
    pub(crate) fn discard_stream(&mut self, peer: ConnId, stream: Stream) {
        stream.arrived.into_iter().for_each(|block| self.release(peer, block.len(), Class::Stream));
    }
}
