//! Keeping what seldom happens from slowing what surrounds it.
#![allow(unsafe_code)]

/// Tells the compiler that the branch which calls this is seldom taken.
#[cold]
#[inline(always)]
pub fn seldom() {}

/// What [`call_rarely`] can call. By its ABI it never unwinds.
pub(crate) trait RareCall {
    extern "C" fn call(&self) -> usize;
}

#[cfg(any(not(target_arch = "x86_64"), miri))]
#[inline(always)]
pub(crate) fn call_rarely<C: RareCall>(callee: &C) -> usize {
    callee.call()
}

/// An ordinary call, however rare, makes its caller keep its arguments in registers that it must first save. This
/// one changes no general register but `r11`.
#[cfg(all(target_arch = "x86_64", not(miri)))]
#[cold]
#[inline(always)]
pub(crate) fn call_rarely<C: RareCall>(callee: &C) -> usize {
    macro_rules! trampoline {
        ($($saved:literal)*; $($restored:literal)*) => {
            std::arch::naked_asm!(
                ".cfi_startproc",
                $(concat!("push ", $saved), ".cfi_adjust_cfa_offset 8",)*
                ".cfi_rel_offset rbx, 0",
                "mov rbx, rsp",
                ".cfi_def_cfa_register rbx",
                "and rsp, -16",
                "mov rdi, r11",
                "call {}",
                "mov rsp, rbx",
                ".cfi_def_cfa_register rsp",
                "mov r11, rax",
                $(concat!("pop ", $restored), ".cfi_adjust_cfa_offset -8",)*
                "ret",
                ".cfi_endproc",
                sym C::call,
            )
        };
    }
    /// It aligns the stack itself, keeping the old top in `rbx`: the compiler may put the call before its caller's
    /// prologue.
    #[unsafe(naked)]
    unsafe extern "C" fn trampoline<C: RareCall>() {
        trampoline!(
            "rax" "rcx" "rdx" "rsi" "rdi" "r8" "r9" "r10" "rbx";
            "rbx" "r10" "r9" "r8" "rdi" "rsi" "rdx" "rcx" "rax"
        )
    }
    let result: usize;
    macro_rules! call_clobbering {
        ($($register:tt)*) => {
            std::arch::asm!("call {}", sym trampoline::<C>, inout("r11") std::ptr::from_ref(callee) => result, $(out($register) _,)*)
        };
    }
    // SAFETY: the trampoline makes the call by the C ABI. Of the registers which that may change, it restores the
    // general ones, and the others are listed here.
    unsafe {
        call_clobbering!(
            "xmm0" "xmm1" "xmm2" "xmm3" "xmm4" "xmm5" "xmm6" "xmm7" "xmm8" "xmm9" "xmm10" "xmm11" "xmm12" "xmm13"
            "xmm14" "xmm15" "xmm16" "xmm17" "xmm18" "xmm19" "xmm20" "xmm21" "xmm22" "xmm23" "xmm24" "xmm25"
            "xmm26" "xmm27" "xmm28" "xmm29" "xmm30" "xmm31" "k0" "k1" "k2" "k3" "k4" "k5" "k6" "k7"
            "mm0" "mm1" "mm2" "mm3" "mm4" "mm5" "mm6" "mm7"
            "st(0)" "st(1)" "st(2)" "st(3)" "st(4)" "st(5)" "st(6)" "st(7)"
            "tmm0" "tmm1" "tmm2" "tmm3" "tmm4" "tmm5" "tmm6" "tmm7"
        );
    }
    result
}
