//! A shared page that says who is copying to or from a region, so that its owner can take it back.
//!
//! The first word is non-zero while the gate is open. A peer puts its name in a place, and then reads the first word;
//! the owner clears that word, and then reads the places. So one always sees the other.
//!
//! A peer may be stopped inside, and would copy whenever it went on. So each of its system calls first writes a byte of
//! the page, its *latch*, at the owner's address for it. The kernel ends a call at the first byte that it cannot write, and
//! stops nobody in the middle of one. Once the owner has made the page read-only, it need not wait for a stopped peer.
//!
//! The latch of a peer's last call is the top byte of its place, and that of any other is in the second word. So the owner
//! can tell a peer that will finish its copy from one that may yet be stopped short of that.

use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::Duration;
use std::{fs, io, thread};

use rucx_ucs::fork::{Epoch, Fd, PerProcess};
use rucx_ucs::sync::{Mutex, MutexGuard};
use rucx_ucs::{Error, Result, Status, identity};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::beacon;
use super::memory_domain::Allocation;
use crate::sys::{Attachment, mapping};
use crate::types::RemoteAddress;

const FREE: u64 = 0;
const PAUSE: Duration = Duration::from_micros(100);
const PID_BITS: u32 = 22;
/// The bytes of a place that hold its name.
const NAME_BYTES: usize = 7;
const NAME: u64 = (1 << (8 * NAME_BYTES)) - 1;
const WORD: usize = size_of::<u64>();
/// Where the kernel keeps a thread that a cgroup has frozen: of version 2, with and without inlining, or of version 1.
const FROZEN_IN: [&str; 3] = ["get_signal", "do_freezer_trap", "__refrigerator"];

static OUR_NAME: PerProcess<Option<u64>> = PerProcess::new(|| {
    let pid = std::process::id();
    // The `/proc` of another pid namespace shows a stranger under our pid.
    let is_ours = fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == pid.to_string().as_str());
    name_of(pid.into()).ok().flatten().filter(|_| is_ours)
});

/// Our name at the gates of other pid namespaces, and its beacon. It has no pid in it.
static BEACON: PerProcess<Mutex<Option<(u64, Fd)>>> = PerProcess::new(Mutex::default);

/// The barred gates that a stopped peer is still inside. Their addresses must not become writable again.
static BARRED: PerProcess<Mutex<Vec<Gate>>> = PerProcess::new(Mutex::default);

/// Frees those that are empty by now, and gives the rest.
fn still_barred() -> MutexGuard<'static, Vec<Gate>> {
    let mut barred = BARRED.get().lock();
    barred.retain(|gate| !gate.shut());
    barred
}

fn pid_in(name: u64) -> u64 {
    name & ((1 << PID_BITS) - 1)
}

/// A running process's pid and its time of birth, which no later holder of that pid has.
fn name_of(pid: u64) -> io::Result<Option<u64>> {
    let read = |folder: &Path| {
        Ok::<_, io::Error>(Thread::of(&String::from_utf8_lossy(&fs::read(folder.join("stat"))?)))
    };
    let folder = PathBuf::from(format!("/proc/{pid}"));
    let Some(first) = read(&folder)? else { return Ok(None) };
    // The first thread may end while others are still copying. One whose file has gone has ended too.
    let is_running = |thread: io::Result<fs::DirEntry>| match thread.and_then(|thread| read(&thread.path())) {
        Ok(thread) => thread.is_some_and(|thread| !thread.is_exiting),
        Err(error) => !matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::SRCH)),
    };
    let runs = !first.is_exiting || fs::read_dir(folder.join("task"))?.any(is_running);
    Ok(runs.then_some((first.birth << PID_BITS | pid) & NAME))
}

/// What a `stat` file says of a thread.
#[derive(Debug, PartialEq)]
struct Thread {
    birth: u64,
    /// It makes no more system calls. A process's sockets close after all its threads are so, but before it is a zombie.
    is_exiting: bool,
}

impl Thread {
    fn of(stat: &str) -> Option<Thread> {
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        let (flags, birth) = (fields.nth(6)?.parse::<u32>().ok()?, fields.nth(12)?.parse().ok()?);
        Some(Thread { birth, is_exiting: flags & libc::PF_EXITING as u32 != 0 })
    }
}

fn is_alive(name: u64, name_of: impl Fn(u64) -> io::Result<Option<u64>>) -> bool {
    let pid = pid_in(name);
    if pid == 0 {
        return beacon::is_lit(name);
    }
    // Reading fails for want of a descriptor too. A signal needs none, though it cannot tell who has the pid now.
    let exists = || Pid::from_raw(pid as i32).is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH));
    name_of(pid).map_or_else(|_| exists(), |running| running == Some(name))
}

