//! The messages between two connected workers. A change to one needs a new wire version.

use rucx_ucs::{Error, Status};
use rucx_uct::{Header, RemoteAddress};

use super::claim_word::ClaimWord;
use super::extent::Extent;
use super::word::{AmLabel, AtomicForm, End, LabelParts, NoticeForm, Word};
use crate::access::{Access, Array};
use crate::types::{AmId, Channel, Class, Label, RegionId, RemoteData, RequestId, Tag};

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
    /// The same, if it has no tag, has remote data, or is a synchronous `send`, which an `Ack` must answer; or
    /// if it `is_even`, which lets a generic datatype unpack it in parts that are whole grains.
    2 EagerFull { parts: LabelParts, tag: Tag, data: RemoteData, send: RequestId, is_even: bool }
    /// Ready to send: a message whose data stays with the sender.
    3 Rts { parts: LabelParts, tag: Tag, data: RemoteData, send: RequestId, length: usize, address: RemoteAddress, claim: Option<ClaimWord> }
    /// Withdraws a message that no receive has matched. Answered by `Ack` if it was in time.
    4 Withdraw { send: RequestId }
    /// An active message: its header, then its data.
    5 Active { label: AmLabel }
    /// An active message's header. Its data stays with the sender.
    6 ActiveRts { label: AmLabel, send: RequestId, length: usize, address: RemoteAddress, claim: Option<ClaimWord> }
    /// The next bytes of a stream.
    7 Stream { channel: Channel }

    /// A paced receive has unpacked so many bytes.
    9 Unpacked { send: RequestId, length: usize }
    /// Ready to receive: asks the sender to copy chunks, all or as many as it gets to first.
    10 Rtr { send: RequestId, receive: RequestId, address: RemoteAddress, length: usize, alone: bool, by_gpu: bool }
    /// Asks for the data in `Data` messages. If it `is_paced`, each is unpacked by itself, and `Unpacked` lets more follow.
    11 RtrAm { send: RequestId, receive: RequestId, length: usize, is_paced: bool }
    12 Data { receive: RequestId, is_even: bool }
    /// The receiver has no more use for the sender's buffer.
    13 Ack { send: RequestId, failure: Option<Status> }
    /// The sender has copied the last chunk, or has given up.
    14 Finished { receive: RequestId, failure: Option<Status> }
    /// A copy was refused, and nobody is copying any more: the receiver must choose again.
    15 Refused { receive: RequestId }
    /// The data of the next RTS can be read by the rails in this mask, with these 32-bit keys.
    16 Keys { rails: u64, low_keys: u64, high_keys: u64 }
    /// A send that came with keys has been aborted. Answered by `Ack` once nothing is reading it.
    17 Revoke { send: RequestId }
    /// The buffer of the next RTS or RTR is a GPU's, and the payload maps it.
    18 Export { claim: Option<ClaimWord>, end: End }
    /// Asks for the data of an RTS to be fetched and kept, on credit, unless a receive has matched it.
    19 TakeIn { send: RequestId, length: usize }

    /// Here and below, `from` is the endpoint that is to hear of a refusal.
    20 Put { region: RegionId, at: RemoteAddress, from: Channel }
    21 Get { region: RegionId, at: RemoteAddress, length: usize }
    22 Atomic { region: RegionId, at: RemoteAddress, form: AtomicForm, operand: u64, expected: u64, from: Channel }
    23 Flush { }
    /// Answers the oldest `Get`, `Flush`, or `Atomic` or `Array` that fetches; a `Get` or an `Array`, with its data.
    24 Reply { failure: Option<Status>, value: u64 }
    /// An operation that has no reply was refused. It was to take effect `at` there.
    25 Fault { failure: Option<Status>, region: RegionId, at: RemoteAddress, of: Channel }
    /// Tells the owner of an operation on these bytes. A payload is put at their end first.
    26 Notice { region: RegionId, at: RemoteAddress, length: usize, form: NoticeForm, data: RemoteData, from: Channel }
    /// An atomic on an array: its operands, then its compare values.
    27 Array { region: RegionId, at: RemoteAddress, array: Array, fetches: bool, from: Channel }
    /// A `Put` and then a `Flush`.
    28 PutAndFlush { region: RegionId, at: RemoteAddress, from: Channel }
    /// As so many `Get`s, for the extents in the payload.
    29 Gets { region: RegionId, count: usize }

    /// The next message needs this much credit.
    30 Ask { bytes: usize, class: Class }
    31 Credit { bytes: usize, answers: Option<Class> }
    /// There is no room for that much. `Credit` will say when there is.
    32 Refusal { bytes: usize, class: Class }
    /// Asks for the credit that is not being used. Answered by `Return`.
    33 Recall { }
    34 Return { bytes: usize }
    /// Whether there is no room even for an RTS.
    35 Halt { is_halted: bool }

    /// Asks for an unmatched send's data to go in messages, if ever, and not read in place. Answered only if it was in time.
    36 Unshare { send: RequestId }
    37 Unshared { send: RequestId }

    /// The endpoints from `start` up to `end` have been closed.
    40 Closed { start: Channel, end: Channel }
    /// A stream ends short of what its sender had been given.
    41 StreamCut { channel: Channel }
    /// Proposes to end a connection that has no endpoints, or agrees to.
    42 Disconnect { made: Channel, closes_sent: u64, closes_heard: u64 }
    /// Refuses that, or to suspend. If it `is_needed`, it is no use to ask again until an endpoint has been closed.
    43 Stay { is_needed: bool }
    /// The connection is about to end, on purpose. So many one-sided messages have taken effect.
    44 Goodbye { applied: u64 }
    /// Asks to give up an idle connection whose endpoints stay open; agrees to that; and does it.
    45 AskSuspend { }
    46 MaySuspend { }
    47 Suspend { }

    /// Asks for leave to copy to and from a region with no message. Answered by `Gate`.
    50 AskGate { region: RegionId }
    /// The region's true bounds and rights. The payload maps its gate, and there is none if the answer is no.
    51 Gate { start: RemoteAddress, length: usize, access: Access }
    /// Offers a share in copying the blocks in the payload, which `needs` to read the region or to write it.
    52 Help { region: RegionId, needs: Access, claim: Option<ClaimWord> }
    /// The helper was the last to stop copying. The claim word says how that went.
    53 Helped { }

    /// Answers an `RtrAm`: these bytes of the data can be read at `address`, by the rail that carries the messages.
    60 Staged { send: RequestId, receive: RequestId, offset: usize, length: usize, address: RemoteAddress, key: u64 }
    /// Answers each `Staged`, once nothing is reading there.
    61 Unstaged { address: RemoteAddress }
}

