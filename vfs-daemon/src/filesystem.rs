//! Turns the kernel's requests into questions.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;
use rucx_ucs::identity::Pid;
use rucx_ucs::tree::Node;
use rucx_ucs::{Error, Status};

use crate::inodes::{Inodes, Item, Place};
use crate::linger::Requests;
use crate::metrics;
use crate::process_list::ProcessList;
use crate::read_ahead::{AHEAD, ReadAhead};
use crate::sight::{Extent, FILE_LIFE, Sight};
use crate::subject::{Asker, Subject};

const HOST: &str = "host";
const METRICS: &str = "metrics";

/// How long the kernel may believe that a process's directory exists.
const PROCESS_LIFE: Duration = Duration::from_millis(500);
/// The same for a directory or a link inside one: long enough for `cat` to follow `find`. Listings do not rely on it.
const DIRECTORY_LIFE: Duration = Duration::from_secs(5);
/// An inode never changes.
const ATTRIBUTE_LIFE: Duration = Duration::from_secs(3600);
/// The kernel allocates this much for each request for a listing, however short that is.
const LARGEST_TRANSFER: u32 = 8192;

type Answer<T> = Result<T, Errno>;

pub(crate) struct Filesystem(Arc<State>);

struct State {
    host: Arc<Subject>,
    process_list: Mutex<ProcessList>,
    inodes: Mutex<Inodes>,
    /// What each open directory held when it was last read from its start.
    open: Mutex<HashMap<FileHandle, Option<Entries>>>,
    last_handle: AtomicU64,
    /// The latest, and the time until which they may be shown.
    metrics: Mutex<Option<(Item, Instant)>>,
    ahead: ReadAhead,
    requests: Requests,
    owner: (u32, u32),
    started: SystemTime,
}

struct Entries {
    items: Vec<(String, Item)>,
    /// When the texts are too old.
    until: Instant,
}

