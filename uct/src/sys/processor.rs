//! This machine's processors: how many, and who made them, where that changes what is quickest.
#![allow(unsafe_code)]

use nix::unistd::{SysconfVar, sysconf};
use rucx_ucs::fork::PerProcess;

/// Kept, since the C library reads a file to answer, and each connection asks.
pub(crate) fn count() -> usize {
    static COUNT: PerProcess<usize> = PerProcess::new(|| {
        sysconf(SysconfVar::_NPROCESSORS_CONF).ok().flatten().unwrap_or(1).max(1) as usize
    });
    *COUNT.get()
}

pub(crate) fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        #[allow(unused_unsafe)]
        // SAFETY: every x86-64 processor has the instruction.
        let vendor = unsafe { std::arch::x86_64::__cpuid(0) };
        [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}
