//! A shared page that says who is copying to or from a region, so that its owner can take it back.
//!
//! The first word is non-zero while the gate is open. A peer puts its name in another, and then reads the first;
//! the owner clears the first, and then reads the others. So one always sees the other.

use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::Duration;
use std::{fs, io, thread};

use rucx_ucs::fork::{Epoch, PerProcess};
use rucx_ucs::{Result, Status};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::memory_domain::Allocation;
use crate::sys::Attachment;

const FREE: u64 = 0;
const PID_BITS: u32 = 22;

static OUR_NAME: PerProcess<Option<u64>> = PerProcess::new(|| {
    let pid = std::process::id();
    // The `/proc` of another pid namespace shows a stranger under our pid.
    let is_ours = fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == pid.to_string().as_str());
    name_of(pid.into()).ok().flatten().filter(|_| is_ours)
});

/// A running process's pid and its time of birth, which no later holder of that pid has.
fn name_of(pid: u64) -> io::Result<Option<u64>> {
    Ok(name_in(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat"))?), pid))
}

fn name_in(stat: &str, pid: u64) -> Option<u64> {
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let (state, threads, birth) = (fields.next()?, fields.nth(16)?, fields.nth(1)?.parse::<u64>().ok()?);
    // The first thread is a zombie as soon as it ends, though others may still be copying.
    (!matches!(state, "Z" | "X") || threads != "1").then_some(birth << PID_BITS | pid)
}

fn is_alive(name: u64, name_of: impl Fn(u64) -> io::Result<Option<u64>>) -> bool {
    let pid = name & ((1 << PID_BITS) - 1);
    // Reading fails for want of a descriptor too. A signal needs none, though it cannot tell who has the pid now.
    let exists = || Pid::from_raw(pid as i32).is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH));
    name != FREE && name_of(pid).map_or_else(|_| exists(), |running| running == Some(name))
}

fn places(page: &[AtomicU64]) -> Option<(&AtomicU64, &[AtomicU64])> {
    page[..page.len().min(Gate::SIZE / size_of::<u64>())].split_first()
}

/// The owner's side. Dropping it returns once every peer that is inside has left or died.
pub struct Gate {
    page: Box<dyn Allocation>,
    epoch: Epoch,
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
        let gate = Gate { page, epoch: Epoch::now(), is_vacated: AtomicBool::new(false) };
        gate.page.words().iter().take(1).for_each(|open| open.store(1, SeqCst));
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
        let Some((open, places)) = places(self.page.words()).filter(|_| self.epoch.is_current()) else {
            return true;
        };
        open.store(0, SeqCst);
        let is_empty = !places.iter().any(|place| is_alive(place.load(SeqCst), name_of));
        self.is_vacated.fetch_or(is_empty, SeqCst) || is_empty
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        while !self.shut() {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

/// A peer's stay inside a gate.
pub struct Pass<'a>(&'a AtomicU64);

impl<'a> Pass<'a> {
    /// Enters the gate whose `page` this is. `None` if it has been shut.
    pub fn enter(page: &'a Attachment) -> Result<Option<Pass<'a>>> {
        let Some((open, places)) = page.words().and_then(places) else {
            return Ok(None);
        };
        let claim =
            |name| places.iter().find(|place| place.compare_exchange(FREE, name, SeqCst, SeqCst).is_ok());
        let full =
            || Status::NoResource.because(format!("{} peers are copying the region already", places.len()));
        let pass = Pass(OUR_NAME.get().and_then(claim).ok_or_else(full)?);
        Ok((open.load(SeqCst) != 0).then_some(pass))
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.store(FREE, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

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
