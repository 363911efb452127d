//! Two connected interfaces of one domain, in one thread.

use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::Arc;

use rucx_ucs::config::Config;
use rucx_uct::*;
use socket2::{Socket, Type};

pub const DIALER: usize = 0;
pub const ACCEPTOR: usize = 1;
const TOKEN: PeerToken = PeerToken(0xabcd);

pub fn domains() -> Vec<Arc<Domain>> {
    open_domains(&Config::defaults(&settings())).open
}

/// A pair for each domain whose interface `is_capable`, and for each IP version where that matters.
pub fn pairs(is_capable: impl Fn(&IfaceAttr) -> bool) -> Vec<Pair> {
    let network = Network::scan(&Config::defaults(&settings())).unwrap();
    let mut pairs = Vec::new();
    for domain in domains().into_iter().filter(|domain| is_capable(&domain.iface_attr())) {
        match domain.iface_attr().reach {
            Reach::Network => pairs.extend(network.loopbacks().map(|ip| Pair::new(&domain, Some(ip)))),
            _ => pairs.push(Pair::new(&domain, None)),
        }
    }
    assert!(!pairs.is_empty(), "no transport declares this capability");
    pairs
}

pub struct End {
    pub iface: Box<dyn Iface>,
    pub ep: Endpoint,
    pub poller: Poller,
    pub control: Option<Arc<Control>>,
    /// Each message with its total length, the last perhaps unfinished.
    pub inbox: Vec<(Header, usize, Vec<u8>)>,
    pub closings: usize,
}

impl End {
    /// An interface with no endpoint yet.
    pub fn new(domain: &Domain) -> End {
        let poller = Poller::new().unwrap();
        let iface = domain.open_iface(poller.registrar(Source(0))).unwrap();
        End { iface, ep: Endpoint::default(), poller, control: None, inbox: Vec::new(), closings: 0 }
    }

    fn offer(&mut self, role: Role) -> Offer {
        let (ep, offer) = self.iface.offer(role, TOKEN).unwrap();
        self.ep = ep;
        offer
    }

    /// Dials `acceptor`. The new endpoint becomes each one's `ep`.
    pub fn join(&mut self, acceptor: &mut End, ip: Option<IpAddr>) {
        let (dialers_offer, acceptors_offer) = (self.offer(Role::Dialer), acceptor.offer(Role::Acceptor));
        let [dialed, accepted] = sockets(ip);
        for (end, offer, socket) in [(acceptor, dialers_offer, accepted), (self, acceptors_offer, dialed)] {
            socket.set_nonblocking(true).unwrap();
            end.control = Some(Arc::new(Control::new(socket)));
            end.iface.connect(end.ep, offer, end.control.as_ref()).unwrap();
        }
    }

    /// One round of receiving.
    pub fn progress(&mut self) {
        let (mut events, mut arrival) = (Vec::new(), Arrival::default());
        self.poller.poll(&mut events);
        events.into_iter().for_each(|ready| self.iface.on_ready(ready));
        loop {
            let is_flagged =
                self.iface.input_flag().is_none_or(|flag| flag.load(std::sync::atomic::Ordering::Relaxed));
            let found = self.iface.receive(&mut arrival);
            assert!(is_flagged || found == Found::Nothing, "it had input, but its flag was down");
            match found {
                Found::Nothing => return,
                Found::Closed => self.closings += 1,
                Found::Message => self.inbox.push((arrival.header, arrival.total, Vec::new())),
                Found::More | Found::Readable => {}
            }
            assert_eq!(arrival.peer, TOKEN);
            let Some((_, total, payload)) = self.inbox.last_mut().filter(|_| found != Found::Closed) else {
                continue;
            };
            let mut part =
                vec![0; if found == Found::Readable { *total - payload.len() } else { arrival.part.len() }];
            // SAFETY: `part` is ours, and `arrival.part` is valid until the next `receive`.
            let len = unsafe {
                match found {
                    Found::Readable => self.iface.read_into(self.ep, &[Span::of_mut(&mut part)]),
                    _ => Span::of_mut(&mut part).copy_from(arrival.part),
                }
            };
            payload.extend(&part[..len]);
            assert!(payload.len() <= *total);
        }
    }

