//! What a test says about a simulated domain and its lanes, and what it reads back.

use std::ops::Add;
use std::time::Duration;

use rucx_ucs::cost::{Bandwidth, Cost, Seconds};

use crate::types::{Coherence, IfaceAttr, MAX_SHORT, Path, Reach, TransferAttr};

/// A domain to be made.
#[derive(Clone, Debug)]
pub struct Spec {
    /// Its name, which is also its device's.
    pub name: String,
    /// What its interfaces can do, and what they claim that it costs.
    pub attr: IfaceAttr,
    /// What it claims that a registration costs.
    pub reg_cost: Cost,
    /// Whether its registry keeps registrations. If not, all memory is uncacheable.
    pub caches: bool,
    /// Whether `poll` reports a lane's end. A real endpoint that has no control socket, and only posts, does not.
    pub reports_closing: bool,
    /// What each of its lanes starts with.
    pub conditions: Conditions,
}

impl Spec {
    /// A domain whose registrations cost nothing, and whose lanes set no limits.
    pub fn new(name: &str, attr: IfaceAttr) -> Spec {
        let reg_cost = Cost::default();
        Spec {
            name: name.into(),
            attr,
            reg_cost,
            caches: true,
            reports_closing: true,
            conditions: Conditions::default(),
        }
    }

    /// `shm`: inline and copied messages, and shared words.
    pub fn shm() -> Spec {
        let base = IfaceAttr::new(
            Reach::Machine,
            Seconds::nanos(100.0),
            Seconds::nanos(10.0),
            Bandwidth::gigabytes(12.0),
        );
        let inline = Some(Path { max: MAX_SHORT, ..path(10.0, 6.0) });
        // It is small, so that a few gets fill their window.
        let (copy, capacity) = (Some(path(100.0, 12.0)), Some(32 << 10));
        Spec::new("shm", IfaceAttr { inline, copy, capacity, shared_words: 128, ..base })
    }

    /// The same, and allocations that peers can map.
    pub fn mapped_shm() -> Spec {
        let shm = Spec::shm();
        Spec { attr: IfaceAttr { mapped: Some(path(5.0, 12.0)), ..shm.attr }, ..shm }
    }

    /// `cma`: copies to and from the peer's memory, and no messages.
    pub fn cma() -> Spec {
        let base =
            IfaceAttr::new(Reach::Machine, Seconds(0.0), Seconds::nanos(700.0), Bandwidth::gigabytes(7.5));
        let copy = Some(path(700.0, 7.5));
        Spec::new("cma", IfaceAttr { read_peer: copy, write_peer: copy, ..base })
    }

    /// `tcp`: copied and zero-copy messages. Its lanes buffer, and have long payloads read directly.
    pub fn tcp() -> Spec {
        let base = IfaceAttr::new(
            Reach::Network,
            Seconds::nanos(4000.0),
            Seconds::nanos(50.0),
            Bandwidth::gigabytes(4.5),
        );
        let attr = IfaceAttr { copy: Some(path(50.0, 3.5)), zero_copy: Some(path(1100.0, 4.5)), ..base };
        let conditions =
            Conditions { buffers: true, max_part: 16 << 10, reads_directly: true, ..Conditions::default() };
        Spec { conditions, ..Spec::new("tcp", attr) }
    }

    /// `verbs`: messages, and transfers between registered memory.
    pub fn verbs() -> Spec {
        let base = IfaceAttr::new(
            Reach::Fabric,
            Seconds::nanos(800.0),
            Seconds::nanos(75.0),
            Bandwidth::gigabytes(12.0),
        );
        let transfers = TransferAttr {
            pinned: Path { max: 1 << 30, ..path(375.0, 12.0) },
            copied: Path { max: 8 << 10, ..path(375.0, 6.0) },
            max_pieces: 4,
            atomics: Some(Coherence::Device),
        };
        let inline = Some(Path { max: 128, ..path(75.0, 4.0) });
        let attr = IfaceAttr { inline, copy: Some(path(375.0, 4.0)), transfers: Some(transfers), ..base };
        let reg_cost = Cost { fixed: Seconds::nanos(16_000.0), per_byte: Seconds::nanos(0.06) };
        Spec { reg_cost, ..Spec::new("verbs", attr) }
    }
}

fn path(nanos: f64, gigabytes: f64) -> Path {
    Path::unlimited(Cost::new(Seconds::nanos(nanos), Bandwidth::gigabytes(gigabytes)))
}

/// How a lane treats what its end sends. By default it sets no limit, and all arrives at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conditions {
    /// The most bytes that may be sent and not yet received. A header counts as one byte, so 0 refuses everything.
    pub room: usize,
    /// The most payload bytes that one call takes. With 0, `send` takes only the header.
    pub max_send: usize,
    /// The most payload bytes in one packet.
    pub max_part: usize,
    /// Whether the parts after a message's first are `Found::Readable` instead of `Found::More`.
    pub reads_directly: bool,
    /// Whether sends are buffered until the sender's next `push`, `poll`, `arm` or `finish`. `send_short` then refuses.
    pub buffers: bool,
    /// The most transfers that may be under way.
    pub max_transfers: usize,
    /// How long a message or transfer that leaves from now on takes.
    pub delay: Duration,
    /// Whether nothing moves: what is buffered stays so, and what has left does not arrive.
    pub is_stalled: bool,
    /// Whether a write takes effect before the read ahead of it, if both are due, as it may on a device.
    pub writes_pass_reads: bool,
    /// Whether its health is that of a rail whose link is down, and whose traffic takes another way.
    pub is_rerouted: bool,
    /// Whether this end's `Cma` calls fail, as when the kernel forbids them.
    pub refuses_copies: bool,
}

impl Default for Conditions {
    fn default() -> Conditions {
        Conditions {
            room: usize::MAX,
            max_send: usize::MAX,
            max_part: usize::MAX,
            reads_directly: false,
            buffers: false,
            max_transfers: usize::MAX,
            delay: Duration::ZERO,
            is_stalled: false,
            writes_pass_reads: false,
            is_rerouted: false,
            refuses_copies: false,
        }
    }
}

/// How often a path was taken, and by how many payload bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// Calls that were not refused.
    pub calls: usize,
    /// The bytes that they took.
    pub bytes: usize,
}

impl Count {
    pub(super) fn note(&mut self, bytes: usize) {
        *self = *self + Count { calls: 1, bytes };
    }
}

impl Add for Count {
    type Output = Count;

    fn add(self, other: Count) -> Count {
        Count { calls: self.calls + other.calls, bytes: self.bytes + other.bytes }
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {
        /// What has gone by each path.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Counters {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Add for Counters {
            type Output = Counters;

            fn add(self, other: Counters) -> Counters {
                Counters { $($name: self.$name + other.$name,)* }
            }
        }
    };
}

counters! {
    /// `send_short`.
    short: Count,
    /// `send` and `send_more` by `Method::Inline`.
    inline: Count,
    /// The same by `Method::Copy`.
    copy: Count,
    /// The same by `Method::ZeroCopy`.
    zero_copy: Count,
    /// `Cma::read`.
    cma_read: Count,
    /// `Cma::write`.
    cma_write: Count,
    /// `Work::Read`.
    read: Count,
    /// `Work::Write`.
    write: Count,
    /// `Work::ReadCopy`.
    read_copy: Count,
    /// `Work::WriteCopy`.
    write_copy: Count,
    /// `Work::FetchAdd` and `Work::CompareSwap`.
    atomic: Count,
    /// Sends, posts and copies that were refused.
    refusals: usize,
    /// Calls of `wake_peer` that found messages unread.
    wakes: usize,
}
