//! What ranks must agree on to create a segment: its shape, its addresses, and that each step went well.

use std::cell::Cell;

use rucx_ucs::{Result, Status, identity};

use crate::ids::SpaceId;
use crate::mapping::Mapping;
use crate::store::wire::Party;
use crate::{Group, Memory};

const ATTEMPTS: usize = 32;

/// One attempt at creating a segment.
pub(crate) struct Creators<'a> {
    group: &'a Group,
    pub id: SpaceId,
    step: Cell<u64>,
}

impl Creators<'_> {
    pub fn new(group: &Group, id: SpaceId) -> Creators<'_> {
        Creators { group, id, step: Cell::default() }
    }

    /// Every rank's word. One that has timed out and begun again meets the others at another step, which fails all.
    fn poll(&self, word: u64) -> Result<Vec<u64>> {
        let step = self.step.replace(self.step.get() + 1);
        let own = [step, word].map(u64::to_le_bytes);
        let all = self.group.everybody(Party::Creators(self.id)).allgather(own.as_flattened())?;
        let pairs = all.as_chunks().0.as_chunks().0.iter().map(|pair| pair.map(u64::from_le_bytes));
        let words = pairs.enumerate().map(|(rank, [theirs, word])| {
            let cause =
                || format!("cannot create {}: rank {rank} is in another attempt, after a timeout", self.id);
            if theirs == step { Ok(word) } else { Err(Status::TimedOut.because(cause())) }
        });
        words.collect()
    }

    /// Fails in every rank if it has in any.
    pub fn confirm<T>(&self, outcome: Result<T>) -> Result<T> {
        let codes = self.poll(outcome.as_ref().err().map_or(0, |error| error.status() as u64));
        let value = outcome?;
        let Some((rank, code)) = codes?.into_iter().enumerate().find(|(_, code)| *code != 0) else {
            return Ok(value);
        };
        let status = Status::from_code(code as i8).unwrap_or(Status::Io);
        Err(status.because(format!("cannot create {}: rank {rank} failed: {}", self.id, status.text())))
    }

    pub fn compare(&self, memory: Memory, len: usize) -> Result<()> {
        let shapes = self.poll((len * Memory::ALL.len() + memory as usize) as u64)?;
        let Some(odd) = shapes.iter().position(|shape| *shape != shapes[0]) else { return Ok(()) };
        let [first, other] = [shapes[0], shapes[odd]].map(|shape| {
            let (len, memory) = (shape as usize / Memory::ALL.len(), shape as usize % Memory::ALL.len());
            format!("{len} bytes of {} memory", Memory::ALL[memory])
        });
        let cause = format!("cannot create {}: rank 0 asks for {first}, and rank {odd} for {other}", self.id);
        Err(Status::InvalidParam.because(cause))
    }

    /// Reserves the same addresses in every rank. One rank proposes; the first that has no room there is next.
    pub fn reserve(&self, len: usize, alignment: usize) -> Result<Mapping> {
        let (mut proposer, mut base) = (0, 0);
        for attempt in 0..ATTEMPTS {
            // The kernel's own choices may go round in a circle, so every third is steered far from the last.
            let hint = identity::random()
                .ok()
                .filter(|_| attempt % 3 == 2)
                .map(|random| base / 2 + random as usize % (base / 4 + 1));
            let proposes = proposer == self.group.rank().0 as usize;
            let own = self.confirm(proposes.then(|| Mapping::reserve(hint, len, alignment)).transpose())?;
            base = self.poll(own.as_ref().map_or(0, |own| own.span().address().0))?[proposer] as usize;
            let reserved = own.or_else(|| Mapping::reserve_at(base, len));
            match (self.poll(reserved.is_some().into())?.iter().position(|has_room| *has_room == 0), reserved)
            {
                (None, Some(reserved)) => return Ok(reserved),
                (objector, _) => proposer = objector.unwrap_or(proposer),
            }
        }
        Err(Status::NoMemory.because(format!(
            "cannot create {}: no {len} bytes of addresses are free in every rank",
            self.id
        )))
    }
}
