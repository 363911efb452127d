//! Memory that peers can map: one sparse segment per domain, headed by the table of live keys.
//!
//! Freed offsets are used again, but only once no other process has them mapped. An access that races with a
//! revocation therefore lands in a hole, and direct access needs no count of who is inside. Offsets that are never
//! let go of, as when a peer dies, are written off: the segment has room for that, and they hold no memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use rucx_ucs::fork::Fd;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Result, Status, identity};
use rustix::fs::{FallocateFlags, fallocate};
use zerocopy::{FromBytes, IntoBytes};

use super::extents::Extents;
use crate::api::Allocation;
use crate::sys::Attachment;
use crate::sys::attachment::Hold;
use crate::sys::mapping::{self, Children, Mapping, Placement};
use crate::sys::slot::{Generation, Slot};
use crate::types::Span;

const SLOTS: usize = 64 << 10;
/// The word after the slots says where the allocations end.
const END_WORD: usize = SLOTS;
/// A multiple of every page size.
const TABLE_LEN: usize = ((END_WORD + 1) * 8).next_multiple_of(64 << 10);
const SEGMENT_LEN: u64 = 1 << 60;

/// The most freed allocations that wait for peers to let go of them, and how many of those each allocation looks at.
const MAX_LINGERING: usize = 1024;
const LOOKS: usize = 4;

/// Slot, generation, offset and length.
pub(super) type PackedKey = [u64; 4];

pub(super) struct Heap {
    segment: Arc<Fd>,
    table: Mapping,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    extents: Extents,
    slots_used: usize,
    free_slots: Vec<usize>,
    /// Freed, but still mapped by a peer when last looked at.
    lingering: VecDeque<Place>,
    last_generation: u64,
    allocated: u64,
}

/// What an allocation takes of the table and of the segment.
#[derive(Clone)]
struct Place {
    slot: usize,
    extent: Range<u64>,
}

impl Heap {
    pub fn new() -> Result<Heap> {
        Heap::of_len(SEGMENT_LEN.min(mapping::file_size_limit()))
    }

    fn of_len(len: u64) -> Result<Heap> {
        let segment = mapping::create_segment("rucx-heap", len)?;
        let table = Mapping::shared(&segment, 0, TABLE_LEN, Placement::ANYWHERE)?;
        let ledger = Ledger {
            extents: Extents::new(TABLE_LEN as u64..len),
            slots_used: 0,
            free_slots: Vec::new(),
            lingering: VecDeque::new(),
            // So that another heap's keys do not fit.
            last_generation: identity::random()?,
            allocated: 0,
        };
        Ok(Heap { segment: Arc::new(segment), table, ledger: Mutex::new(ledger) })
    }

    pub fn segment(&self) -> &Arc<Fd> {
        &self.segment
    }

    /// How many allocations are live, and their bytes.
    pub fn usage(&self) -> (usize, u64) {
        let ledger = self.ledger.lock();
        (ledger.slots_used - ledger.free_slots.len() - ledger.lingering.len(), ledger.allocated)
    }

    /// The machine's memory. The segment is sparse, so nothing else would refuse an absurd request.
    pub fn max_alloc() -> u64 {
        let machine = rustix::system::sysinfo();
        (machine.totalram + machine.totalswap) * u64::from(machine.mem_unit)
    }

    pub fn allocate(self: &Arc<Heap>, len: usize, placement: Placement) -> Result<Box<dyn Allocation>> {
        if self.segment.is_inherited() {
            return Err(Status::NotConnected.because("this context belongs to the parent process"));
        }
        if len as u64 > Heap::max_alloc() {
            return Err(Status::NoMemory.because(format!("{len} bytes are more than this machine has")));
        }
        let (mut ledger, children) = (self.ledger.lock(), Children::so_far());
        let place = self.find_place(&mut ledger, whole_pages(len))?;
        let mapping = Mapping::shared(&*self.segment, place.extent.start, len, placement)
            .inspect_err(|_| ledger.give_back(place.clone()))?;
        ledger.allocated += len as u64;
        ledger.last_generation = ledger.last_generation.wrapping_add(1);
        let generation = Generation::numbered(ledger.last_generation);
        self.table.words()[END_WORD].store(ledger.extents.end(), Release);
        self.slot(&place).open(generation);
        Ok(Box::new(HeapAllocation {
            mapping,
            lot: Lot { heap: self.clone(), place, len, children },
            generation,
        }))
    }