impl Message {
    /// How many it counts as among a connection's one-sided messages, given its payload's length.
    pub fn one_sided_count(self, payload: usize) -> u64 {
        use Message::*;
        match self {
            Put { .. } | Get { .. } | Atomic { .. } | Array { .. } | Flush {} => 1,
            Notice { .. } => u64::from(payload > 0),
            PutAndFlush { .. } => 2,
            Gets { count, .. } => count.min(Extent::MAX_COUNT) as u64,
            _ => 0,
        }
    }

    /// The bytes for which its sender has spent credit, given its payload's length.
    #[inline(always)]
    pub fn paid_for(self, payload: usize) -> Option<usize> {
        use Message::*;
        match self {
            Eager { .. } | EagerFull { .. } | Active { .. } | ActiveRts { .. } | Stream { .. } => {
                Some(payload)
            }
            Notice { .. } => Some(0),
            TakeIn { length, .. } => Some(length),
            _ => None,
        }
    }

    pub fn has_payload(self) -> bool {
        use Message::*;
        matches!(
            self,
            Eager { .. }
                | EagerFull { .. }
                | Active { .. }
                | ActiveRts { .. }
                | Stream { .. }
                | Data { .. }
                | Export { .. }
                | Put { .. }
                | PutAndFlush { .. }
                | Notice { .. }
                | Array { .. }
                | Gets { .. }
                | Reply { .. }
                | Gate { .. }
                | Help { .. }
        )
    }

    /// Whether its sender then waits for the peer to act on it.
    pub fn is_awaited(self) -> bool {
        use Message::*;
        !matches!(
            self,
            Reply { .. }
                | Gate { .. }
                | Helped {}
                | Ack { .. }
                | Finished { .. }
                | Stay { .. }
                | Goodbye { .. }
                | Credit { .. }
                | Refusal { .. }
                | Return { .. }
                | Halt { .. }
        )
    }

    /// The header of a message that comes with its data. `synchronous` is the send that waits for an `Ack`.
    #[inline(always)]
    pub fn eager(label: Label, synchronous: Option<RequestId>, is_even: bool) -> Message {
        let (parts, tag, data) = LabelParts::of(label);
        match (label.plain(), synchronous) {
            (Some(tag), None) if !is_even => Message::Eager { tag },
            (_, send) => Message::EagerFull { parts, tag, data, send: send.unwrap_or_default(), is_even },
        }
    }

    /// [`Message::parse`] for the two kinds that can be short.
    #[inline(always)]
    pub fn parse_short(kind: u8, word: u64) -> Option<Message> {
        if kind == Message::eager_kind() {
            return Some(Message::Eager { tag: Tag(word) });
        }
        AmLabel::decode(word)
            .filter(|_| kind == Message::active_kind())
            .map(|label| Message::Active { label })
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
