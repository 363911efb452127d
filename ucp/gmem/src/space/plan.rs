//! Checking a copy, and finding out whose memory lies at each of its ends.

use std::sync::Arc;

use rucx_ucp::raw::{MemoryType, Span};
use rucx_ucs::{Error, Result, Status};

use super::Space;
use super::member::Member;
use crate::address::can_be_private;
use crate::transfer::Role;
use crate::{Location, Memory, Transfer};

/// One end of a copy.
pub(super) enum End {
    /// At these addresses of this process: the caller's own, or a member's share.
    Here { span: Span, is_host: bool, owner: Option<Arc<Member>> },
    /// In a share that ucp must reach.
    There(Remote),
}

pub(super) struct Remote {
    pub owner: Arc<Member>,
    pub memory: Memory,
    pub offset: usize,
}

pub(super) struct Step {
    pub to: End,
    pub from: End,
    pub len: usize,
}

fn invalid(cause: impl Into<String>) -> Error {
    Status::InvalidParam.because(cause)
}

impl Space {
    /// Refuses the whole batch if any of it is wrong.
    pub(super) fn plan(&self, transfers: &[Transfer<'_>]) -> Result<Vec<Step>> {
        self.group.client().check_ours()?;
        let mut steps = Vec::new();
        steps.try_reserve_exact(transfers.len())?;
        for (index, transfer) in transfers.iter().enumerate() {
            let named = |error: Error| match transfers.len() {
                1 => error,
                _ => error.context(format_args!("entry {index} of the batch")),
            };
            steps.push(self.step(transfer).map_err(named)?);
        }
        if steps.is_empty() { Err(invalid("the batch is empty")) } else { Ok(steps) }
    }

    fn step(&self, &Transfer { to, from, direction, is_slice, .. }: &Transfer<'_>) -> Result<Step> {
        let ((from_role, to_role), len) = (direction.roles(), to.len());
        let places = [from, to].map(|span| self.roster.layout.locate(span.start().addr()));
        if len == 0 {
            return Err(invalid("the copy has no bytes"));
        } else if places.iter().all(Option::is_some) && to.start().addr().abs_diff(from.start().addr()) < len
        {
            return Err(invalid("the source and the destination overlap"));
        } else if from_role == Role::Any && places == [None; 2] {
            return Err(invalid(format!("neither the source nor the destination is in {}", self.roster.id)));
        }
        let end = |what: &str, span: Span, role, place| match (role, place) {
            _ if span.start().is_null() => Err(invalid(format!("the {what} is NULL"))),
            (Role::GlobalHost, Some(Location { memory: Memory::Device, .. })) => Err(invalid(format!(
                "the {what} is in the device part, and the direction names the host part"
            ))),
            (Role::Global | Role::GlobalHost | Role::Any, Some(place)) => self.global_end(what, place, len),
            (Role::Global | Role::GlobalHost, None) => {
                Err(invalid(format!("the {what}, {:p}, is not in {}", span.start(), self.roster.id)))
            }
            (_, None) if can_be_private(span.start().addr(), len) => {
                self.private_end(what, span, role, is_slice)
            }
            _ => {
                Err(invalid(format!("the {what}, {len} bytes at {:p}, is not private memory", span.start())))
            }
        };
        Ok(Step {
            from: end("source", from, from_role, places[0])?,
            to: end("destination", to, to_role, places[1])?,
            len,
        })
    }

    fn private_end(&self, what: &str, span: Span, role: Role, is_slice: bool) -> Result<End> {
        let found = if is_slice { MemoryType::Host } else { self.group.0.context.memory_type(span) };
        match (role, found) {
            (Role::Host, MemoryType::Cuda) => {
                Err(invalid(format!("the {what} is device memory, and the direction names the host's")))
            }
            (Role::Device, MemoryType::Host) => {
                Err(invalid(format!("the {what} is host memory, and the direction names a device's")))
            }
            _ => Ok(End::Here { span, is_host: found == MemoryType::Host, owner: None }),
        }
    }

    fn global_end(&self, what: &str, Location { rank, memory, offset }: Location, len: usize) -> Result<End> {
        let owner = self.member(rank)?;
        let share = owner.shares[memory as usize];
        if offset.saturating_add(len) > share {
            return Err(invalid(format!(
                "the {what}, {len} bytes at offset {offset}, leaves rank {}'s {memory} share of {share} bytes",
                rank.0
            )));
        }
        Ok(match owner.judge(owner.direct())?.and_then(|direct| direct.shares[memory as usize]) {
            Some(share) => End::Here {
                span: share.skip(offset).take(len),
                is_host: memory == Memory::Host,
                owner: Some(owner),
            },
            None => End::There(Remote { owner, memory, offset }),
        })
    }
}
