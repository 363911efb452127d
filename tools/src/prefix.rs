//! `rucx prefix`: the installed directory that is laid out as UCX's own would be.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use rucx_ucs::{Error, Result, Status};

use crate::output;

/// One of the files in `lib` that `rucx run` needs.
#[derive(Clone, Copy)]
pub enum Part {
    /// All of UCX's interface.
    Ucp,
    /// Answers the loader's searches for UCX. It is made from `audit/`.
    Audit,
    /// Wraps `MPI_Comm_spawn`. It is made from `spawn.c`.
    Spawn,
    /// What Valgrind should not report about an audited process.
    Suppressions,
}

/// Print the UCX-shaped prefix, with lib, include and bin, for building against rucx
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ./configure --with-ucx=\"$(rucx prefix)\"")]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    output::line(Prefix::find()?.folder.display())?;
    Ok(ExitCode::SUCCESS)
}

/// A directory whose `lib` holds the C libraries.
pub struct Prefix {
    folder: PathBuf,
    command: PathBuf,
}

impl Prefix {
    /// `P/lib/rucx`, for the program `P/bin/rucx`, wherever `P` has been moved.
    pub fn find() -> Result<Prefix> {
        let program = env::current_exe().map_err(|error| Error::os("find the rucx program", error))?;
        let root = program.ancestors().nth(2).unwrap_or(&program);
        let prefix = Prefix { folder: root.join("lib/rucx"), command: program.clone() };
        let missing = [Part::Ucp, Part::Audit, Part::Spawn, Part::Suppressions]
            .map(|part| prefix.file(part))
            .into_iter()
            .find(|file| !file.is_file());
        missing.map_or(Ok(prefix), |file| {
            Err(Status::NoElem.because(format!(
                "{} is missing. Cargo alone does not install the C libraries: run `pip install .` in \
                 rucx's source, or `make install PREFIX=P` and use P/bin/rucx",
                file.display()
            )))
        })
    }

    /// The `rucx` program that belongs to it.
    pub fn command(&self) -> PathBuf {
        self.command.clone()
    }

    pub fn file(&self, part: Part) -> PathBuf {
        self.folder.join("lib").join(match part {
            Part::Ucp => "libucp.so.0",
            Part::Audit => "librucx-audit.so",
            Part::Spawn => "librucx-spawn.so",
            Part::Suppressions => "librucx-audit.supp",
        })
    }
}
