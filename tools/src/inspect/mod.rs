//! Reads stacks and communicators out of running processes. They need do nothing for it, and get no signal.

mod binary;
mod capture;
mod communicators;
mod native;
mod python;
mod space;

use std::io::{self, ErrorKind};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use nix::unistd::Pid as Tid;
use rucx_ucs::identity::Pid;
use rucx_ucs::tree::snapshot::{Frame, Inspection, Membership, Snapshot, Thread};

use native::{Calls, Threads};
use python::PythonThread;
use space::{Binaries, Space};

/// One-sided calls may get on with no message that rucx sees, or spin on messages. Only a thread that is found in the
/// same one so many times, so far apart, is said to be in it.
const LOOKS_AT_WINDOWS: usize = 12;
const BETWEEN_LOOKS: Duration = Duration::from_millis(5);

/// Inspects each process, and gives up after `patience`: a library on a dead mount would hold the reader for ever.
pub fn within(patience: Duration, processes: Vec<(Pid, Option<Snapshot>)>) -> Vec<Inspection> {
    let ((done, inspections), count) = (mpsc::channel(), processes.len());
    let _ = thread::Builder::new().spawn(move || {
        let processes: Vec<_> = processes.iter().map(|(pid, snapshot)| (*pid, snapshot.as_ref())).collect();
        done.send(Inspector::default().trace(&processes).iter().map(Trace::resolve).collect())
    });
    inspections.recv_timeout(patience).unwrap_or_else(|_| {
        let obstacle =
            Some("reading them did not end; a file that it has mapped may be on a dead mount".into());
        vec![Inspection { obstacle, ..Inspection::default() }; count]
    })
}

/// Keeps what it has read of programs and libraries.
#[derive(Default)]
pub struct Inspector {
    binaries: Binaries,
}

/// What was read of a process. Finding its source lines takes longer, and can wait until the process has ended.
#[derive(Default)]
pub struct Trace {
    threads: Vec<Traced>,
    python: Vec<PythonThread>,
    communicators: Vec<Membership>,
    obstacle: Option<String>,
}

struct Traced {
    tid: Tid,
    inner_tid: Tid,
    calls: Calls,
    mpi_call: Option<String>,
}

impl Traced {
    fn is_at_window(&self) -> bool {
        self.mpi_call.as_ref().is_some_and(|call| call.starts_with("MPI_Win_"))
    }
}

impl Inspector {
    /// A trace of each process, which is given with its latest snapshot if it has one.
    pub fn trace(&mut self, processes: &[(Pid, Option<&Snapshot>)]) -> Vec<Trace> {
        let (mut traces, mut at_windows, mut interpreters) = (Vec::new(), Vec::new(), Vec::new());
        for (index, &(pid, snapshot)) in processes.iter().enumerate() {
            let mut trace = Trace::default();
            match Space::open(pid, &mut self.binaries).map(Threads::of) {
                Err(error) => trace.obstacle = Some(refusal(&error)),
                Ok(threads) => {
                    trace.read_threads(&threads);
                    trace.communicators.extend(
                        snapshot.into_iter().flat_map(|it| communicators::in_use(&threads.space, it)),
                    );
                    if threads.space.loaded.iter().any(|loaded| loaded.binary.is_python()) {
                        interpreters.push((index, pid));
                    }
                    if trace.threads.iter().any(Traced::is_at_window) {
                        at_windows.push((index, threads));
                    }
                }
            }
            traces.push(trace);
        }
        for _ in (1..LOOKS_AT_WINDOWS).take_while(|_| !at_windows.is_empty()) {
            thread::sleep(BETWEEN_LOOKS);
            at_windows.iter().for_each(|(index, threads)| traces[*index].confirm_window_calls(threads));
        }
        for batch in interpreters.chunks(thread::available_parallelism().map_or(1, usize::from)) {
            thread::scope(|scope| {
                let readers: Vec<_> = batch
                    .iter()
                    .map(|&(index, pid)| (index, scope.spawn(move || python::threads(pid))))
                    .collect();
                for (index, reader) in readers {
                    match reader.join().unwrap_or_else(|_| Err("Python's frames cannot be read".into())) {
                        Ok(threads) => traces[index].python = threads,
                        Err(why) => traces[index].obstacle = Some(why),
                    }
                }
            });
        }
        traces
    }
}

impl Trace {
    fn read_threads(&mut self, threads: &Threads) {
        for (index, tid) in threads.ids().into_iter().enumerate() {
            match threads.unwind(tid) {
                Ok(calls) => {
                    let inner_tid = threads.inner_id(tid).unwrap_or(tid);
                    self.threads.push(Traced { tid, inner_tid, mpi_call: calls.mpi_call(), calls });
                }
                Err(error) if index == 0 => self.obstacle = Some(refusal(&error.into())),
                // It has ended meanwhile.
                Err(_) => {}
            }
        }
    }

    fn confirm_window_calls(&mut self, threads: &Threads) {
        for traced in self.threads.iter_mut().filter(|traced| traced.is_at_window()) {
            // A stack that breaks off shows nothing.
            let has_left = |calls: Calls| match calls.mpi_call() {
                None => calls.are_whole() || !traced.calls.are_whole(),
                call => call != traced.mpi_call,
            };
            if threads.unwind(traced.tid).is_ok_and(has_left) {
                traced.mpi_call = None;
            }
        }
    }

    /// It keeps the main thread, those that are in the MPI or in rucx, and those that run the user's Python.
    pub fn resolve(&self) -> Inspection {
        let mut threads = Vec::new();
        for (index, traced) in self.threads.iter().enumerate() {
            let python = self.python.iter().find(|python| python.tid == Some(traced.inner_tid));
            let is_communicating = traced.mpi_call.is_some() || traced.calls.is_in_rucx();
            if index == 0 || is_communicating || python.is_some_and(PythonThread::runs_own_code) {
                // Python's frames stand for the interpreter's, and for all that called it.
                let native =
                    traced.calls.0.iter().take_while(|place| python.is_none() || !place.binary.is_python());
                let mut frames: Vec<Frame> =
                    native.flat_map(|place| place.binary.frames_at(place.address)).collect();
                frames.extend(python.into_iter().flat_map(|python| python.frames.clone()));
                threads.push(Thread { frames, mpi_call: traced.mpi_call.clone() });
            }
        }
        let is_apart =
            |python: &&PythonThread| self.threads.iter().all(|traced| Some(traced.inner_tid) != python.tid);
        let apart = self.python.iter().filter(is_apart).filter(|python| python.runs_own_code());
        threads.extend(apart.map(|python| Thread { frames: python.frames.clone(), mpi_call: None }));
        Inspection { threads, communicators: self.communicators.clone(), obstacle: self.obstacle.clone() }
    }
}

fn refusal(error: &io::Error) -> String {
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match (error.kind(), yama.trim()) {
        (ErrorKind::PermissionDenied, "1") => "the kernel lets only a process's ancestors trace it \
            (kernel.yama.ptrace_scope is 1); rucx run --watchdog is one"
            .into(),
        (ErrorKind::PermissionDenied, scope @ ("2" | "3")) => {
            format!("the kernel forbids tracing (kernel.yama.ptrace_scope is {scope})")
        }
        (ErrorKind::PermissionDenied, _) => {
            "the kernel refuses to let it be traced: it has a debugger already, \
            is not dumpable, or a container's rules forbid it"
                .into()
        }
        _ => format!("it could not be stopped or read: {error}"),
    }
}
