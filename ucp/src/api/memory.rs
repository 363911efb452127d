//! Memory that peers can reach, and so is only ever seen through atomics.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};
use std::{fmt, slice};

use rucx_ucs::{Result, Status};

use super::blocks::Extent;
use super::context::Context;
use super::endpoint::Endpoint;
use super::failed::Failed;
use super::mode::Mode;
use crate::raw::{self, Access, MemoryType, RegionId, RemoteKey, Span};

const WORD: usize = size_of::<AtomicU64>();

/// Bytes that a peer may change at any moment: copy them in and out, or use them as atomics.
///
/// It never gives a `&[u8]`, which would promise that they hold still:
///
/// ```compile_fail,E0308
/// let context = rucx_ucp::Context::new().unwrap();
/// let region = context.allocate(64, rucx_ucp::Access::all()).unwrap();
/// let bytes: &[u8] = &region;
/// ```
pub struct SharedMemory {
    span: Span,
}

impl SharedMemory {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.span.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where it starts, for code that makes its own arrangements with the peers.
    pub fn as_ptr(&self) -> *mut u8 {
        self.span.start()
    }

    /// Copies the bytes at `offset` out. A write that overlaps in time may be seen in part.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.visit(offset, into.len(), |cell, at| match cell {
            Cell::Byte(byte) => into[at] = byte.load(Relaxed),
            Cell::Part(word, part) => {
                into[at..][..part.len()].copy_from_slice(&word.load(Relaxed).to_ne_bytes()[part]);
            }
            Cell::Words(words) => {
                for (bytes, word) in into[at..].as_chunks_mut().0.iter_mut().zip(words) {
                    *bytes = word.load(Relaxed).to_ne_bytes();
                }
            }
        })?;
        fence(Acquire);
        Ok(())
    }

    /// Copies `from` in at `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        fence(Release);
        self.visit(offset, from.len(), |cell, at| match cell {
            Cell::Byte(byte) => byte.store(from[at], Relaxed),
            Cell::Part(word, part) => {
                let _ = word.fetch_update(Relaxed, Relaxed, |old| {
                    let mut bytes = old.to_ne_bytes();
                    bytes[part.clone()].copy_from_slice(&from[at..][..part.len()]);
                    Some(u64::from_ne_bytes(bytes))
                });
            }
            Cell::Words(words) => {
                for (bytes, word) in from[at..].as_chunks().0.iter().zip(words) {
                    word.store(u64::from_ne_bytes(*bytes), Relaxed);
                }
            }
        })
    }

    /// A copy of all of it.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut copy = super::buffer::zeroed(self.len())?;
        self.read(0, &mut copy).map(|()| copy)
    }

    /// The aligned word at `offset`, on which local atomics and the peers' agree.
    #[inline]
    pub fn word(&self, offset: usize) -> Result<&AtomicU64> {
        self.check(offset, WORD)?;
        let (head, words, _) = self.cells();
        match offset.checked_sub(head.len()) {
            Some(at) if at % WORD == 0 => Ok(&words[at / WORD]),
            _ => Err(Status::InvalidParam.because(format!("the word at offset {offset} is not aligned"))),
        }
    }

    #[inline]
    fn check(&self, offset: usize, len: usize) -> Result<()> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len()) {
            return Ok(());
        }
        let size = self.len();
        Err(Status::OutOfRange.because(format!("{len} bytes at offset {offset} leave a region of {size}")))
    }

    /// Each byte always belongs to the same atomic, since racing atomics of different sizes are undefined.
    #[inline]
    fn cells(&self) -> (&[AtomicU8], &[AtomicU64], &[AtomicU8]) {
        if self.is_empty() {
            return (&[], &[], &[]);
        }
        // SAFETY: whatever holds this view keeps the span mapped, initialised and writable, and eight atomic
        // bytes make a valid atomic word.
        unsafe { slice::from_raw_parts(self.span.start().cast::<AtomicU8>(), self.len()).align_to() }
    }

    /// Calls `each` with the cells that cover a range, and the position of each within the range.
    fn visit(&self, offset: usize, len: usize, mut each: impl FnMut(Cell<'_>, usize)) -> Result<()> {
        self.check(offset, len)?;
        let (head, words, tail) = self.cells();
        let mut done = 0;
        while done < len {
            let (at, left) = (offset + done, len - done);
            let (cell, size) = match at.checked_sub(head.len()).map(|at| (at / WORD, at % WORD)) {
                None => (Cell::Byte(&head[at]), 1),
                Some((index, skip)) if index == words.len() => (Cell::Byte(&tail[skip]), 1),
                Some((index, 0)) if left >= WORD => {
                    (Cell::Words(&words[index..][..left / WORD]), left / WORD * WORD)
                }
                Some((index, skip)) => {
                    let size = left.min(WORD - skip);
                    (Cell::Part(&words[index], skip..skip + size), size)
                }
            };
            each(cell, done);
            done += size;
        }
        Ok(())
    }
}

enum Cell<'a> {
    Byte(&'a AtomicU8),
    Part(&'a AtomicU64, Range<usize>),
    Words(&'a [AtomicU64]),
}

impl fmt::Debug for SharedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:p}", self.len(), self.as_ptr())
    }
}