impl Filesystem {
    pub fn new(requests: Requests) -> io::Result<Filesystem> {
        Ok(Filesystem(Arc::new(State {
            host: Arc::new(Subject::start(None)?),
            process_list: Mutex::default(),
            inodes: Mutex::default(),
            open: Mutex::default(),
            last_handle: AtomicU64::new(0),
            metrics: Mutex::default(),
            ahead: ReadAhead::start()?,
            requests,
            owner: (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
            started: SystemTime::now(),
        })))
    }

    fn item(&self, number: INodeNo) -> Option<Item> {
        self.0.inodes.lock().get(number)
    }

    /// Puts `question` to the subject of `place`, perhaps twice, then runs `finish` with the answer.
    fn ask<T>(
        &self,
        place: Place,
        question: impl Fn(&mut Asker, &str) -> rucx_ucs::Result<T> + Send + 'static,
        finish: impl FnOnce(&State, Place, Answer<T>) + Send + 'static,
    ) {
        let Some(subject) = place.subject.upgrade() else {
            return finish(&self.0, place, Err(Errno::ENOENT));
        };
        if let Some(answer) = subject.try_ask(|asker| question(asker, &place.path)) {
            return finish(&self.0, place, answer.map_err(errno));
        }
        let state = self.0.clone();
        subject.ask(move |asker| {
            let answer = question(asker, &place.path).map_err(errno);
            finish(&state, place, answer)
        });
    }

    /// The same, unless a fresh answer is at hand.
    fn look(
        &self,
        place: Place,
        question: fn(&mut Asker, &str) -> rucx_ucs::Result<Sight>,
        finish: impl FnOnce(&State, Place, Answer<Sight>) + Send + 'static,
    ) {
        match place.subject.upgrade().and_then(|subject| subject.recall(&place.path)) {
            Some(sight) => finish(&self.0, place, Ok(sight)),
            None => self.ask(place, question, finish),
        }
    }

    fn list(&self, number: INodeNo, handle: FileHandle, offset: u64, reply: ReplyDirectoryPlus) {
        let Some(directory) = self.item(number) else { return reply.error(Errno::ENOENT) };
        if offset > 0 && matches!(self.0.open.lock().get(&handle), Some(Some(_))) {
            return self.0.send_entries(&directory, handle, offset, reply);
        }
        let place = directory.place.clone();
        let finish = move |state: &State, entries| match entries {
            Ok(entries) => {
                state.keep(handle, entries);
                state.send_entries(&directory, handle, offset, reply);
            }
            Err(errno) => reply.error(errno),
        };
        let Some(place) = place else { return finish(&self.0, Ok(self.0.top_entries())) };
        self.0.read_ahead(&place);
        self.look(place, Asker::names, |state, place, sight| {
            finish(state, sight.and_then(|sight| entries_at(&place, &sight)))
        });
    }

    fn look_up_metrics(&self, reply: ReplyEntry) {
        let fresh = self.0.metrics.lock().clone().filter(|(_, until)| Instant::now() < *until);
        if let Some(fresh) = fresh {
            return self.0.send_entry(Ok(fresh), reply);
        }
        let state = self.0.clone();
        // If no thread starts, the reply is dropped, which the reader sees as EIO.
        let _ = thread::Builder::new().spawn(move || {
            let item = Item::metrics(Some(&metrics::gather(&state.process_list)));
            let fresh = state.metrics.lock().insert((item, Instant::now() + FILE_LIFE)).clone();
            state.send_entry(Ok(fresh), reply);
        });
    }
}

impl State {
    fn attributes(&self, item: &Item) -> FileAttr {
        let perm = match item.kind {
            FileType::Directory => 0o500,
            FileType::Symlink => 0o777,
            _ if item.is_writable() => 0o600,
            _ => 0o400,
        };
        let size = item.text.as_ref().map_or(0, |text| text.len() as u64);
        FileAttr {
            ino: item.number,
            size,
            // With fewer, `cp` and `tar` would take the file for a hole.
            blocks: size.div_ceil(512),
            atime: self.started,
            mtime: self.started,
            ctime: self.started,
            crtime: self.started,
            kind: item.kind,
            perm,
            // Tells `find` that the count of subdirectories is unknown.
            nlink: 1,
            uid: self.owner.0,
            gid: self.owner.1,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }

    fn top_entries(&self) -> Entries {
        let mut process_list = self.process_list.lock();
        process_list.refresh();
        self.sweep(&mut process_list);
        let processes =
            process_list.processes.iter().map(|(pid, subject)| (pid.0.to_string(), Item::top_of(subject)));
        let others = [(HOST.into(), Item::top_of(&self.host)), (METRICS.into(), Item::metrics(None))];
        Entries { items: processes.chain(others).collect(), until: Instant::now() }
    }

    fn top_entry(&self, name: &str) -> Answer<Item> {
        if name == HOST {
            return Ok(Item::top_of(&self.host));
        }
        let pid =
            name.parse().ok().filter(|pid: &u32| pid.to_string() == name).map(Pid).ok_or(Errno::ENOENT)?;
        let mut process_list = self.process_list.lock();
        let found = process_list.get(pid, PROCESS_LIFE).map(Item::top_of);
        self.sweep(&mut process_list);
        found.ok_or(Errno::ENOENT)
    }

    fn sweep(&self, process_list: &mut ProcessList) {
        if process_list.take_has_shrunk() {
            self.inodes.lock().drop_texts_of_the_ended();
        }
    }

    /// A reader that walks a process gets it in one answer. One that goes on to the next finds that fetched already.
    fn read_ahead(&self, listed: &Place) {
        let Some(subject) = listed.subject.upgrade() else { return };
        self.ahead.count_listing();
        if subject.count_listing() {
            subject.fetch_whole();
        }
        if listed.path.is_empty()
            && let Some((previous, next)) = self.process_list.lock().around(&subject, AHEAD)
            && previous.is_walked()
        {
            subject.fetch_whole();
            self.ahead.plan(next);
        }
    }

    fn send_entry(&self, found: Answer<(Item, Instant)>, reply: ReplyEntry) {
        match found {
            Ok((item, until)) => {
                self.inodes.lock().remember(&item);
                let attributes = self.attributes(&item);
                reply.entry_with_ttls(&ATTRIBUTE_LIFE, &name_life(&item, until), &attributes, Generation(0));
            }
            Err(errno) => reply.error(errno),
        }
    }

    /// Does nothing if the handle has been closed meanwhile.
    fn keep(&self, handle: FileHandle, entries: Entries) {
        self.open.lock().entry(handle).and_modify(|kept| *kept = Some(entries));
    }

    fn send_entries(&self, directory: &Item, handle: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus) {
        if let Some(Some(Entries { items, until })) = self.open.lock().get(&handle) {
            let root = Item::ROOT;
            let dots = [(".", directory), ("..", &root)];
            let all = dots.into_iter().chain(items.iter().map(|(name, item)| (name.as_str(), item)));
            let mut inodes = self.inodes.lock();
            for (next, (name, item)) in (1..).zip(all).skip(offset as usize) {
                let (life, attributes) = (name_life(item, *until), self.attributes(item));
                if reply.add_with_ttls(
                    item.number,
                    next,
                    name,
                    &ATTRIBUTE_LIFE,
                    &life,
                    &attributes,
                    Generation(0),
                ) {
                    break;
                }
                // The kernel takes no reference to the dots.
                if next > dots.len() as u64 {
                    inodes.remember(item);
                }
            }
        }
        reply.ok();
    }

    fn link_target(&self, path: &str, sight: &Sight) -> Answer<String> {
        match sight.tree.get(path).ok_or(Errno::ENOENT)? {
            Node::Link(target) => Ok(target.clone()),
            Node::Peer(peer) => {
                let mut process_list = self.process_list.lock();
                if process_list.find(peer).is_none() {
                    process_list.refresh();
                }
                let to_root = "../".repeat(path.split('/').count());
                Ok(format!("{to_root}{}", process_list.find(peer).unwrap_or(peer.pid).0))
            }
            _ => Err(Errno::EINVAL),
        }
    }
}

impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // These fail only if the kernel's own limits are lower.
        let _ = (config.set_max_readahead(LARGEST_TRANSFER), config.set_max_write(LARGEST_TRANSFER));
        // Without parallel lookups, one that waits for a stopped process would hold up its neighbours.
        let wanted = InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_PARALLEL_DIROPS;
        config
            .add_capabilities(wanted)
            .map_err(|lacking| io::Error::other(format!("the kernel lacks {lacking:?}")))
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let Some(name) = name.to_str() else { return reply.error(Errno::ENOENT) };
        if parent == INodeNo::ROOT && name == METRICS {
            return self.look_up_metrics(reply);
        } else if parent == INodeNo::ROOT {
            return self.0.send_entry(self.0.top_entry(name).map(|item| (item, Instant::now())), reply);
        }
        let Some(parent) = self.item(parent).and_then(|item| item.place) else {
            return reply.error(Errno::ENOENT);
        };
        self.look(parent.child(name), Asker::entry, |state, place, sight| {
            let found = sight.and_then(|sight| {
                let node = sight.tree.get(&place.path).ok_or(Errno::ENOENT)?;
                Ok((Item::inner(place, node, sight.extent != Extent::Names), sight.until))
            });
            state.send_entry(found, reply)
        });
    }

