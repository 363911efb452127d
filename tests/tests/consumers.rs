//! The unmodified wheels of NIXL, UCXX and Dask under `rucx run`. Each job's logs prove who served it, and over what.

use std::ffi::OsStr;
use std::time::Duration;

use rucx_tests::Transport::{Shm, Tcp};
use rucx_tests::{
    Evidence, Finished, Process, Transport, consumers_python, loopback_only, prefix, python_program, scratch,
};

const LIMIT: Duration = Duration::from_secs(200);

/// Runs the consumers' Python, which must succeed. `None` if that is not installed.
fn python(
    transport: Transport,
    arguments: impl IntoIterator<Item: AsRef<OsStr>>,
) -> Option<(Finished, Evidence)> {
    let (evidence, folder) = (Evidence::default(), scratch());
    let mut command = loopback_only(prefix().join("bin/rucx"));
    command.arg("run").arg(consumers_python()?).args(arguments).current_dir(&folder);
    command.env("TMPDIR", folder.path()).env("UCXPY_IFNAME", "lo");
    // Shared memory is what a user gets who sets nothing.
    match transport {
        Shm => command.env_remove("UCX_TLS"),
        _ => command.env("UCX_TLS", transport.tls()),
    };
    Some((Process::spawn(evidence.watch(&mut command), LIMIT).succeed(), evidence))
}

/// Runs a case of one of our programs, in which rucx must connect so many `processes`.
fn run_case(program: &str, case: &str, processes: usize, transport: Transport) {
    let Some((finished, evidence)) = python(transport, [python_program(program).as_os_str(), case.as_ref()])
    else {
        return;
    };
    assert!(finished.stdout.contains(&format!("{case}: ok")), "{finished}");
    evidence.assert_served(processes, transport);
}

/// Defines, for each case of a program, a module with a test over each transport.
macro_rules! cases {
    ($program:ident: $($case:ident: $processes:literal),* $(,)?) => {
        mod $program {$(
            mod $case {
                #[test]
                fn shm() {
                    crate::run_case(stringify!($program), stringify!($case), $processes, crate::Shm);
                }

                #[test]
                fn tcp() {
                    crate::run_case(stringify!($program), stringify!($case), $processes, crate::Tcp);
                }
            }
        )*}
    };
}

mod quick {
    use super::*;

    #[test]
    fn nixl_writes_and_reads_scattered_blocks() {
        run_case("nixl_transfers", "write_and_read", 2, Shm);
    }

    #[test]
    fn a_dask_cluster_computes() {
        run_case("dask_cluster", "compute", 3, Shm);
    }
}

cases! { nixl_transfers:
    write_and_read: 2,
    no_progress_thread: 2,
    scatter_gather: 2,
    thread_pool: 2,
    sleeping_target: 2,
    own_memory: 0,
    notifications: 2,
    death_during_read: 3,
    death_during_write: 3,
    death_while_idle: 3,
    orderly_exit: 2,
    deregistered: 2,
    partly_deregistered: 2,
    abandoned: 2,
}

cases! { ucxx_wakeup: idle_round_trips: 2 }

cases! { dask_cluster: killed_worker: 4 }

/// The others in the wheel look up a route to the internet, or name an address outside the host. Of these, the ones
/// that are left out do so too, or need a GPU. `test_stress` overruns its own limit on two cores, on UCX too.
#[test]
fn the_loopback_tests_in_the_distributed_ucxx_wheel_pass() {
    let modules = ["distributed_ucxx.tests.test_comms", "distributed_ucxx.tests.test_ucxx"];
    let left_out = "not (unreachable or test_ucxx_protocol or cuda or cudf or cupy or numba or stress)";
    let pytest = ["-m", "pytest", "-p", "no:cacheprovider", "-k", left_out, "--pyargs"];
    let Some((finished, evidence)) = python(Shm, pytest.into_iter().chain(modules)) else { return };
    assert!(finished.stdout.contains(" 13 passed, "), "{finished}");
    // The tests' own process, and two workers in each of four clusters.
    evidence.assert_served(9, Shm);
}
