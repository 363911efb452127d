//! A datatype that the caller converts to and from bytes.

use rucx_ucs::{Result, Status};
use rucx_uct::Span;

/// A datatype that the caller converts to and from bytes.
///
/// Its offsets come in order, with no gaps. It runs on a thread that is calling its worker, and never under the lock.
pub trait Generic: Send {
    /// How many bytes it packs to, or has room for.
    fn packed_size(&mut self) -> usize;
    /// Writes some of the bytes from `offset` on, and says how many.
    fn pack(&mut self, offset: usize, into: Span) -> Result<usize>;
    /// Takes the bytes at `offset`, which are the last.
    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()>;
    /// The same for bytes that more will follow.
    fn unpack_piece(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        self.unpack(offset, from)
    }
}

/// Packs at least `least` bytes from `offset` on, and says how many.
pub(super) fn pack(generic: &mut dyn Generic, offset: usize, into: Span, least: usize) -> Result<usize> {
    let mut done = 0;
    while done < least {
        let room = into.skip(done);
        match generic.pack(offset + done, room)? {
            packed if (1..=room.len()).contains(&packed) => done += packed,
            packed => {
                let cause = format!("a generic datatype packed {packed} bytes when asked for {}", room.len());
                return Err(Status::InvalidParam.because(cause));
            }
        }
    }
    Ok(done)
}
