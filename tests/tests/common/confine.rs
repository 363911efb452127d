//! What containers and batch systems do to a process, done to the calling one.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io::Error;
use std::os::fd::AsFd;
use std::{fs, ptr};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int, c_long, sock_filter};
use rucx_tests::Host;
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, Signal, getrlimit, set_dumpable_behavior,
    set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CapabilitySet, CapabilitySets, move_into_link_name_space, set_capabilities};

#[track_caller]
fn check(result: impl Into<c_long>) {
    assert!(result.into() == 0, "{}", Error::last_os_error());
}

/// A new pid namespace holds only the children that are started afterwards.
pub fn unshare(namespaces: c_int) {
    let ids =
        [("uid_map", rustix::process::geteuid().as_raw()), ("gid_map", rustix::process::getegid().as_raw())];
    // SAFETY: none of these namespaces affects memory or descriptors.
    check(unsafe { libc::unshare(namespaces) });
    if namespaces & libc::CLONE_NEWUSER != 0 {
        fs::write("/proc/self/setgroups", "deny").unwrap();
        ids.iter().for_each(|(map, id)| fs::write(format!("/proc/self/{map}"), format!("0 {id} 1")).unwrap());
    }
}

/// Covers `folder`, for this process alone, with an empty one of 64 KiB.
pub fn mount_tiny(folder: &CStr) {
    mount(c"tmpfs", folder, 0, c"size=64k");
}

/// In a new mount namespace. `source` is also the type, which a bind mount ignores.
fn mount(source: &CStr, target: &CStr, flags: libc::c_ulong, options: &CStr) {
    unshare(libc::CLONE_NEWNS);
    let (source, private) = (source.as_ptr(), libc::MS_REC | libc::MS_PRIVATE);
    // SAFETY: the strings are terminated.
    unsafe {
        check(libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), private, ptr::null()));
        check(libc::mount(source, target.as_ptr(), source, flags, options.as_ptr().cast()));
    }
}

/// Takes away both ways to a userfaultfd, as a container does, from this thread and those that it starts.
#[allow(dead_code, reason = "only the RDMA tests do")]
pub fn refuse_userfaultfd() {
    refuse(&[libc::SYS_userfaultfd]);
    if fs::File::open("/dev/userfaultfd").is_ok() {
        mount(c"/dev/null", c"/dev/userfaultfd", libc::MS_BIND, c"");
    }
}

pub fn move_to(host: &Host) {
    move_into_link_name_space(host.namespace().as_fd(), None).unwrap();
}

/// Root may trace any process, and has no limits; an ordinary user is what matters.
pub fn drop_privileges() {
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none }).unwrap();
}

/// The kernel counts descriptors in flight by user, so root becomes a user that no other process is.
#[allow(dead_code, reason = "not all tests do")]
pub fn become_ordinary_user() {
    // SAFETY: it has no preconditions. It fails, and nothing changes, for all but the machine's root.
    unsafe { libc::setuid(1_000_000 + std::process::id()) };
    drop_privileges();
    // A change of user clears both.
    set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

pub fn limit(resource: Resource, most: usize) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: Some(most as u64), maximum }).unwrap();
}

/// Lowers the hard limit too, since rucx would raise the soft one.
pub fn cap_descriptors(most: usize) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(most as u64), maximum: Some(most as u64) }).unwrap();
}

/// Takes every descriptor but `spare`, until the result is dropped.
pub fn use_up_descriptors(spare: usize) -> Vec<fs::File> {
    cap_descriptors(256);
    let mut taken: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
    taken.truncate(taken.len() - spare);
    taken
}

/// Makes these system calls fail with `EPERM` in every thread.
pub fn refuse(calls: &[c_long]) {
    filter(calls, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
}

/// Makes the process die at the first of these system calls.
pub fn forbid(calls: &[c_long]) {
    filter(calls, libc::SECCOMP_RET_KILL_PROCESS);
}

fn filter(calls: &[c_long], verdict: u32) {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for call in calls {
        steps.extend([step(BPF_JMP | BPF_JEQ | BPF_K, 1, *call as u32), step(BPF_RET | BPF_K, 0, verdict)]);
    }
    steps.push(step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, all_threads) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel copies the program.
    check(unsafe { libc::syscall(libc::SYS_seccomp, mode, all_threads, &program) });
}
