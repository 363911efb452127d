//! The interfaces that progress looks at.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rucx_uct::{Iface, Reach};

use super::peer::IfaceId;

/// Those that carry some peer's messages, or have a rail to one.
#[derive(Default)]
pub(super) struct Receiving {
    all: Vec<IfaceId>,
    /// How many of them, from the first, have to be asked in each round.
    polled: usize,
    /// The only one that is polled, if a look at it takes no system call.
    in_memory: Option<IfaceId>,
    /// The last of them, if it shows by a flag when it has input.
    flagged: Option<(IfaceId, Arc<AtomicBool>)>,
}

impl Receiving {
    pub fn add(&mut self, id: IfaceId, iface: &dyn Iface) {
        if self.all.contains(&id) {
            return;
        }
        self.all.insert(self.polled, id);
        match iface.input_flag().filter(|_| self.flagged.is_none()) {
            Some(flag) => self.flagged = Some((id, flag)),
            None => {
                self.polled += 1;
                self.in_memory = (self.polled == 1 && iface.attr().reach == Reach::Machine).then_some(id);
            }
        }
    }

    #[inline(always)]
    pub fn only_memory(&self) -> Option<IfaceId> {
        self.in_memory
    }

    pub fn all(&self) -> &[IfaceId] {
        &self.all
    }

    #[inline(always)]
    pub fn polled(&self, index: usize) -> Option<IfaceId> {
        if index < self.polled { self.all.get(index).copied() } else { None }
    }

    /// The one that is not polled, if it has input.
    #[inline(always)]
    pub fn raised(&self) -> Option<IfaceId> {
        self.flagged.as_ref().filter(|(_, flag)| flag.load(Relaxed)).map(|(id, _)| *id)
    }
}
