//! The cache under a container's filter, and on a kernel that cannot watch memory.

use std::fs::File;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};
use rucx_ucs::config::Config;
use rucx_ucs::cost::{Cost, Seconds};
use rucx_uct::registration::{Policy, SETTINGS};

use crate::fixture::*;

const NEW_BY_DEVICE: u32 = 0xaa00;
const REGISTER: u32 = 0xc020_aa00;

/// Runs `part` of the calling test in a process of its own. The parent gets what that printed.
fn apart(part: impl FnOnce()) -> Option<String> {
    const CHILD: &str = "RUCX_TEST_CONFINED";
    if std::env::var_os(CHILD).is_some() {
        part();
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(CHILD, "y");
    let output = command.output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(said.contains("1 passed"), "{said}");
    Some(said)
}

/// Fails a call of this thread, or only the `ioctl` that makes this `request`.
fn refuse(call: c_long, request: Option<u32>, errno: i32) {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let (load, equals) = (BPF_LD | BPF_W | BPF_ABS, BPF_JMP | BPF_JEQ | BPF_K);
    let (offset, value) = request.map_or((0, call as u32), |request| (24, request));
    let mut steps = [
        step(load, 0, 0),
        step(equals, 3, call as u32),
        step(load, 0, offset),
        step(equals, 1, value),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program.
    assert_eq!(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) }, 0);
}

#[test]
fn the_device_stands_in_for_a_refused_call() {
    if File::options().read(true).write(true).open("/dev/userfaultfd").is_err() {
        return eprintln!("skipped: this user has no /dev/userfaultfd");
    }
    apart(|| {
        refuse(libc::SYS_userfaultfd, None, libc::EPERM);
        let (cache, memory) = (Fixture::new(), Memory::new(PAGE));
        (0..3).for_each(|_| drop(cache.open(memory.0)));
        assert_eq!((cache.pins(), &*cache.policy().deregistration()), (1, "lazy"));
        back(memory.0);
        drop(cache.open(memory.0));
        assert_eq!(cache.pins(), 2);
    });
}

#[test]
fn a_kernel_that_refuses_every_watch_has_no_cache() {
    apart(|| {
        refuse(libc::SYS_ioctl, Some(REGISTER), libc::EINVAL);
        let mode = Policy::default().deregistration();
        assert!(mode.starts_with("eager: cannot watch"), "{mode}");
    });
}

#[test]
fn a_container_is_told_once_what_it_costs_unless_it_has_turned_the_cache_off() {
    let said = apart(|| {
        refuse(libc::SYS_userfaultfd, None, libc::EPERM);
        refuse(libc::SYS_ioctl, Some(NEW_BY_DEVICE), libc::EPERM);
        let mut config = Config::defaults(&SETTINGS);
        for (wanted, micros) in [("n", 11.0), ("try", 22.0), ("try", 33.0)] {
            config.set("UCX_RCACHE_ENABLE", wanted).unwrap();
            let cost = Cost::fixed(Seconds::nanos(micros * 1e3));
            assert!(!Policy::from_config(&config).unwrap().caches_or_warns(cost));
        }
    });
    let Some(said) = said else { return };
    let warnings: Vec<_> = said.lines().filter(|line| line.contains("WARN")).collect();
    assert!(
        matches!(warnings[..], [it] if it.contains("22 us") && it.contains("/dev/userfaultfd")),
        "{said}"
    );
}
