//! Unwinds a process's threads.

use std::fs;
use std::path::PathBuf;
use std::rc::Rc;

use framehop::{CacheNative, MayAllocateDuringUnwind, Module, Unwinder, UnwinderNative};
use nix::unistd::Pid as Tid;

use super::binary::{Binary, Bytes};
use super::capture::Capture;
use super::space::{Space, word_in};

const DEEPEST: usize = 256;
const MOST_THREADS: usize = 512;
/// A thread that is not stopped may wake while its stack is copied, and one that is may be in code with no tables.
const TRIES: usize = 4;

/// An address in a binary.
pub struct Place {
    pub binary: Rc<Binary>,
    pub address: u64,
}

/// A thread's calls, innermost first.
pub struct Calls(pub Vec<Place>);

impl Calls {
    /// The outermost MPI function, by its name in C.
    pub fn mpi_call(&self) -> Option<String> {
        self.0.iter().rev().find_map(|place| mpi_name(place.binary.symbol_at(place.address)?))
    }

    /// Whether they reach back to the C library's start of a thread, which for the main one `_start` has called.
    pub fn are_whole(&self) -> bool {
        let is_in_libc =
            |place: &Place| ["libc.", "libc-"].iter().any(|it| place.binary.name.starts_with(it));
        match &self.0[..] {
            [_, .., second, first] => is_in_libc(second) || is_in_libc(first),
            _ => false,
        }
    }

    pub fn is_in_rucx(&self) -> bool {
        self.0.iter().any(|place| place.binary.name.starts_with("libucp"))
    }
}

/// Fortran's names are in one case, and end in underscores.
fn mpi_name(symbol: &str) -> Option<String> {
    // Open MPI's `MPI_Finalize` jumps here, and leaves no frame of its own.
    if symbol == "ompi_mpi_finalize" {
        return Some("MPI_Finalize".into());
    }
    let name = symbol.strip_prefix(['P', 'p']).unwrap_or(symbol);
    let name =
        name.strip_prefix("MPI_").or_else(|| name.strip_prefix("mpi_").filter(|name| name.ends_with('_')))?;
    let name = name.split('.').next()?.trim_end_matches('_').to_ascii_lowercase();
    let name = ["_f08ts", "_f08", "_c"].iter().fold(&*name, |name, end| name.trim_end_matches(end));
    let (first, rest) = name.split_at_checked(1)?;
    Some(format!("MPI_{}{rest}", first.to_ascii_uppercase()))
}

pub struct Threads {
    pub space: Space,
    unwinder: UnwinderNative<Bytes, MayAllocateDuringUnwind>,
}

impl Threads {
    pub fn of(space: Space) -> Threads {
        let mut unwinder = UnwinderNative::new();
        for loaded in &space.loaded {
            let (name, tables) = (loaded.binary.name.clone(), loaded.binary.unwind_tables.clone());
            unwinder.add_module(Module::new(name, loaded.addresses.clone(), loaded.bias, tables));
        }
        Threads { space, unwinder }
    }

    fn folder(&self) -> PathBuf {
        format!("/proc/{}/task", self.space.pid.0).into()
    }

    /// All but rucx's own, with the main thread first.
    pub fn ids(&self) -> Vec<Tid> {
        let tasks = fs::read_dir(self.folder()).into_iter().flatten().flatten();
        let is_ours = |task: &fs::DirEntry| {
            task.file_name() != *self.space.pid.0.to_string()
                && fs::read(task.path().join("comm")).is_ok_and(|name| name.starts_with(b"rucx-"))
        };
        let ids =
            tasks.filter(|task| !is_ours(task)).filter_map(|task| task.file_name().to_str()?.parse().ok());
        ids.map(Tid::from_raw).take(MOST_THREADS).collect()
    }

    /// The id by which the process itself knows a thread, which is another in a container.
    pub fn inner_id(&self, tid: Tid) -> Option<Tid> {
        let status = fs::read_to_string(self.folder().join(tid.to_string()).join("status")).ok()?;
        let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
        ids.split_whitespace().last()?.parse().ok().map(Tid::from_raw)
    }

    /// The first stack that is whole, or else the longest of a few.
    pub fn unwind(&self, tid: Tid) -> nix::Result<Calls> {
        let mut best = self.unwind_once(tid)?;
        for _ in 1..TRIES {
            if best.are_whole() {
                break;
            }
            let Ok(calls) = self.unwind_once(tid) else { break };
            if calls.are_whole() || calls.0.len() > best.0.len() {
                best = calls;
            }
        }
        Ok(best)
    }

    fn unwind_once(&self, tid: Tid) -> nix::Result<Calls> {
        let Capture { registers, stack } =
            Capture::of(&self.folder().join(tid.to_string()), tid, self.space.memory())?;
        let mut read = |address: u64| {
            let copied = word_in(&stack, address.wrapping_sub(registers.stack) as usize);
            copied.or_else(|| self.space.word(address)).ok_or(())
        };
        let mut cache = CacheNative::new();
        let mut frames = self.unwinder.iter_frames(
            registers.instruction,
            registers.for_unwinding(),
            &mut cache,
            &mut read,
        );
        let addresses = std::iter::from_fn(|| frames.next().ok().flatten()).take(DEEPEST);
        let places = addresses.map(|frame| frame.address_for_lookup()).filter_map(|address| {
            let loaded = self.space.code_at(address)?;
            Some(Place { binary: loaded.binary.clone(), address: address.wrapping_sub(loaded.bias) })
        });
        Ok(Calls(places.collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_binding_of_a_function_has_one_name() {
        for symbol in
            ["MPI_Win_lock", "PMPI_Win_lock", "pmpi_win_lock__", "MPI_WIN_LOCK", "mpi_win_lock_f08_"]
        {
            assert_eq!(mpi_name(symbol).as_deref(), Some("MPI_Win_lock"), "{symbol}");
        }
        assert_eq!(["MPIR_Wait", "mpi_helper", "MPI_", "main"].map(mpi_name), [None, None, None, None]);
    }
}