    fn forget(&self, _: &Request, number: INodeNo, times: u64) {
        self.0.inodes.lock().forget(number, times);
    }

    fn getattr(&self, _: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.item(number).map(|item| self.0.attributes(&item)) {
            Some(attributes) => reply.attr(&ATTRIBUTE_LIFE, &attributes),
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
        let Some(place) = self.item(number).and_then(|item| item.place) else {
            return reply.error(Errno::ENOENT);
        };
        self.look(place, Asker::names, |state, place, sight| {
            match sight.and_then(|sight| state.link_target(&place.path, &sight)) {
                Ok(target) => reply.data(target.as_bytes()),
                Err(errno) => reply.error(errno),
            }
        });
    }

    /// This answer makes the kernel open and close every file without asking.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    /// Texts are never pushed into the kernel's cache. A push waits, unkillably, for any read of the same page, and so a
    /// daemon that was killed just then would hang with its reader.
    fn read(
        &self,
        _: &Request,
        number: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(text) = self.item(number).and_then(|item| item.text) else {
            return reply.error(Errno::ENOENT);
        };
        let rest = text.as_bytes().get(offset as usize..).unwrap_or_default();
        reply.data(&rest[..rest.len().min(size as usize)]);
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
        // File modes do not stop root.
        let Some(place) = self.item(number).and_then(|item| item.place).filter(Place::is_writable) else {
            return reply.error(Errno::EACCES);
        };
        place.subject.upgrade().inspect(|subject| subject.count_write());
        let (text, length) = (String::from_utf8_lossy(data).into_owned(), data.len() as u32);
        let question = move |asker: &mut Asker, path: &str| asker.write(path, &text);
        self.ask(place, question, move |_, _, written| match written {
            Ok(()) => reply.written(length),
            Err(errno) => reply.error(errno),
        });
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let handle = FileHandle(self.0.last_handle.fetch_add(1, Relaxed));
        self.0.open.lock().insert(handle, None);
        reply.opened(handle, FopenFlags::empty());
        self.0.requests.linger();
    }

    fn readdirplus(
        &self,
        _: &Request,
        number: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.list(number, handle, offset, reply);
        self.0.requests.linger();
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.0.open.lock().remove(&handle);
        reply.ok();
        self.0.requests.linger();
    }
}

fn entries_at(place: &Place, sight: &Sight) -> Answer<Entries> {
    let entries = sight.directory(&place.path).ok_or(Errno::ENOENT)?.entries();
    let has_text = sight.extent == Extent::Whole;
    let items = entries.map(|(name, node)| (name.into(), Item::inner(place.child(name), node, has_text)));
    Ok(Entries { items: items.collect(), until: sight.until })
}

/// How long the kernel may take a name to stand for `item`, whose text may be shown `until` then.
fn name_life(item: &Item, until: Instant) -> Duration {
    match item.kind {
        FileType::RegularFile if item.text.is_none() || item.is_writable() => Duration::ZERO,
        FileType::RegularFile => until.saturating_duration_since(Instant::now()),
        _ if item.place.as_ref().is_some_and(|place| place.path.is_empty()) => PROCESS_LIFE,
        _ => DIRECTORY_LIFE,
    }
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
