//! Confined processes still use shared memory, say what they had to do without, and leave nothing behind.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use libc::{
    CLONE_NEWIPC, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER, SYS_process_vm_readv, SYS_process_vm_writev,
};
use rucx_ucp::{Access, Endpoint, Tag};
use rustix::process::{DumpableBehavior, Resource, set_dumpable_behavior};

use crate::confine::{drop_privileges, forbid, limit, mount_tiny, refuse, unshare};
use crate::process::{Peer, alone, await_death};
use crate::support::child::Line;
use crate::support::{Pair, Transport, assert_same, finish, pattern};
use crate::talk::{
    admit, default_worker, echo, hear_key, lanes, listen, meet, ping_each_protocol, shown, worker,
    worker_with,
};

const CMA: [i64; 2] = [SYS_process_vm_readv, SYS_process_vm_writev];

/// Runs every protocol between two processes with no settings, each inside `confine`. `without_cma` is part of
/// the reason that each must record for not using CMA, if it cannot.
fn check(confine: fn(&dyn Fn()), without_cma: Option<&str>) {
    alone(|| {
        let (one, other) = std::os::unix::net::UnixStream::pair().unwrap();
        let side = |line: &Line, is_first: bool| {
            let worker = default_worker();
            let (endpoint, region) =
                (line.connect(&worker), worker.context().allocate(1 << 20, Access::all()).unwrap());
            line.tell(&region.packed_key());
            let key = hear_key(line);
            let data = pattern(u64::from(is_first), 6 << 20);
            for size in [8, 70_001, data.len()] {
                let send = endpoint.send(Tag(1), data[..size].to_vec());
                assert_same(
                    &finish(worker.recv(Tag(1), vec![0u8; size])).unwrap().1,
                    &pattern(u64::from(!is_first), 6 << 20)[..size],
                );
                finish(send).unwrap();
            }
            endpoint.map(&key).unwrap().write(0, b"mapped").unwrap();
            match without_cma {
                None => assert_eq!(lanes(&endpoint), "shm cma"),
                Some(reason) => check_fallback(&endpoint, reason),
            }
            line.tell(b"");
            line.hear();
            assert!(region.to_vec().unwrap().starts_with(b"mapped"));
        };
        let lines = [(Line(one), true), (Line(other), false)];
        let peers = lines.map(|(line, is_first)| Peer::start(|_| confine(&|| side(&line, is_first))));
        peers.into_iter().for_each(Peer::succeeds);
    });
}

#[track_caller]
fn check_fallback(endpoint: &Endpoint, reason: &str) {
    let recorded = shown("rejected");
    assert_eq!(lanes(endpoint), "shm");
    assert!(recorded.lines().any(|line| line.starts_with("cma: ") && line.contains(reason)), "{recorded}");
}

/// A test of two processes that each take `$steps` first.
macro_rules! confined {
    ($($name:ident: $steps:block => $without_cma:expr;)*) => {$(
        #[test]
        fn $name() {
            check(|run| { $steps; alone(run) }, $without_cma);
        }
    )*};
}

confined! {
    separate_user_namespaces: { unshare(CLONE_NEWUSER) } => Some("not permitted");
    separate_ipc_and_mount_namespaces: { unshare(CLONE_NEWIPC | CLONE_NEWNS) } => None;
    separate_pid_namespaces: { unshare(CLONE_NEWPID) } => Some("another pid namespace");
    a_tiny_dev_shm: { mount_tiny(c"/dev/shm") } => None;
    no_proc: { mount_tiny(c"/proc") } => None;
    a_whole_container: {
        unshare(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWIPC);
        mount_tiny(c"/dev/shm");
        drop_privileges();
    } => Some("another pid namespace");
    cma_refused: { refuse(&CMA) } => Some("not permitted");
    ranks_not_dumpable: {
        drop_privileges();
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    } => Some("not permitted");
    system_calls_refused: { refuse(&[libc::SYS_membarrier, libc::SYS_userfaultfd, libc::SYS_pidfd_open]) } => None;
    a_limit_on_file_size: { limit(Resource::Fsize, 64 << 20) } => None;
}

#[test]
fn a_refused_membarrier_is_recorded() {
    for is_refused_late in [false, true] {
        alone(|| {
            let early = is_refused_late.then(|| worker(Transport::Shm));
            refuse(&[libc::SYS_membarrier]);
            let worker = early.unwrap_or_else(|| worker(Transport::Shm));
            let (_peer, endpoint) = meet(&worker, Transport::Shm, |_, endpoint| echo(&endpoint));
            (0..10).for_each(|_| ping_each_protocol(&endpoint));
            // The first reading takes the worker's lock from another side, which needs the barrier.
            let events = shown("events") + &shown("events");
            assert!(events.contains("membarrier is") && events.contains("using ordinary fences"), "{events}");
        });
    }
}

/// Makes the process die at a `membarrier` that concerns other processes.
#[allow(unsafe_code)]
fn forbid_machine_wide_barriers() {
    use libc::*;
    let load = |k| sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k };
    let unless = |test, k, jf| sock_filter { code: (BPF_JMP | test | BPF_K) as u16, jt: 0, jf, k };
    let end = |k| sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k };
    let mut steps = [
        load(0),
        unless(BPF_JEQ, SYS_membarrier as u32, 3),
        load(std::mem::offset_of!(seccomp_data, args) as u32),
        unless(BPF_JSET, (MEMBARRIER_CMD_GLOBAL | MEMBARRIER_CMD_GLOBAL_EXPEDITED) as u32, 1),
        end(SECCOMP_RET_KILL_PROCESS),
        end(SECCOMP_RET_ALLOW),
    ];
    rustix::thread::set_no_new_privs(true).unwrap();
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    assert_eq!(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) }, 0);
}

