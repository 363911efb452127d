//! Buffers, whole or cut into vectors.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::slice;

use fastrand::Rng;
use rucx_ucp::{GpuBuffer, MemoryType, Pieces, Result, Sink, Source};

/// How many pieces each vector in turn has.
pub const PIECE_COUNTS: [usize; 15] = [1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256];
/// What a new buffer holds: no letter of a payload.
const UNWRITTEN: u8 = 0xa5;

/// `Vec<u8>`, `Pieces` of them for the functions that take vectors, or a GPU's memory for either.
pub trait Buffer: Source + Sink + Sized {
    fn new(size: usize, shape: &mut Shape) -> Result<Self>;
    fn contents(&self) -> Result<Cow<'_, [Vec<u8>]>>;
    /// Overwrites as much of its start as `bytes` cover.
    fn write(&mut self, bytes: &[u8]) -> Result<()>;
}

/// What a case's buffers are made of.
pub struct Shape {
    pub cutter: Cutter,
    pub is_vector: bool,
    pub memory: MemoryType,
}

/// Overwrites as much of the start of `pieces` as `bytes` cover.
pub fn overwrite(pieces: &mut [Vec<u8>], mut bytes: &[u8]) {
    for piece in pieces {
        if bytes.is_empty() {
            break;
        }
        let (part, rest) = bytes.split_at(piece.len().min(bytes.len()));
        piece[..part.len()].copy_from_slice(part);
        bytes = rest;
    }
}

impl Buffer for Vec<u8> {
    fn new(size: usize, _: &mut Shape) -> Result<Self> {
        Ok(vec![UNWRITTEN; size])
    }

    fn contents(&self) -> Result<Cow<'_, [Vec<u8>]>> {
        Ok(slice::from_ref(self).into())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        overwrite(slice::from_mut(self), bytes);
        Ok(())
    }
}

impl Buffer for Pieces<Vec<u8>> {
    fn new(size: usize, shape: &mut Shape) -> Result<Self> {
        Ok(Pieces(shape.cutter.lengths(size).into_iter().map(|length| vec![UNWRITTEN; length]).collect()))
    }

    fn contents(&self) -> Result<Cow<'_, [Vec<u8>]>> {
        Ok(self.0.as_slice().into())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        overwrite(&mut self.0, bytes);
        Ok(())
    }
}

impl Buffer for Pieces<GpuBuffer> {
    fn new(size: usize, shape: &mut Shape) -> Result<Self> {
        let mut whole = GpuBuffer::new(shape.memory, size)?;
        whole.write(0, &vec![UNWRITTEN; size])?;
        let lengths = if shape.is_vector { shape.cutter.lengths(size) } else { vec![size] };
        // From the back, so that pieces which were taken for one buffer would be in the wrong order.
        lengths
            .into_iter()
            .map(|length| whole.split_off(whole.len() - length))
            .collect::<Result<_>>()
            .map(Pieces)
    }

    fn contents(&self) -> Result<Cow<'_, [Vec<u8>]>> {
        self.0.iter().map(GpuBuffer::to_vec).collect::<Result<Vec<_>>>().map(Cow::from)
    }

    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.0.iter_mut().try_for_each(|piece| {
            piece.write(0, bytes.split_off(..piece.len().min(bytes.len())).unwrap_or_default())
        })
    }
}

pub struct Cutter {
    random: Rng,
    vectors: usize,
}

impl Cutter {
    pub fn new(random: Rng) -> Cutter {
        Cutter { random, vectors: 0 }
    }

    /// The next vector's lengths, none of them zero: even, rising, falling or arbitrary.
    fn lengths(&mut self, size: usize) -> Vec<usize> {
        let count = PIECE_COUNTS[self.vectors % PIECE_COUNTS.len()].min(size);
        self.vectors += 1;
        let weights: Vec<_> = match self.random.u8(..4) {
            0 => vec![1; count],
            1 => (1..=count).collect(),
            2 => (1..=count).rev().collect(),
            _ => (0..count).map(|_| self.random.usize(1..=100)).collect(),
        };
        let (mut weight_left, mut spare) = (weights.iter().sum::<usize>(), size - count);
        let share = |weight| {
            let share = spare * weight / weight_left;
            (weight_left, spare) = (weight_left - weight, spare - share);
            1 + share
        };
        weights.into_iter().map(share).collect()
    }

    /// `bytes` as the next vector.
    pub fn cut<'a>(&mut self, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
        self.lengths(bytes.len()).into_iter().filter_map(|length| bytes.split_off(..length)).collect()
    }
}

/// The buffers of one size. A timed test makes them beforehand, and uses each in turn.
pub struct Pool<B> {
    shape: Shape,
    size: usize,
    idle: VecDeque<B>,
}

impl<B: Buffer> Pool<B> {
    pub fn new(shape: Shape) -> Pool<B> {
        Pool { shape, size: 0, idle: VecDeque::new() }
    }

    /// Replaces the buffers by `count` of `size` bytes, which start with `bytes`.
    pub fn stock(&mut self, size: usize, count: usize, bytes: &[u8]) -> Result<()> {
        (self.size, self.idle) = (size, VecDeque::new());
        for _ in 0..count {
            self.idle.push_back(B::new(size, &mut self.shape)?);
        }
        self.idle.iter_mut().try_for_each(|buffer| buffer.write(bytes))
    }

    pub fn take(&mut self) -> Result<B> {
        self.idle.pop_front().map_or_else(|| B::new(self.size, &mut self.shape), Ok)
    }

    pub fn give(&mut self, buffer: Option<B>) {
        self.idle.extend(buffer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vectors_have_each_count_in_turn_and_lose_no_byte() {
        let mut cutter = Cutter::new(Rng::with_seed(1));
        for size in [0, 16, 256, 257, 6 << 20] {
            for count in PIECE_COUNTS {
                let lengths = cutter.lengths(size);
                assert_eq!((lengths.len(), lengths.iter().sum::<usize>()), (count.min(size), size));
                assert!(!lengths.contains(&0));
            }
        }
    }
}
