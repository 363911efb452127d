//! Atomics on arrays in a peer's region.

use rucx_ucs::{Result, Status};
use zerocopy::{Immutable, IntoBytes};

use super::buffer::Sink;
use super::endpoint::Endpoint;
use super::issue;
use super::mode::Mode;
use super::op::{Plain, Transfer};
use super::place::Place;
use super::request::Request;
use super::worker::Worker;
use crate::raw::{Array, ArrayOp, Datatype, HeapBuf, RemoteKey};

/// What an [`ArrayAtomic`] works on: an integer of 8 to 128 bits, `f32`, `f64`, or a pair of either as a complex
/// number.
pub trait Element: Typed {}
impl<T: Typed> Element for T {}

pub trait Typed: IntoBytes + Immutable + Copy {
    const DATATYPE: Datatype;
}

macro_rules! typed {
    ($($type:ty: $datatype:ident),*) => {$(
        impl Typed for $type {
            const DATATYPE: Datatype = Datatype::$datatype;
        }
    )*};
}
typed!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64, i128: I128, u128: U128);
typed!(f32: F32, f64: F64, [f32; 2]: ComplexF32, [f64; 2]: ComplexF64);

#[derive(Clone, Copy, Debug)]
enum Values<'a, T> {
    Whole(&'a [T]),
    Pieces(&'a [&'a [T]]),
}

impl<T: Element> Values<'_, T> {
    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let pieces = match self {
            Values::Whole(values) => std::slice::from_ref(values),
            Values::Pieces(pieces) => pieces,
        };
        pieces.iter().map(|piece| piece.as_bytes())
    }

    fn length(&self) -> usize {
        self.pieces().fold(0, |sum, piece| sum.saturating_add(piece.len()))
    }
}

/// An operation on each element of an array, with the values that it needs. They are copied as it starts.
///
/// Each element changes indivisibly; the array as a whole does not.
///
/// ```
/// use rucx_ucp::{Access, ArrayAtomic, ArrayOp, Context, RemoteKey};
///
/// let context = Context::new()?;
/// let (origin, target) = (context.worker()?, context.worker()?);
/// let region = context.allocate(24, Access::all())?;
/// let (endpoint, key) = (origin.connect(target.address())?, RemoteKey::unpack(&region.packed_key())?);
///
/// endpoint.post_array(&key, 0, ArrayAtomic::new(ArrayOp::Sum, &[1.5, 2.5, 3.5])).wait()?;
/// let swap = ArrayAtomic::new(ArrayOp::SwapIfLess, &[9.0; 3]).comparing(&[2.5; 3]);
/// assert_eq!(endpoint.fetch_array(&key, 0, swap, vec![0f64; 3]).wait()?, [1.5, 2.5, 3.5]);
/// let now = endpoint.fetch_array(&key, 0, ArrayAtomic::<f64>::read(), vec![0f64; 3]).wait()?;
/// assert_eq!(now, [1.5, 2.5, 9.0]);
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ArrayAtomic<'a, T> {
    op: ArrayOp,
    datatype: Datatype,
    operands: Values<'a, T>,
    compare: Values<'a, T>,
}

impl<'a, T: Element> ArrayAtomic<'a, T> {
    /// `op`, on as many elements as there are operands.
    pub fn new(op: ArrayOp, operands: &'a [T]) -> Self {
        ArrayAtomic {
            op,
            datatype: T::DATATYPE,
            operands: Values::Whole(operands),
            compare: Values::Whole(&[]),
        }
    }

    /// The same, with the operands in pieces.
    pub fn from_pieces(op: ArrayOp, operands: &'a [&'a [T]]) -> Self {
        ArrayAtomic { operands: Values::Pieces(operands), ..ArrayAtomic::new(op, &[]) }
    }

    /// [`ArrayOp::Read`], on as many elements as there is room for.
    pub fn read() -> Self {
        ArrayAtomic::new(ArrayOp::Read, &[])
    }

    /// Gives a compare value for each operand, as an operation that [`compares`](ArrayOp::compares) needs.
    pub fn comparing(self, compare: &'a [T]) -> Self {
        ArrayAtomic { compare: Values::Whole(compare), ..self }
    }

    /// The same, with the values in pieces.
    pub fn comparing_pieces(self, compare: &'a [&'a [T]]) -> Self {
        ArrayAtomic { compare: Values::Pieces(compare), ..self }
    }

    pub(super) fn length(&self) -> usize {
        self.operands.length()
    }

    /// What the raw layer takes. `room` is the size of the buffer for the old values, if they are wanted.
    pub(super) fn gather(&self, room: Option<usize>) -> Result<(Array, HeapBuf)> {
        let (op, operands, compare) = (self.op, self.length(), self.compare.length());
        let length = if op == ArrayOp::Read { room.unwrap_or(0) } else { operands };
        let refusal = if op == ArrayOp::Read && (operands > 0 || room.is_none()) {
            "takes no operands, and must fetch".to_owned()
        } else if !op.compares() && compare > 0 {
            "takes no compare values".to_owned()
        } else if op.compares() && compare != length {
            format!("has {length} bytes of operands, and {compare} of compare values")
        } else if let Some(room) = room.filter(|room| *room != length) {
            format!("has {length} bytes of operands, and room for {room} of old values")
        } else {
            let array = Array { op, datatype: self.datatype, length };
            array.check_length()?;
            let (mut inputs, mut done) = (HeapBuf::new(operands + compare)?, 0);
            for piece in self.operands.pieces().chain(self.compare.pieces()) {
                inputs[done..][..piece.len()].copy_from_slice(piece);
                done += piece.len();
            }
            return Ok((array, inputs));
        };
        Err(Status::InvalidParam.because(format!("the atomic {op:?} {refusal}")))
    }
}

impl ArrayAtomic<'_, u8> {
    /// Takes its bytes for elements of `datatype`, where that is known only at run time.
    pub fn of_datatype(self, datatype: Datatype) -> Self {
        ArrayAtomic { datatype, ..self }
    }
}

impl Worker {
    /// The longest array of an atomic, in bytes.
    pub const MAX_ARRAY: usize = Array::MAX_LENGTH;
}

/// Atomics on an array of at most [`Worker::MAX_ARRAY`] bytes, at a byte `offset` into a region that has both
/// rights. An array whose address is not a multiple of its elements' size is refused.
impl<M: Mode> Endpoint<M> {
    /// Changes the array without waiting for an answer: like a put, it has happened after a flush.
    pub fn post_array<T: Element>(
        &self,
        key: &RemoteKey,
        offset: usize,
        atomic: ArrayAtomic<'_, T>,
    ) -> Request<Plain, M> {
        issue::update_array(
            &self.worker.driver,
            self.id,
            Place { key, offset },
            atomic.gather(None),
            Plain(()),
        )
    }

    /// Changes the array, and fills `old`, which must be just as long, with its previous values.
    pub fn fetch_array<T: Element, B: Sink>(
        &self,
        key: &RemoteKey,
        offset: usize,
        atomic: ArrayAtomic<'_, T>,
        old: B,
    ) -> Request<Transfer<B>, M> {
        let gather = |room| atomic.gather(Some(room));
        issue::receive(
            &self.worker.driver,
            issue::Incoming::Array(self.id, Place { key, offset }, &gather),
            old,
        )
    }
}
