//! An interface: one worker's use of one transport, and the endpoints that it has open.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::fork::Fd;
use rucx_ucs::{Result, Status};
use serde::{Deserialize, Serialize};

use crate::{
    Arrival, Attachment, Completion, Control, Found, Glance, Header, Method, PeerToken, Posted, Ready,
    RemoteAddress, Sent, Short, Span, Target, Ticket, TransferAttr, TransferToken, Work,
};

/// The most spans that one call of an interface takes.
pub const MAX_IOV: usize = 16;

/// Which peers an interface can reach, and so which control connection it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// Its own worker, with no connection.
    Worker,
    /// This user's workers on this machine, through a Unix socket.
    Machine,
    /// Whatever an IP socket reaches.
    Network,
    /// Whatever its own fabric reaches, through either kind of socket.
    Fabric,
}

/// One way of moving bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Path {
    /// The largest payload that it takes.
    pub max: usize,
    /// Its time, beyond the interface's latency.
    pub cost: Cost,
}

impl Path {
    /// A path for any size.
    pub const fn unlimited(cost: Cost) -> Path {
        Path { max: usize::MAX, cost }
    }
}

/// What an interface can do and what that costs. An operation is present only if it works.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IfaceAttr {
    /// The peers within reach.
    pub reach: Reach,
    /// From a message leaving to its arrival.
    pub latency: Seconds,
    /// The processor time of the cheapest operation.
    pub overhead: Seconds,
    /// The speed of the fastest path.
    pub bandwidth: Bandwidth,
    /// Messages by [`Method::Inline`].
    pub inline: Option<Path>,
    /// Messages by [`Method::Copy`]. Every interface that carries messages has it, for any size.
    pub copy: Option<Path>,
    /// Messages by [`Method::ZeroCopy`].
    pub zero_copy: Option<Path>,
    /// [`Iface::read_peer`].
    pub read_peer: Option<Path>,
    /// [`Iface::write_peer`].
    pub write_peer: Option<Path>,
    /// Loads and stores after [`Iface::attach`].
    pub mapped: Option<Path>,
    /// [`Iface::post`].
    pub transfers: Option<TransferAttr>,
    /// How many words of [`Iface::shared_word`] each side of an endpoint has.
    pub shared_words: usize,
}

impl IfaceAttr {
    /// An interface with no operations yet.
    pub const fn new(reach: Reach, latency: Seconds, overhead: Seconds, bandwidth: Bandwidth) -> IfaceAttr {
        IfaceAttr {
            reach,
            latency,
            overhead,
            bandwidth,
            inline: None,
            copy: None,
            zero_copy: None,
            read_peer: None,
            write_peer: None,
            mapped: None,
            transfers: None,
            shared_words: 0,
        }
    }

    /// Whether it can send and receive messages.
    pub fn carries_messages(&self) -> bool {
        self.copy.is_some()
    }
}

/// One of an interface's endpoints. The interface owns them, since they share its buffers and polling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Endpoint(pub(crate) u32);

/// Which end of a control connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It opened the connection, and makes its offer first.
    Dialer,
    /// It accepted the connection.
    Acceptor,
}

/// What one end must tell the other for their endpoints to connect.
#[derive(Default)]
pub struct Offer {
    /// The transport's own data. What is received is not to be trusted.
    pub bytes: Vec<u8>,
    /// Descriptors to pass, for interfaces of [`Reach::Machine`].
    pub fds: Vec<Arc<Fd>>,
}

/// A connected endpoint's view of its peer.
#[derive(Clone, Debug)]
pub struct Link {
    /// The device that the traffic takes.
    pub device: String,
    /// The interface's attributes as they hold for this peer.
    pub attr: IfaceAttr,
}

/// Whose shared words are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Those that this end hands out.
    Ours,
    /// Those that the peer hands out.
    Theirs,
}

/// One worker's use of one transport. Nothing here blocks, and only `post` keeps a buffer past a call.
#[allow(unused_variables)]
pub trait Iface: Send {
    /// What it can do for a typical peer.
    fn attr(&self) -> &IfaceAttr;

    /// The memory that its pools and buffers hold now.
    fn bytes_held(&self) -> usize {
        0
    }

