//! All that the choice of a protocol depends on, beside the size and the lanes.

use std::fmt;
use std::num::NonZeroU8;

use serde::{Serialize, Serializer};

/// What a table is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct SelectKey {
    /// The operation.
    pub op: Operation,
    /// Our side's memory.
    pub local: Local,
    /// What reaches the peer's.
    pub remote: Remote,
    /// What registering our side takes.
    pub registration: Registration,
    /// What else is under way.
    pub burst: Burst,
    /// Whether a message may, or must, wait for its receiver.
    pub delivery: Delivery,
    /// Which GPU has our side's memory, where that matters to the lanes.
    pub gpu: GpuNumber,
}

/// A GPU's place among the machine's, in the order of their PCI addresses, as `nvidia-smi` counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuNumber(Option<NonZeroU8>);

impl GpuNumber {
    /// The memory is the host's, or nothing is known of its GPU's place.
    pub const NONE: GpuNumber = GpuNumber(None);

    pub(crate) fn of(index: usize) -> GpuNumber {
        GpuNumber(u8::try_from(index + 1).ok().and_then(NonZeroU8::new))
    }

    /// The number, from 0.
    pub fn index(self) -> Option<usize> {
        self.0.map(|number| usize::from(number.get() - 1))
    }
}

/// The kinds of operation that have tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// A send that a receive matches.
    Tag,
    /// An active message.
    ActiveMessage,
    /// A stream's bytes, and any other data that must go in messages at once.
    Stream,
    /// Receiving the data of an RTS.
    Fetch,
    /// A put or a get.
    PutGet,
    /// An atomic, on a word or an array.
    Atomic,
}

/// The layout and kind of our side's memory. A generic datatype is in pieces unless it is converted whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    /// One buffer of the host's.
    Contiguous,
    /// The same, packed by a generic datatype so that the receiver can unpack each part as it comes.
    Packed,
    /// Several.
    Pieces,
    /// A GPU's.
    Gpu,
}

/// How the peer's memory can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remote {
    /// By whatever the lanes can do with memory that the peer has registered or offered.
    Registered,
    /// By loads and stores too, since rucx allocated it.
    Allocated,
    /// By our copies, but its sender cannot copy.
    Unaided,
    /// By direct copies too, but messages have lately been quicker than those, or are being tried.
    Outpaced,
    /// It is a GPU's, and can be mapped.
    Gpu,
    /// It is a GPU's, and not all of the rails serve it as well as the first.
    GpuByOneRail,
    /// It is the host's, and its sender's GPU can copy from it.
    Pinned,
    /// Its atomics are run by its owner's device.
    DeviceAtomics,
    /// Only by messages.
    Messages,
}

/// What it takes to register a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Registration {
    /// A lookup in the cache, which has lately missed about once in 16 times.
    Cached = 1,
    /// The same, once in 4 times.
    SomeMisses = 4,
    /// The same, half of the time.
    ManyMisses = 8,
    /// Nothing, since it has a memory handle, or lies in a region.
    Given = 0,
    /// A lookup in the cache, which holds it for the first rail.
    Held = 32,
    /// The whole `reg_cost`, each time.
    Uncached = 16,
    /// It has been tried, and refused.
    Refused = u8::MAX,
}

impl Registration {
    /// Few classes keep the tables few.
    pub(crate) fn of_miss_rate(rate: f64) -> Registration {
        match rate {
            ..0.125 => Registration::Cached,
            ..0.375 => Registration::SomeMisses,
            ..0.75 => Registration::ManyMisses,
            _ => Registration::Uncached,
        }
    }

    pub(crate) fn miss_rate(self) -> f64 {
        match self {
            // A buffer that has come again will do so often, and a further rail misses only once.
            Registration::Held => 1.0 / 256.0,
            _ => f64::from(self as u8) / 16.0,
        }
    }
}

/// What else a connection has under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Burst {
    /// Nothing that matters.
    No,
    /// Other long sends; or for a put or get, one-sided messages that a device would have to wait for, or with no
    /// device, others that may be copied together with it.
    Yes,
    /// Long sends in both directions.
    Exchange,
}

/// Whether a message waits for its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// If that is quicker.
    ByCost,
    /// The same, but not below `UCX_RNDV_SEND_NBR_THRESH`.
    Buffered,
    /// Never.
    Eager,
    /// Always.
    Rendezvous,
}

impl SelectKey {
    /// The usual case of an operation.
    #[inline(always)]
    pub const fn of(op: Operation) -> SelectKey {
        SelectKey {
            op,
            local: Local::Contiguous,
            remote: Remote::Registered,
            registration: Registration::Cached,
            burst: Burst::No,
            delivery: Delivery::ByCost,
            gpu: GpuNumber::NONE,
        }
    }

