//! A datatype that the caller converts to and from bytes.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Bytes, Span};

use super::heap_buf::HeapBuf;

/// Data is *even* if it may be unpacked in parts that are multiples of this. Shared memory cuts a long payload so.
pub(crate) const GRAIN: usize = 16 << 10;

/// A datatype that the caller converts to and from bytes.
///
/// Its offsets come in order, with no gaps. It runs on a thread that is calling its worker, and never under the lock.
pub trait Generic: Send {
    /// How many bytes it packs to, or has room for.
    fn packed_size(&mut self) -> usize;
    /// Writes some of the bytes from `offset` on, and says how many.
    fn pack(&mut self, offset: usize, into: Span) -> Result<usize>;
    /// Whether `pack` may be given memory that a peer can write.
    fn packs_shared(&self) -> bool {
        false
    }
    /// Takes the bytes at `offset`, which are the last.
    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()>;
    /// The same for bytes that more will follow.
    fn unpack_piece(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        self.unpack(offset, from)
    }
    /// Either of those, for bytes that a peer can write, and that must therefore not become a slice.
    fn unpack_shared(&mut self, offset: usize, from: Bytes<'_>, is_last: bool) -> Result<()> {
        let copy = HeapBuf::copy_of(from)?;
        if is_last { self.unpack(offset, &copy) } else { self.unpack_piece(offset, &copy) }
    }
}

/// [`pack`], a grain at a time while the datatype fills each. Also says whether it did, so that the data is even.
pub(super) fn pack_evenly(
    generic: &mut dyn Generic,
    offset: usize,
    into: Span,
    least: usize,
) -> Result<(usize, bool)> {
    for start in (0..into.len()).step_by(GRAIN) {
        let room = into.skip(start).take(GRAIN);
        let done = match generic.pack(offset + start, room)? {
            packed if packed == room.len() => continue,
            packed if packed < room.len() => start + packed,
            packed => return Err(misreported(packed, room)),
        };
        let rest = pack(generic, offset + done, into.skip(done), least.saturating_sub(done))?;
        return Ok((done + rest, false));
    }
    Ok((into.len(), true))
}

/// Packs at least `least` bytes from `offset` on, and says how many.
pub(super) fn pack(generic: &mut dyn Generic, offset: usize, into: Span, least: usize) -> Result<usize> {
    let mut done = 0;
    while done < least {
        let room = into.skip(done);
        match generic.pack(offset + done, room)? {
            packed if (1..=room.len()).contains(&packed) => done += packed,
            packed => return Err(misreported(packed, room)),
        }
    }
    Ok(done)
}

fn misreported(packed: usize, room: Span) -> Error {
    Status::InvalidParam
        .because(format!("a generic datatype packed {packed} bytes when asked for {}", room.len()))
}
