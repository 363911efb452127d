//! The receiving halves of byte streams: what has arrived, and giving it to those who wait to read it.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use rucx_ucs::{Result, Status};
use rucx_uct::Bytes;
use rustc_hash::FxHashMap;

use crate::collections::try_push;
use crate::conn::{Cx, ending, flow, ledger};
use crate::datatype::{Buffer, HeapBuf};
use crate::request::{Op, Place, Request, Stage};
use crate::types::{Class, EndpointId, Ordinal, RequestId, Started, UserData};

/// A stream's bytes wait on the heap until so much is buffered. They are freed in order, and so leave no holes.
const ON_HEAP: usize = 2 << 20;
/// Only a read whose output is still untaken needs its jumps, so the oldest are forgotten.
const KEPT_JUMPS: usize = 1024;

/// Bytes wait only while no reader does. Only the first reader can have bytes.
#[derive(Default)]
struct Stream {
    arrived: VecDeque<HeapBuf>,
    /// How much of the first block has been read, and how much of all has not.
    read: usize,
    unread: usize,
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
    is_listed: bool,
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
    fn give(&mut self, reader: &mut Request, first: Ordinal, part: Bytes<'_>) {
        if reader.done == 0 && !part.is_empty() {
            reader.ordinal = first;
        } else if reader.done > 0 && first != self.read_to {
            self.jumps.insert(self.read_to, first);
            if self.jumps.len() > KEPT_JUMPS {
                self.jumps.pop_first();
            }
        }
        reader.buffer.write(reader.done, part);
        (reader.done, self.read_to) = (reader.done + part.len(), first.after(part.len()));
        reader.length = reader.done;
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
            self.returned.insert(first, (HeapBuf::copy_of(block.bytes().skip(done).take(len))?, 0));
            (first, done) = (to, done + len);
        }
        Ok(())
    }
}

/// How many of `available` bytes a reader takes, and whether it then has enough.
fn appetite(reader: &Request, available: usize) -> (usize, bool) {
    let Op::StreamReceive { granule } = reader.op else { return (0, true) };
    match reader.end.min(reader.done + available) {
        total if total == reader.end => (total - reader.done, true),
        total if total < granule => (available, false),
        total => (total - total % granule - reader.done, true),
    }
}

/// What is left of a block of which some may have been `read`. The block may be left empty.
fn rest_of(block: &mut HeapBuf, read: usize) -> Result<HeapBuf> {
    if read == 0 { Ok(mem::take(block)) } else { HeapBuf::copy_of(block.bytes().skip(read)) }
}

fn first_reader(cx: &mut Cx, ep: EndpointId) -> Option<(RequestId, &mut Request)> {
    let id = cx.endpoints.get(ep)?.ledger().reading.first()?;
    Some((id, cx.requests.get_mut(id)?))
}

#[derive(Default)]
pub(crate) struct Streams {
    /// Of the open endpoints that have used theirs.
    all: FxHashMap<EndpointId, Stream>,
    ready: VecDeque<EndpointId>,
}

impl Streams {
    fn of(&mut self, ep: EndpointId) -> Result<&mut Stream> {
        self.all.try_reserve(1)?;
        Ok(self.all.entry(ep).or_default())
    }

    /// The same for what may be its first use, after which its connection is never given up.
    fn open(&mut self, cx: &mut Cx, ep: EndpointId) -> Result<&mut Stream> {
        self.all.try_reserve(1)?;
        Ok(self.all.entry(ep).or_insert_with(|| {
            if let Some(endpoint) = cx.endpoints.get_mut(ep) {
                endpoint.has_stream = true;
            }
            Stream::default()
        }))
    }

