//! Python's frames, read without stopping the interpreter.

use nix::unistd::Pid as Tid;
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};
use rucx_ucs::identity::Pid;
use rucx_ucs::tree::snapshot::Frame;

/// A read fails if the interpreter changes a stack under it.
const TRIES: usize = 5;

pub struct PythonThread {
    /// Known from Python 3.11 on.
    pub tid: Option<Tid>,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

impl PythonThread {
    /// False for a thread that runs nothing but installed packages, such as an idle one of a pool.
    pub fn runs_own_code(&self) -> bool {
        let is_installed = |file: &str| file.contains("/lib/python") || file.contains("/lib64/python");
        self.frames.iter().filter_map(|frame| frame.file.as_deref()).any(|file| !is_installed(file))
    }
}

pub fn threads(pid: Pid) -> Result<Vec<PythonThread>, String> {
    let config =
        Config { blocking: LockingStrategy::NonBlocking, collect_thread_names: false, ..Config::default() };
    let failed = |error| format!("Python's frames cannot be read: {error}");
    let mut spy = PythonSpy::new(pid.0 as _, &config).map_err(failed)?;
    let traces =
        (1..TRIES).fold(spy.get_stack_traces(), |traces, _| traces.or_else(|_| spy.get_stack_traces()));
    let frame = |frame: py_spy::Frame| Frame {
        function: frame.name,
        is_internal: frame.filename.starts_with("<frozen "),
        file: Some(frame.filename),
        line: u32::try_from(frame.line).ok().filter(|line| *line > 0),
        module: None,
    };
    let threads = traces.map_err(failed)?.into_iter().map(|trace| PythonThread {
        tid: trace.os_thread_id.map(|id| Tid::from_raw(id as _)),
        frames: trace.frames.into_iter().map(frame).collect(),
    });
    Ok(threads.collect())
}