    #[inline(always)]
    pub(crate) fn packed(self) -> u64 {
        u64::from_le_bytes([
            self.op as u8,
            self.local as u8,
            self.remote as u8,
            self.registration as u8,
            self.burst as u8,
            self.delivery as u8,
            self.gpu.0.map_or(0, NonZeroU8::get),
            0,
        ])
    }

    /// Whether it is a send that chooses between going at once and a rendezvous.
    pub(crate) fn is_message(self) -> bool {
        matches!(self.op, Operation::Tag | Operation::ActiveMessage)
    }

    /// Whether the protocols of a rendezvous are among its candidates.
    pub(crate) fn may_wait(self) -> bool {
        self.op == Operation::Fetch || self.is_message() && self.delivery != Delivery::Eager
    }

    /// Its name for programs, and its title for people, in parts.
    fn words(self) -> impl Iterator<Item = (&'static str, &'static str)> {
        use {Operation::*, Remote::*};
        let operation = match (self.op, self.remote) {
            (Tag, _) => ("tag", "tagged send"),
            (ActiveMessage, _) => ("active-message", "active message"),
            (Stream, _) => ("stream", "stream send"),
            (Fetch, _) => ("rendezvous", "rendezvous receive"),
            (PutGet, Allocated) => ("allocated-memory", "put and get on allocated memory"),
            (PutGet, Gpu | GpuByOneRail) => ("gpu-memory", "put and get on device memory"),
            (PutGet, _) => ("registered-memory", "put and get on registered memory"),
            (Atomic, Allocated) => ("allocated-atomic", "atomic on allocated memory"),
            (Atomic, _) => ("registered-atomic", "atomic on registered memory"),
        };
        let local = match self.local {
            Local::Contiguous => None,
            Local::Packed => Some(("packed", "of a generic datatype")),
            Local::Pieces => Some(("pieces", "in pieces")),
            Local::Gpu => Some(("gpu", "with a GPU's memory")),
        };
        let remote = match (self.op, self.remote) {
            (_, Unaided) => Some(("unaided", "when the sender cannot copy")),
            (_, Outpaced) => Some(("outpaced", "when messages have been quicker than direct copies")),
            (Fetch, Gpu) => Some(("from-gpu", "from a GPU's memory")),
            (_, GpuByOneRail) => Some(("one-rail", "when only one rail is near its GPU")),
            (_, Pinned) => Some(("from-pinned", "from pinned memory")),
            (_, DeviceAtomics) => Some(("by-device", "that a device runs")),
            (_, Messages) => Some(("by-messages", "when only messages reach the peer's memory")),
            _ => None,
        };
        let registration = match self.registration {
            Registration::Cached => None,
            Registration::SomeMisses => {
                Some(("some-misses", "when a quarter of registrations miss the cache"))
            }
            Registration::ManyMisses => Some(("many-misses", "when half of registrations miss the cache")),
            Registration::Given => Some(("memh", "with a memory handle")),
            Registration::Held => Some(("held", "when the cache holds the buffer")),
            Registration::Uncached => Some(("uncached", "when registrations are not cached")),
            Registration::Refused => Some(("unregistered", "when registration is refused")),
        };
        let burst = match (self.op, self.burst) {
            (_, Burst::No) => None,
            (PutGet, _) => Some(("behind-messages", "behind other one-sided operations")),
            (_, Burst::Yes) => Some(("burst", "in a burst")),
            (_, Burst::Exchange) => Some(("exchange", "in an exchange of bursts")),
        };
        let delivery = match self.delivery {
            Delivery::ByCost => None,
            Delivery::Buffered => Some(("buffered", "that is to end soon")),
            Delivery::Eager => Some(("eager", "that must arrive whole")),
            Delivery::Rendezvous => Some(("waiting", "that must wait for its receiver")),
        };
        [Some(operation), local, remote, registration, burst, delivery].into_iter().flatten()
    }
}

impl fmt::Display for SelectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gpu = self.gpu.index().map(|number| format!("on GPU {number}"));
        f.pad(&self.words().map(|(_, title)| title.to_owned()).chain(gpu).collect::<Vec<_>>().join(", "))
    }
}

impl Serialize for SelectKey {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let gpu = self.gpu.index().map(|number| format!("on-gpu{number}"));
        to.serialize_str(
            &self.words().map(|(name, _)| name.to_owned()).chain(gpu).collect::<Vec<_>>().join("-"),
        )
    }
}
