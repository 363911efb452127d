//! Turns the kernel's requests into questions.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;
use rucx_ucs::identity::Pid;
use rucx_ucs::tree::{Dir, Node};
use rucx_ucs::{Error, Status};

use crate::inodes::{Inodes, Item};
use crate::metrics;
use crate::process_list::ProcessList;
use crate::subject::{Asker, Subject};

const HOST: &str = "host";
const METRICS: &str = "metrics";

/// How long the kernel may believe that a process's directory exists.
const PROCESS_LIFE: Duration = Duration::from_millis(500);
/// The same for a directory inside one: long enough for `cat` to follow `find`. Its entries are asked for each time.
const DIRECTORY_LIFE: Duration = Duration::from_secs(5);
/// Files go when their directory does, and their text is never cached.
const FILE_LIFE: Duration = Duration::from_secs(60);

type Answer<T> = Result<T, Errno>;

pub(crate) struct Filesystem(Arc<State>);

struct State {
    host: Arc<Subject>,
    process_list: Mutex<ProcessList>,
    inodes: Mutex<Inodes>,
    /// What each open file or directory held when it was last read from its start.
    open: Mutex<HashMap<FileHandle, Contents>>,
    last_handle: AtomicU64,
    owner: (u32, u32),
    started: SystemTime,
}

enum Contents {
    Unread,
    Text(String),
    Entries(Vec<(String, Item)>),
}

