//! The messages between two connected workers. A change to one needs a new wire version.

use rucx_ucs::{Error, Status};
use rucx_uct::{Header, RemoteAddress};

use super::array::Array;
use super::channels::Channel;
use super::credit::Need;
use super::gpu::End;
use super::memory::{Access, Atomic, AtomicOp, AtomicWidth};
use super::region::RegionId;
use super::transfer::Share;
use super::types::{AmId, RemoteData, RequestId, Tag};

/// The longest header of an active message.
pub(crate) const MAX_AM_HEADER: usize = 8192;

/// A value that travels as one word of a header.
pub(crate) trait Word: Sized {
    fn encode(self) -> u64;
    fn decode(word: u64) -> Option<Self>;
}

macro_rules! messages {
    ($($(#[$doc:meta])* $kind:literal $name:ident { $($field:ident: $type:ty),* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Message {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl Message {
            #[inline(always)]
            pub fn header(self) -> Header {
                match self {
                    $(Message::$name { $($field),* } => Header::new($kind, [$($field.encode()),*]),)*
                }
            }

            #[inline(always)]
            pub fn parse(header: &Header) -> Option<Message> {
                match (header.kind(), header.words()) {
                    $(($kind, &[$($field),*]) => Some(Message::$name { $($field: Word::decode($field)?),* }),)*
                    _ => None,
                }
            }
        }
    };
}

messages! {
    /// A tagged message, with its data.
    1 Eager { tag: Tag }
    /// The same, to be answered by `Done` once it has been received.
    2 EagerSync { tag: Tag, send: RequestId }
    /// A tagged message whose data stays with the sender.
    3 Announce { tag: Tag, send: RequestId, length: usize, address: RemoteAddress, share: Option<Share> }
    /// Withdraws a message that no receive has matched. Answered by `Done` if it was in time.
    4 Withdraw { tag: Tag, send: RequestId }
    /// An active message: its header, then its data.
    5 Active { label: AmLabel }
    /// An active message's header. Its data stays with the sender.
    6 ActiveAnnounce { label: AmLabel, send: RequestId, length: usize, address: RemoteAddress, share: Option<Share> }
    /// The next bytes of a stream.
    7 Stream { channel: Channel }
    /// As `Eager` and `Announce`, for a message that has no tag or has remote data.
    8 Labelled { parts: LabelParts, tag: Tag, data: RemoteData }
    9 LabelledAnnounce {
        parts: LabelParts, tag: Tag, data: RemoteData,
        send: RequestId, length: usize, address: RemoteAddress, share: Option<Share>
    }

    /// Asks the sender to copy chunks into the receiver's buffer: all, or as many as it gets to first.
    10 Invite { send: RequestId, receive: RequestId, address: RemoteAddress, length: usize, alone: bool }
    /// Asks for announced data in `Data` messages.
    11 Pull { send: RequestId, receive: RequestId, length: usize }
    12 Data { receive: RequestId }
    /// The receiver has no more use for the sender's buffer.
    13 Done { send: RequestId, failure: Option<Status> }
    /// The sender has copied the last chunk, or has given up.
    14 Finished { receive: RequestId, failure: Option<Status> }
    /// A copy was refused, and nobody is copying any more: the receiver must pull.
    15 Refused { receive: RequestId }
    /// The send that is announced next can be read by the rails in this mask, with these 32-bit keys.
    16 Exposed { send: RequestId, address: RemoteAddress, rails: u64, low_keys: u64, high_keys: u64 }
    /// An exposed send has been aborted. Answered by `Done` once nothing is reading it.
    17 Revoke { send: RequestId }
    /// The buffer that is announced or offered next is a GPU's, and the payload maps it. Only for a peer with such a lane.
    18 Exported { share: Option<Share>, end: End }
    /// Asks for an announced send to be fetched and kept, on credit, unless a receive has matched it.
    19 TakeIn { tag: Tag, send: RequestId, length: usize }

    /// Here and below, `from` is the endpoint that is to hear of a refusal.
    20 Put { region: RegionId, at: RemoteAddress, from: Channel }
    21 Get { region: RegionId, at: RemoteAddress, length: usize }
    22 Atomic { region: RegionId, at: RemoteAddress, form: AtomicForm, operand: u64, expected: u64, from: Channel }
    23 Flush { }
    /// Answers the oldest `Get`, `Flush`, or `Atomic` or `Array` that fetches; a `Get` or an `Array`, with its data.
    24 Answer { failure: Option<Status>, value: u64 }
    /// An operation that has no answer was refused. It was to take effect `at` there.
    25 Fault { failure: Option<Status>, region: RegionId, at: RemoteAddress, of: Channel }
    /// Tells the owner of an operation on these bytes. A payload is put at their end first.
    26 Notice { region: RegionId, at: RemoteAddress, length: usize, form: NoticeForm, data: RemoteData, from: Channel }
    /// An atomic on an array: its operands, then its compare values.
    27 Array { region: RegionId, at: RemoteAddress, array: Array, fetches: bool, from: Channel }
    /// A `Put` and then a `Flush`.
    28 PutAndFlush { region: RegionId, at: RemoteAddress, from: Channel }

    /// The next message needs this much credit.
    30 Ask { bytes: usize, need: Need }
    31 Credit { bytes: usize, answers: Option<Need> }
    /// There is no room for that much. `Credit` will say when there is.
    32 Refusal { bytes: usize, need: Need }
    /// Asks for the credit that is not being used. Answered by `Return`.
    33 Recall { }
    34 Return { bytes: usize }
    /// Whether there is no room even for announcements.
    35 Halt { is_halted: bool }

    /// Asks for an unmatched send's data to be pulled, if ever, and not read in place. Answered only if it was in time.
    36 Unshare { tag: Tag, send: RequestId }
    37 Unshared { send: RequestId }

    /// The endpoints from `start` up to `end` have been closed.
    40 Closed { start: Channel, end: Channel }
    /// A stream ends short of what its sender had been given.
    41 StreamCut { channel: Channel }
    /// Proposes to end a connection that has no endpoints, or agrees to.
    42 Disconnect { made: Channel, closes_sent: u64, closes_heard: u64 }
    /// Refuses that.
    43 Stay { }
    /// The connection is about to end, on purpose. So many one-sided messages have taken effect.
    44 Goodbye { applied: u64 }
}

impl Message {
    /// How many it counts as among a connection's one-sided messages, given its payload's length.
    pub fn one_sided_count(self, payload: usize) -> u64 {
        use Message::*;
        match self {
            Put { .. } | Get { .. } | Atomic { .. } | Array { .. } | Flush {} => 1,
            Notice { .. } => u64::from(payload > 0),
            PutAndFlush { .. } => 2,
            _ => 0,
        }
    }

    /// The kind of [`Message::Eager`], whose one word is its tag.
    #[inline(always)]
    pub fn eager_kind() -> u8 {
        Message::Eager { tag: Tag(0) }.header().kind()
    }

    /// The kind of [`Message::Active`], whose one word is its label.
    #[inline(always)]
    pub fn active_kind() -> u8 {
        Message::Active { label: AmLabel { id: AmId(0), header_len: 0, reply: None } }.header().kind()
    }
}

/// The error for a peer that has sent what no rucx would.
#[cold]
pub(crate) fn violation(what: &str) -> Error {
    Status::Io.because(format!("it broke the protocol: {what}"))
}

macro_rules! plain_words {
    ($($type:ty: $value:ident => $encode:expr, $word:ident => $decode:expr;)*) => {$(
        impl Word for $type {
            #[inline(always)]
            fn encode(self) -> u64 {
                let $value = self;
                $encode
            }

            #[inline(always)]
            fn decode($word: u64) -> Option<Self> {
                $decode
            }
        }
    )*};
}

plain_words! {
    u64: value => value, word => Some(word);
    // No length is so great that sums of a few could overflow.
    usize: value => value as u64, word => (word < 1 << 60).then_some(word as usize);
    bool: value => value.into(), word => Some(word != 0);
    Tag: value => value.0, word => Some(Tag(word));
    RemoteData: value => value.0, word => Some(RemoteData(word));
    LabelParts: value => u64::from(value.has_tag) << 1 | u64::from(value.has_data),
        word => (word < 4).then_some(LabelParts { has_tag: word & 2 != 0, has_data: word & 1 != 0 });
    NoticeForm: value => u64::from(value.access.bits()) << 1 | u64::from(value.has_data),
        word => u8::try_from(word >> 1).ok().and_then(Access::from_bits).filter(|access| !access.is_empty())
            .map(|access| NoticeForm { access, has_data: word & 1 != 0 });
    RequestId: value => value.0, word => Some(RequestId(word));
    RegionId: value => value.0, word => Some(RegionId(word));
    RemoteAddress: value => value.0, word => Some(RemoteAddress(word));
    Channel: value => value.0.into(), word => word.try_into().ok().map(Channel);
    End: value => value as u64, word => [End::Source, End::Sink].get(word as usize).copied();
    Need: value => value as u64, word => Need::ALL.get(word as usize).copied();
    Option<Need>: value => value.map_or(0, |need| need.encode() + 1),
        word => word.checked_sub(1).map_or(Some(None), |word| Need::decode(word).map(Some));
    Option<Status>: value => value.map_or(0, |status| status as u8).into(),
        word => if word == 0 { Some(None) } else { Status::from_code(word as i8).map(Some) };
}

/// Which of a label's words mean anything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LabelParts {
    pub has_tag: bool,
    pub has_data: bool,
}