/// Memory that the holders of its key can put to, get from and update, with no help from this program.
///
/// Dropping it revokes the key, and returns once no peer can touch the memory.
///
/// ```
/// use std::sync::atomic::Ordering;
/// use rucx_ucp::{Access, Atomic, Context, RemoteKey};
///
/// let context = Context::new()?;
/// let (origin, target) = (context.worker()?, context.worker()?);
/// let region = context.allocate(4096, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
/// let packed = region.packed_key(); // reaches the peer by any means
///
/// let (endpoint, key) = (origin.connect(target.address())?, RemoteKey::unpack(&packed)?);
/// endpoint.put_blocking(&key, 8, b"hello")?;
/// origin.fence();
/// let before: u64 = endpoint.fetch_atomic(&key, 0, Atomic::Add(1)).wait()?;
///
/// assert_eq!((before, region.word(0)?.load(Ordering::Acquire)), (0, 1));
/// let mut text = [0; 5];
/// region.read(8, &mut text)?;
/// assert_eq!(&text, b"hello");
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
pub struct Region {
    // Declared, and so dropped, before the memory.
    raw: raw::Region,
    memory: SharedMemory,
    adopted: Option<Adopted>,
}

/// A `Vec<u8>` taken apart, so that no reference to its bytes exists.
struct Adopted {
    span: Span,
    capacity: usize,
}

impl Adopted {
    fn new(bytes: Vec<u8>) -> Adopted {
        let mut bytes = ManuallyDrop::new(bytes);
        Adopted { span: Span::new(bytes.as_mut_ptr(), bytes.len()), capacity: bytes.capacity() }
    }

    fn take(&mut self) -> Vec<u8> {
        let parts = ManuallyDrop::new(std::mem::replace(self, Adopted::new(Vec::new())));
        // SAFETY: these are the parts of a vector that `new` gave up, and they are used once.
        unsafe { Vec::from_raw_parts(parts.span.start(), parts.span.len(), parts.capacity) }
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        drop(self.take());
    }
}

/// Regions.
impl Context {
    /// A new region of zeros. Peers on this host map it, so their operations are plain loads and stores.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        let raw = self.raw.allocate(len, None, access)?;
        Ok(Region { memory: SharedMemory { span: Span::new(raw.span().start(), len) }, raw, adopted: None })
    }

    /// Makes a region of `bytes`, in place. [`Region::into_vec`] gives them back.
    pub fn register(&self, bytes: Vec<u8>, access: Access) -> Result<Region, Failed<Vec<u8>>> {
        let mut adopted = Adopted::new(bytes);
        // SAFETY: the region owns the memory, sees it only through atomics, and frees it after revoking the key.
        match unsafe { self.raw.map(adopted.span, access) } {
            Ok(raw) => {
                Ok(Region { raw, memory: SharedMemory { span: adopted.span }, adopted: Some(adopted) })
            }
            Err(error) => Err(Failed::new(error, adopted.take())),
        }
    }
}

impl Region {
    /// The bytes from which a peer makes its [`RemoteKey`]. Whoever has them has the region's rights.
    pub fn packed_key(&self) -> Vec<u8> {
        self.raw.packed_key()
    }

    /// The same, for a key whose every operation is told to the [`Counter`](crate::Counter)s that watch the region.
    /// That costs a short message each time. Loads and stores through `map`, and the C API's single operations, are
    /// not told.
    pub fn counted_key(&self) -> Result<Vec<u8>> {
        self.raw.counted_key()
    }

    /// What a [`RemoteAccess`](crate::RemoteAccess) calls it.
    pub fn id(&self) -> RegionId {
        self.raw.id()
    }

    /// Brings in the pages of `range` ahead of their first use.
    pub fn will_need(&self, range: Range<usize>) -> Result<()> {
        self.check(range.start, range.len())?;
        self.raw.will_need(Span::new(self.as_ptr().wrapping_add(range.start), range.len()))
    }

    /// Revokes the key and gives the contents: the vector that was registered, or a copy of allocated memory.
    pub fn into_vec(self) -> Result<Vec<u8>> {
        let Region { raw, memory, adopted } = self;
        let Some(mut adopted) = adopted else { return memory.to_vec() };
        drop(raw);
        Ok(adopted.take())
    }
}

impl Extent for Region {
    fn extent(&self) -> Span {
        self.memory.span
    }
}

impl Deref for Region {
    type Target = SharedMemory;

    fn deref(&self) -> &SharedMemory {
        &self.memory
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.memory).finish()
    }
}

/// A peer's region, mapped into this process by [`Endpoint::map`].
///
/// It stays safe to use after the peer has dropped the region, but no longer reaches the peer.
pub struct Mapping {
    memory: SharedMemory,
    _keeps_it_mapped: RemoteKey,
}

impl<M: Mode> Endpoint<M> {
    /// Maps a readable and writable region that a peer on this host has [`allocate`](Context::allocate)d.
    /// Any other region gives an error.
    pub fn map(&self, key: &RemoteKey) -> Result<Mapping> {
        if key.memory_type() == MemoryType::Cuda {
            return Err(Status::Unreachable.because("the processor cannot reach a GPU's memory"));
        }
        let start = self.worker.driver.raw.key_pointer(self.id, key, key.address());
        self.worker.driver.note_use();
        Ok(Mapping {
            memory: SharedMemory { span: Span::new(start?, key.len()) },
            _keeps_it_mapped: key.clone(),
        })
    }
}

impl Deref for Mapping {
    type Target = SharedMemory;

    fn deref(&self) -> &SharedMemory {
        &self.memory
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mapping").field(&self.memory).finish()
    }
}
