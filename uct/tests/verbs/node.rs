//! Two nodes in one thread, each with a device of its own and a region that the other can reach.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::config::Config;
use rucx_ucs::tree::Dir;
use rucx_ucs::{Error, Result};
use rucx_uct::registration::{Access, Extent, Region};
use rucx_uct::*;
use socket2::{Socket, Type};

pub const WORDS: usize = 512;
const PATIENCE: Duration = Duration::from_secs(60);

/// One end of a connection.
#[derive(Clone, Copy)]
pub struct End {
    pub node: usize,
    pub ep: Endpoint,
    pub token: u64,
    pub attr: IfaceAttr,
}

pub struct Node {
    pub iface: Box<dyn Am>,
    pub domain: Arc<Domain>,
    /// By token: each message's total length, and what has come of it.
    pub inbox: HashMap<u64, VecDeque<(usize, Vec<u8>)>>,
    pub closed: HashMap<u64, Error>,
    pub completed: VecDeque<Completion>,
    poller: Poller,
    address: IpAddr,
    region: Region,
    memory: Mapping,
}

impl Node {
    fn new(index: usize, settings: &[(&str, &str)]) -> Node {
        let mut config = Config::defaults(&rucx_uct::settings());
        let device = format!("rxe{index}:1");
        for (name, value) in [("UCX_TLS", "rc"), ("UCX_NET_DEVICES", &device)].iter().chain(settings) {
            config.set(name, value).unwrap();
        }
        let Domains { open, unavailable } = open_domains(&config);
        let [_, domain] = &open[..] else { panic!("{device} did not open beside self: {unavailable:?}") };
        let (poller, memory) =
            (Poller::new().unwrap(), Mapping::private(8 * WORDS, Placement::ANYWHERE).unwrap());
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let Transport::Am(iface) = domain.open_iface(poller.registrar(Source(0))).unwrap() else {
            panic!("verbs carries messages")
        };
        Node {
            iface,
            region: domain.registry().unwrap().register(extent(memory.span()), rights).unwrap(),
            address: std::env::var("RDMA_VM_RAILS").unwrap().split(' ').nth(index).unwrap().parse().unwrap(),
            domain: domain.clone(),
            inbox: HashMap::new(),
            closed: HashMap::new(),
            completed: VecDeque::new(),
            poller,
            memory,
        }
    }

    pub fn progress(&mut self) {
        let (mut events, mut packets) = (Vec::new(), [(); 16].map(|()| Packet::default()));
        self.poller.poll(&mut events);
        events.into_iter().for_each(|ready| self.iface.on_ready(ready));
        while let count @ 1.. = self.iface.poll(&mut packets).count {
            for packet in &mut packets[..count] {
                let inbox = self.inbox.entry(packet.peer.0).or_default();
                match packet.found {
                    Found::Closed => {
                        assert!(self.closed.insert(packet.peer.0, packet.error.take().unwrap()).is_none());
                        continue;
                    }
                    Found::Message | Found::Short => inbox.push_back((packet.total, Vec::new())),
                    Found::More | Found::Readable => {}
                }
                // SAFETY: the part is valid until the next `poll`.
                let part = unsafe { std::slice::from_raw_parts(packet.part.start(), packet.part.len()) };
                inbox.back_mut().unwrap().1.extend(part);
            }
        }
        self.completed.extend(std::iter::from_fn(|| self.iface.rma()?.completed()));
    }

    /// Where `offset` of the region is, for a peer.
    pub fn target(&self, offset: usize) -> Target {
        let keys = self.region.authorize(self.region.extent(), Access::REMOTE_WRITE).unwrap();
        Target { address: self.memory.span().address().offset(offset), key: keys.remote }
    }

    pub fn words(&self) -> Vec<u64> {
        // SAFETY: the words are mapped.
        (0..WORDS)
            .map(|index| unsafe { self.memory.span().start().cast::<u64>().add(index).read_volatile() })
            .collect()
    }

    /// A file of the domain's directory in the tree.
    pub fn file(&self, path: &str) -> String {
        let mut dir = Dir::default();
        self.domain.describe(&mut dir);
        dir.text(path).unwrap().trim().into()
    }

    pub fn counter(&self, name: &str) -> usize {
        self.file(&format!("counters/{name}")).parse().unwrap()
    }

    /// Registers each of `spans`, for as long as the regions are kept.
    pub fn pieces(&self, spans: &[Span], access: Access) -> (Vec<Piece>, Vec<Region>) {
        let pin = |&span| {
            let region = self.domain.registry().unwrap().register(extent(span), access).unwrap();
            (Piece { span, keys: region.authorize(extent(span), access).unwrap() }, region)
        };
        spans.iter().map(pin).unzip()
    }
}

