//! Stuck jobs in Python.

use std::time::Duration;

use rucx_tests::{Diagnosis, Host, Mpi, Process, consumers_python, prefix, python_program, scratch};
use tempfile::TempDir;

use crate::{finding, job};

const PROGRAM: &str = "python/stuck.py";

fn an_mpi4py_job_is_traced_to_its_lines(mpi: Mpi) {
    let host = Host::alone();
    let program = python_program("stuck");
    let mut job = job(mpi, &host).ranks(3).limit(Duration::from_secs(200)).spawn([
        "python",
        program.to_str().unwrap(),
        "mpi4py",
    ]);
    job.process.wait_for_output("stuck");
    let told = finding(&host, &[], "skipped_collective", &[2]);
    let places = ["the barrier", "the receive"].map(|comment| told.at(PROGRAM, comment));
    assert_eq!(places, [Some(vec![0, 1]), Some(vec![2])], "{told}");
}

under_each!([mpich4: Mpich4, openmpi4: OpenMpi4] [an_mpi4py_job_is_traced_to_its_lines]);

/// The job's processes all end with the one that is returned.
fn stuck(host: &Host, case: &str) -> Option<(Process, TempDir)> {
    let (mut command, folder) = (host.command("unshare"), scratch());
    command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
    command
        .arg(prefix().join("bin/rucx"))
        .arg("run")
        .arg(consumers_python()?)
        .arg(python_program("stuck"))
        .arg(case);
    command.current_dir(&folder).env("TMPDIR", folder.path()).env("UCXPY_IFNAME", "lo");
    let mut process = Process::spawn(&mut command, Duration::from_secs(200));
    process.wait_for_output("stuck\n");
    Some((process, folder))
}

#[test]
fn a_nixl_transfer_from_a_stopped_agent_is_traced_to_its_line() {
    let host = Host::alone();
    let Some(_job) = stuck(&host, "nixl") else { return };
    let told = Diagnosis::once(|| host.rucx(), &[], |it| it.at(PROGRAM, "the poll").is_some());
    assert_eq!(told.findings(), [("stopped", vec![])], "{told}");
    told.assert_says(&["nixl_agents.py", r#""function": "serve""#]);
}

#[test]
fn a_dask_task_that_never_ends_is_traced_to_its_line() {
    let host = Host::alone();
    let Some(_job) = stuck(&host, "dask") else { return };
    let told =
        Diagnosis::once(|| host.rucx(), &["--stacks", "always"], |it| it.at(PROGRAM, "the task").is_some());
    assert!(told.at(PROGRAM, "the result").is_some() && told.findings().is_empty(), "{told}");
}