/// What a notice is of, and whether its data means anything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NoticeForm {
    pub access: Access,
    pub has_data: bool,
}

/// All that an active message has beside its bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AmLabel {
    pub id: AmId,
    pub header_len: u16,
    /// The sender's endpoint, if it wants a reply.
    pub reply: Option<Channel>,
}

impl Word for AmLabel {
    #[inline(always)]
    fn encode(self) -> u64 {
        let reply = self.reply.map_or(0, |channel| u64::from(channel.0) << 32 | 1 << 31);
        reply | u64::from(self.header_len) << 16 | u64::from(self.id.0)
    }

    #[inline(always)]
    fn decode(word: u64) -> Option<AmLabel> {
        let header_len = (word >> 16) as u16 & 0x7fff;
        let reply = (word & 1 << 31 != 0).then_some(Channel((word >> 32) as u32));
        (usize::from(header_len) <= MAX_AM_HEADER).then_some(AmLabel {
            id: AmId(word as u16),
            header_len,
            reply,
        })
    }
}

/// An atomic, less its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AtomicForm {
    op: u8,
    width: AtomicWidth,
    pub fetches: bool,
}

impl AtomicForm {
    fn ops(expected: u64) -> [AtomicOp; 6] {
        use AtomicOp::*;
        [Add, And, Or, Xor, Swap, CompareSwap { expected }]
    }

