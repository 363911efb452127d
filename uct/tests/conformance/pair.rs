//! Two connected interfaces of one domain, in one thread.

use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::Arc;

use rucx_ucs::config::Config;
use rucx_uct::sim::Spec;
use rucx_uct::*;
use socket2::{Socket, Type};

pub const DIALER: usize = 0;
pub const ACCEPTOR: usize = 1;
const TOKEN: PeerToken = PeerToken(0xabcd);

pub fn domains() -> Vec<Arc<Domain>> {
    open_domains(&Config::defaults(&settings())).open
}

/// One like each real transport, and one that takes and delivers everything in scraps.
fn simulated() -> Vec<Arc<Domain>> {
    let mut scraps = Spec { name: "scraps".into(), ..Spec::shm() };
    (scraps.conditions.max_send, scraps.conditions.max_part) = (3001, 777);
    let open = |mut spec: Spec| {
        (spec.conditions.room, spec.conditions.max_transfers) = (300_000, 10);
        sim::Network::default().domain(spec)
    };
    [Spec::shm(), Spec::cma(), Spec::tcp(), Spec::verbs(), scraps].map(open).into()
}

pub fn is_simulated(domain: &Domain) -> bool {
    domain.component() == "sim"
}

/// A pair for each domain whose interface `is_capable`, and for each IP version where that matters.
pub fn pairs(is_capable: impl Fn(&IfaceAttr) -> bool) -> Vec<Pair> {
    let network = Network::scan(&Config::defaults(&settings())).unwrap();
    let mut pairs = Vec::new();
    for domain in domains().into_iter().chain(simulated()).filter(|domain| is_capable(&domain.iface_attr())) {
        match domain.iface_attr().reach {
            Reach::Network if !is_simulated(&domain) => {
                pairs.extend(network.loopbacks().map(|ip| Pair::new(&domain, Some(ip))))
            }
            _ => pairs.push(Pair::new(&domain, None)),
        }
    }
    assert!(!pairs.is_empty(), "no transport declares this capability");
    pairs
}

pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + seed) % 251) as u8).collect()
}

/// A copy of a packet's part, which must not have been released.
pub fn copy_of(part: Span) -> Vec<u8> {
    let mut copy = vec![0; part.len()];
    // SAFETY: the callers keep to the contract of `poll`.
    BytesMut::of(&mut copy).copy_from(unsafe { Bytes::new(part) });
    copy
}

pub fn packets<const N: usize>() -> [Packet; N] {
    std::array::from_fn(|_| Packet::default())
}

pub struct End {
    pub transport: Transport,
    pub ep: Endpoint,
    /// What the next endpoint calls its peer.
    pub token: PeerToken,
    /// A simulated interface has neither.
    poller: Option<Poller>,
    pub control: Option<Arc<Control>>,
    /// Each message with its total length, the last perhaps unfinished.
    pub inbox: Vec<(Header, usize, Vec<u8>)>,
    pub closings: usize,
}

impl End {
    /// An interface with no endpoint yet.
    pub fn new(domain: &Domain) -> End {
        let poller = (!is_simulated(domain)).then(|| Poller::new().unwrap());
        let registrar =
            poller.as_ref().map_or_else(Registrar::detached, |poller| poller.registrar(Source(0)));
        let transport = domain.open_iface(registrar).unwrap();
        End {
            transport,
            ep: Endpoint::default(),
            token: TOKEN,
            poller,
            control: None,
            inbox: Vec::new(),
            closings: 0,
        }
    }

    pub fn iface(&mut self) -> &mut dyn Iface {
        self.transport.iface_mut()
    }

    pub fn am(&mut self) -> &mut dyn Am {
        let Transport::Am(am) = &mut self.transport else { panic!("it carries no messages") };
        &mut **am
    }

    fn offer(&mut self, role: Role) -> Offer {
        let (ep, offer) = self.transport.iface_mut().offer(role, self.token, None).unwrap();
        self.ep = ep;
        offer
    }

    /// Dials `acceptor`. The new endpoint becomes each one's `ep`.
    pub fn join(&mut self, acceptor: &mut End, ip: Option<IpAddr>) {
        let (dialers_offer, acceptors_offer) = (self.offer(Role::Dialer), acceptor.offer(Role::Acceptor));
        let [dialed, accepted] = if self.poller.is_some() { sockets(ip).map(Some) } else { [None, None] };
        for (end, offer, socket) in [(acceptor, dialers_offer, accepted), (self, acceptors_offer, dialed)] {
            socket.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
            end.control = socket.map(Control::new).map(Arc::new);
            end.transport.iface_mut().connect(end.ep, offer, end.control.as_ref()).unwrap();
        }
    }

    /// Passes on the poller's events, and polls once.
    pub fn poll(&mut self, out: &mut [Packet]) -> Polled {
        let mut events = Vec::new();
        self.poller.iter().for_each(|poller| poller.poll(&mut events));
        events.into_iter().for_each(|ready| self.am().on_ready(ready));
        let polled = self.am().poll(out);
        let before_last = &out[..polled.count.saturating_sub(1)];
        assert!(before_last.iter().all(|packet| packet.found != Found::Readable));
        polled
    }