    pub fn append(&mut self, cx: &mut Cx, ep: EndpointId, mut part: Bytes<'_>) -> Result<()> {
        let Ok(conn) = cx.endpoint(ep).map(|endpoint| endpoint.conn) else { return Ok(()) };
        let stream = self.open(cx, ep)?;
        while !part.is_empty() && !stream.has_gap {
            let Some((id, reader)) = first_reader(cx, ep) else {
                let mut block = cx.waiting_room(part.len(), ON_HEAP)?;
                block.room().copy_from(part);
                try_push(&mut stream.arrived, block)?;
                stream.unread += part.len();
                flow::hold(cx, conn, part.len(), Class::Stream)?;
                return self.list_if_ready(cx, ep);
            };
            let (taken, has_enough) = appetite(reader, part.len());
            let first = stream.pass(taken);
            stream.give(reader, first, part.take(taken));
            part = part.skip(taken);
            if has_enough {
                ending::complete(cx, id);
            }
        }
        Ok(())
    }

    /// Lists a stream that has unread bytes, if the program has its endpoint.
    pub fn list_if_ready(&mut self, cx: &Cx, ep: EndpointId) -> Result<()> {
        let is_claimed = cx.endpoints.get(ep).is_some_and(|endpoint| endpoint.is_claimed);
        match self.all.get_mut(&ep).filter(|stream| is_claimed && stream.unread > 0 && !stream.is_listed) {
            Some(stream) => try_push(&mut self.ready, ep).map(|()| stream.is_listed = true),
            None => Ok(()),
        }
    }

    /// An endpoint on which bytes have come since it was last given, and are still unread.
    pub fn next_ready(&mut self) -> Option<EndpointId> {
        std::iter::from_fn(|| self.ready.pop_front()).find(|ep| {
            self.all.get_mut(ep).is_some_and(|stream| {
                stream.is_listed = false;
                stream.unread > 0
            })
        })
    }

    /// Receives a multiple of `granule` bytes, or fills the buffer.
    pub fn receive(
        &mut self,
        cx: &mut Cx,
        ep: EndpointId,
        into: &mut Buffer,
        granule: usize,
        user_data: UserData,
    ) -> Result<Started> {
        let (conn, end) = cx.using(ep, |endpoint| (endpoint.conn, endpoint.stream_end.clone()))?;
        cx.dial(conn);
        into.prepare(into.len())?;
        into.keep_partial();
        let unread = self.open(cx, ep)?.unread;
        let (id, reader) =
            cx.requests.add(user_data, Op::StreamReceive { granule: granule.max(1) }, into, (conn, ep))?;
        (reader.stage, reader.length) = (Stage::Arriving { synchronous: None }, 0);
        let (wanted, has_enough) = appetite(reader, unread);
        self.read_arrived(cx, ep, id, wanted);
        match end {
            _ if has_enough => ending::complete(cx, id),
            Some(error) => ending::abort(cx, id, error),
            None => ledger::move_to(cx, id, Place::Reading),
        }
        Ok(Started::Pending(id))
    }

    /// Gives a reader `count` more of the bytes that wait.
    fn read_arrived(&mut self, cx: &mut Cx, ep: EndpointId, id: RequestId, mut count: usize) -> Option<()> {
        let (stream, conn) = (self.all.get_mut(&ep)?, cx.endpoints.get(ep)?.conn);
        while count > 0 {
            let reader = cx.requests.get_mut(id)?;
            let len = if let Some((first, (block, read))) = stream.returned.pop_first() {
                let part = block.bytes().skip(read).take(count);
                let len = part.len();
                stream.give(reader, first, part);
                if read + len < block.len() {
                    stream.returned.insert(first.after(len), (block, read + len));
                }
                len
            } else {
                let block = mem::take(stream.arrived.front_mut()?);
                let part = block.bytes().skip(stream.read).take(count);
                let (len, first) = (part.len(), stream.pass(part.len()));
                stream.give(reader, first, part);
                stream.read += len;
                if stream.read < block.len() {
                    stream.arrived[0] = block;
                } else {
                    stream.arrived.pop_front();
                    drop(block);
                    flow::release(cx, conn, mem::take(&mut stream.read), Class::Stream);
                }
                len
            };
            (stream.unread, count) = (stream.unread - len, count - len);
        }
        Some(())
    }

