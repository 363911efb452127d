//! CUDA IPC where shared memory was not asked for, and between two pid namespaces.

use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use rucx_tests::{is_real_gpu, on_gpu};
use rucx_ucp::{Access, Context, MemoryType, RemoteKey, Tag, raw};
use rustix::process::{Pid, Signal, kill_process};

use crate::application::{OwnContext, Pointer, Sharing};
use crate::chunks::{MANY, own_region};
use crate::route::{Route, device_room, on_device, receive_into, sent_by, succeed};
use crate::support::child::{Child, Line};
use crate::support::{LARGE, PATIENCE, assert_same, finish, pattern};

/// How many of its one message were copied directly.
fn copied_with(transports: &str) -> u64 {
    let worker =
        || Context::with_config(Route::Ipc.config(&[("TLS", transports)])).unwrap().worker().unwrap();
    let child = Child::spawn(|line| {
        let endpoint = line.connect(&worker());
        assert_same(&receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), LARGE), &pattern(1, LARGE));
        line.hear();
    });
    let endpoint = child.line.connect(&worker());
    succeed(endpoint.send(Tag(1), on_device(&pattern(1, LARGE))));
    child.line.tell(b"");
    child.succeeds();
    sent_by(&endpoint, "rendezvous-ipc")
}

#[test]
fn naming_cuda_ipc_is_enough() {
    on_gpu(|| assert_eq!(copied_with("tcp,cuda_copy,cuda_ipc"), 1));
}

#[test]
fn naming_cuda_brings_the_copies_between_processes_too() {
    on_gpu(|| {
        let context = raw::Context::new(Route::Ipc.config(&[("TLS", "tcp,cuda")]), None).unwrap();
        assert!(context.domains().iter().any(|domain| domain.name() == "cma"));
    });
}

#[test]
fn shared_memory_that_is_excluded_by_name_stays_out() {
    on_gpu(|| assert_eq!(copied_with("^sm,ib"), 0));
}

/// Runs `part` in a pid namespace of its own. A machine with a real GPU may not let us.
fn contained(part: impl FnOnce(&Line)) -> Option<Child> {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--pid", "--kill-child", "--mount-proc"]);
        command
    };
    if is_real_gpu() && !unshare().arg("true").status().is_ok_and(|status| status.success()) {
        println!("skipped: this user cannot make a pid namespace");
        return None;
    }
    let mut command = unshare();
    command.arg(env::current_exe().unwrap());
    Some(Child::spawn_by(command, part))
}

#[test]
fn chunks_are_copied_between_containers_and_other_memory_is_staged() {
    on_gpu(|| {
        let receive = |line: &Line| {
            let endpoint = line.connect(&Route::Ipc.worker());
            for _ in 0..2 {
                assert_same(
                    &receive_into(MemoryType::Cuda, endpoint.worker(), Tag(1), LARGE),
                    &pattern(1, LARGE),
                );
            }
            line.hear();
        };
        let Some(child) = contained(receive) else { return };
        let (_own, endpoint) = (OwnContext::new(), child.line.connect(&Route::Ipc.worker()));
        for memory in [Pointer::chunked(LARGE, Sharing::Descriptor), Pointer::device(LARGE)] {
            memory.upload(&pattern(1, LARGE));
            succeed(endpoint.send(Tag(1), memory.buffer(LARGE)));
            assert_eq!(sent_by(&endpoint, "rendezvous-ipc"), 1);
        }
        child.line.tell(b"");
        child.succeeds();
    });
}

#[test]
fn gets_and_puts_reach_chunks_in_another_container() {
    on_gpu(|| {
        let Some(child) = contained(own_region) else { return };
        let endpoint = child.line.connect(&Route::Ipc.worker());
        let key = RemoteKey::unpack(&child.line.hear()).unwrap();
        let room = succeed(endpoint.get(&key, MANY - LARGE, device_room(LARGE)));
        assert_same(&room.to_vec().unwrap(), &pattern(1, LARGE));
        succeed(endpoint.put(&key, MANY - LARGE, on_device(&pattern(2, LARGE))));
        assert_eq!(sent_by(&endpoint, "ipc"), 2);
        child.line.tell(b"");
        child.succeeds();
    });
}

/// The writer's pid means another process to the owner.
#[test]
fn a_region_waits_for_a_writer_in_another_container_until_that_dies() {
    on_gpu(|| {
        let write = |line: &Line| {
            let (endpoint, mut data) = (line.connect(&Route::Ipc.worker()), device_room(MANY));
            loop {
                let key = RemoteKey::unpack(&line.hear()).unwrap();
                data = succeed(endpoint.put(&key, 0, data));
                line.tell(b"putting");
                data = loop {
                    match finish(endpoint.put(&key, 0, data)) {
                        Ok(again) => data = again,
                        Err(failed) => break failed.buffer,
                    }
                };
            }
        };
        let Some(child) = contained(write) else { return };
        let (_own, context) = (OwnContext::new(), Route::Ipc.context());
        let (_endpoint, memory) =
            (child.line.connect(&context.worker().unwrap()), Pointer::chunked(MANY, Sharing::Descriptor));
        let inside = fs::read_to_string(format!("/proc/{0}/task/{0}/children", child.id())).unwrap();
        let pid = Pid::from_raw(inside.trim().parse().unwrap()).unwrap();
        // It is inside for nearly all of its time, so one of these attempts stops it there.
        let waiting = (0..50).find_map(|_| {
            let region = context.register_gpu(memory.buffer(MANY), Access::all()).unwrap();
            child.line.tell(&region.packed_key());
            child.line.hear();
            kill_process(pid, Signal::STOP).unwrap();
            let (given, back) = mpsc::channel();
            thread::spawn(move || given.send(region.into_buffer()));
            let is_waiting = back.recv_timeout(Duration::from_millis(300)).is_err();
            kill_process(pid, if is_waiting { Signal::KILL } else { Signal::CONT }).unwrap();
            is_waiting.then_some(back)
        });
        let back = waiting.expect("the region was given back under a peer's copy");
        back.recv_timeout(PATIENCE).expect("it waits for a peer that is dead");
    });
}
