//! One row that a protocol offers to a table.

use std::slice;

use rucx_ucs::cost::{Cost, Seconds};
use rucx_uct::{Method, Path, Reach};

use super::key::{Burst, Local, Registration, Remote, SelectKey};
use super::lanes::{LaneModel, LaneSet};
use crate::tuning::{Scheme, Tuning};
use crate::types::Protocol;

/// The three ways in which a transport carries data in a message.
pub(crate) const INLINE: Protocol = Protocol::named("inline");
const COPY: Protocol = Protocol::named("copy");
const ZERO_COPY: Protocol = Protocol::named("zero-copy");
/// Loads and stores on the peer's memory.
pub(crate) const MAPPED: Protocol = Protocol::named("mapped");

/// What a protocol registers. The table adds those domains' `reg_cost`, as far as the key makes it due.
#[derive(Clone, Copy)]
pub(crate) enum Registers<'a> {
    Nothing,
    /// Our buffer, on each of these lanes.
    Here(&'a [LaneModel]),
    /// The peer's too.
    BothEnds(&'a [LaneModel]),
    /// A GPU's buffer, whose registrations are cached whether or not the host's can be.
    OnGpu(&'a [LaneModel]),
}

impl<'a> Registers<'a> {
    pub fn on(lane: &'a LaneModel) -> Registers<'a> {
        Registers::Here(slice::from_ref(lane))
    }

    pub fn lanes(self) -> &'a [LaneModel] {
        match self {
            Registers::Nothing => &[],
            Registers::Here(lanes) | Registers::BothEnds(lanes) | Registers::OnGpu(lanes) => lanes,
        }
    }

    /// Nothing is known of the peer's buffer, so that is taken to be of the usual kind.
    pub fn cost(self, registration: Registration) -> Cost {
        if let Registers::OnGpu(lanes) = self {
            return lanes.iter().fold(Cost::FREE, |sum, lane| sum + lane.looking_up(Registration::Cached));
        }
        let on_all = |it| self.lanes().iter().fold(Cost::FREE, |sum, lane| sum + lane.registering(it));
        let far = match (self, registration) {
            // An offer then costs us nothing, and the peer takes only the rails that pay at its end. Its buffer may
            // well lie in a region too, and so need no cache.
            (Registers::BothEnds([first, ..]), Registration::Given | Registration::Held) => {
                first.looking_up(Registration::Cached)
            }
            (Registers::BothEnds(_), _) => on_all(Registration::Cached),
            _ => Cost::FREE,
        };
        on_all(registration) + far
    }
}

#[derive(Clone)]
pub(crate) struct Estimate<'a> {
    pub protocol: Protocol,
    /// The lanes that would move the data, such as `cma/memory`.
    pub transport: String,
    /// Its time, less registration; or why it cannot be used.
    pub cost: Result<Cost, String>,
    pub registers: Registers<'a>,
    /// The sizes that it may take.
    pub first: u64,
    pub last: u64,
    /// Set if the data leaves at once, in a message.
    pub method: Option<Method>,
    pub is_rendezvous: bool,
    /// Set, to the reason, if it takes only the sizes that no other protocol of its kind does.
    pub yields_to: Option<&'static str>,
}

impl<'a> Estimate<'a> {
    pub fn new(protocol: Protocol, transport: &str, cost: Cost, registers: Registers<'a>) -> Estimate<'a> {
        Estimate {
            protocol,
            transport: transport.into(),
            cost: Ok(cost),
            registers,
            first: 0,
            last: u64::MAX,
            method: None,
            is_rendezvous: false,
            yields_to: None,
        }
    }

    pub fn impossible(protocol: Protocol, reason: impl Into<String>) -> Estimate<'a> {
        Estimate { cost: Err(reason.into()), ..Estimate::new(protocol, "", Cost::FREE, Registers::Nothing) }
    }

    pub fn rendezvous(self) -> Estimate<'a> {
        Estimate { is_rendezvous: true, ..self }
    }

    pub fn map(self, change: impl FnOnce(Cost) -> Cost) -> Estimate<'a> {
        Estimate { cost: self.cost.map(change), ..self }
    }

    /// Keeps it to the sizes from `first` on. `by` names what imposes that. No size is as great as `u64::MAX`.
    pub fn from(self, first: u64, by: &str) -> Estimate<'a> {
        let first = self.first.max(first);
        if first > self.last || first == u64::MAX { self.ruled_out(by) } else { Estimate { first, ..self } }
    }

    /// The same for the sizes below `end`.
    pub fn below(self, end: u64, by: &str) -> Estimate<'a> {
        match end {
            u64::MAX => self,
            _ if end <= self.first => self.ruled_out(by),
            _ => Estimate { last: self.last.min(end - 1), ..self },
        }
    }

    pub fn ruled_out(self, by: &str) -> Estimate<'a> {
        if self.cost.is_ok() {
            Estimate::impossible(self.protocol, format!("ruled out by {by}"))
        } else {
            self
        }
    }
}

