//! A small message over shared memory costs no allocation and no system call, at either end.
#![allow(unsafe_code)]
#![allow(dead_code, reason = "it uses only a part of the common harness")]

#[path = "common/process.rs"]
mod process;
#[path = "../../ucp/tests/support/mod.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rucx_ucp::Tag;
use rustix::process::{WaitOptions, waitpid};

use crate::process::{Peer, await_death};
use crate::support::{Pair, Transport};

const WARM_UP: usize = 20_000;
const MESSAGES: usize = 1000;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes each call on. Growing and zeroing go through `alloc` by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Gives a function that sends a message and receives it, once the connection has settled.
fn exchange(transport: Transport) -> impl FnMut() {
    let (pair, mut room) = (Pair::new(transport), Some(vec![0u8; 8]));
    pair.settle();
    let mut once = move || {
        let receive = pair.b.recv(Tag(1), room.take().unwrap());
        pair.to_b.send_blocking(Tag(1), b"greeting").unwrap();
        pair.a.progress();
        assert_eq!(room.insert(receive.wait().unwrap().1), b"greeting");
    };
    (0..WARM_UP).for_each(|_| once());
    once
}

/// A worker tidies up every few milliseconds, whatever it is sending. That falls on few of the messages.
#[track_caller]
fn assert_nearly_all_are_free(costs: &[usize]) {
    let paying = costs.iter().filter(|cost| **cost > 0).count();
    assert!(paying < MESSAGES / 10, "{paying} of {MESSAGES} messages paid");
}

#[test]
fn a_small_message_allocates_nothing() {
    let mut once = exchange(Transport::Cma);
    let before = ALLOCATIONS.get();
    (0..MESSAGES).for_each(|_| once());
    assert_eq!(ALLOCATIONS.get() - before, 0);
    drop(std::hint::black_box(Box::new(1)));
    assert_eq!(ALLOCATIONS.get() - before, 1, "allocations are not being counted");
}

/// The system calls of the thread that sends and receives, for each message.
fn system_calls(transport: Transport) -> Vec<usize> {
    // The tracer reads this. A system call to mark each message would slow it to the pace of the tidying.
    static FINISHED: AtomicUsize = AtomicUsize::new(0);
    let peer = Peer::start(|_| {
        let mut once = exchange(transport);
        // SAFETY: neither has a precondition.
        unsafe {
            libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0);
            libc::raise(libc::SIGSTOP);
        }
        for _ in 0..MESSAGES {
            once();
            FINISHED.fetch_add(1, SeqCst);
        }
        await_death()
    });
    let (pid, mut calls) = (peer.pid.as_raw_nonzero().get(), vec![0; MESSAGES]);
    let stopped = || assert!(waitpid(Some(peer.pid), WaitOptions::empty()).unwrap().unwrap().1.stopped());
    stopped();
    // SAFETY: the process is stopped at each request, and the kernel writes no more than the size given.
    unsafe {
        assert_eq!(libc::ptrace(libc::PTRACE_SETOPTIONS, pid, 0, libc::PTRACE_O_TRACESYSGOOD), 0);
        loop {
            libc::ptrace(libc::PTRACE_SYSCALL, pid, 0, 0);
            stopped();
            let finished = libc::ptrace(libc::PTRACE_PEEKDATA, pid, FINISHED.as_ptr(), 0) as usize;
            if finished == MESSAGES {
                return calls;
            }
            let mut call: libc::ptrace_syscall_info = mem::zeroed();
            libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, pid, size_of_val(&call), &raw mut call);
            calls[finished] += usize::from(call.op == libc::PTRACE_SYSCALL_INFO_ENTRY);
        }
    }
}

#[test]
fn a_small_message_makes_no_system_call() {
    assert_nearly_all_are_free(&system_calls(Transport::Cma));
    assert!(
        system_calls(Transport::Tcp).iter().all(|calls| *calls > 0),
        "system calls are not being counted"
    );
}
