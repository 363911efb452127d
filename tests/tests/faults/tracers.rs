//! Who may trace a process, under Yama.

use std::fs;
use std::os::unix::net::UnixStream;

use rucx_ucp::{Endpoint, Tag};
use rustix::process::{PTracer, Pid, getpid, set_ptracer};

use crate::confine::{drop_privileges, unshare};
use crate::process::{Peer, alone};
use crate::support::child::Line;
use crate::support::{LARGE, Transport, assert_same, finish, pattern};
use crate::talk::{lanes, shown, worker_with};

const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";

/// Runs `test` in a process of its own, while the guest lets only ancestors trace.
fn under_yama(test: fn()) {
    assert!(std::env::var_os("RDMA_VM_RAILS").is_some(), "this test changes the kernel of the RDMA guest");
    let before = fs::read(SCOPE).unwrap();
    fs::write(SCOPE, "1").unwrap();
    let has_succeeded = Peer::start(|_| test()).has_succeeded();
    fs::write(SCOPE, before).unwrap();
    assert!(has_succeeded);
}

/// Whether a new child of this process may trace `pid`.
fn child_may_trace(pid: Pid) -> bool {
    let child = Peer::start(|line| {
        drop_privileges();
        line.tell(&[fs::File::open(format!("/proc/{}/mem", pid.as_raw_nonzero())).is_ok().into()]);
    });
    child.line.hear() == [1]
}

fn wire() -> [Line; 2] {
    <[_; 2]>::from(UnixStream::pair().unwrap()).map(Line)
}

/// A process with a worker. Each time that it is told to, it connects over the next of `wires`, swaps a large
/// message, and tells its lanes and why it has no others.
fn rank(settings: &[(&str, &str)], tracer: Option<PTracer>, wires: &[&Line]) -> Peer {
    let peer = Peer::start(|line| {
        drop_privileges();
        tracer.into_iter().for_each(|tracer| set_ptracer(tracer).unwrap());
        let (worker, mut endpoints) = (worker_with(Transport::Cma, settings), Vec::new());
        line.tell(b"");
        for wire in wires {
            line.hear();
            let endpoint = wire.connect(&worker);
            line.tell(swap(&endpoint).as_bytes());
            endpoints.push(endpoint);
        }
        line.hear();
    });
    peer.line.hear();
    peer
}

fn swap(endpoint: &Endpoint) -> String {
    let send = endpoint.send(Tag(1), pattern(1, LARGE));
    assert_same(&finish(endpoint.worker().recv(Tag(1), vec![0u8; LARGE])).unwrap().1, &pattern(1, LARGE));
    finish(send).unwrap();
    format!("{}; {}", lanes(endpoint), shown("rejected"))
}

/// What each of two ranks tells once they have connected.
fn connect(ranks: [&Peer; 2]) -> [String; 2] {
    ranks.iter().for_each(|rank| rank.line.tell(b""));
    ranks.map(|rank| String::from_utf8(rank.line.hear()).unwrap())
}

#[track_caller]
fn assert_cma(told: [String; 2]) {
    assert!(told.iter().all(|told| told.starts_with("shm cma;")), "{told:?}");
}

fn tell_pid(line: &Line, pid: Pid) {
    line.tell(&pid.as_raw_nonzero().get().to_ne_bytes());
}

fn hear_pid(line: &Line) -> Pid {
    Pid::from_raw(i32::from_ne_bytes(line.hear().try_into().unwrap())).unwrap()
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn only_the_shared_launcher_is_admitted_and_only_once_there_is_a_peer() {
    under_yama(|| {
        let ([near, sibling], [far, cousin], [late, later_sibling]) = (wire(), wire(), wire());
        let cousin = rank(&[], None, &[&cousin]);
        let launcher = Peer::start(|line| {
            drop_privileges();
            let first = rank(&[], None, &[&near, &far, &late]);
            let others = [&sibling, &later_sibling].map(|wire| rank(&[], None, &[wire]));
            assert!(!child_may_trace(first.pid), "it has no peer yet");
            assert_cma(connect([&first, &others[0]]));
            assert!(child_may_trace(first.pid));
            tell_pid(line, first.pid);
            line.hear();
            first.line.tell(b"");
            line.tell(&first.line.hear());
            assert_cma(connect([&first, &others[1]]));
            line.tell(b"");
            line.hear();
        });
        let first = hear_pid(&launcher.line);
        assert!(!child_may_trace(first), "a process outside the launcher is admitted");
        assert_cma(connect([&launcher, &cousin]));
        launcher.line.hear();
        assert!(child_may_trace(first), "a nearer peer has shut out a further one");
        launcher.line.tell(b"");
        launcher.succeeds();
    });
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_parent_and_its_child_reach_each_other() {
    under_yama(|| {
        let [ours, theirs] = wire();
        let parent = Peer::start(|line| {
            drop_privileges();
            let child = rank(&[], None, &[&theirs]);
            child.line.tell(b"");
            let endpoint = ours.connect(&worker_with(Transport::Cma, &[]));
            assert_cma([swap(&endpoint), String::from_utf8(child.line.hear()).unwrap()]);
            assert!(child_may_trace(getpid()) && !child_may_trace(child.pid));
            line.tell(b"");
            line.hear();
        });
        parent.line.hear();
        assert!(!child_may_trace(parent.pid));
        parent.line.tell(b"");
        parent.succeeds();
    });
}

/// Has two children of this process swap messages, and checks that they used two copies and admitted nobody.
fn assert_two_copies(settings: &[(&str, &str)], reason: &str) {
    let wires = wire();
    let ranks = wires.each_ref().map(|wire| rank(settings, None, &[wire]));
    for told in connect(ranks.each_ref()) {
        assert!(told.starts_with("shm;") && told.contains(reason), "{told}");
    }
    assert!(!ranks.iter().any(|rank| child_may_trace(rank.pid)));
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn init_and_service_managers_are_never_admitted() {
    under_yama(|| {
        alone(|| {
            rustix::thread::set_name(c"systemd").unwrap();
            assert_two_copies(&[], "starts unrelated programs");
        });
        alone(|| assert_two_copies(&[("CMA_ALLOW_PTRACE", "n")], "not permitted"));
        unshare(libc::CLONE_NEWPID);
        alone(|| {
            crate::confine::mount_tiny(c"/proc");
            rucx_tests::run(std::process::Command::new("mount").args(["-t", "proc", "proc", "/proc"]));
            assert_two_copies(&[], "is init");
        });
    });
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn the_programs_own_tracer_stays_where_it_serves() {
    under_yama(|| {
        let launcher = Peer::start(|line| {
            let wires = wire();
            let ranks = wires.each_ref().map(|wire| rank(&[], Some(PTracer::Any), &[wire]));
            assert_cma(connect(ranks.each_ref()));
            ranks.iter().for_each(|rank| tell_pid(line, rank.pid));
            line.hear();
        });
        assert!((0..2).all(|_| child_may_trace(hear_pid(&launcher.line))));
        launcher.line.tell(b"");
        launcher.succeeds();
    });
}
