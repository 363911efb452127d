//! Takes a thread's registers and the top of its stack. That is all for which a thread is ever stopped.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use framehop::UnwindRegsNative;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid as Tid;

/// The frames beyond this are the outer ones, which hold still while the thread runs on.
const COPIED: usize = 128 << 10;
/// A thread stops only once it has a core, and never while it waits for a disk. It is not held up meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);

/// Waits that the kernel resumes after a stop. Others, such as `epoll_wait`, would fail with `EINTR`.
const RESUMED: &[libc::c_long] = &[
    libc::SYS_futex,
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_wait4,
    libc::SYS_restart_syscall,
    libc::SYS_sched_yield,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_select,
];

/// Waits that a stop makes fail before they have done anything.
#[cfg(target_arch = "x86_64")]
const INTERRUPTED: &[libc::c_long] = &[
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
];

#[derive(Clone, Copy, Default)]
pub struct Registers {
    pub instruction: u64,
    pub stack: u64,
    frame: u64,
    #[cfg(target_arch = "aarch64")]
    link: u64,
}

#[cfg(target_arch = "x86_64")]
impl Registers {
    fn of(all: libc::user_regs_struct) -> Registers {
        Registers { instruction: all.rip, stack: all.rsp, frame: all.rbp }
    }

    pub fn for_unwinding(self) -> UnwindRegsNative {
        UnwindRegsNative::new(self.instruction, self.stack, self.frame)
    }
}

#[cfg(target_arch = "aarch64")]
impl Registers {
    fn of(all: libc::user_regs_struct) -> Registers {
        Registers { instruction: all.pc, stack: all.sp, frame: all.regs[29], link: all.regs[30] }
    }

    /// A return address may be signed in its top bits.
    pub fn for_unwinding(self) -> UnwindRegsNative {
        let mask = framehop::aarch64::PtrAuthMask::from_max_known_address(self.stack);
        UnwindRegsNative::new_with_ptr_auth_mask(mask, self.link, self.stack, self.frame)
    }
}

pub struct Capture {
    pub registers: Registers,
    /// From the stack pointer up.
    pub stack: Vec<u8>,
}

impl Capture {
    /// `task` is the thread's folder in `/proc`.
    pub fn of(task: &Path, tid: Tid, memory: &File) -> nix::Result<Capture> {
        let with_stack = |registers: Registers| {
            let mut stack = vec![0; COPIED];
            let length = memory.read_at(&mut stack, registers.stack).unwrap_or(0);
            stack.truncate(length);
            Capture { registers, stack }
        };
        match asleep(task) {
            Some((call, registers)) if call >= 0 && !RESUMED.contains(&call) => Ok(with_stack(registers)),
            Some((_, registers)) if waits_for_a_device(task) => Ok(with_stack(registers)),
            sleep => while_stopped(tid, with_stack)
                .or_else(|error| sleep.map(|(_, registers)| with_stack(registers)).ok_or(error)),
        }
    }
}

/// The system call in which a thread sleeps, or -1 if it is stopped outside any, and the two registers that the
/// kernel shows with it.
fn asleep(task: &Path) -> Option<(libc::c_long, Registers)> {
    let text = fs::read_to_string(task.join("syscall")).ok()?;
    let [call, .., stack, instruction] = text.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let number = |text: &str| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    let registers =
        Registers { instruction: number(instruction)?, stack: number(stack)?, ..Registers::default() };
    Some((call.parse().ok()?, registers))
}

/// Such a thread cannot stop.
fn waits_for_a_device(task: &Path) -> bool {
    let stat = fs::read(task.join("stat")).unwrap_or_default();
    matches!(stat.rsplit(|byte| *byte == b')').next(), Some([b' ', b'D', ..]))
}

/// A running thread may enter a wait just before it stops. This has the kernel start that wait again, unless a handler
/// of the program's own runs first.
#[cfg(target_arch = "x86_64")]
fn undo_interruption(tid: Tid, registers: libc::user_regs_struct) {
    const ERESTARTNOHAND: i64 = 514;
    if registers.rax as i64 == -i64::from(libc::EINTR) && INTERRUPTED.contains(&(registers.orig_rax as _)) {
        let _ = ptrace::setregs(tid, libc::user_regs_struct { rax: -ERESTARTNOHAND as u64, ..registers });
    }
}

/// The tracer is a thread of its own, because the kernel lets the tracee go when that ends: even one that has not
/// stopped yet, and with any signal that it was about to take.
fn while_stopped<T: Send>(tid: Tid, read: impl FnOnce(Registers) -> T + Send) -> nix::Result<T> {
    let trace = || {
        ptrace::seize(tid, Options::empty())?;
        ptrace::interrupt(tid)?;
        let start = Instant::now();
        let registers = loop {
            match ptrace::getregs(tid) {
                Err(nix::Error::ESRCH) if start.elapsed() < PATIENCE => {
                    thread::sleep(Duration::from_micros(50))
                }
                registers => break registers?,
            }
        };
        #[cfg(target_arch = "x86_64")]
        undo_interruption(tid, registers);
        let result = read(Registers::of(registers));
        if ptrace::getsiginfo(tid).is_ok_and(|stop| stop.si_code >> 8 == libc::PTRACE_EVENT_STOP) {
            let _ = ptrace::detach(tid, None);
        }
        Ok(result)
    };
    thread::scope(|scope| {
        let tracer = thread::Builder::new().spawn_scoped(scope, trace).map_err(|_| nix::Error::EAGAIN)?;
        tracer.join().expect("tracing does not panic")
    })
}