    /// Makes half an endpoint, and the offer that the peer needs for the other half.
    fn offer(&mut self, role: Role, peer: PeerToken) -> Result<(Endpoint, Offer)>;

    /// Like `offer`, for a peer that came through a listener, over `control`. A fabric that has a
    /// connection manager lets it find the route between the socket's two addresses.
    fn offer_by_address(
        &mut self,
        role: Role,
        peer: PeerToken,
        control: &Control,
    ) -> Result<(Endpoint, Offer)> {
        self.offer(role, peer)
    }

    /// Completes `ep` from the peer's offer. An interface that carries messages takes over reading
    /// `control`, and learns of the peer's death from it. There is none within one worker, or
    /// for an endpoint that will only `post`, whose failure then shows in its transfers alone. The
    /// acceptor connects before the dialer does.
    fn connect(&mut self, ep: Endpoint, theirs: Offer, control: Option<&Arc<Control>>) -> Result<Link>;

    /// Frees `ep`, connected or not, at once.
    fn close(&mut self, ep: Endpoint);

    /// Starts a message whose payload is `total` bytes long and begins with `parts` (at most
    /// [`MAX_IOV`]). `None` if there is no room now, or the peer's death is about to be reported.
    ///
    /// # Safety
    /// `parts` must be readable.
    unsafe fn send(
        &mut self,
        ep: Endpoint,
        header: &Header,
        parts: &[Span],
        total: usize,
        method: Method,
    ) -> Option<Sent> {
        None
    }

    /// Sends `prefix` and then `data` as one message, if all of it can be safe from this process's death
    /// on return. Otherwise it does nothing, and `send` is the way.
    ///
    /// # Safety
    /// `data` must be readable.
    unsafe fn send_whole(
        &mut self,
        ep: Endpoint,
        header: &Header,
        prefix: &[u8],
        data: Span,
        method: Method,
    ) -> bool {
        false
    }