    /// Takes the short messages of `kind` that a glance gives, and counts them.
    pub fn glance(&mut self, kind: u8) -> usize {
        let mut short = Short::default();
        let before = self.inbox.len();
        while self.iface.glance(kind, &mut short) == Glance::Short {
            assert_eq!(short.peer, TOKEN);
            let mut burst = [(short.word, short.data); 4];
            let followers = self.iface.take_followers(kind, &mut burst[1..]);
            for &(word, data) in &burst[..=followers] {
                let mut payload = vec![0; data.len()];
                // SAFETY: `payload` is ours, and the data is valid until the next look.
                unsafe { Span::of_mut(&mut payload).copy_from(data) };
                self.inbox.push((Header::new(kind, [word]), payload.len(), payload));
            }
        }
        self.inbox.len() - before
    }

    pub fn is_woken(&self, patience_ms: i64) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let patience = Timespec { tv_sec: patience_ms / 1000, tv_nsec: patience_ms % 1000 * 1_000_000 };
        poll(&mut [PollFd::new(&self.poller, PollFlags::IN)], Some(&patience)) == Ok(1)
    }
}

pub struct Pair {
    pub domain: Arc<Domain>,
    /// One end only, for an interface that reaches just its own worker.
    pub ends: Vec<End>,
}

impl Pair {
    fn new(domain: &Arc<Domain>, ip: Option<IpAddr>) -> Pair {
        println!("connecting {} {ip:?}", domain.name());
        let mut dialer = End::new(domain);
        if domain.iface_attr().reach == Reach::Worker {
            let offer = dialer.offer(Role::Dialer);
            dialer.iface.connect(dialer.ep, offer, None).unwrap();
            return Pair { domain: domain.clone(), ends: vec![dialer] };
        }
        let mut acceptor = End::new(domain);
        dialer.join(&mut acceptor, ip);
        Pair { domain: domain.clone(), ends: vec![dialer, acceptor] }
    }

    pub fn end(&mut self, index: usize) -> &mut End {
        let count = self.ends.len();
        &mut self.ends[index % count]
    }

    pub fn attr(&self) -> IfaceAttr {
        self.domain.iface_attr()
    }

    pub fn run_until(&mut self, done: impl Fn(&mut Pair) -> bool) {
        while !done(self) {
            self.ends.iter_mut().for_each(End::progress);
        }
    }

    /// Sends a whole message from the dialer, `piece` bytes to a span, receiving when there is no room.
    pub fn send(&mut self, header: &Header, payload: &[u8], piece: usize, method: Method) -> Option<Ticket> {
        let (mut done, mut held) = (None, None);
        while done != Some(payload.len()) {
            let parts: Vec<_> =
                payload[done.unwrap_or(0)..].chunks(piece).take(MAX_IOV).map(Span::of).collect();
            let end = self.end(DIALER);
            // SAFETY: the parts are slices of `payload`.
            let sent = unsafe {
                match done {
                    None => end.iface.send(end.ep, header, &parts, payload.len(), method),
                    Some(_) => end.iface.send_more(end.ep, &parts, method),
                }
            };
            match sent {
                Some(sent) => (done, held) = (Some(done.unwrap_or(0) + sent.bytes), sent.held),
                None => self.ends.iter_mut().for_each(End::progress),
            }
        }
        held
    }
}

fn sockets(ip: Option<IpAddr>) -> [Socket; 2] {
    let Some(ip) = ip else { return Socket::pair(socket2::Domain::UNIX, Type::STREAM, None).unwrap().into() };
    let listener = TcpListener::bind((ip, 0)).unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap().into(), listener.accept().unwrap().0.into()]
}
