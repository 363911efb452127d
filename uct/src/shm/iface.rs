//! The shm interface: connecting pairs of workers, and sharing one pool among their endpoints.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rucx_ucs::fork::Fd;
use rucx_ucs::{Result, Status};
use zerocopy::FromBytes;

use super::connection::{Connection, Slot};
use super::drafts::Drafts;
use super::heap::{Heap, PeerHeap};
use super::hints::Stores;
use super::layout::{PairSegment, WorkerSegment};
use super::receiver::Receiver;
use super::record::MAX_INLINE;
use super::round::Round;
use super::second_look::SecondLook;
use super::sender::Sender;
use super::staging::Pool;
use crate::api::{Am, Cma, Iface, Map, Rma};
use crate::sys::mapping::create_segment;
use crate::sys::{Attachment, Control, Interest, Ready, Registrar, Token};
use crate::types::endpoints::Endpoints;
use crate::types::{
    Backlog, Bytes, BytesMut, Endpoint, Header, IfaceAttr, Link, Loan, Method, Offer, Packet, PeerToken,
    Polled, Role, Sent, Seq, Side,
};

/// A search for room to take back ends at so many peers that still need theirs. A send adds at most one holder, so
/// the search gains on them.
const MOST_STILL_READING: usize = 2;

pub(super) struct ShmIface {
    round: Round,
    drafts: Drafts,
    slots: Endpoints<Slot>,
    /// The endpoints on which a send has found no room since the last `arm`.
    refused: Vec<Endpoint>,
    /// The endpoints that may hold some of the pool, in the order in which to ask for it back.
    holders: VecDeque<Endpoint>,
    our_segment: Arc<Fd>,
    heap: Arc<Heap>,
    attr: IfaceAttr,
    events: Registrar,
}

impl ShmIface {
    pub fn new(attr: IfaceAttr, heap: Arc<Heap>, stores: Stores, events: Registrar) -> Result<ShmIface> {
        let segment = create_segment("rucx-worker", WorkerSegment::LEN as u64)?;
        let ours = WorkerSegment::map(&segment)?;
        Ok(ShmIface {
            drafts: Drafts::new(&ours),
            round: Round::new(ours, Pool::new(stores), events.clone())?,
            slots: Endpoints::default(),
            refused: Vec::new(),
            holders: VecDeque::new(),
            our_segment: Arc::new(segment),
            heap,
            attr,
            events,
        })
    }