    /// `send_whole`, inline, for a header of one word and at most [`MAX_SHORT`](crate::MAX_SHORT) bytes.
    ///
    /// # Safety
    /// `data` must be readable.
    unsafe fn send_short(&mut self, ep: Endpoint, kind: u8, word: u64, data: Span) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.send_whole(ep, &Header::new(kind, [word]), &[], data, Method::Inline) }
    }

    /// Adds a whole message, whose header has one word, to those that are being held back. If none are, or it does
    /// not fit, it does nothing, and `send` is the way.
    ///
    /// # Safety
    /// `data` must be readable.
    unsafe fn gather(&mut self, ep: Endpoint, kind: u8, word: u64, data: Span) -> Option<Ticket> {
        None
    }

    /// Continues the unfinished message with `parts`, which must not pass its total.
    ///
    /// # Safety
    /// `parts` must be readable.
    unsafe fn send_more(&mut self, ep: Endpoint, parts: &[Span], method: Method) -> Option<Sent> {
        None
    }

    /// Lets all that is held back leave, as far as there is room. `receive` does so too.
    fn push(&mut self) {}

    /// How far `ep`'s bytes are safe from this process's death.
    fn departed(&self, ep: Endpoint) -> Ticket {
        Ticket(u64::MAX)
    }

    /// Ends sending on `ep`. True once closing it can lose nothing that was sent.
    fn finish(&mut self, ep: Endpoint) -> bool {
        true
    }

    /// Whether bytes that have departed on `ep` are still on this host, since the peer has no room for them.
    fn is_backed_up(&mut self, ep: Endpoint) -> bool {
        false
    }

    /// At most how many of the bytes that were sent on `ep` closing it now could lose.
    fn bytes_at_risk(&mut self, ep: Endpoint) -> usize {
        0
    }

    /// A flag that is down only while `receive` would find nothing, and so spares a spinning worker the call.
    fn input_flag(&self) -> Option<Arc<AtomicBool>> {
        None
    }

    /// A quicker `receive` for what a spinning worker mostly finds: nothing, or one short message of `kind`.
    fn glance(&mut self, kind: u8, short: &mut Short) -> Glance {
        Glance::Unclear
    }

    /// Straight after `glance` has given a short message: takes the words and payloads of those that follow it
    /// from the same peer, and says how many. They stay readable for as long as the first.
    fn take_followers(&mut self, kind: u8, into: &mut [(u64, Span)]) -> usize {
        0
    }

    /// Looks for the next thing to arrive from any peer.
    fn receive(&mut self, arrival: &mut Arrival) -> Found {
        Found::Nothing
    }

    /// Answers [`Found::Readable`]: reads the next bytes into `parts`, which must not pass the
    /// message's total, and says how many came.
    ///
    /// # Safety
    /// `parts` must be writable.
    unsafe fn read_into(&mut self, ep: Endpoint, parts: &[Span]) -> usize {
        0
    }

    /// Reports an event on a descriptor that the interface registered.
    fn on_ready(&mut self, ready: Ready) {}

    /// Whether `receive` finds things only after `on_ready`, so that each round must ask the poller.
    fn needs_events(&self) -> bool {
        false
    }

    /// Lets arrivals no longer wake the poller, where that slows them and `receive` finds them anyway. True if they
    /// do not, until the next `arm`.
    fn unwatch(&mut self) -> bool {
        false
    }

    /// Makes the next arrival, or room where a send was refused, wake the poller. False if there
    /// is something to do already.
    fn arm(&mut self) -> bool {
        true
    }

    /// Wakes the peer's service thread if the peer has left our messages unread since the last
    /// call, ever more seldom while that lasts. True while any are unread.
    fn nudge(&mut self, ep: Endpoint) -> bool {
        false
    }

    /// A word that both ends can update atomically.
    fn shared_word(&self, ep: Endpoint, side: Side, index: usize) -> Option<&AtomicU64> {
        None
    }

    /// Whether the peer's process may still be running. It asks the kernel.
    fn is_alive(&self, ep: Endpoint) -> bool {
        true
    }

    /// Copies from the peer's memory, on this processor.
    ///
    /// # Safety
    /// `into` must be writable, and the peer must have offered the range.
    unsafe fn read_peer(&mut self, ep: Endpoint, into: Span, from: RemoteAddress) -> Result<()> {
        Err(Status::Unsupported.into())
    }

    /// Copies to the peer's memory, on this processor.
    ///
    /// # Safety
    /// `from` must be readable, and the peer must have offered the range.
    unsafe fn write_peer(&mut self, ep: Endpoint, from: Span, to: RemoteAddress) -> Result<()> {
        Err(Status::Unsupported.into())
    }

    /// `read_peer` or `write_peer` for each of at most [`MAX_IOV`] pieces, by whose memory they come `from`.
    ///
    /// # Safety
    /// As for those.
    unsafe fn copy_pieces(
        &mut self,
        ep: Endpoint,
        from: Side,
        pieces: &[(Span, RemoteAddress)],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        pieces.iter().try_for_each(|&(here, there)| unsafe {
            if from == Side::Ours {
                self.write_peer(ep, here, there)
            } else {
                self.read_peer(ep, here, there)
            }
        })
    }

    /// Queues `work` for the device, which starts it by the next `push`. It may overtake earlier reads
    /// and atomics. An error here concerns this call only; one in its completion ends the endpoint.
    ///
    /// # Safety
    /// The memory in `work` must stay valid, and the pieces registered, until the completion.
    unsafe fn post(&mut self, ep: Endpoint, work: Work, at: Target, token: TransferToken) -> Result<Posted> {
        Err(Status::Unsupported.into())
    }

    /// Fails `ep` at once, so that the device lets go of all memory that was posted on it.
    fn halt(&mut self, ep: Endpoint) {}

    /// Takes all that the device has delivered, so that `receive` gives it before it next finds nothing.
    fn catch_up(&mut self) {}

    /// The next transfer that `receive` or `close` has found ended. Those of one endpoint end in order.
    fn completed(&mut self) -> Option<Completion> {
        None
    }

    /// Maps memory that the peer's domain allocated, given the allocation's packed key.
    fn attach(&mut self, ep: Endpoint, packed_key: &[u8]) -> Result<Attachment> {
        Err(Status::Unsupported.into())
    }
}
