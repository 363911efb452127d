//! What becomes of an operation's failure: a status, a line in the log, or the end of the process.

use rucx_ucp::raw::Outcome;
use rucx_ucp::settings::UnhandledErrors;
use rucx_ucs::{Error, Status};

use crate::abi::ucs_status_t;
use crate::boundary::{end_process, inherited, mpi, repeats, report};
use crate::handles::endpoint::Endpoint;
use crate::handles::request::Operation;
use crate::handles::worker::Worker;

/// The status of an operation that has ended.
#[inline(always)]
pub fn settle(worker: &Worker, operation: Operation, outcome: Outcome) -> ucs_status_t {
    match outcome.error {
        Some(error) => failed(worker, operation.name(), error, outcome.unhandled),
        None => ucs_status_t::OK,
    }
}

/// The status of an operation that has not started.
#[cold]
#[inline(never)]
pub fn refused(
    worker: &Worker,
    endpoint: Option<&Endpoint>,
    operation: Operation,
    error: Error,
) -> ucs_status_t {
    // The raw layer's status for this would pass for a lost peer.
    if !worker.epoch.is_current() {
        return report(inherited());
    }
    let unhandled = is_loss(&error) && endpoint.is_some_and(|endpoint| !endpoint.handles_errors());
    failed(worker, operation.name(), error, unhandled)
}

/// MPICH reports a failed receive as a success, so an MPI that has not asked for errors must not go on.
#[cold]
#[inline(never)]
pub fn failed(worker: &Worker, what: &str, error: Error, unhandled: bool) -> ucs_status_t {
    let ends = || match worker.on_unhandled {
        UnhandledErrors::Auto => mpi::is_loaded(),
        choice => choice == UnhandledErrors::Exit,
    };
    if unhandled && ends() {
        end_process(format_args!(
            "{what} failed: {error}. Ending this process, since the endpoint has no error handling \
                 (UCX_UNHANDLED_ERRORS=return gives the program the status instead)"
        ));
    }
    match error.status() {
        Status::Canceled | Status::MessageTruncated | Status::NoResource => error.status().into(),
        status if repeats::is_repeat(&error) => {
            rucx_ucs::debug!("{what}: {error}");
            status.into()
        }
        _ => report(error.context(what)),
    }
}

fn is_loss(error: &Error) -> bool {
    use Status::*;
    matches!(error.status(), ConnectionReset | EndpointTimeout | Unreachable | NotConnected | Rejected)
}