    /// The next bytes as they lie, if any have come.
    pub fn take(&mut self, cx: &mut Cx, ep: EndpointId) -> Result<Option<HeapBuf>> {
        let (conn, end) = cx.using(ep, |endpoint| (endpoint.conn, endpoint.stream_end.clone()))?;
        cx.dial(conn);
        let Some(stream) = self.all.get_mut(&ep).filter(|stream| stream.unread > 0) else {
            return end.map_or(Ok(None), Err);
        };
        if let Some(mut entry) = stream.returned.first_entry() {
            let (first, read) = entry.get_mut();
            let block = rest_of(first, *read)?;
            entry.remove();
            stream.unread -= block.len();
            return Ok(Some(block));
        }
        let Some(first) = stream.arrived.front_mut() else { return Ok(None) };
        let (whole, block) = (first.len(), rest_of(first, stream.read)?);
        stream.pass(block.len());
        stream.arrived.pop_front();
        (stream.read, stream.unread) = (0, stream.unread - block.len());
        flow::release(cx, conn, whole, Class::Stream);
        Ok(Some(block))
    }

    /// Puts back what a read that has ended took from `first` on. The waiting readers start again from there.
    pub fn put_back(&mut self, cx: &mut Cx, ep: EndpointId, first: Ordinal, data: Result<HeapBuf>) {
        if cx.endpoint(ep).is_ok() {
            let returned = self
                .of(ep)
                .and_then(|stream| if stream.has_gap { Ok(()) } else { stream.put_back(first, data?) });
            let rewound = returned.and_then(|()| self.rewind_reader(cx, ep));
            self.resume(cx, ep, rewound);
        }
    }

    /// Cancels the reader that has some of its bytes, and puts those back.
    pub(super) fn recall_reader(&mut self, cx: &mut Cx, ep: EndpointId, id: RequestId) {
        let rewound = self.rewind_reader(cx, ep);
        ending::abort(cx, id, Status::Canceled.into());
        self.resume(cx, ep, rewound);
    }

    fn rewind_reader(&mut self, cx: &mut Cx, ep: EndpointId) -> Result<()> {
        let Some((_, reader)) = first_reader(cx, ep).filter(|(_, reader)| reader.done > 0) else {
            return Ok(());
        };
        let (first, len) = (mem::take(&mut reader.ordinal), mem::take(&mut reader.done));
        reader.length = 0;
        self.of(ep)?.put_back(first, reader.buffer.to_heap(len)?)
    }

    /// Serves the waiting readers from what was put back, or ends the stream if that has failed.
    fn resume(&mut self, cx: &mut Cx, ep: EndpointId, returned: Result<()>) -> Option<()> {
        if let Err(error) = returned {
            let error = error.context("a dropped read could not put its bytes back");
            cx.endpoints.get_mut(ep)?.stream_end = Some(error.clone());
            ending::abort_readers(cx, ep, &error);
            self.discard(cx, ep);
            self.of(ep).ok()?.has_gap = true;
        }
        while let (unread @ 1.., Some((id, reader))) = (self.all.get(&ep)?.unread, first_reader(cx, ep)) {
            let (wanted, has_enough) = appetite(reader, unread);
            self.read_arrived(cx, ep, id, wanted);
            has_enough.then(|| ending::complete(cx, id))?;
        }
        self.list_if_ready(cx, ep).ok()
    }

    /// Gives `to`, which has had nothing yet, the bytes that wait unread at `from`.
    pub fn move_unread(&mut self, cx: &Cx, from: EndpointId, to: EndpointId) -> Option<()> {
        let stream = self.all.get_mut(&from)?;
        let unread =
            (mem::take(&mut stream.arrived), mem::take(&mut stream.read), mem::take(&mut stream.unread));
        let stream = self.of(to).ok()?;
        (stream.arrived, stream.read, stream.unread) = unread;
        self.list_if_ready(cx, to).ok()
    }

    /// Gives back the credit of what an endpoint has not read.
    pub(super) fn discard(&mut self, cx: &mut Cx, ep: EndpointId) {
        let Some((conn, stream)) =
            cx.endpoints.get(ep).map(|endpoint| endpoint.conn).zip(self.all.remove(&ep))
        else {
            return;
        };
        for len in stream.arrived.into_iter().map(|block| block.len()) {
            flow::release(cx, conn, len, Class::Stream);
        }
    }
}