    fn slot(&self, place: &Place) -> Slot<'_> {
        Slot(&self.table.words()[place.slot])
    }

    fn find_place(&self, ledger: &mut Ledger, len: u64) -> Result<Place> {
        self.collect(ledger, LOOKS);
        if ledger.free_slots.is_empty() && ledger.slots_used == SLOTS && !self.write_off_one(ledger) {
            return Err(Status::ExceedsLimit.because(format!("a context shares at most {SLOTS} allocations")));
        }
        let extent = ledger.extents.take(len).or_else(|| {
            self.collect(ledger, MAX_LINGERING);
            ledger.extents.take(len)
        });
        let full = || Status::ExceedsLimit.because("the shared heap is full; raise RLIMIT_FSIZE (ulimit -f)");
        let extent = extent.ok_or_else(full)?;
        let slot = ledger.free_slots.pop().unwrap_or(ledger.slots_used);
        ledger.slots_used = ledger.slots_used.max(slot + 1);
        Ok(Place { slot, extent })
    }

    /// Looks at so many of the lingering allocations, and takes back those that peers have let go of.
    fn collect(&self, ledger: &mut Ledger, looks: usize) {
        for _ in 0..looks.min(ledger.lingering.len()) {
            let Some(place) = ledger.lingering.pop_front() else { return };
            if self.slot(&place).is_held() {
                ledger.lingering.push_back(place);
            } else if self.free_pages(&place) {
                ledger.give_back(place);
            } else {
                ledger.write_off(place);
            }
        }
    }

    /// Stops waiting for one lingering allocation. False if there is none.
    fn write_off_one(&self, ledger: &mut Ledger) -> bool {
        let Some(place) = ledger.lingering.pop_front() else { return false };
        // A peer that died may have left pages there.
        self.free_pages(&place);
        ledger.write_off(place);
        true
    }

    /// True if the place now reads as zeros.
    fn free_pages(&self, Place { extent, .. }: &Place) -> bool {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let punch = || fallocate(&*self.segment, hole, extent.start, extent.end - extent.start);
        rustix::io::retry_on_intr(punch).is_ok()
    }
}

impl Ledger {
    fn give_back(&mut self, place: Place) {
        self.free_slots.push(place.slot);
        self.extents.give_back(place.extent);
    }

    /// The offsets are never used again.
    fn write_off(&mut self, place: Place) {
        self.free_slots.push(place.slot);
    }
}

fn whole_pages(len: usize) -> u64 {
    len.next_multiple_of(rustix::param::page_size()) as u64
}

struct HeapAllocation {
    /// Declared, and so dropped, before its offsets can go to another allocation.
    mapping: Mapping,
    lot: Lot,
    generation: Generation,
}

impl Allocation for HeapAllocation {
    fn span(&self) -> Span {
        self.mapping.span()
    }

    fn words(&self) -> &[AtomicU64] {
        self.mapping.words()
    }

    fn packed_key(&self) -> Vec<u8> {
        let Lot { place, len, .. } = &self.lot;
        let key: PackedKey = [place.slot as u64, self.generation.number(), place.extent.start, *len as u64];
        key.as_bytes().to_vec()
    }
}

/// A live allocation's place. Dropping it revokes the key and frees the pages.
struct Lot {
    heap: Arc<Heap>,
    place: Place,
    len: usize,
    children: Children,
}

impl Drop for Lot {
    fn drop(&mut self) {
        let (heap, place) = (&self.heap, self.place.clone());
        // In a forked child the memory is still the parent's.
        if heap.segment.is_inherited() {
            return;
        }
        // First, so that a peer which reads a freed page then finds its key stale.
        heap.slot(&place).revoke();
        // Before the pages are freed, since a peer may write to them again until it lets go.
        let is_held = heap.slot(&place).is_held();
        let is_clean = heap.free_pages(&place);
        let mut ledger = heap.ledger.lock();
        ledger.allocated -= self.len as u64;
        if !is_clean || self.children.have_grown() {
            ledger.write_off(place);
        } else if is_held {
            ledger.lingering.push_back(place);
        } else {
            ledger.give_back(place);
        }
        if ledger.lingering.len() > MAX_LINGERING {
            heap.write_off_one(&mut ledger);
        }
    }
}

/// A peer's heap. Only its table is mapped; allocations are reached from there, so no descriptor is kept.
pub(super) struct PeerHeap {
    table: Arc<Mapping>,
    len: u64,
}

impl PeerHeap {
    pub fn map(segment: &Fd) -> Result<PeerHeap> {
        let table = Arc::new(Mapping::shared(segment, 0, TABLE_LEN, Placement::ANYWHERE)?);
        Ok(PeerHeap { table, len: mapping::sealed_len(segment)?.min(SEGMENT_LEN) })
    }

