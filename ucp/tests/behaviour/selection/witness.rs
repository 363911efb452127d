//! Tells how data has travelled by its traces. The sender's counters only repeat what its table said.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, mem, thread};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rucx_ucp::{Context, Region, RemoteKey, Tag, Worker};
use rucx_ucs::tree::snapshot::Snapshot;
use rucx_ucs::tree::{self, Dir, Node};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::support::{Pair, Transport, pattern};

/// The protocol of a tagged message, or `None` if only its announcement came before there was a receive.
pub fn of_message(transport: Transport, size: usize) -> Option<&'static str> {
    on_a_new_pair(transport, |pair| {
        if transport == Transport::Tcp {
            // A send that had to wait for credit might be left to the service thread, which is not watched.
            let receive = pair.b.recv(Tag(1), vec![0u8; size]);
            pair.finish(pair.to_b.send(Tag(1), pattern(1, size))).unwrap();
            pair.finish(receive).unwrap();
            pair.settle();
        }
        let traces = Traces::watch(transport, pair);
        let send = pair.to_b.send(Tag(1), pattern(1, size));
        pair.until(|| pair.b.probe(Tag(1)).now());
        let is_announced = shown(&pair.b, "unexpected").contains("stage=announced");
        pair.finish(pair.b.recv(Tag(1), vec![0u8; size])).unwrap();
        pair.finish(send).unwrap();
        (!is_announced).then(|| traces.protocol())
    })
}

/// The protocol of a put to the whole of a region.
pub fn of_put(transport: Transport, make_region: impl Fn(&Context) -> Region + Sync) -> &'static str {
    let attempt = |pair: &Pair| {
        let region = make_region(&pair.b.context());
        let (key, data) = (RemoteKey::unpack(&region.packed_key()).unwrap(), pattern(1, region.len()));
        let traces = Traces::watch(transport, pair);
        let has_written_across = watch(libc::SYS_process_vm_writev, transport == Transport::Cma);
        let takeovers = || [&pair.a, &pair.b].map(|worker| shown(worker, "counters/takeovers"));
        let before = takeovers();
        let _put = pair.to_b.put(&key, 0, data.clone());
        if region.to_vec().unwrap() == data {
            // The target has done nothing, unless its service thread was quick.
            return (takeovers() == before).then_some("mapped");
        }
        pair.until(|| (region.to_vec().unwrap() == data).then_some(()));
        match has_written_across.load(SeqCst) {
            true => Some("cma"),
            // The service thread's calls are not watched.
            false => (transport != Transport::Cma || takeovers() == before).then(|| traces.protocol()),
        }
    };
    (0..100).find_map(|_| on_a_new_pair(transport, attempt)).expect("the service thread always interfered")
}

/// A new pair has staged nothing yet, and a new thread takes its filter with it.
fn on_a_new_pair<T: Send>(transport: Transport, look: impl Fn(&Pair) -> T + Sync) -> T {
    let run = || {
        let pair = Pair::new(transport);
        pair.settle();
        look(&pair)
    };
    thread::scope(|threads| threads.spawn(run).join().unwrap())
}

struct Traces<'a> {
    transport: Transport,
    pair: &'a Pair,
    held_before: u64,
    /// TCP writes its own buffer with `send`, and needs `sendmsg` only to write the caller's behind it.
    has_called_sendmsg: Arc<AtomicBool>,
}

impl Traces<'_> {
    fn watch(transport: Transport, pair: &Pair) -> Traces<'_> {
        let has_called_sendmsg = watch(libc::SYS_sendmsg, transport == Transport::Tcp);
        Traces { transport, pair, held_before: held_by_shm(pair), has_called_sendmsg }
    }

    fn protocol(&self) -> &'static str {
        match self.transport {
            Transport::Tcp if self.has_called_sendmsg.load(SeqCst) => "zero-copy",
            Transport::Cma | Transport::Shm if held_by_shm(self.pair) == self.held_before => "inline",
            _ => "copy",
        }
    }
}

/// A page of the sender's staging pool comes into being when it is first written.
fn held_by_shm(pair: &Pair) -> u64 {
    let path = format!("ucp/context/{}/", pair.a.context().name());
    let snapshot: Snapshot = serde_json::from_str(&text(&tree::read(tree::SNAPSHOT_FILE))).unwrap();
    let sender = snapshot.workers.iter().find(|worker| worker.path.starts_with(&path)).unwrap();
    sender.memory.iter().filter(|(holder, _)| holder.starts_with("iface/")).map(|(_, bytes)| bytes).sum()
}

/// The text of one of a worker's files in the tree.
fn shown(worker: &Worker, file: &str) -> String {
    text(&tree::read(&format!("ucp/context/{}/worker/{}/{file}", worker.context().name(), worker.name())))
}

fn text(dir: &Dir) -> String {
    let of = |(_, node): (&str, &Node)| match node {
        Node::File(text) => text.clone(),
        Node::Dir(inner) => text(inner),
        _ => String::new(),
    };
    dir.entries().map(of).collect()
}

/// A flag that this thread sets by making a system call, if that `is_wanted`. Once the flag is dropped, the call fails.
fn watch(call: libc::c_long, is_wanted: bool) -> Arc<AtomicBool> {
    if !is_wanted {
        return Arc::default();
    }
    let mut steps = [
        (BPF_LD | BPF_W | BPF_ABS, 0, 0),
        (BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32),
        (BPF_RET | BPF_K, 0, libc::SECCOMP_RET_USER_NOTIF),
        (BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ]
    .map(|(code, jf, k)| sock_filter { code: code as u16, jt: 0, jf, k });
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the kernel copies the program, and the descriptor that it gives is ours.
    let listener = unsafe {
        let fd = libc::syscall(libc::SYS_seccomp, mode, flags, &program);
        assert!(fd >= 0, "cannot watch system calls: {}", io::Error::last_os_error());
        OwnedFd::from_raw_fd(fd as i32)
    };
    let flag = Arc::new(AtomicBool::new(false));
    let watched = Arc::downgrade(&flag);
    thread::spawn(move || {
        while let Some(flag) = watched.upgrade() {
            let limit = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
            if poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&limit)) == Ok(1) {
                flag.store(true, SeqCst);
                let_through(&listener);
            }
        }
    });
    flag
}

fn let_through(listener: &OwnedFd) {
    // SAFETY: both are plain data, of the types that these requests take.
    unsafe {
        let (mut call, mut answer): (libc::seccomp_notif, libc::seccomp_notif_resp) = mem::zeroed();
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call);
        (answer.id, answer.flags) = (call.id, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer);
    }
}
