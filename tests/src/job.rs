//! Launching `mpiexec -n N rucx run PROGRAM`.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use crate::evidence::{Evidence, Transport};
use crate::mpi::Mpi;
use crate::network::Host;
use crate::process::{Finished, Process};
use crate::setup::prefix;

/// An MPI job on rucx: by default two ranks, for at most a minute, under `rucx run --all-traffic`.
///
/// ```no_run
/// use rucx_tests::{Job, Mpi, Transport, scratch};
///
/// let folder = scratch();
/// let program = Mpi::Mpich4.compile("ring", folder.path());
/// let finished = Job::new(Mpi::Mpich4, Transport::Tcp).ranks(4).run([program]);
/// assert!(finished.stdout.contains("ring: ok"));
/// ```
pub struct Job<'a> {
    mpi: Mpi,
    transport: Transport,
    launcher: &'static str,
    ranks: usize,
    host: Option<&'a Host>,
    hosts: &'a [Host],
    limit: Duration,
    rucx: Option<PathBuf>,
    tuned: bool,
    on_rucx: bool,
    options: Vec<OsString>,
    wrapper: Vec<OsString>,
    spawned: usize,
    directory: Option<PathBuf>,
    environment: Vec<(OsString, OsString)>,
}

impl<'a> Job<'a> {
    /// A job that must use `transport` and no other.
    pub fn new(mpi: Mpi, transport: Transport) -> Self {
        Self {
            mpi,
            transport,
            launcher: "run",
            ranks: 2,
            host: None,
            hosts: &[],
            limit: Duration::from_secs(60),
            rucx: None,
            tuned: true,
            on_rucx: true,
            options: Vec::new(),
            wrapper: Vec::new(),
            spawned: 0,
            directory: None,
            environment: Vec::new(),
        }
    }

    /// Sets the number of ranks.
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// Runs the whole job on `host`, where the test can run other commands beside it.
    pub fn on(self, host: &'a Host) -> Self {
        Self { host: Some(host), ..self }
    }

    /// Deals the ranks out to these hosts in turn. Open MPI's need their launcher to listen on the cable.
    pub fn across(self, hosts: &'a [Host]) -> Self {
        Self { hosts, ..self }
    }

    /// Sets the time limit.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Launches with `oshrun`.
    pub fn openshmem(self) -> Self {
        Self { launcher: "oshrun", ..self }
    }

    /// Uses another installation's `rucx` command.
    pub fn rucx(self, command: PathBuf) -> Self {
        Self { rucx: Some(command), ..self }
    }

    /// Leaves out `UCX_TLS`, `OMPI_MCA_osc` and `--all-traffic`, as a new user would. The transport is then only expected.
    pub fn with_defaults(self) -> Self {
        Self { tuned: false, ..self }
    }

    /// Leaves out `rucx run`, so that the ranks load the MPI's own UCX.
    pub fn without_rucx(self) -> Self {
        Self { on_rucx: false, ..self }
    }

    /// Gives `rucx run` further options.
    pub fn options(self, options: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self { options: options.into_iter().map(Into::into).collect(), ..self }
    }

    /// Puts a command between `rucx run` and the program.
    pub fn wrapped_in(self, wrapper: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self { wrapper: wrapper.into_iter().map(Into::into).collect(), ..self }
    }

    /// Says how many more processes the ranks start with `MPI_Comm_spawn`. rucx must serve those too.
    pub fn spawning(self, spawned: usize) -> Self {
        Self { spawned, ..self }
    }

    /// Sets the working directory.
    pub fn directory(self, directory: PathBuf) -> Self {
        Self { directory: Some(directory), ..self }
    }

    /// Sets a variable for the launcher and the ranks.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.into(), value.as_ref().into()));
        self
    }

    /// Runs the job; see [`RunningJob::succeed`].
    pub fn run(self, program: impl IntoIterator<Item: AsRef<OsStr>>) -> Finished {
        self.spawn(program).succeed()
    }

    /// Starts the job. `program` is the command and its arguments.
    pub fn spawn(self, program: impl IntoIterator<Item: AsRef<OsStr>>) -> RunningJob {
        let rucx = self.rucx.unwrap_or_else(|| prefix().join("bin/rucx"));
        let mut words = vec![rucx.into_os_string(), "run".into()];
        let mut command = self.mpi.command(self.launcher, self.host);
        if self.tuned {
            words.push("--all-traffic".into());
            // Open MPI's windows go through rucx too, but for those of `MPI_Win_allocate_shared`.
            command.env("UCX_TLS", self.transport.tls()).env("OMPI_MCA_osc", "ucx,sm");
        }
        words.extend(self.options);
        if !self.on_rucx {
            words.clear();
        }
        words.extend(self.wrapper);
        words.extend(program.into_iter().map(|word| word.as_ref().into()));
        if self.hosts.is_empty() {
            command.arg(self.ranks.to_string()).args(&words);
        }
        for (rank, host) in self.hosts.iter().cycle().take(self.ranks).enumerate() {
            let on_host = host.command(&words[0]);
            command.args(if rank == 0 { &["1"][..] } else { &[":", "-n", "1"] });
            command.arg(on_host.get_program()).args(on_host.get_args()).args(&words[1..]);
        }
        if let Some(directory) = self.directory {
            command.current_dir(directory);
        }
        let evidence = Evidence::default();
        let process = Process::spawn(evidence.watch(&mut command).envs(self.environment), self.limit);
        RunningJob { process, evidence, processes: self.ranks + self.spawned, transport: self.transport }
    }
}

/// A job that has started. Dropping it ends the job.
pub struct RunningJob {
    /// The launcher, whose output is the ranks'.
    pub process: Process,
    /// The ranks' logs.
    pub evidence: Evidence,
    processes: usize,
    transport: Transport,
}

impl RunningJob {
    /// Waits for the job, and asserts that it succeeded and that rucx served every rank over the job's transport.
    pub fn succeed(self) -> Finished {
        let finished = self.process.succeed();
        self.evidence.assert_served(self.processes, self.transport);
        finished
    }
}
