//! `rucx run`: starts a program with rucx in the place of UCX, and makes its MPI use it.

mod program;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use rucx_ucs::identity::{Identity, Rank};
use rucx_ucs::{Result, Status};

use crate::output;
use crate::prefix::{Part, Prefix};

const OPEN_MPI_PML: &str = "OMPI_MCA_pml";
const MPICH_NETMOD: &str = "MPIR_CVAR_CH4_NETMOD";
/// The words that `spawn.c` puts before the command of a spawned process.
const SPAWN_PREFIX: &str = "RUCX_SPAWN_PREFIX";
/// Has `spawn_relay.h` say so if it cannot reach the children. It is for one rank, whose launcher is not on rucx.
const SPAWN_ADVICE: &str = "RUCX_SPAWN_ADVICE";
const VALGRIND_OPTIONS: &str = "VALGRIND_OPTS";
/// glibc passes over a longer entry of `LD_AUDIT` without a word.
const LONGEST_AUDIT_PATH: usize = 254;

/// A setting of an MPI: its value, and the variables that set it, of which we use the first.
type MpiSetting = (&'static str, &'static [&'static str]);

/// What makes each MPI send its messages through UCX. Open MPI declines a UCX that has neither InfiniBand nor a GPU
/// unless it is told to take any. Its windows are left alone: Debian turns `osc/ucx` off for its wrong atomics.
const CHOOSE_UCX: [MpiSetting; 4] = [
    ("ucx", &[OPEN_MPI_PML]),
    ("any", &["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_osc_ucx_tls"]),
    ("any", &["OMPI_MCA_pml_ucx_devices", "OMPI_MCA_opal_common_ucx_devices", "OMPI_MCA_osc_ucx_devices"]),
    ("ucx", &[MPICH_NETMOD, "MPICH_CH4_NETMOD"]),
];

/// Makes MPICH treat every rank as being on another host.
const NO_LOCAL: MpiSetting =
    ("1", &["MPIR_CVAR_NOLOCAL", "MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL"]);

/// Run a program that was built for UCX, such as a rank of an MPI job, on rucx
#[derive(clap::Args)]
#[command(after_help = "Example:\n  mpiexec -n 4 rucx run ./app")]
pub struct Args {
    /// Send MPICH's same-host messages through rucx too. Its shared-memory communicators then hold one
    /// rank each
    #[arg(long)]
    all_traffic: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (program, arguments) = args.command.split_first().ok_or(Status::InvalidParam)?;
    let prefix = Prefix::find()?;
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

fn is_set(names: &[&str], variable: impl Fn(&str) -> Option<OsString>) -> bool {
    names.iter().any(|name| variable(name).is_some())
}

/// The ways in which the messages of a rank with these variables do not go through rucx.
pub fn bypasses(variable: impl Fn(&str) -> Option<OsString> + Copy) -> Vec<String> {
    let mut notes = Vec::new();
    for name in [OPEN_MPI_PML, MPICH_NETMOD] {
        let choice = variable(name).unwrap_or_default().to_string_lossy().into_owned();
        let names_ucx = choice.trim_start_matches('^').split(',').any(|item| item.trim() == "ucx");
        if !choice.is_empty() && names_ucx == choice.starts_with('^') {
            notes.push(format!("{name}={choice} is set, so an MPI that reads it will not use rucx"));
        }
    }
    // The launcher of MPICH 5 sets PMI_HOSTNAME. That of Debian's 4.0, which has no shared memory of
    // its own, does not.
    let shares_a_host = variable("MPI_LOCALNRANKS").is_some_and(|ranks| ranks != "1");
    if is_set(&["PMI_HOSTNAME"], variable) && shares_a_host && !is_set(NO_LOCAL.1, variable) {
        notes.push(
            "this MPICH keeps messages between ranks on one host to itself; `rucx run --all-traffic` \
             sends them through rucx too"
                .to_owned(),
        );
    }
    notes
}