/// Going to sleep after a burst stops the polling of a ring, which must not interrupt other processes.
#[test]
fn sleeping_needs_no_machine_wide_barrier() {
    alone(|| {
        forbid_machine_wide_barriers();
        let pair = Pair::new(Transport::Shm);
        for _ in 0..3 {
            pair.settle();
            (0..100).for_each(|_| pair.to_b.inject(Tag(2), b"burst").unwrap());
            pair.settle();
            let mut unmatched = pair.b.recv(Tag(1), vec![0u8; 8]);
            assert!(!unmatched.ready_by(Instant::now() + Duration::from_millis(20)));
        }
    });
}

/// Each is pid 1 of its own namespace, with the same memory layout, so a trusted pid would name the reader itself.
#[test]
fn a_foreign_pid_is_never_used() {
    let confine = |run: &dyn Fn()| {
        unshare(CLONE_NEWPID);
        alone(|| {
            forbid(&[SYS_process_vm_writev]);
            run();
        });
    };
    check(confine, Some("another pid namespace"));
}

#[test]
fn cma_refused_in_mid_transfer() {
    const SIZE: usize = 32 << 20;
    for (scheme, at_sender) in [("get", false), ("put", true), ("both", false), ("both", true)] {
        alone(|| {
            let worker = worker_with(Transport::Cma, &[("RNDV_SCHEME", scheme)]);
            // A progress call copies one chunk.
            let lose_cma = |endpoint: &Endpoint| {
                endpoint.worker().progress();
                refuse(&CMA);
            };
            let (peer, endpoint) = meet(&worker, Transport::Cma, |_, endpoint| {
                let send = endpoint.send(Tag(1), pattern(1, SIZE));
                finish(endpoint.worker().recv(Tag(2), Vec::<u8>::new())).unwrap();
                if at_sender {
                    lose_cma(&endpoint);
                }
                finish(send).unwrap();
                echo(&endpoint);
            });
            let receive = worker.claim(Tag(1)).wait().recv_to_vec();
            assert_eq!(lanes(&endpoint), "shm cma");
            finish(endpoint.send(Tag(2), "")).unwrap();
            if !at_sender {
                lose_cma(&endpoint);
            }
            assert_same(&finish(receive).unwrap().1, &pattern(1, SIZE));
            ping_each_protocol(&endpoint);
            if !at_sender {
                check_fallback(&endpoint, "not permitted");
            }
            drop(peer);
        });
    }
}

#[test]
fn nothing_is_left_after_a_kill_at_any_moment_of_start_up() {
    let host = rucx_tests::Host::alone();
    alone(|| {
        crate::confine::move_to(&host);
        unshare(CLONE_NEWIPC);
        [c"/dev/shm", c"/tmp", c"/run"].into_iter().for_each(mount_tiny);
        std::env::set_current_dir("/tmp").unwrap();
        let traces = || {
            let files = ["/dev/shm", "/tmp", "/run"].map(|folder| fs::read_dir(folder).unwrap().count());
            let tables = ["sysvipc/shm", "sysvipc/sem", "sysvipc/msg", "net/unix"];
            (files, tables.map(|table| fs::read_to_string(format!("/proc/{table}")).unwrap().lines().count()))
        };
        let before = traces();
        for delay in (0..40).map(|step| Duration::from_micros(step * step * 5)) {
            let mut peer = Peer::start(|line| {
                line.tell(b"");
                let [a, b] = [default_worker(), default_worker()];
                let _region = a.context().allocate(1 << 20, Access::all()).unwrap();
                let _connected = a.connect(b.address()).unwrap().wait_connected();
                await_death();
            });
            peer.line.hear();
            std::thread::sleep(delay);
            peer.kill();
        }
        rucx_tests::wait_until("the kernel has freed the last sockets", || traces() == before);
    });
}

#[test]
fn every_descriptor_is_closed_on_exec_and_in_a_forked_child() {
    check_descriptors(Transport::Tcp);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn every_descriptor_is_closed_on_exec_and_in_a_forked_child_over_verbs() {
    crate::guest::over_verbs(check_descriptors);
}

fn check_descriptors(remote: Transport) {
    let open = || -> BTreeSet<_> {
        let names: Vec<_> =
            fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect();
        names.into_iter().filter_map(|name| Some((fs::read_link(&name).ok()?, name))).collect()
    };
    alone(|| {
        if remote == Transport::Verbs {
            // librdmacm keeps descriptors of its own, which a child needs in order to use it.
            ping_each_protocol(&admit(&worker(remote), remote, |endpoint| echo(&endpoint)).1);
        }
        let before = open();
        let [a, b] = [default_worker(), worker(remote)];
        let c = if remote == Transport::Verbs { worker(remote) } else { default_worker() };
        let listener = listen(&a, remote);
        let client = c.dial(listener.local_address()).unwrap();
        let endpoints =
            [a.accept(listener.next_request().wait()).unwrap(), client, a.connect(b.address()).unwrap()];
        endpoints.iter().for_each(|endpoint| endpoint.wait_connected().unwrap());
        a.event_fd().unwrap();
        let ours: Vec<_> = open().difference(&before).cloned().collect();
        assert!(ours.len() > 20);
        for (what, path) in &ours {
            let info = fs::read_to_string(path.to_str().unwrap().replace("/fd/", "/fdinfo/")).unwrap();
            let flags = info.lines().find_map(|line| line.strip_prefix("flags:")).unwrap();
            assert!(i32::from_str_radix(flags.trim(), 8).unwrap() & libc::O_CLOEXEC != 0, "{what:?}");
        }
        alone(|| assert_eq!(ours.iter().find(|descriptor| open().contains(descriptor)), None));
    });
}
