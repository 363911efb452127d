//! A forked child can start rucx's threads and use its locks, whatever its parent's were doing.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::sync::mpsc;
use std::time::Duration;

use rucx_ucs::service::spawn;
use rucx_ucs::sync::Mutex;
use rustix::process::{Pid, WaitOptions, getpid, waitpid};
use rustix::thread::gettid;

/// Only a hang reaches it.
const PATIENCE: Duration = Duration::from_secs(20);

/// The test's own thread, or 0 while nothing forks.
static TESTER: AtomicI32 = AtomicI32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);
static HANGS: AtomicU32 = AtomicU32::new(0);
/// The allocator would fork for the threads of another test too.
static ALONE: std::sync::Mutex<()> = std::sync::Mutex::new(());

/// Forks whenever another thread than the test's and the harness's calls it, with whatever locks that holds.
struct Forking;

#[global_allocator]
static ALLOCATOR: Forking = Forking;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Forking {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        fork_if_due();
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        fork_if_due();
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

fn fork_if_due() {
    if [0, gettid().as_raw_pid()].contains(&TESTER.load(SeqCst)) || gettid() == getpid() {
        return;
    }
    // SAFETY: libc makes its allocator safe for the child, which never returns.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        TESTER.store(0, SeqCst);
        let (tell, told) = mpsc::channel();
        let has_run =
            spawn("child", move || _ = tell.send(())).is_ok() && told.recv_timeout(PATIENCE).is_ok();
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit((!has_run).into()) }
    };
    let ending = waitpid(Some(child), WaitOptions::empty()).ok().flatten();
    FORKS.fetch_add(1, SeqCst);
    HANGS.fetch_add(ending.is_none_or(|(_, ending)| ending.exit_status() != Some(0)).into(), SeqCst);
}

#[test]
fn a_child_that_is_forked_while_a_thread_starts_or_ends_can_start_its_own() {
    let _alone = ALONE.lock();
    TESTER.store(gettid().as_raw_pid(), SeqCst);
    spawn("parent", || {}).unwrap().join();
    TESTER.store(0, SeqCst);
    assert!(FORKS.load(SeqCst) > 0);
    assert_eq!(HANGS.load(SeqCst), 0);
}

/// Starts a thread that takes `mutex` and then says so, and waits until it sleeps.
fn start_waiter(mutex: &'static Mutex<()>, stack: usize) -> mpsc::Receiver<Pid> {
    let (tell, told) = mpsc::channel();
    let run = move || {
        tell.send(gettid()).unwrap();
        drop(mutex.lock());
        _ = tell.send(gettid());
    };
    std::thread::Builder::new().stack_size(stack).spawn(run).unwrap();
    let state = format!("/proc/self/task/{}/stat", told.recv().unwrap().as_raw_pid());
    while !std::fs::read_to_string(&state).unwrap().contains(") S ") {
        std::thread::yield_now();
    }
    told
}

/// The child's waiter has a larger stack, so that it is not given the memory of the parent's.
#[test]
fn a_childs_waiter_is_woken_though_a_thread_of_its_parent_waited_at_that_address() {
    static MUTEX: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let held = MUTEX.lock();
    let _parents = start_waiter(&MUTEX, 1 << 18);
    // SAFETY: libc makes its allocator safe for the child, which never returns.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let childs = start_waiter(&MUTEX, 1 << 22);
        drop(held);
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(childs.recv_timeout(PATIENCE).is_err().into()) }
    };
    let (_, ending) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    drop(held);
    assert_eq!(ending.exit_status(), Some(0));
}
