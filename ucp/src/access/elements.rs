//! What an atomic on an array does to each element.
//!
//! Each is changed by the processor's compare-and-swap of its own width, and so agrees with every other atomic
//! on it, from any process. Where 128 bits would need a lock they are refused, as no peer would take that lock.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;

use portable_atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicU128};
use rucx_ucs::{Result, Status};
use rucx_uct::Span;

macro_rules! listed {
    ($(#[$doc:meta])* $name:ident { $($variant:ident: $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $(#[doc = $text] $variant,)*
        }

        impl $name {
            /// Every one.
            pub const ALL: &[$name] = &[$($name::$variant),*];
        }
    };
}

listed! {
    /// What becomes of an element `t`, given its operand `s` and its compare value `c`.
    ///
    /// Integers wrap round. Bitwise operations act on the bits of any type. Comparisons are numeric, so none but
    /// `!=` holds for a NaN; complex numbers are ordered by their real parts, and then by their imaginary ones.
    ArrayOp {
        Min: "`s`, if `s < t`.",
        Max: "`s`, if `s > t`.",
        Sum: "`t + s`.",
        Product: "`t * s`.",
        LogicalOr: "1 if either is not zero, and otherwise 0.",
        LogicalAnd: "1 if neither is zero, and otherwise 0.",
        LogicalXor: "1 if just one is zero, and otherwise 0.",
        BitOr: "`t | s`.",
        BitAnd: "`t & s`.",
        BitXor: "`t ^ s`.",
        Read: "It stays as it is. There is no operand.",
        Write: "`s`.",
        SwapIfEqual: "`s`, if `c == t`.",
        SwapIfUnequal: "`s`, if `c != t`.",
        SwapIfLessOrEqual: "`s`, if `c <= t`.",
        SwapIfLess: "`s`, if `c < t`.",
        SwapIfGreaterOrEqual: "`s`, if `c >= t`.",
        SwapIfGreater: "`s`, if `c > t`.",
        SwapMasked: "The bits that are set in `c` come from `s`, and the others stay.",
    }
}

listed! {
    /// The type of an array's elements.
    Datatype {
        I8: "`i8`",
        U8: "`u8`",
        I16: "`i16`",
        U16: "`u16`",
        I32: "`i32`",
        U32: "`u32`",
        I64: "`i64`",
        U64: "`u64`",
        I128: "`i128`",
        U128: "`u128`",
        F32: "`f32`",
        F64: "`f64`",
        ComplexF32: "`[f32; 2]`: the real part, then the imaginary one.",
        ComplexF64: "`[f64; 2]`: the same.",
    }
}

impl ArrayOp {
    /// Whether it needs compare values.
    pub fn compares(self) -> bool {
        self as u8 >= ArrayOp::SwapIfEqual as u8
    }

    /// How many values it needs for each element.
    pub(crate) fn inputs(self) -> usize {
        usize::from(self != ArrayOp::Read) + usize::from(self.compares())
    }
}

impl Datatype {
    /// An element's size in bytes, which its address must be a multiple of.
    pub fn size(self) -> usize {
        use Datatype::*;
        match self {
            I8 | U8 => 1,
            I16 | U16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | ComplexF32 => 8,
            I128 | U128 | ComplexF64 => 16,
        }
    }

    pub(crate) fn check_supported(self) -> Result<()> {
        if self.size() == size_of::<u128>() && !AtomicU128::is_lock_free() {
            return Err(Status::Unsupported.because("this processor has no 128-bit compare-and-swap"));
        }
        Ok(())
    }
}

trait Number: Copy + PartialOrd {
    const ZERO: Self;
    const ONE: Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($($($type:ty),+: $zero:expr, $one:expr, |$a:ident, $b:ident| $sum:expr, $product:expr;)*) => {$($(
        impl Number for $type {
            const ZERO: Self = $zero;
            const ONE: Self = $one;

            #[inline(always)]
            fn plus(self, $b: Self) -> Self {
                let $a = self;
                $sum
            }

            #[inline(always)]
            fn times(self, $b: Self) -> Self {
                let $a = self;
                $product
            }
        }
    )+)*};
}

numbers! {
    i8, u8, i16, u16, i32, u32, i64, u64, i128, u128: 0, 1, |a, b| a.wrapping_add(b), a.wrapping_mul(b);
    f32, f64: 0.0, 1.0, |a, b| a + b, a * b;
    [f32; 2], [f64; 2]: [0.0; 2], [1.0, 0.0],
        |a, b| [a[0] + b[0], a[1] + b[1]], [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]];
}

