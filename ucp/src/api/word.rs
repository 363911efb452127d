//! The integers that atomic operations work on.

use crate::raw::AtomicWidth;

/// What an atomic operation works on: `u32` or `u64`.
pub trait Word: Width {}
impl Word for u32 {}
impl Word for u64 {}

pub trait Width: Copy + Into<u64> + Send {
    const WIDTH: AtomicWidth;
    fn from_leading_bytes(bytes: [u8; 8]) -> Self;
}

impl Width for u32 {
    const WIDTH: AtomicWidth = AtomicWidth::Bits32;

    fn from_leading_bytes([a, b, c, d, ..]: [u8; 8]) -> u32 {
        u32::from_ne_bytes([a, b, c, d])
    }
}

impl Width for u64 {
    const WIDTH: AtomicWidth = AtomicWidth::Bits64;

    fn from_leading_bytes(bytes: [u8; 8]) -> u64 {
        u64::from_ne_bytes(bytes)
    }
}
