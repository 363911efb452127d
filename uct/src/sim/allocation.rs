//! Memory that a simulated peer can map. It is a real shared segment, whose first page holds its slot.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rucx_ucs::{Result, Status};
use rustix::param::page_size;
use zerocopy::FromBytes;

use crate::api::Allocation;
use crate::sys::attachment::Hold;
use crate::sys::mapping::create_segment;
use crate::sys::slot::{Generation, Slot};
use crate::sys::{Attachment, Mapping, Placement};
use crate::types::Span;

/// The first page and the length of each allocation that a network has had. A key is a place in this list.
#[derive(Default)]
pub(super) struct Allocations(Vec<(Arc<Mapping>, usize)>);

struct Allocated {
    key: usize,
    table: Arc<Mapping>,
    memory: Mapping,
}

impl Allocations {
    pub fn allocate(&mut self, len: usize, placement: Placement) -> Result<Box<dyn Allocation>> {
        let (key, page) = (self.0.len(), page_size());
        let segment = create_segment("rucx-sim", page.saturating_add(len) as u64)?;
        let table = Arc::new(Mapping::shared(&segment, 0, page, Placement::ANYWHERE)?);
        let memory = Mapping::shared(&segment, page as u64, len, placement)?;
        Slot(&table.words()[0]).open(Generation::numbered(0));
        self.0.push((table.clone(), len));
        Ok(Box::new(Allocated { key, table, memory }))
    }

    pub fn attach(&self, key: &[u8]) -> Result<Attachment> {
        let stale = || Status::InvalidParam.because("the key is wrong or stale");
        let (table, len) =
            usize::read_from_bytes(key).ok().and_then(|key| self.0.get(key)).ok_or_else(stale)?;
        Hold::take(table, 0, Generation::numbered(0)).ok_or_else(stale)?.attach(page_size() as u64, *len)
    }
}

impl Allocation for Allocated {
    fn span(&self) -> Span {
        self.memory.span()
    }

    fn words(&self) -> &[AtomicU64] {
        self.memory.words()
    }

    fn packed_key(&self) -> Vec<u8> {
        self.key.to_ne_bytes().into()
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        Slot(&self.table.words()[0]).revoke();
    }
}
