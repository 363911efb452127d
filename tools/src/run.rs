//! `rucx run`: starts a program with rucx in the place of UCX, and makes its MPI use it.

mod program;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitCode};

use rucx_ucs::identity::{Identity, Rank};
use rucx_ucs::{Result, Status};

use crate::mpi_settings::{CHOOSE_UCX, NO_LOCAL, bypasses, is_set};
use crate::output;
use crate::prefix::{Part, Prefix};
use crate::watchdog::{self, Watchdog};

/// The words that `spawn.c` puts before the command of a spawned process.
const SPAWN_PREFIX: &str = "RUCX_SPAWN_PREFIX";
/// Has `spawn_relay.h` say so if it cannot reach the children. It is for one rank, whose launcher is not on rucx.
const SPAWN_ADVICE: &str = "RUCX_SPAWN_ADVICE";
const VALGRIND_OPTIONS: &str = "VALGRIND_OPTS";
/// glibc passes over a longer entry of `LD_AUDIT` without a word.
const LONGEST_AUDIT_PATH: usize = 254;

/// Run a program that was built for UCX, such as a rank of an MPI job, on rucx
#[derive(clap::Args)]
#[command(after_help = "Example:\n  mpiexec -n 4 rucx run ./app")]
pub struct Args {
    /// Send MPICH's same-host messages through rucx too. Its shared-memory communicators then hold one
    /// rank each
    #[arg(long)]
    all_traffic: bool,

    /// Save snapshots with stacks in DIR when nothing has moved for TIME, such as 10m, or when the job is ended.
    /// Read them with rucx doctor DIR
    #[arg(long, num_args = 2, value_names = ["TIME", "DIR"], action = clap::ArgAction::Set)]
    watchdog: Vec<OsString>,

    /// End with this process, which is the parent and a watchdog
    #[arg(long, hide = true, conflicts_with = "watchdog")]
    watched_by: Option<i32>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (program, arguments) = args.command.split_first().ok_or(Status::InvalidParam)?;
    let prefix = Prefix::find()?;
    if let [time, dir] = &args.watchdog[..] {
        let mut watched = Command::new(prefix.command());
        watched.args(["run", "--watched-by", &process::id().to_string()]);
        watched.args(args.all_traffic.then_some("--all-traffic")).arg("--").args(&args.command);
        return Watchdog::new(time, dir)?.watch(&mut watched);
    }
    args.watched_by.map_or(Ok(()), watchdog::end_with)?;
    let mut variables = vec![
        loader_list("LD_AUDIT", &prefix.file(Part::Audit))?,
        loader_list("LD_PRELOAD", &prefix.file(Part::Spawn))?,
        (SPAWN_PREFIX, spawn_prefix(&prefix, &args)),
        (VALGRIND_OPTIONS, valgrind_options(&prefix)),
    ];
    let given = |name: &str| env::var_os(name);
    for (value, names) in CHOOSE_UCX.into_iter().chain(args.all_traffic.then_some(NO_LOCAL)) {
        if !is_set(names, given) {
            variables.push((names[0], value.into()));
        }
    }
    // With `-pmi-port`, MPICH's launcher gives no rank but this.
    let is_first = Identity::ours().rank.map_or(given("PMI_ID") == Some("0".into()), |rank| rank == Rank(0));
    if is_first && given(SPAWN_PREFIX).is_none() {
        variables.push((SPAWN_ADVICE, "y".into()));
    }
    if Identity::ours().rank.is_none_or(|rank| rank == Rank(0)) {
        let added = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        bypasses(|name| added(name).or_else(|| given(name))).into_iter().for_each(output::note);
    }
    if let Some(obstacle) = program::obstacle(program.as_ref()) {
        output::note(format_args!("{} {obstacle}", program.display()));
    }

    let start = |program: &Path| Command::new(program).args(arguments).envs(variables.clone()).exec();
    let mut error = start(program.as_ref());
    // Open MPI looks in the working directory for a program that is not on the path.
    if error.kind() == ErrorKind::NotFound && Path::new(program).is_file() {
        error = start(&Path::new(".").join(program));
    }
    output::note(format_args!("cannot run {program:?}: {error}"));
    // A shell's statuses for the same two failures.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

/// The loader's variable `name`, with `library` after the user's own: a profiler has to come first.
fn loader_list(name: &'static str, library: &Path) -> Result<(&'static str, OsString)> {
    let path = library.as_os_str();
    if path.to_string_lossy().contains([' ', ':']) || path.len() > LONGEST_AUDIT_PATH {
        return Err(Status::InvalidParam.because(format!(
            "the loader cannot be given {library:?}: install rucx under a path with no space or colon, \
             so that this one has at most {LONGEST_AUDIT_PATH} bytes"
        )));
    }
    let given = env::var_os(name).unwrap_or_default();
    // An outer `rucx run`, perhaps of another installation, has added its own.
    let is_users = |entry: &&[u8]| {
        !entry.is_empty() && Path::new(OsStr::from_bytes(entry)).file_name() != library.file_name()
    };
    let separates = |byte: &u8| *byte == b':' || (*byte == b' ' && name == "LD_PRELOAD");
    let entries: Vec<_> =
        given.as_bytes().split(separates).filter(is_users).chain([path.as_bytes()]).collect();
    Ok((name, OsString::from_vec(entries.join(&b':'))))
}

fn valgrind_options(prefix: &Prefix) -> OsString {
    let mut options = env::var_os(VALGRIND_OPTIONS).unwrap_or_default();
    options.push(if options.is_empty() { "--suppressions=" } else { " --suppressions=" });
    options.push(prefix.file(Part::Suppressions));
    options
}

/// This command line up to the program. No word has a space in it, or [`loader_list`] would have failed.
fn spawn_prefix(prefix: &Prefix, args: &Args) -> OsString {
    let mut words = prefix.command().into_os_string();
    words.push(if args.all_traffic { " run --all-traffic --" } else { " run --" });
    words
}
