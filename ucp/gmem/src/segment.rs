//! Memory of the same size and at the same addresses in every rank.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{fmt, slice};

use rucx_ucp::raw::Span;
use rucx_ucs::futex::Mutex;
use rucx_ucs::{Result, Status};

use crate::address::Layout;
use crate::agreement::Creators;
use crate::ids::SpaceId;
use crate::mapping::Mapping;
use crate::space::{Claim, Member, Share, Space};
use crate::{GlobalAddress, Group, Memory, Rank, Reach, SegmentId, Transfer, limits};

/// A part for every rank: rank `r`'s starts at `base + r * stride`, and the base is the same in all.
///
/// In a host segment those are real addresses, at which the parts of the ranks on this host are mapped. A load or
/// store there never faults and cannot fail: it finds zeros once the owner has dropped its segment. The loads and
/// stores that come before a successful [`Segment::can_reach`] were good.
/// Dropping is not collective.
pub struct Segment {
    space: Space,
    memory: Memory,
    /// By rank: the parts that have addresses in this process, and what keeps them there.
    parts: Vec<Option<(Span, Arc<Member>)>>,
    /// The addresses before and after this rank's own part.
    _window: Option<[Mapping; 2]>,
    /// Its buffer, and how much of that is in use.
    extra_context: Mutex<Option<(Share, usize)>>,
}

impl Group {
    /// Creates a segment of zeroed memory. Every rank must call this alike, and it fails in all if it does in any.
    pub fn segment(&self, id: SegmentId, memory: Memory, len: usize) -> Result<Segment> {
        let creators = Creators::new(self, SpaceId::Segment(id));
        creators.id.check()?;
        let claim = limits::check("the size of a segment's part", len, 1..=limits::SEGMENT_PART)
            .and_then(|()| Claim::new(self, creators.id));
        let claim = creators.confirm(claim)?;
        creators.compare(memory, len)?;

        let stride = len.next_multiple_of(Segment::GRANULE);
        let strides = Memory::ALL.map(|other| if other == memory { stride } else { 0 });
        let mut layout = Layout::unmapped(creators.id, strides, self.size());
        let (share, window) = match memory {
            Memory::Device => (Share::allocate(&self.0.context, memory, stride), None),
            Memory::Host => {
                let whole = creators.reserve(stride * self.size(), Segment::GRANULE)?;
                layout.bases[memory as usize] = whole.span().start().addr();
                let (before, rest) = whole.split_at(stride * self.rank().0 as usize);
                let (own, after) = rest.split_at(stride);
                (Share::allocate_in(&self.0.context, own), Some([before, after]))
            }
        };
        let (space, mut shares) = (Space::new(claim, layout), [None, None]);
        creators.confirm(space.join(|| {
            shares[memory as usize] = Some(share?);
            Ok(shares)
        }))?;
        let parts = (0..self.size() as u32).map(|rank| map_part(&space, memory, Rank(rank), window.as_ref()));
        let parts = creators.confirm(parts.collect())?;
        Ok(Segment { space, memory, parts, _window: window, extra_context: Mutex::default() })
    }
}

fn map_part(
    space: &Space,
    memory: Memory,
    rank: Rank,
    window: Option<&[Mapping; 2]>,
) -> Result<Option<(Span, Arc<Member>)>> {
    let (member, Layout { strides, .. }) = (space.member(rank)?, space.roster.layout);
    let stride = strides[memory as usize];
    let Some(shared) = member.share_here(memory)?.and_then(|share| share.part(0, stride)) else {
        return Ok(None);
    };
    let (half, index) = match (window, rank.0.checked_sub(space.roster.rank.0)) {
        (None, _) | (_, Some(0)) => return Ok(Some((shared, member))),
        (Some([before, _]), None) => (before, rank.0),
        (Some([_, after]), Some(distance)) => (after, distance - 1),
    };
    let place = half.span().skip(index as usize * stride).take(stride);
    // SAFETY: another rank's share can only be here as a shared mapping, and nobody has its place yet.
    unsafe { half.show(place, shared) }.map(|()| Some((place, member)))
}

impl Segment {
    /// The stride is the size rounded up to a multiple of this.
    pub const GRANULE: usize = 64 << 10;

    /// Where rank 0's part starts.
    pub fn base(&self) -> GlobalAddress {
        GlobalAddress(self.space.roster.layout.bases[self.memory as usize] as u64)
    }

    /// The bytes of each part.
    pub fn stride(&self) -> usize {
        self.space.roster.layout.strides[self.memory as usize]
    }

    /// Where a rank's part starts. `None` for a rank outside the group.
    pub fn address(&self, rank: Rank) -> Option<GlobalAddress> {
        self.space.roster.layout.address(self.memory, rank)
    }

    /// Where loads and stores reach a rank's part, if they do. In a host segment that is its address.
    ///
    /// A device's address may be used only until the part's owner drops its segment or dies.
    pub fn pointer(&self, rank: Rank) -> Option<*mut u8> {
        self.parts.get(rank.0 as usize)?.as_ref().map(|(part, _)| part.start())
    }

    /// A rank's part of a host segment, for loads, stores and atomics, if it is on this host.
    pub fn words(&self, rank: Rank) -> Result<&[AtomicU64]> {
        self.space.group.check_rank(rank)?;
        let unmapped = || {
            Status::Unreachable.because(format!("rank {}'s part is not mapped for this processor", rank.0))
        };
        let start = self.pointer(rank).filter(|_| self.memory == Memory::Host).ok_or_else(unmapped)?;
        // SAFETY: a part starts a page and stays mapped as long as the segment; any bits make a valid word.
        Ok(unsafe { slice::from_raw_parts(start.cast(), self.stride() / size_of::<AtomicU64>()) })
    }

    /// How a rank is reached.
    pub fn can_reach(&self, rank: Rank) -> Result<Reach> {
        self.space.reach(rank)
    }

    /// As [`Pool::copy`](crate::Pool::copy). It reaches the parts on other hosts too.
    #[inline]
    pub fn copy(&self, transfer: Transfer<'_>) -> Result<()> {
        self.space.copy(transfer)
    }

    /// As [`Pool::copy_batch`](crate::Pool::copy_batch).
    pub fn copy_batch(&self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        self.space.copy_batch(transfers)
    }

    /// Keeps some bytes of the caller's in the segment's kind of memory, for this rank's kernels.
    pub fn set_extra_context(&self, bytes: &[u8]) -> Result<()> {
        limits::check("the length of the extra context", bytes.len(), 1..=limits::EXTRA_CONTEXT)?;
        self.space.group.client().check_ours()?;
        let (context, mut current) = (&self.space.group.0.context, self.extra_context.lock());
        let allocate = || Share::allocate(context, self.memory, limits::EXTRA_CONTEXT);
        let buffer = current.take().map_or_else(allocate, |(buffer, _)| Ok(buffer))?;
        let (buffer, len) = current.insert((buffer, bytes.len()));
        // SAFETY: the buffer is ours, and long enough.
        unsafe { context.copy(buffer.region.span().take(*len), Span::of(bytes)) }
    }

    /// Where the extra context is, and its length, once there is one. It never moves.
    pub fn extra_context(&self) -> Option<(*const u8, usize)> {
        self.space.group.client().check_ours().ok()?;
        self.extra_context
            .lock()
            .as_ref()
            .map(|(buffer, len)| (buffer.region.span().start().cast_const(), *len))
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Segment({} at {:?} of {:?})", self.space.roster.id, self.base(), self.space.group)
    }
}
