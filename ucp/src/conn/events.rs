//! What waits for a worker's owner, beside completions.

use std::collections::VecDeque;

use rucx_ucs::{Error, Result};
use rucx_uct::{Bytes, BytesMut};

use crate::access::RemoteAccess;
use crate::collections::try_push;
use crate::datatype::HeapBuf;
use crate::memory::Relay;
use crate::types::{AmId, ConnId, EndpointId, RequestId};
use crate::wire::AmLabel;

/// The most bytes of header and data that an active message can have and wait with no allocation.
pub const SHORT_MESSAGE: usize = 48;

/// An active message that wants no reply.
#[derive(Clone, Copy)]
#[repr(C)] // The bytes are then aligned.
pub(crate) struct Short {
    pub conn: ConnId,
    /// The header, then the data.
    bytes: [u8; SHORT_MESSAGE],
    /// It is read soon after it is written, and a byte would be read with its neighbours, which stalls.
    len: u32,
    pub header_len: u8,
    holds_credit: bool,
    pub id: AmId,
}

impl Short {
    const NONE: Short = Short {
        conn: ConnId(0),
        bytes: [0; SHORT_MESSAGE],
        len: 0,
        header_len: 0,
        holds_credit: true,
        id: AmId(0),
    };

    /// Takes as much of `source` as fits.
    #[inline(always)]
    pub fn fill(&mut self, source: Bytes<'_>) {
        self.len = BytesMut::of(&mut self.bytes).copy_from(source) as u32;
    }

    #[inline(always)]
    pub fn bytes(&self) -> Bytes<'_> {
        Bytes::of(&self.bytes).take(self.len as usize)
    }

    /// The connection whose credit it holds, if any.
    #[inline(always)]
    pub fn creditor(&self) -> Option<ConnId> {
        self.holds_credit.then_some(self.conn)
    }
}

pub(crate) enum QueuedEvent {
    Short(Short),
    /// Any other. The last is the peer's send and its length, if the data is still there.
    Active {
        conn: ConnId,
        label: AmLabel,
        header: HeapBuf,
        data: HeapBuf,
        waiting: Option<(RequestId, usize)>,
    },
    Notice(ConnId, RemoteAccess),
    /// A request has a piece to pack or unpack.
    Convert(RequestId),
    EndpointFailed(EndpointId, Error),
    /// The next client that wire-up holds.
    Client,
    /// Mappings of GPU memory are idle, and only a thread of the program's may close them.
    IdleMappings,
    /// Relays that are to be dropped outside the lock.
    Retired(Vec<Relay>),
}

/// The events, oldest first.
pub(crate) struct Events {
    /// A short message that came when nothing waited, as most do. Its place is fixed, so it is quick to find, and as
    /// with a posted receive, it holds no credit.
    first: Short,
    has_first: bool,
    queue: VecDeque<QueuedEvent>,
    len: usize,
}

impl Default for Events {
    fn default() -> Events {
        Events { first: Short::NONE, has_first: false, queue: VecDeque::new(), len: 0 }
    }
}

impl Events {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Makes sure that the next `push` cannot fail.
    pub fn reserve(&mut self) -> Result<()> {
        Ok(self.queue.try_reserve(1)?)
    }

    #[inline(always)]
    pub fn push(&mut self, event: QueuedEvent) -> Result<()> {
        try_push(&mut self.queue, event).map(|()| self.len += 1)
    }

    /// For an event that must not be lost, and of which there are few.
    pub fn push_surely(&mut self, event: QueuedEvent) {
        self.queue.push_back(event);
        self.len += 1;
    }

    /// Adds a short message if nothing waits. The caller fills it in place: moving a value just written stalls.
    #[inline(always)]
    pub fn add_first(&mut self) -> Option<&mut Short> {
        self.is_empty().then(|| {
            (self.first.holds_credit, self.has_first, self.len) = (false, true, 1);
            &mut self.first
        })
    }

    /// The same behind those that wait.
    #[inline(always)]
    pub fn add_short(&mut self) -> Result<Option<&mut Short>> {
        self.push(const { QueuedEvent::Short(Short::NONE) })?;
        Ok(if let Some(QueuedEvent::Short(short)) = self.queue.back_mut() { Some(short) } else { None })
    }

    /// Lets `take` have the oldest event, if that is a short message.
    #[inline(always)]
    pub fn take_short<T>(&mut self, take: impl FnOnce(&Short) -> T) -> Option<T> {
        let taken = if self.has_first {
            self.has_first = false;
            take(&self.first)
        } else {
            let QueuedEvent::Short(short) = self.queue.front()? else { return None };
            let taken = take(short);
            std::mem::forget(self.queue.pop_front());
            taken
        };
        self.len -= 1;
        Some(taken)
    }

    /// Undoes the `pop` that has just given `short`.
    pub fn put_back(&mut self, short: Short) {
        (self.first, self.has_first, self.len) = (short, true, self.len + 1);
    }

    pub fn pop(&mut self) -> Option<QueuedEvent> {
        self.len = self.len.checked_sub(1)?;
        if std::mem::take(&mut self.has_first) {
            Some(QueuedEvent::Short(self.first))
        } else {
            self.queue.pop_front()
        }
    }

    /// Takes the oldest that is `wanted`, which no short message is.
    pub fn take_where(&mut self, wanted: impl Fn(&QueuedEvent) -> bool) -> Option<QueuedEvent> {
        self.queue.remove(self.queue.iter().position(wanted)?).inspect(|_| self.len -= 1)
    }

    pub fn has(&self, wanted: impl Fn(&QueuedEvent) -> bool) -> bool {
        self.queue.iter().any(wanted)
    }

    pub fn trim(&mut self) {
        self.queue.shrink_to_fit();
    }
}