pub fn extent(span: Span) -> Extent {
    Extent::new(span.start().addr(), span.len())
}

pub struct Nodes {
    pub all: [Node; 2],
    tokens: u64,
}

impl Nodes {
    pub fn new(settings: &[(&str, &str)]) -> Nodes {
        Nodes { all: [0, 1].map(|index| Node::new(index, settings)), tokens: 0 }
    }

    /// Connects two nodes, or one to itself, as through a listener. The dialer's end is first.
    pub fn connect(&mut self, dialer: usize, acceptor: usize) -> [End; 2] {
        let listener = TcpListener::bind((self.all[acceptor].address, 0)).unwrap();
        let dialed = Socket::new(socket2::Domain::IPV4, Type::STREAM, None).unwrap();
        dialed.bind(&SocketAddr::new(self.all[dialer].address, 0).into()).unwrap();
        dialed.connect(&listener.local_addr().unwrap().into()).unwrap();
        let halves =
            [(dialer, Role::Dialer, dialed), (acceptor, Role::Acceptor, listener.accept().unwrap().0.into())];
        let [(first, first_offer), (second, second_offer)] = halves.map(|(node, role, socket)| {
            socket.set_nonblocking(true).unwrap();
            let control = Arc::new(Control::new(socket));
            self.tokens += 1;
            let (ep, offer) =
                self.all[node].iface.offer(role, PeerToken(self.tokens), Some(&control)).unwrap();
            ((node, ep, self.tokens, control), offer)
        });
        let [accepted, dialed] =
            [(second, first_offer), (first, second_offer)].map(|((node, ep, token, control), offer)| End {
                node,
                ep,
                token,
                attr: self.all[node].iface.connect(ep, offer, Some(&control)).unwrap().attr,
            });
        [dialed, accepted]
    }

    pub fn until<T>(&mut self, mut found: impl FnMut(&mut [Node; 2]) -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(
                Instant::now() < deadline,
                "it never came; ended: {:?}",
                self.all.each_ref().map(|it| &it.closed)
            );
            match found(&mut self.all) {
                Some(found) => return found,
                None => self.all.iter_mut().for_each(Node::progress),
            }
        }
    }

    /// Sends one message, gathered from `parts`.
    pub fn send(&mut self, from: End, parts: &[&[u8]]) {
        let mut parts: Vec<_> = parts.iter().map(|part| Bytes::of(part)).collect();
        let (header, total) = (Header::new(0, []), Bytes::total(&parts));
        let mut sent =
            self.until(|all| all[from.node].iface.send(from.ep, &header, &parts, total, Method::Inline));
        loop {
            for part in &mut parts {
                (*part, sent.bytes) = (part.skip(sent.bytes), sent.bytes.saturating_sub(part.len()));
            }
            if Bytes::total(&parts) == 0 {
                return;
            }
            sent = self.until(|all| all[from.node].iface.send_more(from.ep, &parts, Method::Copy));
        }
    }

    pub fn receive(&mut self, at: End) -> Vec<u8> {
        self.until(|all| {
            let inbox = all[at.node].inbox.get_mut(&at.token)?;
            inbox.front().filter(|(total, bytes)| *total == bytes.len())?;
            inbox.pop_front().map(|(_, bytes)| bytes)
        })
    }

    /// Posts `work` as soon as there is room.
    pub fn post(&mut self, from: End, work: Work, at: Target, token: u64) -> Result<()> {
        self.until(|all| {
            // SAFETY: every test keeps its memory until the completion.
            match unsafe { all[from.node].iface.rma().unwrap().post(from.ep, work, at, TransferToken(token)) }
            {
                Ok(Posted::NoRoom) => None,
                outcome => Some(outcome.map(drop)),
            }
        })
    }

    /// Carries out `work` to its end.
    pub fn run(&mut self, from: End, work: Work, at: Target) -> Result<u64> {
        self.post(from, work, at, 7)?;
        let completion = self.until(|all| all[from.node].completed.pop_front());
        assert_eq!(completion.token, TransferToken(7));
        completion.result
    }

    /// Writes from, or reads into, a list of buffers that the cache registers.
    pub fn run_list(&mut self, from: End, access: Access, spans: &[Span], at: Target) -> Result<u64> {
        let (pieces, _regions) = self.all[from.node].pieces(spans, access);
        self.run(from, if access == Access::READ { Work::Read(&pieces) } else { Work::Write(&pieces) }, at)
    }
}
