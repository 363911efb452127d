//! One operation, from its start until its owner has heard of its end.

use rucx_ucs::Error;
use rucx_ucs::clock::Stamp;
use rucx_uct::{Bytes, RemoteAddress};

use crate::access::{Array, Atomic, Bounds, Notice};
use crate::datatype::{Buffer, HeapBuf, Parts};
use crate::memory::RemoteKey;
use crate::select::Plan;
use crate::types::*;
use crate::wire::{AmLabel, ClaimWord};

/// What a request is for.
#[derive(Default)]
pub(crate) enum Op {
    /// Its tag, or lack of one, is the request's label.
    TagSend {
        mode: SendMode,
    },
    /// Once matched, the request's label and length are the message's.
    TagReceive {
        mask: TagMask,
    },
    AmSend {
        label: AmLabel,
        delivery: AmDelivery,
        header: HeapBuf,
    },
    AmFetch,
    /// Receives the data of the peer's `send` into memory of the worker's own.
    TakeIn {
        send: RequestId,
    },
    StreamSend,
    StreamReceive {
        granule: usize,
    },
    Rma {
        key: RemoteKey,
        at: RemoteAddress,
        kind: Rma,
    },
    /// Comes before the blocks of this list of puts, and ends once all that was queued before it has taken effect.
    ListStart(RequestId),
    /// The same, behind a list's blocks. It is the list's own request.
    ListEnd(Box<BlockList>),
    /// Of one endpoint or one connection, perhaps as part of a `FlushAll`.
    Flush {
        whole: Option<RequestId>,
    },
    FlushAll {
        left: usize,
        error: Option<Error>,
    },
    /// Tells the program of a close that goes on without it, or has been forced.
    CloseReport,
    #[default]
    Close,
}

pub(crate) enum Rma {
    Put,
    Get {
        asked: usize,
    },
    Atomic(Atomic),
    Array(Array, HeapBuf),
    /// A put, if it has a buffer, and then a notice.
    Notice(Notice),
}

#[derive(Default)]
pub(crate) struct BlockList {
    /// Where each block lies at the peer.
    pub places: Vec<(RegionId, Bounds)>,
    /// The requests that outlasted their start, and the block that each is for.
    pub parts: Vec<(RequestId, usize)>,
    /// The first failure.
    pub error: Option<Error>,
}

impl Op {
    pub fn class(&self) -> Class {
        match self {
            Op::TagSend { .. } => Class::Tagged,
            Op::AmSend { .. } => Class::Active,
            Op::StreamSend => Class::Stream,
            _ => Class::OneSided,
        }
    }

    /// Whether it sends something that the peer's program has to take.
    pub fn is_message(&self) -> bool {
        self.class() != Class::OneSided
    }

    pub fn is_synchronous(&self) -> bool {
        matches!(self, Op::TagSend { mode: SendMode::Synchronous })
    }

    pub fn is_flush(&self) -> bool {
        matches!(self, Op::Flush { .. })
    }

    /// Whether it only waits for other operations.
    pub fn is_barrier(&self) -> bool {
        matches!(
            self,
            Op::ListStart(_)
                | Op::ListEnd(_)
                | Op::Flush { .. }
                | Op::FlushAll { .. }
                | Op::CloseReport
                | Op::Close
        )
    }

    /// Whether it can take the data of an RTS.
    pub fn is_receive(&self) -> bool {
        matches!(self, Op::TagReceive { .. } | Op::AmFetch | Op::TakeIn { .. })
    }
}

/// What a request is waiting for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Its turn, the connection, room or credit.
    #[default]
    Queued,
    /// Room for the rest of its last message.
    Sending,
    /// The transport to let its last bytes go.
    Buffered,
    /// A receive at the peer.
    Unmatched,
    /// Whatever its protocol says.
    Running,
    /// Room to send the data that this receive has asked for in messages.
    Granted { receive: RequestId },
    /// The same send's next piece to be packed, or the receive to unpack what it has.
    Paused { receive: RequestId },
    /// The peer's reply.
    Asked,
    /// A message that matches.
    Posted,
    /// Data. `synchronous` is the send to be told when it is all here.
    Arriving { synchronous: Option<RequestId> },
    /// Data that it unpacks as it comes, and that `send` holds back until it hears of that.
    Unpacking { send: RequestId },
}