    pub fn attach(&self, packed_key: &[u8]) -> Result<Attachment> {
        let stale = || Status::InvalidParam.because("the key is stale, or another peer's");
        let [slot, generation, offset, len] = PackedKey::read_from_bytes(packed_key).map_err(|_| stale())?;
        let slot = Some(slot as usize).filter(|slot| *slot < SLOTS).ok_or_else(stale)?;
        let hold = Hold::take(&self.table, slot, Generation::numbered(generation));
        let end = self.table.words()[END_WORD].load(Acquire).min(self.len);
        let inside = offset >= TABLE_LEN as u64 && offset.saturating_add(len) <= end;
        let hold = hold.filter(|_| inside && offset.is_multiple_of(whole_pages(1)));
        hold.ok_or_else(stale)?.attach(offset, len as usize)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    const LEN: usize = 64 << 10;

    /// A heap with room for so many allocations of `LEN`, and a peer's view of it.
    fn heap_for(allocations: usize) -> (Arc<Heap>, PeerHeap) {
        let heap = Arc::new(Heap::of_len((TABLE_LEN + allocations * LEN) as u64).unwrap());
        let peer = PeerHeap::map(heap.segment()).unwrap();
        (heap, peer)
    }

    fn attached(heap: &Arc<Heap>, peer: &PeerHeap) -> (Box<dyn Allocation>, Attachment) {
        let allocation = heap.allocate(LEN, Placement::ANYWHERE).unwrap();
        let attachment = peer.attach(&allocation.packed_key()).unwrap();
        (allocation, attachment)
    }

    #[test]
    fn offsets_wait_for_the_last_peer_and_then_come_back() {
        let (heap, peer) = heap_for(1);
        for _ in 0..3 {
            let (allocation, first) = attached(&heap, &peer);
            let second = peer.attach(&allocation.packed_key()).unwrap();
            drop((allocation, first));
            let refused = heap.allocate(LEN, Placement::ANYWHERE).err().map(|error| error.status());
            assert_eq!((refused, second.span()), (Some(Status::ExceedsLimit), None));
        }
    }

    #[test]
    fn peers_that_never_let_go_cost_only_offsets() {
        let (heap, peer) = heap_for(1 << 30);
        let kept: Vec<_> = (0..2 * MAX_LINGERING).map(|_| attached(&heap, &peer).1).collect();
        assert_eq!(heap.ledger.lock().slots_used, MAX_LINGERING + 1);
        // Its slot has been another's, whose hold must not count against this one's.
        let (allocation, _held) = attached(&heap, &peer);
        assert!(kept.into_iter().all(|attachment| attachment.span().is_none()));
        let [slot, ..] = PackedKey::read_from_bytes(&allocation.packed_key()).unwrap();
        assert!(Slot(&heap.table.words()[slot as usize]).is_held());
    }

    #[test]
    fn a_far_offset_is_reached() {
        let (heap, peer) = heap_for(1 << 43);
        heap.ledger.lock().extents.take(1 << 58).unwrap();
        let (allocation, attachment) = attached(&heap, &peer);
        let [_, _, offset, _] = PackedKey::read_from_bytes(&allocation.packed_key()).unwrap();
        let owners = Mapping::shared(heap.segment(), offset, LEN, Placement::ANYWHERE).unwrap();
        assert!(offset > 1 << 58 && attachment.span().is_some());
        owners.words()[LEN / 8 - 1].store(77, Relaxed);
        assert_eq!(peer.table.further(offset, LEN).unwrap().words()[LEN / 8 - 1].load(Relaxed), 77);
    }

    #[test]
    fn a_key_reaches_no_further_than_what_was_allocated() {
        let heap = Arc::new(Heap::new().unwrap());
        let peer = PeerHeap::map(heap.segment()).unwrap();
        let allocation = heap.allocate(100, Placement::ANYWHERE).unwrap();
        let key = PackedKey::read_from_bytes(&allocation.packed_key()).unwrap();
        assert!(peer.attach(key.as_bytes()).is_ok());
        let ([slot, generation, offset, len], page) = (key, whole_pages(1));
        for forged in [
            [slot, generation, offset + page, len],
            [slot, generation, SEGMENT_LEN / 2, len],
            [slot, generation, offset, page + 1],
            [END_WORD as u64, offset + page, offset, len],
        ] {
            assert!(peer.attach(forged.as_bytes()).is_err(), "{forged:?}");
        }
    }
}