    #[inline(never)]
    fn stage(&mut self, ep: Endpoint, start: Option<(&Header, usize)>, parts: &[Bytes<'_>]) -> Option<Sent> {
        let round = &mut self.round;
        let connection = round.connections.get_mut(ep)?;
        let (available, staging) = (Bytes::total(parts), round.ours.pool());
        let (bytes, needs_more) = if let &[part] = parts
            && let Some(offset) = staging.span().offset_of(part.span()).filter(|_| !part.is_empty())
            && let Some(draft) = self.drafts.find(part)
        {
            (connection.sender.send_drafted(start, offset..offset + part.len(), draft), true)
        } else {
            let needs_more = connection.sender.lease().is_short_of(available);
            (connection.sender.send_staged(start, parts, &mut round.pool, staging), needs_more)
        };
        if needs_more && !std::mem::replace(&mut connection.is_holder, true) {
            self.holders.push_back(ep);
        }
        if connection.sender.has_cold_lines() {
            round.stir();
        }
        if bytes != Some(available) {
            self.note_refusal(ep);
        }
        let bytes = bytes?;
        if needs_more && self.round.pool.is_crowded() {
            self.reclaim_from_holders();
        }
        Some(Sent { bytes, buffered: None, is_corked: false })
    }

    #[cold]
    fn note_refusal(&mut self, ep: Endpoint) {
        let living = self.round.connections.get_mut(ep).filter(|connection| connection.ending.is_none());
        if living.is_some_and(|connection| !std::mem::replace(&mut connection.is_refused, true)) {
            self.refused.push(ep);
        }
    }

    /// What a peer has read comes back when it is next sent to, which may be never. So the holders are gone round.
    #[inline(never)]
    fn reclaim_from_holders(&mut self) {
        let Round { connections, pool, .. } = &mut self.round;
        let mut misses_left = MOST_STILL_READING.min(self.holders.len());
        while misses_left > 0
            && let Some(ep) = self.holders.pop_front()
        {
            let (sender, is_holder) = match (connections.get_mut(ep), self.slots.get_mut(ep)) {
                (Some(connection), _) => (&mut connection.sender, Some(&mut connection.is_holder)),
                (_, Some(Slot::Unread(sender))) => (&mut **sender, None),
                _ => continue,
            };
            sender.reclaim_in_passing(pool);
            if sender.has_unread() {
                self.holders.push_back(ep);
                misses_left -= 1;
            } else if let Some(is_holder) = is_holder {
                *is_holder = false;
            }
        }
    }

    /// Frees a closed endpoint, unless the peer may yet read blocks of the pool. It then stays until the peer hangs up.
    fn retire(&mut self, sender: Sender) {
        self.events.remove(&*sender.control);
        let Some(sender) = sender.into_unread(&mut self.round.pool) else { return };
        let control = sender.control.clone();
        let ep = self.slots.insert(Slot::Unread(Box::new(sender)));
        self.holders.push_back(ep);
        if let Err(error) = self.events.add(&*control, Token(ep.0.into()), Interest::Read) {
            rucx_ucs::info!("a closed connection stays until the worker ends: {error}");
        }
    }
}

impl Iface for ShmIface {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn bytes_held(&self) -> usize {
        // The pool's pages come into being as they are first used.
        let pool = rustix::fs::fstat(&*self.our_segment).map_or(0, |stat| stat.st_blocks as usize * 512);
        pool + self.slots.values().count() * PairSegment::LEN
    }

    fn offer(&mut self, role: Role, peer: PeerToken, _: Option<&Control>) -> Result<(Endpoint, Offer)> {
        let mut fds = vec![self.our_segment.clone(), self.heap.segment().clone()];
        let mut segment = None;
        if role == Role::Dialer {
            let pair = create_segment("rucx-pair", PairSegment::LEN as u64)?;
            segment = Some(PairSegment::map(&pair, role)?);
            fds.push(Arc::new(pair));
        }
        let ep = self.slots.insert(Slot::Offered(peer, segment));
        Ok((ep, Offer { bytes: ep.0.to_ne_bytes().to_vec(), fds }))
    }

    fn connect(&mut self, ep: Endpoint, theirs: Offer, control: Option<&Arc<Control>>) -> Result<Link> {
        let malformed = || Status::InvalidParam.because("the peer's offer is malformed");
        let (Some(slot), Some(control), Ok(our_bit), [worker, heap, rest @ ..]) =
            (self.slots.get_mut(ep), control, u32::read_from_bytes(&theirs.bytes), &theirs.fds[..])
        else {
            return Err(malformed());
        };
        let Slot::Offered(peer, segment) = slot else { return Err(Status::AlreadyExists.into()) };
        let segment = match segment.take() {
            Some(ours) => ours,
            None => PairSegment::map(rest.first().ok_or_else(malformed)?, Role::Acceptor)?,
        };
        let (worker, heap) = (WorkerSegment::map(worker)?, PeerHeap::map(heap)?);
        let sender = Sender::new(segment.outgoing, worker.clone(), our_bit, control.clone());
        let receiver = Receiver::new(segment.incoming, *peer, worker, control.clone());
        self.events.add(&**control, Token(ep.0.into()), Interest::Read)?;
        *slot = Slot::Connected;
        self.round.connections.insert(Connection::new(ep, sender, receiver, heap));
        // The peer may have rung before there was a ring to visit.
        self.round.connections.visit(ep);
        Ok(Link { device: "memory".into(), attr: self.attr })
    }

    fn close(&mut self, ep: Endpoint) {
        if matches!(self.slots.get(ep), Some(Slot::Unread(_))) {
            return;
        }
        self.slots.remove(ep);
        let Some(connection) = self.round.remove(ep) else { return };
        self.refused.retain(|other| *other != ep);
        self.holders.retain(|other| *other != ep);
        connection.receiver.hang_up();
        self.retire(connection.sender);
    }

