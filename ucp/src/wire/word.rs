//! The values that travel as one word of a header.

use rucx_ucs::Status;
use rucx_uct::RemoteAddress;

use crate::access::{Access, Array, ArrayOp, Atomic, AtomicOp, AtomicWidth, Datatype};
use crate::types::{AmId, Channel, Class, Label, RegionId, RemoteData, RequestId, Tag};

/// The longest header of an active message.
pub(crate) const MAX_AM_HEADER: usize = 8192;

pub(crate) trait Word: Sized {
    fn encode(self) -> u64;
    fn decode(word: u64) -> Option<Self>;
}

/// Which buffer of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum End {
    Source,
    Sink,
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
    Access: value => value.bits().into(), word => u8::try_from(word).ok().and_then(Access::from_bits);
    RequestId: value => value.0, word => Some(RequestId(word));
    RegionId: value => value.0, word => Some(RegionId(word));
    RemoteAddress: value => value.0, word => Some(RemoteAddress(word));
    Channel: value => value.0.into(), word => word.try_into().ok().map(Channel);
    End: value => value as u64, word => [End::Source, End::Sink].get(word as usize).copied();
    Class: value => value as u64, word => Class::ALL.get(word as usize).copied();
    Option<Class>: value => value.map_or(0, |class| class.encode() + 1),
        word => word.checked_sub(1).map_or(Some(None), |word| Class::decode(word).map(Some));
    Option<Status>: value => value.map_or(0, |status| status as u8).into(),
        word => if word == 0 { Some(None) } else { Status::from_code(word as i8).map(Some) };
}

/// Which of a label's words mean anything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LabelParts {
    pub has_tag: bool,
    pub has_data: bool,
}

impl LabelParts {
    #[inline(always)]
    pub fn of(label: Label) -> (LabelParts, Tag, RemoteData) {
        let parts = LabelParts { has_tag: label.tag.is_some(), has_data: label.data.is_some() };
        (parts, label.tag.unwrap_or_default(), label.data.unwrap_or_default())
    }

    pub fn with(self, tag: Tag, data: RemoteData) -> Label {
        Label { tag: self.has_tag.then_some(tag), data: self.has_data.then_some(data) }
    }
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

    /// Gives the expected value too.
    pub fn of(atomic: Atomic, fetches: bool) -> (AtomicForm, u64) {
        let expected = if let AtomicOp::CompareSwap { expected } = atomic.op { expected } else { 0 };
        let op = AtomicForm::ops(expected).iter().take_while(|op| **op != atomic.op).count() as u8;
        (AtomicForm { op, width: atomic.width, fetches }, expected)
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

impl Word for Array {
    fn encode(self) -> u64 {
        (self.length as u64) << 16 | (self.datatype as u64) << 8 | self.op as u64
    }

    fn decode(word: u64) -> Option<Array> {
        Some(Array {
            op: *ArrayOp::ALL.get(usize::from(word as u8))?,
            datatype: *Datatype::ALL.get(usize::from((word >> 8) as u8))?,
            length: Some((word >> 16) as usize).filter(|length| *length <= Array::MAX_LENGTH)?,
        })
    }
}
