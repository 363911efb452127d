//! `rucx matrix`: runs the cases of a libfabric `ubertest` file through the safe Rust API.

mod args;
mod case;
mod client;
mod coordinator;
mod end;
mod export;
mod file;
mod protocol;
mod providers;
mod score;
mod server;
mod set;
mod supervisor;
mod syntax;
mod verdict;
mod words;

use std::process::ExitCode;

use rucx_ucs::Result;

pub use args::Args;

pub fn run(args: &Args) -> Result<ExitCode> {
    match &args.file {
        _ if args.end => end::run(),
        Some(path) => client::run(args, path),
        None => server::run(args),
    }
}
