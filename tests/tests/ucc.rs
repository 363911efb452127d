//! UCC on rucx, with the real `libucs` that it is built on.
//!
//! Open MPI's own messages keep to its own transports here, so all that rucx logs is UCC's work.

use std::process::Command;
use std::time::Duration;

use rucx_tests::Transport::{Shm, Tcp};
use rucx_tests::{
    Evidence, Process, Transport, loopback_only, prefix, repository, run, scratch, ucc_environment,
};

const RANKS: usize = 3;

/// Runs `tests/programs/<name>.c`, which checks its own data, and returns what the ranks printed.
fn run_job(name: &str, transport: Transport, options: &str) -> Option<String> {
    let (ucc, folder) = (ucc_environment()?, scratch());
    let program = folder.path().join(name);
    run(Command::new(ucc.join("bin/mpicc"))
        .envs([("OMPI_CC", "cc".into()), ("LD_RUN_PATH", ucc.join("lib"))])
        .args(["-O1", "-Wall", "-Werror"])
        .arg(repository().join(format!("tests/programs/{name}.c")))
        .args(["-lucc", "-o"])
        .arg(&program));

    let mut job = loopback_only(ucc.join("bin/mpiexec"));
    job.args("--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca osc ^ucx".split(' '));
    job.args(options.split_whitespace()).args(["-n", &RANKS.to_string()]);
    job.arg(prefix().join("bin/rucx")).arg("run").arg(program);
    job.envs([("UCX_TLS", transport.tls()), ("UCC_TLS", "ucp"), ("UCC_COLL_TRACE", "info")]);
    let evidence = Evidence::default();
    let finished = Process::spawn(evidence.watch(&mut job), Duration::from_secs(100)).succeed();
    assert!(finished.stdout.contains(&format!("{name}: ok")), "{finished}");
    evidence.assert_served(RANKS, transport);
    Some(finished.stdout)
}

fn serves_open_mpis_collectives(transport: Transport) {
    let options = "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100";
    let Some(trace) = run_job("allreduce", transport, options) else { return };
    let sums = trace.lines().filter(|line| line.contains("Allreduce sum") && line.contains("TL_UCP"));
    assert!(sums.count() >= 4, "{trace}");
}

#[test]
fn its_own_interface_works_over_shm() {
    run_job("ucc_collectives", Shm, "");
}

#[test]
fn its_own_interface_works_over_tcp() {
    run_job("ucc_collectives", Tcp, "");
}

#[test]
fn it_serves_open_mpis_collectives_over_shm() {
    serves_open_mpis_collectives(Shm);
}

#[test]
fn it_serves_open_mpis_collectives_over_tcp() {
    serves_open_mpis_collectives(Tcp);
}