/// What a table is being made for.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub key: SelectKey,
    pub lanes: &'a LaneSet,
    pub tuning: &'a Tuning,
}

impl<'a> Query<'a> {
    /// The data in messages, by each method of the transport, and through a staging buffer at each end that is a GPU's.
    pub fn messages(self) -> [Estimate<'a>; 3] {
        let (lane, tuning) = (&self.lanes.messages, self.tuning);
        let row = |protocol, method, path: Option<Path>, registers| match path {
            Some(path) => {
                let cost = self.staged(Cost::fixed(lane.attr.latency) + path.cost);
                Estimate {
                    last: path.max as u64,
                    method: Some(method),
                    ..Estimate::new(protocol, &lane.name, cost, registers)
                }
            }
            None => Estimate::impossible(protocol, format!("{} has no such path", lane.name)),
        };
        let mut inline = row(INLINE, Method::Inline, lane.attr.inline, Registers::Nothing);
        let mut copy = row(COPY, Method::Copy, lane.attr.copy, Registers::Nothing);
        let mut zero_copy = row(ZERO_COPY, Method::ZeroCopy, lane.attr.zero_copy, Registers::on(lane));
        if let Some((size, path)) = tuning.copy_from.given().zip(lane.attr.inline) {
            let end = size.bytes().min(path.max as u64 + 1);
            (inline, copy) = (inline.below(end, "UCX_BCOPY_THRESH"), copy.from(end, "UCX_BCOPY_THRESH"));
        }
        if let Some(size) =
            tuning.zero_copy_from.given().filter(|_| self.key.registration != Registration::Refused)
        {
            zero_copy = zero_copy.from(size.bytes(), "UCX_ZCOPY_THRESH");
            if zero_copy.cost.is_ok() && zero_copy.last == u64::MAX {
                [inline, copy] = [inline, copy].map(|row| row.below(size.bytes(), "UCX_ZCOPY_THRESH"));
            }
        }
        [inline, copy, zero_copy]
    }

    /// False if the row needs a registration, and that has been refused.
    pub fn may_register(self, row: &Estimate<'_>) -> bool {
        self.key.registration != Registration::Refused || row.registers.lanes().is_empty()
    }

    /// Staging overlaps the messages, so the slower of the two sets the speed.
    fn staged(self, cost: Cost) -> Cost {
        let ends = u8::from(self.key.local == Local::Gpu)
            + u8::from(matches!(self.key.remote, Remote::Gpu | Remote::GpuByOneRail));
        self.lanes.gpu.as_ref().filter(|_| ends > 0).map_or(cost, |gpu| Cost {
            fixed: Seconds(cost.fixed.0 + gpu.staging.fixed.0 * f64::from(ends)),
            per_byte: Seconds(cost.per_byte.0.max(gpu.staging.per_byte.0)),
        })
    }

    /// Whether costs are the time of both processors, and not the delay. That is what limits a burst between two
    /// processes that could copy directly: data that passes through shared memory is copied by both.
    pub fn weighs_processors(self) -> bool {
        let SelectKey { burst, local, remote, .. } = self.key;
        (burst != Burst::No
            && self.key.may_wait()
            && (local, remote) == (Local::Contiguous, Remote::Registered))
            && (self.tuning.scheme == Scheme::Auto && self.lanes.messages.attr.reach == Reach::Machine)
            && self.lanes.copier.as_ref().is_ok_and(|copier| copier.attr.read_peer.is_some())
    }
}