    /// Polls until nothing comes.
    pub fn progress(&mut self) {
        let mut out = packets::<16>();
        while let Polled { count: count @ 1.., .. } = self.poll(&mut out) {
            out[..count].iter().for_each(|packet| self.take(packet));
        }
    }

    pub fn take(&mut self, packet: &Packet) {
        assert_eq!(packet.peer, TOKEN);
        match packet.found {
            Found::Closed => {
                assert!(packet.error.is_some());
                return self.closings += 1;
            }
            Found::Message | Found::Short => self.inbox.push((packet.header, packet.total, Vec::new())),
            Found::More | Found::Readable => {}
        }
        let (mut message, ep) = (self.inbox.pop().unwrap(), self.ep);
        let (_, total, payload) = &mut message;
        if packet.found == Found::Readable {
            let mut rest = vec![0; *total - payload.len()];
            let (front, back) = rest.split_at_mut((*total - payload.len()) / 3);
            let len = self.am().recv_into(ep, &[BytesMut::of(front), BytesMut::of(back)]);
            payload.extend(&rest[..len]);
        } else {
            payload.extend(copy_of(packet.part));
        }
        assert!(payload.len() <= *total);
        self.inbox.push(message);
    }

    pub fn send_short(&mut self, kind: u8, word: u64, data: &[u8]) -> bool {
        let ep = self.ep;
        self.am().send_short(Bytes::of(data), word, ep, kind)
    }

    /// Offers a whole message once.
    pub fn try_send(&mut self, header: &Header, payload: &[u8], method: Method) -> Option<Sent> {
        let ep = self.ep;
        self.am().send(ep, header, &[Bytes::of(payload)], payload.len(), method)
    }

    /// Sends numbered messages, with nobody receiving, until one is refused or cut short.
    pub fn fill(&mut self, payload: &[u8]) -> usize {
        let mut send = |number| self.try_send(&Header::new(1, [number]), payload, Method::Copy);
        (0..).take_while(|&number| send(number).is_some_and(|sent| sent.bytes == payload.len())).count()
    }

    pub fn is_woken(&self, patience_ms: i64) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let patience = Timespec { tv_sec: patience_ms / 1000, tv_nsec: patience_ms % 1000 * 1_000_000 };
        poll(&mut [PollFd::new(self.poller.as_ref().unwrap(), PollFlags::IN)], Some(&patience)) == Ok(1)
    }
}

pub struct Pair {
    pub domain: Arc<Domain>,
    /// One end only, for an interface that reaches just its own worker.
    pub ends: Vec<End>,
    pub ip: Option<IpAddr>,
}

impl Pair {
    pub fn new(domain: &Arc<Domain>, ip: Option<IpAddr>) -> Pair {
        println!("connecting {} {} {ip:?}", domain.component(), domain.name());
        let mut dialer = End::new(domain);
        if domain.iface_attr().reach == Reach::Worker {
            let offer = dialer.offer(Role::Dialer);
            dialer.transport.iface_mut().connect(dialer.ep, offer, None).unwrap();
            return Pair { domain: domain.clone(), ends: vec![dialer], ip };
        }
        let mut acceptor = End::new(domain);
        dialer.join(&mut acceptor, ip);
        Pair { domain: domain.clone(), ends: vec![dialer, acceptor], ip }
    }

    pub fn end(&mut self, index: usize) -> &mut End {
        let count = self.ends.len();
        &mut self.ends[index % count]
    }

    pub fn attr(&self) -> IfaceAttr {
        self.domain.iface_attr()
    }

    pub fn has_whole(&mut self, count: usize) -> bool {
        let inbox = &self.end(ACCEPTOR).inbox;
        inbox.len() >= count && inbox[count - 1].1 == inbox[count - 1].2.len()
    }

    pub fn run_until(&mut self, done: impl Fn(&mut Pair) -> bool) {
        while !done(self) {
            self.ends.iter_mut().for_each(End::progress);
        }
    }

    /// Sends a whole message from the dialer, `piece` bytes to a span, receiving when there is no room.
    pub fn send(&mut self, header: &Header, payload: &[u8], piece: usize, method: Method) -> Option<Seq> {
        let (mut done, mut buffered) = (None, None);
        while done != Some(payload.len()) {
            let parts: Vec<_> =
                payload[done.unwrap_or(0)..].chunks(piece).take(MAX_IOV).map(Bytes::of).collect();
            let end = self.end(DIALER);
            let (ep, am) = (end.ep, end.am());
            let sent = match done {
                None => am.send(ep, header, &parts, payload.len(), method),
                Some(_) => am.send_more(ep, &parts, method),
            };
            match sent {
                Some(sent) => (done, buffered) = (Some(done.unwrap_or(0) + sent.bytes), sent.buffered),
                None => self.ends.iter_mut().for_each(End::progress),
            }
        }
        buffered
    }
}

fn sockets(ip: Option<IpAddr>) -> [Socket; 2] {
    let Some(ip) = ip else { return Socket::pair(socket2::Domain::UNIX, Type::STREAM, None).unwrap().into() };
    let listener = TcpListener::bind((ip, 0)).unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap().into(), listener.accept().unwrap().0.into()]
}
