//! The plain values that cross the raw layer.

use std::fmt;
use std::net::SocketAddr;

use rucx_ucs::Error;
use rucx_ucs::identity::Identity;
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::memory::Access;
use super::peer::PeerId;
use super::region::RegionId;
use super::rendezvous::Announcement;
use super::slab::ids;
use super::wireup::listener::ConnectionRequest;
use crate::select::Protocol;

ids! {
    /// One of a worker's endpoints.
    pub struct EndpointId;
    /// An operation that has not ended. The default is no operation.
    pub struct RequestId;
    /// One of a worker's listeners.
    pub struct ListenerId;
    /// A message that has arrived and has not been received.
    pub struct MessageId;
}

impl MessageId {
    /// The id as a number, which is at least 2^32.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The id that gave these bits. Any others name no message.
    pub fn from_bits(bits: u64) -> MessageId {
        MessageId(bits)
    }
}

/// A worker, among all that have ever run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerId(pub u64);

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

/// The bits of a [`Tag`] that a receive compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagMask(pub u64);

impl TagMask {
    /// Every bit.
    pub const ALL: TagMask = TagMask(u64::MAX);
    /// No bit, so that any tag matches.
    pub const NONE: TagMask = TagMask(0);
}

/// Sixty-four bits that travel beside a message or a put, and come out in its completion at the other side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteData(pub u64);

/// What a message has beside its bytes. A [`Tag`] converts to the label of just that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// What it is matched by. Without one, only untagged receives take it.
    pub tag: Option<Tag>,
    /// What its receive is told.
    pub data: Option<RemoteData>,
}

impl Label {
    /// No tag and no data.
    pub const UNTAGGED: Label = Label { tag: None, data: None };

    /// The tag, if there is nothing else.
    #[inline(always)]
    pub(crate) fn plain(self) -> Option<Tag> {
        self.tag.filter(|_| self.data.is_none())
    }
}

impl From<Tag> for Label {
    #[inline]
    fn from(tag: Tag) -> Label {
        Label { tag: Some(tag), data: None }
    }
}

/// A peer's one-sided operation on one of our regions, which has taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteAccess {
    /// The region.
    pub region: RegionId,
    /// Where in it the operation began, in bytes.
    pub offset: usize,
    /// How many bytes it covered.
    pub length: usize,
    /// Whether it read them, wrote them or, as an atomic, did both.
    pub access: Access,
    /// What the peer sent with a put.
    pub data: Option<RemoteData>,
}

/// The kind of an active message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AmId(pub u16);

/// The caller's own name for an operation, handed back when that ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Cookie(pub usize);

/// Which threads use a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadMode {
    /// One.
    Single,
    /// Any, one at a time.
    Serialized,
    /// Any, at any time.
    Multi,
}

/// A transport on a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Resource {
    /// Such as `tcp`.
    pub transport: String,
    /// Such as `eth0`.
    pub device: String,
    /// The position of its memory domain among the context's.
    pub domain: usize,
}

/// `tcp/eth0`.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport, self.device)
    }
}

/// How starting an operation went.
#[derive(Debug)]
pub enum Issued {
    /// It has ended, and there will be no event.
    Done(Outcome),
    /// An [`Event::Completed`] will follow.
    Pending(RequestId),
}

/// How an operation ended.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// The sender's tag, for a tagged receive.
    pub tag: Tag,
    /// The bytes received. For a truncated message, its whole length.
    pub length: usize,
    /// What the sender put in a message's label.
    pub data: Option<RemoteData>,
    /// Whether this is a failure that the program has not asked to hear of.
    pub unhandled: bool,
    /// Shim.
    pub ordinal: super::matcher::Ordinal,
}

/// Something that the worker's owner must act on.
pub enum Event {
    /// An operation has ended, and its buffer is free.
    Completed(Cookie, Outcome),
    /// An active message has come.
    Message(ActiveMessage),
    /// A peer has given notice of a one-sided operation.
    Accessed(RemoteAccess),
    /// An endpoint's peer is gone. Reported once; the endpoint must still be closed.
    EndpointFailed(EndpointId, Error),
    /// A client is waiting at a listener.
    ConnectionRequest(ListenerId, ConnectionRequest),
}

/// An active message, at its receiver.
pub struct ActiveMessage {
    /// Its kind.
    pub id: AmId,
    /// The way back, if the sender asked for one.
    pub reply_to: Option<EndpointId>,
    /// The sender's header.
    pub header: Block,
    /// The data.
    pub body: AmBody,
}

/// The data of an active message.
pub enum AmBody {
    /// It came with the message.
    Arrived(Block),
    /// It is still with the sender.
    Announced(Announced),
}

/// Data that its sender holds until it is fetched or declined.
pub struct Announced {
    pub(crate) peer: PeerId,
    pub(crate) what: Announcement,
}

impl Announced {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.what.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// How to make an endpoint.
#[derive(Clone, Debug, Default)]
pub struct EndpointOptions {
    /// Its name in logs and in the mounted tree.
    pub name: Option<String>,
    /// Whether the program deals with a failed peer. Such an endpoint connects at once, to watch its peer.
    pub handles_errors: bool,
    /// What a listener is told about this client.
    pub client_id: Option<u64>,
    /// The address from which to call a listener.
    pub local_address: Option<SocketAddr>,
}

/// An endpoint as it is now.
#[derive(Clone, Debug)]
pub struct EndpointInfo {
    /// Its name.
    pub name: String,
    /// Who is at the other end, once that is known.
    pub peer: Option<Identity>,
    /// Why it has failed, if it has.
    pub error: Option<Error>,
    /// What carries its traffic, once it has connected. The first carries the messages.
    pub lanes: Vec<Resource>,
    /// Our address and the peer's, if it was made through a listener.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    /// What it has sent, for each protocol that it has used.
    pub traffic: Vec<Traffic>,
}

/// What an endpoint has sent by one protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Traffic {
    /// The protocol.
    pub protocol: Protocol,
    /// How many operations.
    pub messages: u64,
    /// Their data.
    pub bytes: u64,
}

/// When a tagged send ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// As soon as its buffer is free.
    Standard,
    /// The same, and below `UCX_RNDV_SEND_NBR_THRESH` it does not wait for a receive even where that is quicker.
    Buffered,
    /// Not before a receive has matched it.
    Synchronous,
}

/// What closing an endpoint does to its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseMode {
    /// They are delivered first.
    Flush,
    /// They are cancelled.
    Force,
}

/// How to send an active message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AmOptions {
    /// Whether the receiver gets an endpoint to answer on.
    pub reply: bool,
    /// Whether the data comes with the message.
    pub delivery: AmDelivery,
}

/// Whether an active message's data comes with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AmDelivery {
    /// As the cost model finds best.
    #[default]
    ByCost,
    /// It does.
    Whole,
    /// The receiver fetches it.
    Announced,
}

/// A message that a probe has found.
#[derive(Clone, Copy, Debug)]
pub struct Probed {
    /// The sender's tag.
    pub tag: Tag,
    /// Its length in bytes.
    pub length: usize,
    /// What the sender put in its label.
    pub data: Option<RemoteData>,
    /// What to receive it by, if it was claimed.
    pub message: Option<MessageId>,
}

/// Whether a worker may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Armed {
    /// It may: the next event makes its descriptor readable.
    Yes,
    /// It must progress first.
    Busy,
}
