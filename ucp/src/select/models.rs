//! What each protocol costs on a peer's lanes.

use rucx_ucs::cost::{Bandwidth, Cost, Seconds};
use rucx_uct::{IfaceAttr, Method, Path, Reach};

use super::{Candidate, GpuModel, Operation, Protocol, Range, Table, rails};
use crate::tuning::{Scheme, Tuning};

/// The copy that a message suffers when it must be buffered at the receiver.
const BUFFERING: Cost = Cost::new(Seconds(0.0), Bandwidth::gigabytes(16.0));
/// The share of messages taken to arrive before anybody has said where they go.
const UNEXPECTED_SHARE: f64 = 1.0 / 16.0;
/// What the protocol does about a control message, at its two ends.
const HANDLING: Seconds = Seconds::nanos(150.0);

/// What the model knows of one lane.
#[derive(Clone, PartialEq)]
pub(crate) struct LaneModel {
    /// Such as `shm/memory`.
    pub name: String,
    pub attr: IfaceAttr,
    /// What one use of a buffer is expected to pay, with hits in the cache counted in.
    pub reg_cost: Cost,
}

/// The lanes to one peer. Peers with equal lanes share their tables.
#[derive(Clone, PartialEq)]
pub(crate) struct Lanes {
    pub messages: LaneModel,
    /// Copies between the two processes, or why nothing does.
    pub copier: Result<LaneModel, String>,
    /// The devices that reach the peer's registered memory, the one that carries messages first.
    pub rails: Vec<LaneModel>,
    /// Set if this host has a driver for GPUs.
    pub gpu: Option<GpuModel>,
    pub same_host: bool,
}

/// A table for each operation.
pub(crate) struct Tables {
    tables: [Table; Operation::TagBurst as usize + 1],
    has_gpus: bool,
}

impl Tables {
    pub fn new(lanes: &Lanes, tuning: &Tuning) -> Tables {
        let model = Model { lanes, tuning };
        let tables = std::array::from_fn(|index| {
            let operation =
                *Operation::ALL.iter().chain(Operation::ON_GPUS).nth(index).unwrap_or(&Operation::TagBurst);
            Table::new(operation, model.candidates(operation))
        });
        Tables { tables, has_gpus: lanes.gpu.is_some() }
    }

    pub fn all(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter().filter(|table| self.has_gpus || !Operation::ON_GPUS.contains(&table.operation))
    }

    #[inline(always)]
    pub fn protocol(&self, operation: Operation, size: usize) -> Protocol {
        self.tables[operation as usize].choice(size as u64).map_or(Protocol::Copy, |range| range.protocol)
    }

    pub fn choice(&self, operation: Operation, size: usize) -> Option<&Range> {
        self.tables[operation as usize].choice(size as u64)
    }

    /// The least size at which a tagged message is not both short and sent inline.
    pub fn short_below(&self) -> usize {
        (0..=rucx_uct::MAX_SHORT)
            .take_while(|size| self.protocol(Operation::Tag, *size) == Protocol::Inline)
            .count()
    }

    /// How to send `size` bytes in a message, now.
    #[inline]
    pub fn eager(&self, size: usize) -> (Protocol, Method) {
        let protocol = self.protocol(Operation::Stream, size);
        (protocol, protocol.method().unwrap_or(Method::Copy))
    }
}

/// Who can copy in a rendezvous.
#[derive(Clone, Copy, PartialEq)]
enum Copiers {
    Either,
    Receiver,
    /// The data is in pieces.
    Neither,
}

struct Model<'a> {
    lanes: &'a Lanes,
    tuning: &'a Tuning,
}

