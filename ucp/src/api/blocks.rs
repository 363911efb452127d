//! Lists of blocks, scattered on both sides, that are put or got with one request.

use std::fmt;
use std::sync::Arc;

use rucx_ucs::{Result, Status};

use super::place::Place;
use crate::raw::{self, BlockTransfer, RemoteKey, Span};

/// Our side of a block: a [`Region`](crate::Region), a [`GpuRegion`](crate::GpuRegion) or a
/// [`ForeignRegion`](crate::ForeignRegion).
pub trait Registered: Extent {}
impl<R: Extent> Registered for R {}

/// Only regions have it. Their memory stays for as long as they do, and no reference relies on its holding still.
pub trait Extent: Send + Sync + 'static {
    fn extent(&self) -> Span;
}

/// Pairs of blocks, each of one of our regions and of one of a peer's, for
/// [`put_blocks`](crate::Endpoint::put_blocks) and [`get_blocks`](crate::Endpoint::get_blocks).
/// It keeps our regions alive, and can be used any number of times.
///
/// ```
/// use std::sync::Arc;
/// use rucx_ucp::{Access, Blocks, Context, RemoteKey};
///
/// let context = Context::new()?;
/// let (origin, target) = (context.worker()?, context.worker()?);
/// let theirs = context.register(b"one two three".to_vec(), Access::REMOTE_READ)?;
/// let ours = Arc::new(context.register(b".........".to_vec(), Access::empty())?);
///
/// let (endpoint, key) = (origin.connect(target.address())?, RemoteKey::unpack(&theirs.packed_key())?);
/// let mut blocks = Blocks::new();
/// blocks.push((&ours, 0), (&key, 8), 5);
/// blocks.push((&ours, 6), (&key, 0), 3);
/// endpoint.get_blocks(blocks).wait()?;
/// assert_eq!(ours.to_vec()?, b"three.one");
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Blocks(Vec<Pair>);

#[derive(Clone)]
struct Pair {
    _region: Arc<dyn Extent>,
    /// An error if it does not lie in that.
    local: Result<Span>,
    key: RemoteKey,
    remote_offset: usize,
}

impl Blocks {
    /// An empty list.
    pub fn new() -> Blocks {
        Blocks::default()
    }

    /// Adds the `len` bytes at an offset of our region, and as many at an offset of the peer's. If they do not lie in
    /// those, the transfer fails and says so.
    pub fn push<R: Registered>(
        &mut self,
        (region, offset): (&Arc<R>, usize),
        (key, remote_offset): (&RemoteKey, usize),
        len: usize,
    ) {
        let all = region.extent();
        let local = all.part(offset, len).ok_or_else(|| {
            let size = all.len();
            Status::OutOfRange
                .because(format!("{len} bytes at offset {offset} leave our own region of {size}"))
        });
        self.0.push(Pair { _region: region.clone(), local, key: key.clone(), remote_offset });
    }

    /// How many pairs it has.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Empties it, and keeps its room.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Their memory stays valid for as long as the list is left alone.
    pub(super) fn transfers(&self) -> Result<impl ExactSizeIterator<Item = BlockTransfer<'_>>> {
        for (index, pair) in self.0.iter().enumerate() {
            pair.local.as_ref().map_err(|error| raw::in_block(index, error))?;
        }
        Ok(self.0.iter().map(|Pair { local, key, remote_offset, .. }| BlockTransfer {
            local: local.as_ref().map_or(&[], std::slice::from_ref),
            remote: Place { key, offset: *remote_offset }.address(),
            key,
        }))
    }
}

impl fmt::Debug for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blocks({})", self.len())
    }
}