/// Who looks after a request.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The program, which will learn how it ends.
    #[default]
    Program,
    /// Nobody, though its buffer is the program's.
    Nobody,
    /// Nobody, and its buffer lasts for as long as the process.
    Library,
    /// The same, and the program has been told that it is sent, so that no close cancels it.
    Promised,
    /// The worker. Its end is no event.
    Worker,
}

/// Which list an open request is on. All but the last are its endpoint's.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Place {
    #[default]
    Nowhere,
    /// A flush waits for those before it here.
    Open,
    /// Sends that only the peer's program can move on, and that hold no buffer which ours takes to be free. Only a
    /// close waits for them.
    Stalled,
    /// Nothing waits for these: they need only a reply.
    Replying,
    /// Those that wait for its stream.
    Reading,
    Connection,
}

/// The small fields, which one store resets.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(crate) struct Marks {
    pub owner: Owner,
    pub place: Place,
    pub is_untagged: bool,
    /// Whether a send is to reach the peer's worker even if no receive matches it.
    pub is_wanted: bool,
    /// Whether the peer has been asked not to read its buffer directly.
    pub is_unsharing: bool,
    /// Whether it belongs to a list of blocks. Its user data is then that request's id, and its end is no event.
    pub is_part: bool,
    /// Of one that has failed: whether the program has not asked to hear of that, and whether a flush must tell of it
    /// if the program gives the request up unseen.
    pub is_unhandled: bool,
    pub is_fault: bool,
}

#[derive(Default)]
pub(crate) struct Request {
    pub user_data: UserData,
    pub marks: Marks,
    pub op: Op,
    pub stage: Stage,
    pub buffer: Buffer,
    /// The default, until a receive is matched.
    pub conn: ConnId,
    /// The default, for a tagged receive.
    pub endpoint: EndpointId,
    /// The bytes that have been sent or have arrived in messages, and how many will.
    pub done: usize,
    pub end: usize,
    /// These four are reported when it ends.
    pub tag: Tag,
    pub data: Option<RemoteData>,
    pub length: usize,
    pub ordinal: Ordinal,
    pub error: Option<Error>,
    /// The protocol that has taken it on.
    pub plan: Option<Plan>,
    /// The shared word by which a send's buffer is on offer.
    pub claim: Option<ClaimWord>,
    pub since: Stamp,
}

impl Request {
    #[inline(always)]
    pub fn label(&self) -> Label {
        Label { tag: (!self.marks.is_untagged).then_some(self.tag), data: self.data }
    }

    #[inline(always)]
    pub fn set_label(&mut self, label: Label) {
        (self.marks.is_untagged, self.tag, self.data) =
            (label.tag.is_none(), label.tag.unwrap_or_default(), label.data);
    }

    /// Only a receive reports a label.
    #[inline(always)]
    pub fn drop_sent_label(&mut self) {
        if let Op::TagSend { .. } = self.op {
            (self.tag, self.data) = Default::default();
        }
    }

    /// The next `len` bytes to send, or as many as fit.
    #[inline]
    pub fn next_parts(&self, len: usize) -> Parts<Bytes<'_>> {
        let prefix = if let Op::AmSend { header, .. } = &self.op { header.bytes() } else { Bytes::EMPTY };
        let (mut parts, of_prefix) = (Parts::new(), prefix.skip(self.done).take(len));
        if !of_prefix.is_empty() {
            parts.push(of_prefix);
        }
        self.buffer.window(self.done.saturating_sub(prefix.len()), len - of_prefix.len(), &mut parts);
        parts
    }

    /// Whether it has something for its peer that the peer does not have yet.
    pub fn is_undelivered(&self) -> bool {
        matches!(self.marks.place, Place::Open | Place::Stalled)
            && match &self.op {
                Op::Rma { kind: Rma::Get { .. }, .. } => false,
                Op::Rma { kind: Rma::Atomic(_) | Rma::Array(..), .. } => self.end == 0,
                op => !op.is_barrier(),
            }
    }

    /// Whether the receiver has yet to say that it needs a send's buffer no more.
    pub fn is_on_offer(&self) -> bool {
        self.stage == Stage::Unmatched || self.stage == Stage::Running && self.claim.is_some()
    }
}