    pub fn message(
        region: RegionId,
        at: RemoteAddress,
        atomic: Atomic,
        fetches: bool,
        from: Channel,
    ) -> Message {
        let expected = if let AtomicOp::CompareSwap { expected } = atomic.op { expected } else { 0 };
        let op = AtomicForm::ops(expected).iter().take_while(|op| **op != atomic.op).count() as u8;
        let form = AtomicForm { op, width: atomic.width, fetches };
        Message::Atomic { region, at, form, operand: atomic.operand, expected, from }
    }

    pub fn with(self, operand: u64, expected: u64) -> Atomic {
        Atomic { op: AtomicForm::ops(expected)[usize::from(self.op)], width: self.width, operand }
    }
}

impl Word for AtomicForm {
    fn encode(self) -> u64 {
        u64::from(self.op) << 2 | u64::from(self.width == AtomicWidth::Bits64) << 1 | u64::from(self.fetches)
    }

    fn decode(word: u64) -> Option<AtomicForm> {
        let width = if word & 2 != 0 { AtomicWidth::Bits64 } else { AtomicWidth::Bits32 };
        let known = word >> 2 < AtomicForm::ops(0).len() as u64;
        known.then_some(AtomicForm { op: (word >> 2) as u8, width, fetches: word & 1 != 0 })
    }
}