/// Whether another process has no thread that could be copying, or about to: each is held by a signal, a debugger or a
/// cgroup's freezer, or sleeps in some other system call.
fn is_stopped(pid: u64) -> bool {
    let is_held = |thread: io::Result<fs::DirEntry>| {
        let thread = thread?.path();
        let read = |name| fs::read(thread.join(name)).map(|text| String::from_utf8_lossy(&text).into_owned());
        let is_other = |number: &str| {
            number.parse().is_ok_and(|call: libc::c_long| call >= 0 && call != libc::SYS_process_vm_writev)
        };
        Ok::<_, io::Error>(
            read("stat")?.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with(['T', 't', 'Z']))
                || FROZEN_IN.contains(&&*read("wchan")?)
                || read("syscall")?.split(' ').next().is_some_and(is_other),
        )
    };
    pid != u64::from(std::process::id())
        && fs::read_dir(format!("/proc/{pid}/task"))
            .is_ok_and(|mut threads| threads.all(|thread| is_held(thread).unwrap_or(false)))
}

/// The word that says whether the gate is open, and the places. A word for latches lies between them.
fn places(page: &[AtomicU64]) -> Option<(&AtomicU64, &[AtomicU64])> {
    let ([open, _latch], places) = page[..page.len().min(Gate::SIZE / WORD)].split_first_chunk()?;
    Some((open, places))
}

/// The owner's side. Dropping it returns once every peer that is inside has left or died.
pub struct Gate {
    page: Box<dyn Allocation>,
    epoch: Epoch,
    shutting: Once,
    /// Set once it has been found shut and empty. A name that appears later is of a peer that is turning back.
    is_vacated: AtomicBool,
}

impl Gate {
    /// The length of its page.
    pub const SIZE: usize = 4096;

    /// Whether this process can open or enter one.
    pub fn works_here() -> bool {
        OUR_NAME.get().is_some()
    }

    /// Opens a gate on a fresh page that peers can map.
    pub fn open(page: Box<dyn Allocation>) -> Result<Gate> {
        let no_proc =
            || Status::Unsupported.because("without /proc, a dead peer cannot be told from a slow one");
        Gate::works_here().then_some(()).ok_or_else(no_proc)?;
        drop(still_barred());
        let gate =
            Gate { page, epoch: Epoch::now(), shutting: Once::new(), is_vacated: AtomicBool::new(false) };
        let latch = gate.page.span().address().offset(WORD);
        gate.page.words().iter().take(1).for_each(|open| open.store(latch.0, SeqCst));
        Ok(gate)
    }

    /// Whether the gate whose `page` this is has stayed open until now. A peer that only reads may ask this after its
    /// copy instead of entering, and the owner then never waits for it.
    pub fn is_open(page: &Attachment) -> bool {
        fence(SeqCst);
        page.words().and_then(places).is_some_and(|(open, _)| open.load(SeqCst) != 0)
    }

    /// What a peer attaches.
    pub fn packed_key(&self) -> Vec<u8> {
        self.page.packed_key()
    }

    /// Lets no more peers in. True once every peer that was inside has left or died, so that dropping it does not wait.
    pub fn shut(&self) -> bool {
        let Some((open, _)) = places(self.page.words()).filter(|_| self.epoch.is_current()) else {
            return true;
        };
        self.shutting.call_once(|| open.store(0, SeqCst));
        let is_empty = self.inside().next().is_none();
        self.is_vacated.fetch_or(is_empty, SeqCst) || is_empty
    }

    /// Drops a gate whose peers give its latch to each write, and does not wait for those that are stopped.
    pub fn bar(self) {
        let is_left_to_stopped_peers = || {
            while !self.shut() && !self.inside().all(is_stopped) {
                thread::sleep(PAUSE);
            }
            !self.shut()
        };
        // A peer that runs may finish its chunk, since a later one may have been copied already. The second wait is for
        // one that has gone on just then.
        let is_barred = is_left_to_stopped_peers()
            && mapping::forbid_writes(self.page.span()).is_ok()
            && is_left_to_stopped_peers();
        let mut barred = still_barred();
        if is_barred && barred.try_reserve(1).is_ok() {
            barred.push(self);
        }
    }

    /// Whether every peer that is inside has begun its last system call, and so will finish even if it is stopped.
    pub fn has_only_peers_that_finish(&self) -> bool {
        self.taken().all(|place| place & !NAME != 0)
    }

    fn taken(&self) -> impl Iterator<Item = u64> {
        let places = places(self.page.words()).map_or(&[][..], |(_, places)| places);
        places.iter().map(|place| place.load(SeqCst)).filter(|place| *place != FREE)
    }