impl Filesystem {
    pub fn new() -> io::Result<Filesystem> {
        Ok(Filesystem(Arc::new(State {
            host: Arc::new(Subject::start(None)?),
            process_list: Mutex::default(),
            inodes: Mutex::default(),
            open: Mutex::default(),
            last_handle: AtomicU64::new(0),
            owner: (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
            started: SystemTime::now(),
        })))
    }

    fn item(&self, number: INodeNo) -> Option<Item> {
        self.0.inodes.lock().get(number)
    }

    /// Puts `question` to the subject that `item` belongs to, perhaps twice, then runs `finish` with the answer.
    fn ask<T>(
        &self,
        item: Option<Item>,
        question: impl Fn(&mut Asker, &Weak<Subject>, &str) -> Answer<T> + Send + 'static,
        finish: impl FnOnce(&State, Answer<T>) + Send + 'static,
    ) {
        if let Some(Item::Inner { subject, path, .. }) = item
            && let Some(live) = subject.upgrade()
        {
            if let Some(answer) = live.try_ask(|asker| question(asker, &subject, &path)) {
                return finish(&self.0, answer);
            }
            let state = self.0.clone();
            live.ask(move |asker| finish(&state, question(asker, &subject, &path)));
        } else {
            finish(&self.0, Err(Errno::ENOENT));
        }
    }

    fn opened(&self, reply: ReplyOpen, flags: FopenFlags) {
        let handle = FileHandle(self.0.last_handle.fetch_add(1, Relaxed));
        self.0.open.lock().insert(handle, Contents::Unread);
        reply.opened(handle, flags);
    }

    fn must_ask(&self, handle: FileHandle, offset: u64) -> bool {
        offset == 0 || matches!(self.0.open.lock().get(&handle), Some(Contents::Unread))
    }
}

impl State {
    fn attributes(&self, item: &Item) -> (Duration, FileAttr) {
        let (life, perm) = match item.kind() {
            FileType::Directory if matches!(item, Item::Inner { path, .. } if path.is_empty()) => {
                (PROCESS_LIFE, 0o500)
            }
            FileType::Directory => (DIRECTORY_LIFE, 0o500),
            FileType::Symlink => (FILE_LIFE, 0o777),
            _ => (FILE_LIFE, if item.is_writable() { 0o600 } else { 0o400 }),
        };
        let attributes = FileAttr {
            ino: item.number(),
            size: 0,
            blocks: 0,
            atime: self.started,
            mtime: self.started,
            ctime: self.started,
            crtime: self.started,
            kind: item.kind(),
            perm,
            // Tells `find` that the count of subdirectories is unknown.
            nlink: 1,
            uid: self.owner.0,
            gid: self.owner.1,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        (life, attributes)
    }

    fn top_entries(&self) -> Vec<(String, Item)> {
        let mut process_list = self.process_list.lock();
        process_list.refresh();
        let processes =
            process_list.processes.iter().map(|(pid, subject)| (pid.0.to_string(), Item::top_of(subject)));
        processes.chain([(HOST.into(), Item::top_of(&self.host)), (METRICS.into(), Item::Metrics)]).collect()
    }

    fn top_entry(&self, name: &str) -> Answer<Item> {
        match name {
            HOST => return Ok(Item::top_of(&self.host)),
            METRICS => return Ok(Item::Metrics),
            _ => {}
        }
        let pid =
            name.parse().ok().filter(|pid: &u32| pid.to_string() == name).map(Pid).ok_or(Errno::ENOENT)?;
        let mut process_list = self.process_list.lock();
        process_list.refresh();
        process_list.processes.get(&pid).map(Item::top_of).ok_or(Errno::ENOENT)
    }

    fn send_entry(&self, item: Answer<Item>, reply: ReplyEntry) {
        match item {
            Ok(item) => {
                self.inodes.lock().remember(&item);
                let (life, attributes) = self.attributes(&item);
                reply.entry(&life, &attributes, Generation(0));
            }
            Err(errno) => reply.error(errno),
        }
    }

    /// Does nothing if the handle has been closed meanwhile.
    fn keep(&self, handle: FileHandle, contents: Contents) {
        self.open.lock().entry(handle).and_modify(|kept| *kept = contents);
    }

    fn send_text(&self, handle: FileHandle, offset: u64, size: u32, reply: ReplyData) {
        let open = self.open.lock();
        let Some(Contents::Text(text)) = open.get(&handle) else { return reply.error(Errno::EBADF) };
        let rest = text.as_bytes().get(offset as usize..).unwrap_or_default();
        let part = rest[..rest.len().min(size as usize)].to_vec();
        drop(open);
        reply.data(&part);
    }

    fn send_entries(&self, directory: &Item, handle: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus) {
        if let Some(Contents::Entries(entries)) = self.open.lock().get(&handle) {
            let dots = [(".", directory), ("..", &Item::Root)];
            let all = dots.into_iter().chain(entries.iter().map(|(name, item)| (name.as_str(), item)));
            for (next, (name, item)) in (1..).zip(all).skip(offset as usize) {
                let (life, attributes) = self.attributes(item);
                if reply.add(attributes.ino, next, name, &life, &attributes, Generation(0)) {
                    break;
                }
                // The kernel takes no reference to the dots.
                if next > dots.len() as u64 {
                    self.inodes.lock().remember(item);
                }
            }
        }
        reply.ok();
    }

    fn link_target(&self, path: &str, node: Node) -> Answer<String> {
        match node {
            Node::Link(target) => Ok(target),
            Node::Peer(peer) => {
                let mut process_list = self.process_list.lock();
                if process_list.find(&peer).is_none() {
                    process_list.refresh();
                }
                let to_root = "../".repeat(path.split('/').count());
                Ok(format!("{to_root}{}", process_list.find(&peer).unwrap_or(peer.pid).0))
            }
            _ => Err(Errno::EINVAL),
        }
    }
}

impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without parallel lookups, one that waits for a stopped process would hold up its neighbours.
        let wanted = InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_PARALLEL_DIROPS;
        config
            .add_capabilities(wanted)
            .map_err(|lacking| io::Error::other(format!("the kernel lacks {lacking:?}")))
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let Some(name) = name.to_str().map(String::from) else { return reply.error(Errno::ENOENT) };
        if parent == INodeNo::ROOT {
            return self.0.send_entry(self.0.top_entry(&name), reply);
        }
        let question = move |asker: &mut Asker, subject: &Weak<Subject>, parent: &str| {
            let path = join(parent, &name);
            let tree = asker.list(&path).map_err(errno)?;
            let node = tree.get(&path).ok_or(Errno::ENOENT)?;
            Ok(Item::inner(subject, path, node))
        };
        self.ask(self.item(parent), question, |state, item| state.send_entry(item, reply));
    }

    fn forget(&self, _: &Request, number: INodeNo, times: u64) {
        self.0.inodes.lock().forget(number, times);
    }

    fn getattr(&self, _: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.item(number).map(|item| self.0.attributes(&item)) {
            Some((life, attributes)) => reply.attr(&life, &attributes),
            None => reply.error(Errno::ENOENT),
        }
    }

    /// A shell's `>` truncates before it writes.
    fn setattr(
        &self,
        request: &Request,
        number: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        _size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        if mode.or(uid).or(gid).is_none() && self.item(number).is_some_and(|item| item.is_writable()) {
            self.getattr(request, number, handle, reply);
        } else {
            reply.error(Errno::EPERM);
        }
    }

