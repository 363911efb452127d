//! The clock, CPU, socket and memory helpers, and the data, that UCX's `ucx_perftest` uses.
#![allow(non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_long, c_void};
use std::io;

use libc::{cpu_set_t, sockaddr, socklen_t};
use rucx_ucs::Error;

use crate::abi::ucs_status_t;
use crate::boundary::{Out, copy_text, invalid, socket_address, status, text};

/// A string in a table that C reads.
#[repr(transparent)]
pub struct Name(*const c_char);

// SAFETY: it points at a literal, or nowhere.
unsafe impl Sync for Name {}

macro_rules! names {
    ($($name:literal),*) => { [$(Name($name.as_ptr())),*] };
}

// UCX 1.13's ucx_perftest copies these three as it loads, and the loader warns if ours are the larger. So they have
// that version's sizes.

/// Programs read only the first field, the log level. 2 is "warn".
#[unsafe(no_mangle)]
#[unsafe(link_section = "ucs_options")]
pub static mut ucs_global_opts: [u64; 45] = {
    let mut fields = [0; 45];
    fields[0] = 2;
    fields
};

// A real libucs that is loaded after rucx fills in this object for its own, which is larger in later versions.
std::arch::global_asm!(".pushsection ucs_options, \"aw\"", ".subsection 1", ".zero 1024", ".popsection");

#[unsafe(no_mangle)]
pub static ucs_memory_type_names: [Name; 7] =
    names![c"host", c"cuda", c"cuda-managed", c"rocm", c"rocm-managed", c"rdma", c"ze-host"];

#[unsafe(no_mangle)]
pub static ucs_memory_type_descs: [Name; 6] = names![
    c"host memory",
    c"CUDA memory",
    c"CUDA managed memory",
    c"ROCm memory",
    c"ROCm managed memory",
    c"RDMA device memory"
];

#[unsafe(no_mangle)]
pub static ucs_thread_mode_names: [Name; 3] = names![c"single", c"serialized", c"multi"];

#[unsafe(no_mangle)]
pub static ucs_async_mode_names: [Name; 5] = [
    Name(c"signal".as_ptr()),
    Name(c"thread_spinlock".as_ptr()),
    Name(c"thread_mutex".as_ptr()),
    Name(c"poll".as_ptr()),
    Name(std::ptr::null()),
];

/// Programs have UCX's clock compiled in. 1 makes it the time-stamp counter, whose rate is measured below.
#[cfg(target_arch = "x86_64")]
#[unsafe(no_mangle)]
pub static mut ucs_arch_x86_enable_rdtsc: c_int = 1;

#[cfg(target_arch = "x86_64")]
#[unsafe(no_mangle)]
pub extern "C" fn ucs_x86_init_tsc_freq() {
    ucs_get_cpu_clocks_per_sec();
}

#[cfg(target_arch = "x86_64")]
#[unsafe(no_mangle)]
pub extern "C" fn ucs_get_cpu_clocks_per_sec() -> f64 {
    use std::sync::LazyLock;
    use std::time::{Duration, Instant};

    /// Both clocks at one moment: of several tries, the one least disturbed.
    fn reading() -> (u64, Instant) {
        // SAFETY: every x86-64 processor has the instruction.
        let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
        let bracketed = || (ticks(), Instant::now(), ticks());
        let width = |reading: &(u64, Instant, u64)| reading.2.wrapping_sub(reading.0);
        let best = (0..16).fold(bracketed(), |best, _| std::cmp::min_by_key(best, bracketed(), width));
        (best.0, best.1)
    }

    static RATE: LazyLock<f64> = LazyLock::new(|| {
        let start = reading();
        std::thread::sleep(Duration::from_millis(10));
        let end = reading();
        end.0.wrapping_sub(start.0) as f64 / (end.1 - start.1).as_secs_f64()
    });
    *RATE
}

/// Programs have UCX's clock compiled in, which here is the generic timer.
#[cfg(target_arch = "aarch64")]
#[unsafe(no_mangle)]
pub extern "C" fn ucs_get_cpu_clocks_per_sec() -> f64 {
    let rate: u64;
    // SAFETY: it only reads a register, which Linux lets every process read.
    unsafe { std::arch::asm!("mrs {}, cntfrq_el0", out(reg) rate, options(nomem, nostack, preserves_flags)) };
    rate as f64
}

#[unsafe(no_mangle)]
pub extern "C" fn ucs_get_page_size() -> usize {
    rustix::param::page_size()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sys_get_num_cpus() -> c_long {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sys_getaffinity(cpus: *mut cpu_set_t) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { libc::sched_getaffinity(0, size_of::<cpu_set_t>(), cpus) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sys_setaffinity(cpus: *const cpu_set_t) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { libc::sched_setaffinity(0, size_of::<cpu_set_t>(), cpus) }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucs_generate_uuid(seed: u64) -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(seed)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_malloc(size: usize, _name: *const c_char) -> *mut c_void {
    // SAFETY: the call takes no pointer.
    unsafe { libc::malloc(size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_free(memory: *mut c_void) {
    // SAFETY: the caller's contract.
    unsafe {
        libc::free(memory);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_close_fd(fd: *mut c_int) {
    // SAFETY: the caller's contract.
    unsafe {
        if *fd >= 0 {
            libc::close(fd.replace(-1));
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_socket_setopt(
    fd: c_int,
    level: c_int,
    option: c_int,
    value: *const c_void,
    length: socklen_t,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    status(|| match unsafe { libc::setsockopt(fd, level, option, value, length) } {
        0 => Ok(()),
        _ => Err(Error::os(format_args!("set socket option {option}"), io::Error::last_os_error())),
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sock_port_from_string(string: *const c_char, port: *mut u16) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (string, port) = unsafe { (text(string).unwrap_or_default(), Out::new(port, "port")?) };
        port.set(string.parse().map_err(|_| invalid(format!("{string:?} is not a port")))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sockaddr_str(
    address: *const sockaddr,
    to: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the caller's contract.
    let address = unsafe { socket_address(address) };
    let words = address.map_or_else(|error| format!("<{error}>"), |address| address.to_string());
    // SAFETY: the caller has so much room there.
    unsafe { copy_text(words.as_bytes(), to, room) };
    to
}