    /// The pids of the living peers that are inside.
    fn inside(&self) -> impl Iterator<Item = u64> {
        self.taken().map(|place| place & NAME).filter(|name| is_alive(*name, name_of)).map(pid_in)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        while !self.shut() {
            thread::sleep(PAUSE);
        }
    }
}

/// A peer's stay inside a gate.
pub struct Pass<'a> {
    place: &'a AtomicU64,
    index: usize,
    latch: RemoteAddress,
}

impl<'a> Pass<'a> {
    /// Enters the gate whose `page` this is. `None` if it has been shut.
    pub fn enter(page: &'a Attachment) -> Result<Option<Pass<'a>>> {
        Pass::enter_as(*OUR_NAME.get(), page)
    }

    /// The same, for an owner that cannot see our pid. The two must share a network namespace.
    pub fn enter_from_another_namespace(page: &'a Attachment) -> Result<Option<Pass<'a>>> {
        let mut ours = BEACON.get().lock();
        if ours.is_none() {
            let name = ((identity::random()? | 1) << PID_BITS) & NAME;
            let lit = beacon::light(name)
                .map_err(|error| Error::os("show a peer that this process lives", error))?;
            *ours = Some((name, lit));
        }
        Pass::enter_as(ours.as_ref().map(|(name, _)| *name), page)
    }

    fn enter_as(name: Option<u64>, page: &'a Attachment) -> Result<Option<Pass<'a>>> {
        let Some((open, places)) = page.words().and_then(places) else {
            return Ok(None);
        };
        let claim =
            |name| places.iter().position(|place| place.compare_exchange(FREE, name, SeqCst, SeqCst).is_ok());
        let full =
            || Status::NoResource.because(format!("{} peers are copying the region already", places.len()));
        let index = name.and_then(claim).ok_or_else(full)?;
        let pass = Pass { place: &places[index], index, latch: RemoteAddress(open.load(SeqCst)) };
        Ok(Some(pass).filter(|pass| pass.latch.0 != 0))
    }

    /// What to give a `Cma::write`, by whether it `is_last` of those that this pass is for.
    pub fn latch(&self, is_last: bool) -> RemoteAddress {
        self.latch.offset(if is_last { (1 + self.index) * WORD + NAME_BYTES } else { 0 })
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.place.store(FREE, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, waitid};

    use super::*;

    #[test]
    fn a_process_is_stopped_only_while_it_cannot_run() {
        let mut child = Command::new("sh").args(["-c", "while :; do :; done"]).spawn().unwrap();
        let (pid, id) = (Pid::from_child(&child), child.id().into());
        let becomes = |signal, stopped| {
            kill_process(pid, signal).unwrap();
            (0..100_000).inspect(|_| thread::sleep(PAUSE)).any(|_| is_stopped(id) == stopped)
        };
        let changes = [becomes(Signal::STOP, true), becomes(Signal::CONT, false)];
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!((changes, is_stopped(std::process::id().into())), ([true; 2], false));
    }

    #[test]
    fn a_peer_in_another_pid_namespace_lives_for_as_long_as_its_beacon() {
        let name = ((identity::random().unwrap() | 1) << PID_BITS) & NAME;
        let lit = beacon::light(name).unwrap();
        assert!(is_alive(name, name_of));
        drop(lit);
        // Another test's child may hold a copy until it has started.
        assert!((0..100_000).inspect(|_| thread::sleep(PAUSE)).any(|_| !is_alive(name, name_of)));
    }

    #[test]
    fn a_thread_has_ended_as_soon_as_it_is_exiting() {
        let running =
            |flags| Thread::of(&format!("7 (a) b) R 1 7 7 0 -1 {flags} 9 0 0 0 1 2 0 0 20 0 2 0 4321 0 0"));
        let expected = [false, true].map(|is_exiting| Some(Thread { birth: 4321, is_exiting }));
        assert_eq!([0x40_0000, 0x40_0404].map(running), expected);
    }

    #[test]
    fn a_zombie_has_no_name() {
        let mut child = Command::new("true").spawn().unwrap();
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&child)), options).unwrap();
        assert_eq!(name_of(child.id().into()).unwrap(), None);
        child.wait().unwrap();
    }

    #[test]
    fn a_peer_is_not_taken_for_dead_when_no_descriptor_is_left() {
        let unreadable = |_| Err(Errno::MFILE.into());
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let name = name_of(child.id().into()).unwrap().unwrap();
        let while_running = [is_alive(name, name_of), is_alive(name, unreadable)];
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(while_running, [true; 2]);
        assert_eq!([is_alive(name, name_of), is_alive(name, unreadable)], [false; 2]);
    }
}
