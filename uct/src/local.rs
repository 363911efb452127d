//! The `self` component: a worker's messages to itself.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rucx_ucs::config::Config;
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::{Result, Status};

use crate::api::{Am, Cma, Component, DomainAttr, Iface, Map, MemoryDomain, Rma, Transport};
use crate::sys::{Attachment, Control, Ready, Registrar};
use crate::types::framing::{self, Deframer, MAX_PREAMBLE};
use crate::types::span::{append, read_in_process, write_in_process};
use crate::types::{
    Backlog, Bytes, BytesMut, Endpoint, Header, IfaceAttr, Link, Method, Offer, Packet, Path, PeerToken,
    Polled, Reach, RemoteAddress, Role, Sent, Seq, Side,
};

/// Small enough to stay in cache between being written and being read.
const QUEUE_BYTES: usize = 64 << 10;
const SHARED_WORDS: usize = 64;

const MEMCPY: Bandwidth = Bandwidth::gigabytes(16.0);
const ONE_COPY: Cost = Cost::new(Seconds::nanos(10.0), MEMCPY);
const ATTR: IfaceAttr = IfaceAttr {
    copy: Some(Path::unlimited(Cost::new(Seconds::nanos(10.0), Bandwidth(MEMCPY.0 / 2.0)))),
    read_peer: Some(Path::unlimited(ONE_COPY)),
    shared_words: SHARED_WORDS,
    ..IfaceAttr::new(Reach::Worker, Seconds::nanos(20.0), ONE_COPY.fixed, MEMCPY)
};

pub(crate) struct Local;

impl Component for Local {
    fn name(&self) -> &'static str {
        "self"
    }

    fn is_essential(&self) -> bool {
        true
    }

    fn open(&self, _: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        Ok(vec![Arc::new(Local)])
    }
}

impl MemoryDomain for Local {
    fn name(&self) -> &str {
        "self"
    }

    fn query(&self) -> Result<DomainAttr> {
        Ok(DomainAttr::host())
    }

    fn iface_attr(&self) -> IfaceAttr {
        ATTR
    }

    fn open_iface(self: Arc<Self>, _: Registrar) -> Result<Transport> {
        Ok(Transport::Am(Box::new(LocalIface::default())))
    }
}

/// Has one endpoint. Two queues take turns, so that a reply never moves the message being read.
#[derive(Default)]
struct LocalIface {
    peer: PeerToken,
    written: Vec<u8>,
    reading: Vec<u8>,
    read: usize,
    /// False only while both queues are empty.
    has_input: bool,
    deframer: Deframer,
    shared_words: Vec<AtomicU64>,
}

impl LocalIface {
    #[inline(never)]
    fn deliver(&mut self, out: &mut [Packet]) -> Polled {
        if self.read == self.reading.len() {
            self.reading.clear();
            self.read = 0;
            std::mem::swap(&mut self.reading, &mut self.written);
        }
        let mut unread = &self.reading[self.read..];
        // The frames are our own, so none is malformed.
        let count = self.deframer.take(&mut unread, self.peer, out).unwrap_or(0);
        self.read = self.reading.len() - unread.len();
        self.has_input = !unread.is_empty() || !self.written.is_empty();
        // What is sent in answer to these arrives at once.
        Polled { count, has_more: count > 0 }
    }
}

impl Iface for LocalIface {
    fn attr(&self) -> &IfaceAttr {
        &ATTR
    }

    fn bytes_held(&self) -> usize {
        self.written.capacity() + self.reading.capacity()
    }

    fn offer(&mut self, _: Role, peer: PeerToken, _: Option<&Control>) -> Result<(Endpoint, Offer)> {
        *self = LocalIface { peer, ..LocalIface::default() };
        self.written.try_reserve_exact(QUEUE_BYTES)?;
        self.reading.try_reserve_exact(QUEUE_BYTES)?;
        Ok((Endpoint::default(), Offer::default()))
    }

    fn connect(&mut self, _: Endpoint, _: Offer, _: Option<&Arc<Control>>) -> Result<Link> {
        self.shared_words.resize_with(SHARED_WORDS, AtomicU64::default);
        Ok(Link { device: "memory".into(), attr: ATTR })
    }

    fn close(&mut self, _: Endpoint) {
        *self = LocalIface::default();
    }

    fn is_alive(&self, _: Endpoint) -> bool {
        true
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }

    fn map(&self) -> Option<&dyn Map> {
        Some(self)
    }

    fn cma(&mut self) -> Option<&mut dyn Cma> {
        Some(self)
    }
}

impl Am for LocalIface {
    fn send_short(&mut self, data: Bytes<'_>, word: u64, _: Endpoint, kind: u8) -> bool {
        self.has_input = true;
        framing::push_short(&mut self.written, kind, word, data)
    }

    fn send(
        &mut self,
        _: Endpoint,
        header: &Header,
        parts: &[Bytes<'_>],
        total: usize,
        _: Method,
    ) -> Option<Sent> {
        if self.written.capacity() - self.written.len() < MAX_PREAMBLE {
            return None;
        }
        self.has_input = true;
        framing::push_preamble(&mut self.written, header, total);
        Some(Sent { bytes: append(&mut self.written, parts), buffered: None, is_corked: false })
    }

    fn send_more(&mut self, _: Endpoint, parts: &[Bytes<'_>], _: Method) -> Option<Sent> {
        self.has_input = true;
        let bytes = append(&mut self.written, parts);
        (bytes > 0).then_some(Sent { bytes, buffered: None, is_corked: false })
    }

    fn poll(&mut self, out: &mut [Packet]) -> Polled {
        if self.has_input { self.deliver(out) } else { Polled::NOTHING }
    }

    fn can_leave_rest(&self) -> bool {
        false
    }

    fn recv_into(&mut self, _: Endpoint, _: &[BytesMut<'_>]) -> usize {
        0
    }

    fn expect_reply(&mut self) {}

    fn push(&mut self) {}

    fn flushed(&self, _: Endpoint) -> Seq {
        Seq(u64::MAX)
    }

    fn backlog(&mut self, _: Endpoint) -> Backlog {
        Backlog::default()
    }

    fn finish(&mut self, _: Endpoint) -> bool {
        true
    }

    fn on_ready(&mut self, _: Ready) {}

    fn needs_events(&self) -> bool {
        false
    }

    fn unwatch(&mut self) -> bool {
        false
    }

    fn arm(&mut self) -> bool {
        !self.has_input
    }

    fn wake_peer(&mut self, _: Endpoint) -> bool {
        false
    }
}

impl Map for LocalIface {
    fn attach(&self, _: Endpoint, _: &[u8]) -> Result<Attachment> {
        Err(Status::Unsupported.into())
    }

    fn shared_words(&self, _: Endpoint, _: Side) -> &[AtomicU64] {
        &self.shared_words
    }
}

impl Cma for LocalIface {
    fn read(&mut self, _: Endpoint, pieces: &[(BytesMut<'_>, RemoteAddress)]) -> Result<()> {
        read_in_process(pieces);
        Ok(())
    }

    fn write(
        &mut self,
        _: Endpoint,
        pieces: &[(Bytes<'_>, RemoteAddress)],
        _: Option<RemoteAddress>,
    ) -> Result<()> {
        write_in_process(pieces);
        Ok(())
    }
}