/// The new value, if the element gets one, for the operations that are not bitwise.
#[inline(always)]
fn calculate<T: Number>(op: ArrayOp, t: T, s: T, c: T) -> Option<T> {
    let truth = |holds: bool| Some(if holds { T::ONE } else { T::ZERO });
    let stores = match op {
        ArrayOp::Sum => return Some(t.plus(s)),
        ArrayOp::Product => return Some(t.times(s)),
        ArrayOp::LogicalOr => return truth(t != T::ZERO || s != T::ZERO),
        ArrayOp::LogicalAnd => return truth(t != T::ZERO && s != T::ZERO),
        ArrayOp::LogicalXor => return truth((t == T::ZERO) != (s == T::ZERO)),
        ArrayOp::Min => s < t,
        ArrayOp::Max => s > t,
        ArrayOp::Write => true,
        ArrayOp::SwapIfEqual => c == t,
        ArrayOp::SwapIfUnequal => c != t,
        ArrayOp::SwapIfLessOrEqual => c <= t,
        ArrayOp::SwapIfLess => c < t,
        ArrayOp::SwapIfGreaterOrEqual => c >= t,
        ArrayOp::SwapIfGreater => c > t,
        ArrayOp::Read | ArrayOp::BitOr | ArrayOp::BitAnd | ArrayOp::BitXor | ArrayOp::SwapMasked => false,
    };
    if stores { Some(s) } else { None }
}

/// Changes the elements of `target`, and stores what they were in `old` unless that is empty.
///
/// # Safety
/// `target` must be writable and aligned, and its datatype supported. `inputs` must be readable, and hold the
/// operands and then the compare values that `op` needs. `old` must be writable, and empty or as long as `target`.
#[expect(clippy::useless_transmute, reason = "an unsigned integer is its own bits")]
pub(crate) unsafe fn apply(op: ArrayOp, datatype: Datatype, target: Span, inputs: Span, old: Span) {
    let (operands, compare) = (inputs.take(target.len()), inputs.skip(target.len()));
    macro_rules! each {
        ($type:ty, $bits:ty, $atomic:ty) => {{
            let (operands, compare, old) = [operands, compare, old]
                .map(|span| (!span.is_empty()).then_some(span.start().cast::<$bits>()))
                .into();
            for index in 0..target.len() / size_of::<$bits>() {
                // SAFETY: the caller's promise.
                let (element, s, c) = unsafe {
                    (
                        <$atomic>::from_ptr(target.start().cast::<$bits>().add(index)),
                        if let Some(operands) = operands { operands.add(index).read_unaligned() } else { 0 },
                        if let Some(compare) = compare { compare.add(index).read_unaligned() } else { 0 },
                    )
                };
                let change = |t: $bits| match op {
                    ArrayOp::BitOr => Some(t | s),
                    ArrayOp::BitAnd => Some(t & s),
                    ArrayOp::BitXor => Some(t ^ s),
                    ArrayOp::SwapMasked => Some(s & c | t & !c),
                    _ => {
                        let number = |bits: $bits| -> $type { zerocopy::transmute!(bits) };
                        let new = calculate(op, number(t), number(s), number(c))?;
                        Some(zerocopy::transmute!(new))
                    }
                };
                let (Ok(before) | Err(before)) = element.fetch_update(SeqCst, SeqCst, change);
                if let Some(old) = old {
                    // SAFETY: the caller's promise.
                    unsafe { old.add(index).write_unaligned(before) };
                }
            }
        }};
    }
    match datatype {
        Datatype::I8 => each!(i8, u8, AtomicU8),
        Datatype::U8 => each!(u8, u8, AtomicU8),
        Datatype::I16 => each!(i16, u16, AtomicU16),
        Datatype::U16 => each!(u16, u16, AtomicU16),
        Datatype::I32 => each!(i32, u32, AtomicU32),
        Datatype::U32 => each!(u32, u32, AtomicU32),
        Datatype::I64 => each!(i64, u64, AtomicU64),
        Datatype::U64 => each!(u64, u64, AtomicU64),
        Datatype::I128 => each!(i128, u128, AtomicU128),
        Datatype::U128 => each!(u128, u128, AtomicU128),
        Datatype::F32 => each!(f32, u32, AtomicU32),
        Datatype::F64 => each!(f64, u64, AtomicU64),
        Datatype::ComplexF32 => each!([f32; 2], u64, AtomicU64),
        Datatype::ComplexF64 => each!([f64; 2], u128, AtomicU128),
    }
}
