//! Living within a control group's memory.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use rucx_tests::run;
use rucx_ucp::Tag;

use crate::confine::unshare;
use crate::process::{Peer, alone, memory};
use crate::support::{Transport, assert_same, finish, pattern};
use crate::talk::worker_with;

const LIMIT: usize = 64 << 20;
const MESSAGE: usize = 32 << 10;
const FLOOD: usize = 3 * LIMIT / 2 / MESSAGE;

/// Moves this process to a new group that may use `LIMIT` bytes.
fn join_small_group() {
    assert!(std::env::var_os("RDMA_VM_RAILS").is_some(), "this test changes the kernel of the RDMA guest");
    unshare(libc::CLONE_NEWNS);
    run(Command::new("mount").args(["-t", "cgroup2", "none", "/sys/fs/cgroup"]));
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory").unwrap();
    fs::create_dir_all("/sys/fs/cgroup/small").unwrap();
    fs::write("/sys/fs/cgroup/small/memory.max", LIMIT.to_string()).unwrap();
    fs::write("/sys/fs/cgroup/small/cgroup.procs", "0").unwrap();
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_flood_past_the_groups_limit_is_held_back_by_default() {
    alone(|| {
        let worker = || worker_with(Transport::Shm, &[("RNDV_THRESH", "inf")]);
        let data = Arc::new(pattern(1, MESSAGE));
        let receiver = Peer::start(|line| {
            join_small_group();
            let endpoint = line.connect(&worker());
            let (worker, before) = (endpoint.worker(), memory("RssAnon"));
            finish(worker.recv(Tag(2), vec![0u8; 3])).unwrap();
            let taken = memory("RssAnon") - before;
            assert!(taken < LIMIT / 4, "the flood took {taken} bytes");
            for _ in 0..FLOOD {
                assert_same(&finish(worker.recv(Tag(1), vec![0u8; MESSAGE])).unwrap().1, &data);
            }
        });
        let endpoint = receiver.line.connect(&worker());
        let sends: Vec<_> = (0..FLOOD).map(|_| endpoint.send(Tag(1), data.clone())).collect();
        finish(endpoint.send(Tag(2), "end")).unwrap();
        sends.into_iter().for_each(|send| drop(finish(send).unwrap()));
        receiver.succeeds();
    });
}
