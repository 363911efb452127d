//! The buffers of simulated operations, which show any use after their operations have ended.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use rucx_ucs::Result;
use rucx_uct::{Bytes, BytesMut, Span};

use crate::datatype::{Buffer, Data, Generic, HeapBuf, Memh, WHOLE};

/// What a buffer holds once its operation has ended. No data has this byte.
pub const POISON: u8 = 0xff;
/// What a buffer holds before anything has been received into it.
const BLANK: u8 = 0xfe;
const LONGEST: usize = 3 << 19;
/// No length of a piece or a chunk is a multiple of it.
const PERIOD: usize = 4093;

// Slices of these are copied and compared whole, which is quick even in a debug build.
static POISONED: LazyLock<Vec<u8>> = LazyLock::new(|| vec![POISON; LONGEST]);
static BLANKS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![BLANK; LONGEST]);
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(0);
    (0..PERIOD).map(|_| random.u8(..BLANK)).collect::<Vec<_>>().repeat(LONGEST / PERIOD + 2)
});

/// Data that differs with `number`.
pub fn data(number: usize, len: usize) -> &'static [u8] {
    &NOISE[number * 61 % PERIOD..][..len]
}

/// How a buffer is given to its operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Whole,
    Pieces,
    WithMemh,
    Generic,
}

/// A generic datatype that stops packing at odd offsets, so that only some of its data is even. It insists on order.
struct Steps {
    memory: Span,
    done: usize,
}

// SAFETY: a world has one thread.
unsafe impl Send for Steps {}

impl Steps {
    fn advance(&mut self, offset: usize, len: usize) -> BytesMut<'_> {
        assert_eq!(offset, self.done, "a generic datatype was converted out of order");
        self.done += len;
        // SAFETY: as in `lend`.
        unsafe { BytesMut::new(self.memory.skip(offset).take(len)) }
    }
}

impl Generic for Steps {
    fn packed_size(&mut self) -> usize {
        self.memory.len()
    }

    fn pack(&mut self, offset: usize, into: Span) -> Result<usize> {
        let from = self.advance(offset, into.len().min(25 * PERIOD - offset % (25 * PERIOD)));
        // SAFETY: it is lent for writing.
        Ok(unsafe { BytesMut::new(into) }.copy_from(from.bytes()))
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        assert_eq!(self.advance(offset, from.len()).copy_from(Bytes::of(from)), from.len());
        Ok(())
    }
}

#[derive(Default)]
pub struct TestBuffer(HeapBuf);

impl TestBuffer {
    pub fn holding(data: &[u8]) -> TestBuffer {
        TestBuffer(HeapBuf::copy_of(Bytes::of(data)).unwrap())
    }

    pub fn blank(len: usize) -> TestBuffer {
        TestBuffer::holding(&BLANKS[..len])
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn lend(&self, layout: Layout, is_sent: bool) -> Buffer {
        let (whole, third) = (self.0.span(), self.0.len() / 3);
        let (pieces, memh) =
            ([whole.take(third), whole.take(0), whole.skip(third)], Memh::new(whole, Vec::new(), false));
        let data = match layout {
            Layout::Whole => Data::Bytes(whole),
            Layout::Pieces => Data::Pieces(&pieces),
            Layout::WithMemh => Data::Registered(whole, &memh),
            Layout::Generic => {
                let generic = Box::new(Steps { memory: whole, done: 0 });
                if is_sent {
                    return Buffer::packing(generic, |len| len > WHOLE, |_| None).unwrap();
                }
                Data::Generic(generic)
            }
        };
        lend(data)
    }

    /// Each with its offset.
    pub fn lend_halves(&self) -> [(usize, Buffer); 2] {
        let (whole, half) = (self.0.span(), self.0.len() / 2);
        [(0, whole.take(half)), (half, whole.skip(half))]
            .map(|(offset, part)| (offset, lend(Data::Bytes(part))))
    }

    /// Gives what it holds, and overwrites that, as a program would once the buffer is its own again.
    pub fn take_back(&mut self) -> Vec<u8> {
        let contents = self.0.to_vec();
        self.0.room().copy_from(Bytes::of(&POISONED));
        contents
    }

    pub fn is_untouched_since(&self) -> bool {
        self.0[..] == POISONED[..self.0.len()]
    }
}

fn lend(data: Data<'_>) -> Buffer {
    // SAFETY: a world drops its model, which has the buffers, after its workers.
    unsafe { Buffer::sink(data) }.unwrap()
}

pub fn is_blank(bytes: &[u8]) -> bool {
    *bytes == BLANKS[..bytes.len()]
}