impl Model<'_> {
    fn candidates(&self, operation: Operation) -> Vec<Candidate> {
        match operation {
            Operation::RegisteredMemory | Operation::AllocatedMemory if !self.lanes.rails.is_empty() => {
                rails::one_sided(&self.lanes.rails[0], self.tuning)
            }
            Operation::Tag | Operation::ActiveMessage => self.two_sided(Copiers::Either),
            Operation::TagBurst => self.burst(),
            Operation::TagPieces | Operation::ActiveMessagePieces => self.two_sided(Copiers::Neither),
            Operation::Stream | Operation::RegisteredMemory => self.eager(Cost::FREE),
            Operation::AllocatedMemory => [vec![self.mapped()], self.eager(Cost::FREE)].concat(),
            Operation::Rendezvous => self.rendezvous(Copiers::Either),
            Operation::RendezvousUnaided => self.rendezvous(Copiers::Receiver),
            Operation::GpuMessage => self.gpu_message(&self.lanes.gpu.clone().unwrap_or_default()),
            Operation::GpuMemory => {
                let gpu = self.lanes.gpu.clone().unwrap_or_default();
                let mut all = vec![gpu.mapped(Protocol::Ipc, Cost::FREE)];
                all.extend(self.eager(Cost::FREE).into_iter().map(|messages| gpu.staged(messages, 2.0)));
                if all[0].cost.is_some() {
                    all[1..].iter_mut().for_each(|other| {
                        other.confine(0, Some(0), "a mapping, which needs nothing of the peer")
                    });
                }
                all
            }
        }
    }

    /// The sender does not know where the receiver's buffer is, and counts only its own staging.
    fn gpu_message(&self, gpu: &GpuModel) -> Vec<Candidate> {
        let buffering = BUFFERING * UNEXPECTED_SHARE;
        let stage = |messages| gpu.staged(messages, 1.0);
        let buffer = |candidate: Candidate| Candidate {
            cost: candidate.cost.map(|cost| cost + buffering),
            ..candidate
        };
        let mut mapped = gpu.mapped(Protocol::RendezvousIpc, self.trip() * 2.0);
        if self.tuning.scheme == Scheme::Pipeline {
            mapped.confine(0, Some(0), "UCX_RNDV_SCHEME");
        }
        let eager = self.eager(Cost::FREE).into_iter().map(stage).map(buffer).collect();
        self.with_threshold(eager, vec![mapped, stage(self.pipeline())])
    }

    fn two_sided(&self, copiers: Copiers) -> Vec<Candidate> {
        self.with_threshold(self.eager(BUFFERING * UNEXPECTED_SHARE), self.rendezvous(copiers))
    }

    /// Where data passes through shared memory, both cores copy all of it; a direct copy is made once.
    fn burst(&self) -> Vec<Candidate> {
        let direct = self.direct(Protocol::RendezvousGet, Copiers::Either);
        let is_free_to_choose =
            self.tuning.scheme == Scheme::Auto && self.lanes.messages.attr.reach == Reach::Machine;
        let (Some(cost), Ok(copier), true) = (direct.cost, &self.lanes.copier, is_free_to_choose) else {
            return self.two_sided(Copiers::Either);
        };
        // Several messages share a system call, so each pays only the least that one costs.
        let shared = self.trip() * 2.0 + Cost::fixed(copier.attr.overhead) + copier.reg_cost;
        let cost = Some(Cost { fixed: shared.fixed, ..cost });
        let on_both =
            |candidate: Candidate| Candidate { cost: candidate.cost.map(|cost| cost * 2.0), ..candidate };
        let eager = self.eager(BUFFERING * UNEXPECTED_SHARE * 0.5).into_iter().map(on_both).collect();
        self.with_threshold(eager, vec![Candidate { protocol: Protocol::RendezvousBoth, cost, ..direct }])
    }

    fn with_threshold(&self, mut eager: Vec<Candidate>, mut rendezvous: Vec<Candidate>) -> Vec<Candidate> {
        let from = self.tuning.rendezvous_from;
        if let Some(size) = if self.lanes.same_host { from.intra } else { from.inter }.given() {
            let end = Some(size.bytes()).filter(|end| *end != u64::MAX);
            eager.iter_mut().for_each(|candidate| candidate.confine(0, end, "UCX_RNDV_THRESH"));
            rendezvous
                .iter_mut()
                .for_each(|candidate| candidate.confine(size.bytes(), None, "UCX_RNDV_THRESH"));
        }
        [eager, rendezvous].concat()
    }

    fn eager(&self, extra: Cost) -> Vec<Candidate> {
        let LaneModel { name, attr, reg_cost } = &self.lanes.messages;
        let candidate = |protocol, path: Option<Path>, own: Cost| match path {
            Some(path) => Candidate {
                last: path.max as u64,
                ..Candidate::new(protocol, name, Cost::fixed(attr.latency) + path.cost + own + extra)
            },
            None => Candidate::impossible(protocol, format!("{name} has no such path")),
        };
        let mut all = [
            candidate(Protocol::Inline, attr.inline, Cost::FREE),
            candidate(Protocol::Copy, attr.copy, Cost::FREE),
            candidate(Protocol::ZeroCopy, attr.zero_copy, *reg_cost),
        ];
        if let Some((size, path)) = self.tuning.copy_from.given().zip(attr.inline) {
            let ([inline, copy, _], end) = (&mut all, size.bytes().min(path.max as u64 + 1));
            inline.confine(0, Some(end), "UCX_BCOPY_THRESH");
            copy.confine(end, None, "UCX_BCOPY_THRESH");
        }
        if let Some(size) = self.tuning.zero_copy_from.given().filter(|_| attr.zero_copy.is_some()) {
            let [inline, copy, zero_copy] = &mut all;
            zero_copy.confine(size.bytes(), None, "UCX_ZCOPY_THRESH");
            if zero_copy.cost.is_some() && zero_copy.last == u64::MAX {
                [inline, copy].into_iter().for_each(|c| c.confine(0, Some(size.bytes()), "UCX_ZCOPY_THRESH"));
            }
        }
        all.into()
    }

    fn mapped(&self) -> Candidate {
        let LaneModel { name, attr, .. } = &self.lanes.messages;
        match attr.mapped {
            Some(path) => Candidate::new(Protocol::Mapped, name, path.cost),
            None => Candidate::impossible(Protocol::Mapped, format!("{name} cannot map a peer's memory")),
        }
    }

    /// One control message.
    fn trip(&self) -> Cost {
        let attr = &self.lanes.messages.attr;
        Cost::fixed(attr.latency) + Cost::fixed(attr.overhead) + Cost::fixed(HANDLING)
    }

    fn rendezvous(&self, copiers: Copiers) -> Vec<Candidate> {
        if copiers != Copiers::Neither && !self.lanes.rails.is_empty() {
            return rails::rendezvous(&self.lanes.rails, self.trip(), self.pipeline(), self.tuning);
        }
        let schemes = [
            (Scheme::Get, Protocol::RendezvousGet),
            (Scheme::Put, Protocol::RendezvousPut),
            (Scheme::Both, Protocol::RendezvousBoth),
        ];
        let mut all: Vec<_> = schemes.iter().map(|&(_, protocol)| self.direct(protocol, copiers)).collect();
        all.push(self.pipeline());
        let forced = schemes.iter().position(|(scheme, _)| *scheme == self.tuning.scheme);
        let kept = forced.filter(|&index| all[index].cost.is_some()).unwrap_or(schemes.len());
        if self.tuning.scheme != Scheme::Auto {
            let others = all.iter_mut().enumerate().filter(|(index, _)| *index != kept);
            others.for_each(|(_, candidate)| candidate.confine(0, Some(0), "UCX_RNDV_SCHEME"));
        }
        all
    }

    fn direct(&self, protocol: Protocol, copiers: Copiers) -> Candidate {
        let LaneModel { name, attr, reg_cost } = match &self.lanes.copier {
            Ok(_) if copiers == Copiers::Neither => {
                return Candidate::impossible(protocol, "the data is in pieces");
            }
            Ok(_) if copiers == Copiers::Receiver && protocol != Protocol::RendezvousGet => {
                return Candidate::impossible(protocol, "the sender cannot copy");
            }
            Ok(copier) => copier,
            Err(reason) => return Candidate::impossible(protocol, reason),
        };
        // The announcement and the last word; and for the sender to copy, an invitation.
        let cost = match (protocol, attr.read_peer, attr.write_peer) {
            (Protocol::RendezvousGet, Some(read), _) => self.trip() * 2.0 + read.cost,
            (Protocol::RendezvousPut, _, Some(write)) => self.trip() * 3.0 + write.cost,
            (Protocol::RendezvousBoth, Some(Path { cost: read, .. }), Some(Path { cost: write, .. })) => {
                let per_byte = Seconds(1.0 / (1.0 / read.per_byte.0 + 1.0 / write.per_byte.0));
                self.trip() * 3.0 + Cost { per_byte, ..read + write }
            }
            _ => return Candidate::impossible(protocol, format!("{name} cannot copy in that direction")),
        };
        Candidate::new(protocol, name, cost + *reg_cost)
    }

    /// After the announcement and the answer, the messages that are best for long data.
    fn pipeline(&self) -> Candidate {
        let unlimited = self.eager(Cost::FREE).into_iter().filter(|candidate| candidate.last == u64::MAX);
        let best =
            unlimited.filter_map(|c| c.cost).min_by(|a, b| a.at(1 << 20).0.total_cmp(&b.at(1 << 20).0));
        let cost = self.trip() * 2.0 + best.unwrap_or(Cost::FREE);
        Candidate::new(Protocol::RendezvousPipeline, &self.lanes.messages.name, cost)
    }
}
