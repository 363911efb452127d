//! The printf-like exports.
//!
//! Stable Rust cannot define a C-variadic function, and a Rust library does not export the C that it links.
//! So each export is a naked jump to a function in `variadic.c`, which formats and calls back.

use std::arch::naked_asm;
use std::ffi::{c_char, c_uint};

use super::text::StringBuffer;
use crate::boundary::{end_process, text};

macro_rules! jumps {
    ($($export:ident => $target:ident,)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $export() {
            unsafe extern "C" {
                fn $target();
            }
            #[cfg(target_arch = "x86_64")]
            naked_asm!("jmp {}", sym $target);
            #[cfg(target_arch = "aarch64")]
            naked_asm!("b {}", sym $target);
        }
    )*};
}

jumps! {
    ucs_snprintf_safe => rucx_snprintf_safe,
    ucs_snprintf_zero => rucx_snprintf_zero,
    ucs_string_buffer_appendf => rucx_string_buffer_appendf,
    ucs_log_dispatch => rucx_log_dispatch,
    ucs_log_push_handler => rucx_log_push_handler,
    ucs_log_pop_handler => rucx_log_pop_handler,
    ucs_fatal_error_format => rucx_fatal_error_format,
}

/// Where `variadic.c` hands on its text. It finds this by a hidden symbol, since an unmangled one would be exported.
#[repr(C)]
struct Sinks {
    append: unsafe extern "C" fn(*mut StringBuffer, *const c_char),
    log: unsafe extern "C" fn(*const c_char, c_uint, c_uint, *const c_char),
    fatal: unsafe extern "C" fn(*const c_char, c_uint, *const c_char),
}

static SINKS: Sinks = Sinks { append: StringBuffer::append, log, fatal };

std::arch::global_asm!(
    ".pushsection .data.rel.ro.rucx_sinks, \"aw\"",
    ".balign 8",
    ".globl rucx_sinks",
    ".hidden rucx_sinks",
    "rucx_sinks: .quad {}",
    ".popsection",
    sym SINKS,
);

unsafe extern "C" fn log(file: *const c_char, line: c_uint, level: c_uint, message: *const c_char) {
    // The program may log before it makes a context.
    rucx_ucs::log::init(&rucx_ucs::config::Config::defaults(&[]));
    // SAFETY: both are null or C strings.
    let (file, message) = unsafe { (text(file).unwrap_or_default(), text(message).unwrap_or_default()) };
    let file = file.rsplit('/').next().unwrap_or_default();
    match level {
        0 | 1 => rucx_ucs::error!("{file}:{line}: {message}"),
        2 => rucx_ucs::warn!("{file}:{line}: {message}"),
        3 | 4 => rucx_ucs::info!("{file}:{line}: {message}"),
        _ => rucx_ucs::debug!("{file}:{line}: {message}"),
    }
}

unsafe extern "C" fn fatal(file: *const c_char, line: c_uint, message: *const c_char) {
    // SAFETY: both are null or C strings.
    let (file, message) = unsafe { (text(file).unwrap_or_default(), text(message).unwrap_or_default()) };
    end_process(format_args!("{file}:{line}: {message}"));
}
