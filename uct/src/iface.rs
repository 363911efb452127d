//! An interface: one worker's use of one transport, and the endpoints that it has open.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rucx_ucs::Result;
use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_ucs::fork::Fd;
use serde::{Deserialize, Serialize};

use crate::{
    Attachment, Backlog, Bytes, BytesMut, Completion, Control, Header, Method, Packet, PeerToken, Polled,
    Posted, Ready, RemoteAddress, Sent, Seq, Target, TransferAttr, TransferToken, Work,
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
    /// [`Cma::read`].
    pub read_peer: Option<Path>,
    /// [`Cma::write`].
    pub write_peer: Option<Path>,
    /// Loads and stores after [`Map::attach`].
    pub mapped: Option<Path>,
    /// [`Rma::post`].
    pub transfers: Option<TransferAttr>,
    /// How many words of [`Map::shared_words`] each side of an endpoint has.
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

/// An open interface.
pub enum Transport {
    /// One that [carries messages](IfaceAttr::carries_messages).
    Am(Box<dyn Am>),
    /// One that only helps another to move data.
    Helper(Box<dyn Iface>),
}

impl Transport {
    /// What both kinds can do.
    pub fn iface(&self) -> &dyn Iface {
        match self {
            Transport::Am(iface) => &**iface,
            Transport::Helper(iface) => &**iface,
        }
    }

    /// The same, to change.
    pub fn iface_mut(&mut self) -> &mut dyn Iface {
        match self {
            Transport::Am(iface) => &mut **iface,
            Transport::Helper(iface) => &mut **iface,
        }
    }
}

/// One worker's use of one transport. No call of it, or of the traits that it leads to, sleeps or waits for a peer.
pub trait Iface: Send {
    /// What it can do for a typical peer.
    fn attr(&self) -> &IfaceAttr;

    /// The memory that its pools and buffers hold now.
    fn bytes_held(&self) -> usize;

    /// Makes half an endpoint, and the offer that the peer needs for the other half.
    ///
    /// `called_by` is the socket of a peer that came through a listener. A fabric that has a connection manager lets
    /// it find the route between the socket's two addresses.
    fn offer(
        &mut self,
        role: Role,
        peer: PeerToken,
        called_by: Option<&Control>,
    ) -> Result<(Endpoint, Offer)>;

    /// Completes `ep` from the peer's offer. An interface that carries messages takes over reading
    /// `control`, and learns of the peer's death from it. There is none within one worker, or
    /// for an endpoint that will only `post`, whose failure then shows in its transfers alone. The
    /// acceptor connects before the dialer does.
    fn connect(&mut self, ep: Endpoint, theirs: Offer, control: Option<&Arc<Control>>) -> Result<Link>;

    /// Frees `ep`, connected or not, at once.
    fn close(&mut self, ep: Endpoint);

    /// Whether the peer's process may still be running. It asks the kernel.
    fn is_alive(&self, ep: Endpoint) -> bool;

    /// Its transfers by a device, if it has [`IfaceAttr::transfers`].
    fn rma(&mut self) -> Option<&mut dyn Rma>;

    /// Its shared memory, if it has [`IfaceAttr::mapped`] or [`IfaceAttr::shared_words`].
    fn map(&self) -> Option<&dyn Map>;

    /// Its copies by this processor, if it has [`IfaceAttr::read_peer`] or [`IfaceAttr::write_peer`].
    fn cma(&mut self) -> Option<&mut dyn Cma>;
}

/// Messages, in order for each endpoint. No call keeps a buffer.
pub trait Am: Iface {
    /// Sends a message whose header has one word, whole and safe from this process's death, or does nothing. It is
    /// for interfaces with [`IfaceAttr::inline`], and at most [`MAX_SHORT`](crate::MAX_SHORT) bytes.
    ///
    /// A refusal does not mean that there is no room, and `arm` does not watch for its end: `send` is then the way.
    fn send_short(&mut self, ep: Endpoint, kind: u8, word: u64, data: Bytes<'_>) -> bool;

    /// Starts a message whose payload is `total` bytes long and begins with `parts` (at most
    /// [`MAX_IOV`]). `None` if there is no room now, or the peer's death is about to be reported.
    fn send(
        &mut self,
        ep: Endpoint,
        header: &Header,
        parts: &[Bytes<'_>],
        total: usize,
        method: Method,
    ) -> Option<Sent>;

    /// Continues the unfinished message with `parts`, which must not pass its total.
    fn send_more(&mut self, ep: Endpoint, parts: &[Bytes<'_>], method: Method) -> Option<Sent>;

    /// Fills the front of `out` with what has arrived from any peers, and releases the parts that the last call gave.
    fn poll(&mut self, out: &mut [Packet]) -> Polled;

    /// Answers [`Found::Readable`](crate::Found::Readable): reads the next bytes into `parts`, which must not pass
    /// the message's total, and says how many came.
    fn recv_into(&mut self, ep: Endpoint, parts: &[BytesMut<'_>]) -> usize;

    /// Lets all that is buffered leave, as far as there is room. `poll` does so too.
    fn push(&mut self);

    /// How far `ep`'s bytes are safe from this process's death.
    fn flushed(&self, ep: Endpoint) -> Seq;

    /// What `ep`'s peer has yet to get. It may ask the kernel.
    fn backlog(&mut self, ep: Endpoint) -> Backlog;

    /// Ends sending on `ep`. True once closing it can lose nothing that was sent.
    fn finish(&mut self, ep: Endpoint) -> bool;

    /// Reports an event on a descriptor that the interface registered.
    fn on_ready(&mut self, ready: Ready);

    /// Whether `poll` finds things only after `on_ready`, so that each round must ask the poller.
    fn needs_events(&self) -> bool;

    /// Lets arrivals no longer wake the poller, where that slows them and `poll` finds them anyway. True if they
    /// do not, until the next `arm`.
    fn unwatch(&mut self) -> bool;

    /// Makes the next arrival, or room where a `send` was refused, wake the poller. False if there
    /// is something to do already. Like `poll`, it releases the parts of the last batch.
    fn arm(&mut self) -> bool;

    /// Wakes the peer's service thread if the peer has left our messages unread since the last
    /// call, ever more seldom while that lasts. True while any are unread.
    fn wake_peer(&mut self, ep: Endpoint) -> bool;
}

/// Transfers that a device carries out. The interface is also an [`Am`], whose `poll`, `push` and `arm` drive them.
pub trait Rma {
    /// Queues `work` for the device, which starts it by the next `push`. It may overtake earlier reads
    /// and atomics. An error here concerns this call only; one in its completion ends the endpoint.
    ///
    /// # Safety
    /// The memory in `work` must stay valid, and the pieces registered, until the completion.
    unsafe fn post(
        &mut self,
        ep: Endpoint,
        work: Work<'_>,
        at: Target,
        token: TransferToken,
    ) -> Result<Posted>;

    /// The next transfer that has been found ended. Those of one endpoint end in order.
    fn completed(&mut self) -> Option<Completion>;

    /// Whether all that was sent or posted on `ep` has ended. It drives the device, and sending may go on afterwards.
    fn is_idle(&mut self, ep: Endpoint) -> bool;

    /// Fails `ep` at once, so that the device lets go of all memory that was posted on it.
    fn cancel(&mut self, ep: Endpoint);

    /// Takes all that the device has delivered, so that `poll` gives it before it next finds nothing.
    fn catch_up(&mut self);
}

/// Memory that both ends of an endpoint can load from and store to.
pub trait Map {
    /// Maps memory that the peer's domain allocated, given the allocation's packed key.
    fn attach(&self, ep: Endpoint, packed_key: &[u8]) -> Result<Attachment>;

    /// Words that both ends can update atomically. There are none unless `ep` is connected.
    fn shared_words(&self, ep: Endpoint, side: Side) -> &[AtomicU64];
}

/// Copies between two processes, on this processor. A peer is trusted for the addresses that it offers.
pub trait Cma {
    /// Fills each of at most [`MAX_IOV`] pieces from its place in the peer's memory.
    fn read(&mut self, ep: Endpoint, pieces: &[(BytesMut<'_>, RemoteAddress)]) -> Result<()>;

    /// Copies each of at most [`MAX_IOV`] pieces to its place in the peer's memory.
    fn write(&mut self, ep: Endpoint, pieces: &[(Bytes<'_>, RemoteAddress)]) -> Result<()>;
}