    fn is_alive(&self, ep: Endpoint) -> bool {
        self.round.connections.get(ep).is_some_and(|connection| connection.sender.control.is_open())
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }

    fn map(&self) -> Option<&dyn Map> {
        Some(self)
    }

    fn cma(&mut self) -> Option<&mut dyn Cma> {
        None
    }
}

impl Am for ShmIface {
    fn send_short(&mut self, data: Bytes<'_>, word: u64, ep: Endpoint, kind: u8) -> bool {
        let Some(connection) = self.round.connections.get_mut(ep) else { return false };
        connection.sender.send_short(data, word, kind)
    }

    fn send(
        &mut self,
        ep: Endpoint,
        header: &Header,
        parts: &[Bytes<'_>],
        total: usize,
        method: Method,
    ) -> Option<Sent> {
        if total > 0 && (method != Method::Inline || total > MAX_INLINE || Bytes::total(parts) != total) {
            return self.stage(ep, Some((header, total)), parts);
        }
        if self.round.connections.get_mut(ep)?.sender.send_inline(header, parts, total) {
            return Some(Sent { bytes: total, buffered: None, is_corked: false });
        }
        self.note_refusal(ep);
        None
    }

    fn send_more(&mut self, ep: Endpoint, parts: &[Bytes<'_>], _: Method) -> Option<Sent> {
        self.stage(ep, None, parts)
    }

    fn lend_room(&mut self, ep: Endpoint, len: usize) -> Option<Loan> {
        let Round { connections, pool, .. } = &mut self.round;
        connections.get_mut(ep)?.sender.prefers_draft(pool).then_some(())?;
        self.drafts.lend(len).or_else(|| {
            self.reclaim_from_holders();
            self.drafts.lend(len)
        })
    }

    fn poll(&mut self, out: &mut [Packet]) -> Polled {
        self.round.poll(out)
    }

    fn lend(&mut self, ep: Endpoint, part: Bytes<'_>) -> Option<Loan> {
        self.round.connections.get_mut(ep)?.receiver.lend(part)
    }

    fn can_leave_rest(&self) -> bool {
        true
    }

    fn recv_into(&mut self, _: Endpoint, _: &[BytesMut<'_>]) -> usize {
        0
    }

    fn expect_reply(&mut self) {
        self.round.expect_reply();
    }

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

    fn on_ready(&mut self, ready: Ready) {
        if ready.token == SecondLook::TOKEN {
            return self.round.take_second_look();
        }
        let ep = Endpoint(ready.token.0 as u32);
        if let Some(Err(error)) = self.round.connections.get(ep).map(|it| it.sender.control.clear_wakes()) {
            self.round.end(ep, error);
        }
        if matches!(self.slots.get(ep), Some(Slot::Unread(sender)) if sender.control.clear_wakes().is_err())
            && let Some(Slot::Unread(sender)) = self.slots.remove(ep)
        {
            self.holders.retain(|other| *other != ep);
            self.retire(*sender);
        }
    }

    fn needs_events(&self) -> bool {
        false
    }

    fn unwatch(&mut self) -> bool {
        false
    }

    fn arm(&mut self) -> bool {
        let mut is_idle = self.round.rest();
        for ep in self.refused.drain(..) {
            if let Some(connection) = self.round.connections.get_mut(ep) {
                connection.is_refused = false;
                is_idle &= connection.sender.await_room();
            }
        }
        self.round.ours.doorbell().sleep() && is_idle
    }

    fn wake_peer(&mut self, ep: Endpoint) -> bool {
        self.round.connections.get_mut(ep).is_some_and(|connection| connection.sender.wake_peer())
    }
}

impl Map for ShmIface {
    fn attach(&self, ep: Endpoint, packed_key: &[u8]) -> Result<Attachment> {
        self.round.connections.get(ep).ok_or(Status::NotConnected)?.their_heap.attach(packed_key)
    }

    fn shared_words(&self, ep: Endpoint, side: Side) -> &[AtomicU64] {
        match (self.round.connections.get(ep), side) {
            (Some(connection), Side::Ours) => &connection.sender.channel.shared_words,
            (Some(connection), Side::Theirs) => &connection.receiver.channel.shared_words,
            (None, _) => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use socket2::{Domain, Socket, Type};

    use std::sync::atomic::Ordering::Relaxed;

    use super::super::ring::Cells;
    use super::*;
    use crate::sys::{Poller, Source};
    use crate::types::{Found, Reach};
    use rucx_ucs::cost::{Bandwidth, Seconds};

    /// A sender with its endpoint, and a receiver with its poller.
    fn connected() -> (ShmIface, Endpoint, ShmIface, Poller) {
        let attr = IfaceAttr::new(Reach::Machine, Seconds(0.0), Seconds(0.0), Bandwidth(1.0));
        let heap = Arc::new(Heap::new().unwrap());
        let pollers = [(); 2].map(|()| Poller::new().unwrap());
        let [mut sender, mut receiver] = pollers.each_ref().map(|poller| {
            ShmIface::new(attr, heap.clone(), Stores::Cached, poller.registrar(Source(0))).unwrap()
        });
        let (ep, dialers) = sender.offer(Role::Dialer, PeerToken(0), None).unwrap();
        let (theirs, acceptors) = receiver.offer(Role::Acceptor, PeerToken(0), None).unwrap();
        let sockets = <[_; 2]>::from(Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap());
        let [dialed, accepted] = sockets.map(|socket| Arc::new(Control::new(socket)));
        receiver.connect(theirs, dialers, Some(&accepted)).unwrap();
        sender.connect(ep, acceptors, Some(&dialed)).unwrap();
        (sender, ep, receiver, pollers[1].clone())
    }

    #[test]
    fn a_corrupt_record_ends_its_endpoint_once_and_after_the_sound_ones() {
        let ((mut sender, ep, mut receiver, _), mut packets) =
            (connected(), [(); 8].map(|()| Packet::default()));
        (0..4).for_each(|_| assert!(sender.send_short(Bytes::EMPTY, 0, ep, 1)));
        // A payload longer than its cell.
        sender.round.connections.get(ep).unwrap().sender.channel.first_word(2).fetch_or(100 << 8, Relaxed);
        assert_eq!(receiver.poll(&mut packets).count, 3);
        assert_eq!((packets[1].found, packets[2].found), (Found::Short, Found::Closed));
        assert_eq!(packets[2].error.as_ref().map(rucx_ucs::Error::status), Some(Status::Io));
        assert!(sender.send_short(Bytes::EMPTY, 0, ep, 1));
        assert_eq!(receiver.poll(&mut packets), Polled::NOTHING);
    }

    #[test]
    fn a_record_that_missed_the_end_of_polling_still_wakes_the_worker() {
        let (mut sender, ep, mut receiver, poller) = connected();
        let send = |sender: &mut ShmIface| assert!(sender.send_short(Bytes::EMPTY, 0, ep, 1));
        let mut packets = [Packet::default(), Packet::default()];
        (0..16).for_each(|_| send(&mut sender));
        while receiver.poll(&mut packets).count > 0 {}
        let channel = &sender.round.connections.get(ep).unwrap().sender.channel;
        assert!(channel.flags().polled.load(Relaxed) == 1 && receiver.arm());

        // As a producer does that read the flag just before it was cleared.
        channel.flags().polled.store(1, Relaxed);
        send(&mut sender);
        let (patience, mut events) = (Timespec { tv_sec: 30, tv_nsec: 0 }, Vec::new());
        assert_eq!(poll(&mut [PollFd::new(&poller, PollFlags::IN)], Some(&patience)), Ok(1));
        poller.poll(&mut events);
        events.drain(..).for_each(|ready| receiver.on_ready(ready));
        assert_eq!((receiver.poll(&mut packets).count, packets[0].found), (1, Found::Short));
        poller.poll(&mut events);
        assert!(events.is_empty(), "it would never sleep again");
    }
}
