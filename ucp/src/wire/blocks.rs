//! The blocks of a batch of puts or of gets. Laid end to end, they are cut into chunks as one message would be.

use std::ops::Range;

use rucx_ucs::Result;
use rucx_uct::RemoteAddress;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::claim_word::Chunks;
use super::message::violation;

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Block {
    at: u64,
    buffer: u64,
    /// The bytes of this block and of all before it.
    end: u64,
}

/// The part of a block that lies in one chunk.
#[derive(Debug, PartialEq)]
pub(crate) struct Piece {
    pub block: usize,
    /// Which of the block's bytes.
    pub part: Range<usize>,
    /// Where those lie in the target's region, and in the initiator's memory.
    pub at: RemoteAddress,
    pub buffer: RemoteAddress,
}

#[derive(Default)]
pub(crate) struct Blocks(Vec<Block>);

impl Blocks {
    pub const MAX_COUNT: usize = 512;
    pub const MAX_ENCODED: usize = Blocks::MAX_COUNT * size_of::<Block>();
    /// No process has as much memory.
    const MAX_LENGTH: u64 = 1 << 57;

    pub fn push(&mut self, at: RemoteAddress, buffer: RemoteAddress, len: usize) -> Result<()> {
        self.0.try_reserve(1)?;
        self.0.push(Block { at: at.0, buffer: buffer.0, end: (self.length() + len) as u64 });
        Ok(())
    }

    /// The bytes in all of them.
    pub fn length(&self) -> usize {
        self.start_of(self.0.len())
    }

    fn start_of(&self, block: usize) -> usize {
        self.0[..block].last().map_or(0, |before| before.end as usize)
    }

    pub fn chunks(&self) -> Chunks {
        Chunks::new(self.length(), false)
    }

    pub fn pieces(&self, chunk: Range<usize>) -> impl Iterator<Item = Piece> {
        let first = self.0.partition_point(|block| block.end as usize <= chunk.start);
        (first..self.0.len()).map_while(move |block| {
            let (Block { at, buffer, end }, start) = (self.0[block], self.start_of(block));
            let part = chunk.start.saturating_sub(start)..chunk.end.min(end as usize).checked_sub(start)?;
            let [at, buffer] = [at, buffer].map(|address| RemoteAddress(address).offset(part.start));
            (!part.is_empty()).then_some(Piece { block, part, at, buffer })
        })
    }

    pub fn encoded(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Blocks> {
        let mut blocks = Blocks::default();
        blocks.0.try_reserve_exact(bytes.len() / size_of::<Block>())?;
        while let Ok((block, rest)) = Block::read_from_prefix(bytes)
            && (blocks.length() as u64 + 1..Blocks::MAX_LENGTH).contains(&block.end)
        {
            blocks.0.push(block);
            bytes = rest;
        }
        if bytes.is_empty() { Ok(blocks) } else { Err(violation("its blocks are malformed")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three() -> Blocks {
        let mut blocks = Blocks::default();
        for (at, len) in [(1000, 10), (3000, 30), (2000, 20)] {
            blocks.push(RemoteAddress(at), RemoteAddress(10 * at), len).unwrap();
        }
        blocks
    }

    #[test]
    fn a_chunk_has_the_parts_of_the_blocks_that_it_spans() {
        let blocks = Blocks::decode(three().encoded()).unwrap();
        let pieces = |chunk| -> Vec<_> {
            blocks.pieces(chunk).map(|piece| (piece.block, piece.part, piece.at.0, piece.buffer.0)).collect()
        };
        assert_eq!(
            pieces(4..41),
            [(0, 4..10, 1004, 10_004), (1, 0..30, 3000, 30_000), (2, 0..1, 2000, 20_000)]
        );
        assert_eq!(pieces(10..40), [(1, 0..30, 3000, 30_000)]);
        assert_eq!(pieces(59..60), [(2, 19..20, 2019, 20_019)]);
    }

    #[test]
    fn blocks_that_are_cut_short_empty_backwards_or_endless_are_refused() {
        assert!(Blocks::decode(&three().encoded()[1..]).is_err());
        for end in [40, 39, u64::MAX] {
            let mut blocks = three();
            blocks.0[2].end = end;
            assert!(Blocks::decode(blocks.encoded()).is_err(), "{end}");
        }
    }
}
