//! An interface: one worker's use of one transport, and the endpoints that it has open.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rucx_ucs::{Result, Status};

use crate::sys::{Attachment, Control, Ready};
use crate::types::{
    Backlog, Bond, Bytes, BytesMut, Completion, Endpoint, Header, Health, IfaceAttr, Link, Loan, Method,
    Offer, Packet, PeerToken, Polled, Posted, RailIndex, RemoteAddress, Role, Sent, Seq, Side, SocketName,
    Target, TransferToken, Work,
};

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
    ///
    /// `Busy` means that the interface is making room for it, so that a later call may succeed.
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

    /// Whether the peer's process may still be running. It may ask the kernel, or only know what `poll` has found.
    fn is_alive(&self, ep: Endpoint) -> bool;

    /// How `ep`'s transfers fare, as far as `poll` has found.
    fn health(&self, ep: Endpoint) -> Health {
        if self.is_alive(ep) { Health::Sound } else { Health::Ended }
    }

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
    /// The arguments are in the order of the C call's, so that they need not change registers.
    fn send_short(&mut self, data: Bytes<'_>, word: u64, ep: Endpoint, kind: u8) -> bool;

    /// Starts a message whose payload is `total` bytes long and begins with `parts` (at most
    /// [`MAX_IOV`](crate::MAX_IOV)). `None` if there is no room now, or the peer's death is about to be reported.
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

    /// Writable memory for a payload of `len` bytes, if the interface can send that to `ep` with no copy. Once any of
    /// it has been sent it must not be written again, but the loan may be dropped.
    fn lend_room(&mut self, _ep: Endpoint, _len: usize) -> Option<Loan> {
        None
    }

    /// Fills the front of `out` with what has arrived from any peers, and releases the parts that the last call gave.
    fn poll(&mut self, out: &mut [Packet]) -> Polled;

    /// Keeps a `part` that the last `poll` gave for `ep` readable until the loan is dropped. `None` if it must be
    /// copied instead. The peer can go on sending meanwhile, though perhaps more slowly.
    fn lend(&mut self, _ep: Endpoint, _part: Bytes<'_>) -> Option<Loan> {
        None
    }

    /// Whether what `poll` has not given may be left for later. It must then be no worse off than what has yet to arrive.
    fn can_leave_rest(&self) -> bool;

    /// Answers [`Found::Readable`](crate::Found::Readable): reads the next bytes into `parts`, which must not pass
    /// the message's total, and says how many came.
    fn recv_into(&mut self, ep: Endpoint, parts: &[BytesMut<'_>]) -> usize;

    /// Says that the program has just been given the lone message of the last poll, and may well reply at once. It is
    /// only a hint.
    fn expect_reply(&mut self);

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
    /// and atomics. An error here concerns this call only; so does one in its completion, unless
    /// [`Iface::health`] then says that the endpoint has ended.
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

    /// Whether a packet has been to `ep`'s peer and back. Ask until it has, or until an error says that none will.
    fn prove(&mut self, _ep: Endpoint) -> Result<bool> {
        Ok(true)
    }

    /// Has an endpoint that was connected with no socket carry messages after all, and take over reading `control`.
    /// The acceptor does so before the dialer.
    fn carry_messages(&mut self, _ep: Endpoint, _control: &Arc<Control>) -> Result<Bond> {
        Err(Status::Unsupported.into())
    }

    /// Makes such an endpoint a further rail beside the one that carries messages. Each then outlives its own link.
    fn join(&mut self, _ep: Endpoint, _bond: &Bond, _rail: RailIndex) {}

    /// The next connection that has outlived its socket. One is reported after each loss, by [`Am::on_ready`].
    fn next_lost_socket(&mut self) -> Option<(PeerToken, SocketName)> {
        None
    }

    /// Gives a connection a new socket. It does no harm if the peer closes that instead of doing likewise.
    /// `Status::NotConnected` means that there is no such connection here.
    fn renew_socket(&mut self, _name: &SocketName, _control: &Arc<Control>) -> Result<()> {
        Err(Status::NotConnected.into())
    }

    /// Unpins the interface's own buffers if it has no endpoint, so that another device can have the room.
    fn release_if_unused(&mut self) {}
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
    /// Fills each of at most [`MAX_CMA_IOV`](crate::MAX_CMA_IOV) pieces from its place in the peer's memory.
    fn read(&mut self, ep: Endpoint, pieces: &[(BytesMut<'_>, RemoteAddress)]) -> Result<()>;

    /// Copies each of at most [`MAX_CMA_IOV`](crate::MAX_CMA_IOV) pieces to its place in the peer's memory. With the
    /// `latch` of a [`Pass`](crate::Pass), it fails and copies no more once the peer has barred that gate.
    fn write(
        &mut self,
        ep: Endpoint,
        pieces: &[(Bytes<'_>, RemoteAddress)],
        latch: Option<RemoteAddress>,
    ) -> Result<()>;
}