    fn readlink(&self, _: &Request, number: INodeNo, reply: ReplyData) {
        let question = |asker: &mut Asker, _: &Weak<Subject>, path: &str| {
            let node = asker.list(path).map_err(errno)?.get(path).cloned().ok_or(Errno::ENOENT)?;
            Ok((path.to_owned(), node))
        };
        self.ask(self.item(number), question, |state, link| {
            match link.and_then(|(path, node)| state.link_target(&path, node)) {
                Ok(target) => reply.data(target.as_bytes()),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn open(&self, _: &Request, number: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        // File modes do not stop root.
        if flags.acc_mode() != OpenAccMode::O_RDONLY
            && !self.item(number).is_some_and(|item| item.is_writable())
        {
            return reply.error(Errno::EACCES);
        }
        self.opened(reply, FopenFlags::FOPEN_DIRECT_IO);
    }

    fn read(
        &self,
        _: &Request,
        number: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        if !self.must_ask(handle, offset) {
            return self.0.send_text(handle, offset, size, reply);
        }
        let finish = move |state: &State, text: Answer<String>| match text {
            Ok(text) => {
                state.keep(handle, Contents::Text(text));
                state.send_text(handle, offset, size, reply);
            }
            Err(errno) => reply.error(errno),
        };
        let item = self.item(number);
        if let Some(Item::Metrics) = item {
            let state = self.0.clone();
            // If no thread starts, the reply is dropped, which the reader sees as EIO.
            let _ = thread::Builder::new()
                .spawn(move || finish(&state, Ok(metrics::gather(&state.process_list))));
            return;
        }
        let question = |asker: &mut Asker, _: &Weak<Subject>, path: &str| {
            asker.read(path).map_err(errno)?.text(path).map(String::from).ok_or(Errno::ENOENT)
        };
        self.ask(item, question, finish);
    }

    fn write(
        &self,
        _: &Request,
        number: INodeNo,
        _: FileHandle,
        _: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (text, length) = (String::from_utf8_lossy(data).into_owned(), data.len() as u32);
        let question =
            move |asker: &mut Asker, _: &Weak<Subject>, path: &str| asker.write(path, &text).map_err(errno);
        self.ask(self.item(number), question, move |_, written| match written {
            Ok(()) => reply.written(length),
            Err(errno) => reply.error(errno),
        });
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.0.open.lock().remove(&handle);
        reply.ok();
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.opened(reply, FopenFlags::empty());
    }

    fn readdirplus(
        &self,
        _: &Request,
        number: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let Some(directory) = self.item(number) else { return reply.error(Errno::ENOENT) };
        if !self.must_ask(handle, offset) {
            return self.0.send_entries(&directory, handle, offset, reply);
        }
        let item = Some(directory.clone());
        let finish = move |state: &State, entries| match entries {
            Ok(entries) => {
                state.keep(handle, Contents::Entries(entries));
                state.send_entries(&directory, handle, offset, reply);
            }
            Err(errno) => reply.error(errno),
        };
        if number == INodeNo::ROOT {
            return finish(&self.0, Ok(self.0.top_entries()));
        }
        let question = |asker: &mut Asker, subject: &Weak<Subject>, path: &str| {
            let tree = asker.list(path).map_err(errno)?;
            let entries = directory_at(&tree, path).ok_or(Errno::ENOENT)?.entries();
            Ok(entries
                .map(|(name, node)| (name.into(), Item::inner(subject, join(path, name), node)))
                .collect())
        };
        self.ask(item, question, finish);
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.0.open.lock().remove(&handle);
        reply.ok();
    }
}

fn directory_at<'a>(tree: &'a Dir, path: &str) -> Option<&'a Dir> {
    match tree.get(path) {
        Some(Node::Dir(directory)) => Some(directory),
        _ => path.is_empty().then_some(tree),
    }
}

fn join(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.into() } else { format!("{parent}/{name}") }
}

fn errno(error: Error) -> Errno {
    match error.status() {
        Status::TimedOut => Errno::ETIMEDOUT,
        Status::Unreachable => Errno::ENOENT,
        Status::InvalidParam => Errno::EINVAL,
        Status::Rejected => Errno::EACCES,
        Status::Unsupported => Errno::EPROTO,
        _ => Errno::EIO,
    }
}
