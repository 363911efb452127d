//! The `rucx` command.

mod chart;
mod doctor;
mod info;
mod inspect;
mod manuals;
mod matrix;
mod meeting;
mod mpi_settings;
mod output;
mod partner;
mod perf;
mod prefix;
mod region;
mod run;
mod settings;
mod snapshot;
mod top;
mod vfs;
mod watchdog;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use rucx_ucs::Result;

/// Run programs on rucx, measure it, and see what it is doing
#[derive(Parser)]
#[command(name = "rucx", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Info(info::Args),
    Perf(Box<perf::Args>),
    Matrix(Box<matrix::Args>),
    Doctor(doctor::Args),
    Top(top::Args),
    Snapshot(snapshot::Args),
    Vfs(vfs::Args),
    Prefix(prefix::Args),
    Completions(manuals::CompletionsArgs),
    Man(manuals::ManArgs),
}

impl Command {
    fn run(self) -> Result<ExitCode> {
        match self {
            Command::Run(args) => run::run(args),
            Command::Info(args) => info::run(args),
            Command::Perf(args) => perf::run(*args),
            Command::Matrix(args) => matrix::run(&args),
            Command::Doctor(args) => doctor::run(args),
            Command::Top(args) => top::run(args),
            Command::Snapshot(args) => snapshot::run(args),
            Command::Vfs(args) => vfs::run(args),
            Command::Prefix(args) => prefix::run(args),
            Command::Completions(args) => manuals::completions(args, Cli::command()),
            Command::Man(args) => manuals::man(args, Cli::command()),
        }
    }
}

/// The command line. Under the name of one of UCX's tools, it is that of the matching command, with that
/// tool's defaults.
fn arguments() -> Vec<OsString> {
    let mut given = env::args_os();
    let program = given.next().unwrap_or_default();
    let start: &[&str] = match Path::new(&program).file_name().and_then(|name| name.to_str()) {
        Some("ucx_info") => &["rucx", "info", "-P", "self"],
        Some("ucx_perftest") => &["rucx", "perf", "--as-ucx-perftest"],
        Some("ucx_vfs") => &["rucx", "vfs"],
        _ => &["rucx"],
    };
    start.iter().map(OsString::from).chain(given).collect()
}

fn main() -> ExitCode {
    Cli::parse_from(arguments()).command.run().unwrap_or_else(|error| {
        output::note(error);
        ExitCode::FAILURE
    })
}
