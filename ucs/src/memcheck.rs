//! Telling Valgrind's Memcheck of writes that it cannot see: another process's, and a device's.
#![allow(unsafe_code)]

/// The tool's two letters, and the number of its request.
const MAKE_DEFINED_IF_ADDRESSABLE: usize = (b'M' as usize) << 24 | (b'C' as usize) << 16 | 11;

/// Has Memcheck take the `len` bytes at `start` as initialised, except those that have been freed.
/// Outside Valgrind it is a few instructions that do nothing.
#[inline]
pub fn mark_defined(start: *mut u8, len: usize) {
    ask(&[MAKE_DEFINED_IF_ADDRESSABLE, start.addr(), len, 0, 0, 0]);
}

/// Valgrind knows a client's request by four rotations that add up to whole turns.
#[inline]
fn ask(request: &[usize; 6]) {
    // SAFETY: a processor changes only the flags. Valgrind reads the request, and answers in `rdx`.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request, out("rdx") _, options(nostack),
        );
    }
    // SAFETY: a processor changes nothing. Valgrind reads the request, and answers in `x3`.
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    unsafe {
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61", "orr x10, x10, x10",
            in("x4") request, out("x3") _, options(nostack),
        );
    }
    let _ = request;
}
