//! How stacks are shown, and what is left when they cannot be read.

use std::time::Duration;

use rucx_tests::{Diagnosis, Host, Mpi, Process, Watched, run};

use crate::{finding, hang, job, note};

#[test]
fn the_insides_of_the_libraries_are_hidden_unless_asked_for() {
    let host = Host::alone();
    let _job = hang(job(Mpi::Mpich4, &host), Mpi::Mpich4, "mismatch", 3);
    finding(&host, &[], "mismatched_collective", &[2]);
    let say = |options: &[&str]| {
        let mut doctor = host.rucx();
        Process::spawn(doctor.args(["doctor", "-i", "300ms"]).args(options), Duration::from_secs(120)).wait()
    };
    let brief = say(&[]);
    let stacks = brief.stdout.split_once("Where they are:\n").unwrap_or_else(|| panic!("{brief}")).1;
    let starts: Vec<_> = stacks
        .lines()
        .map(|line| line.trim().split(" at ").next().unwrap().split(" (").next().unwrap())
        .collect();
    assert_eq!(
        starts,
        ["ranks 0 and 1", "MPI_Allreduce", "sum", "main", "rank 2", "MPI_Barrier", "main"],
        "{brief}"
    );
    let whole = say(&["--all-frames"]);
    assert!(whole.stdout.contains(" in libmpich.so"), "{whole}");
}

#[test]
fn a_sleep_that_a_stop_would_interrupt_goes_on() {
    let host = Host::alone();
    let _job = hang(job(Mpi::Mpich4, &host), Mpi::Mpich4, "sleep", 2);
    Diagnosis::once(
        || host.rucx(),
        &["--stacks", "never"],
        |it| it.note("pausing").is_some() || !it.findings().is_empty(),
    );
    for _ in 0..2 {
        let told = Diagnosis::by(host.rucx(), &[]);
        assert_eq!(told.at("hangs.c", "the sleep"), Some(vec![1]), "{told}");
    }
}

/// Only on this processor can a wait be started again that a thread has entered just before its stop.
#[cfg(target_arch = "x86_64")]
#[test]
fn an_event_loop_is_never_interrupted() {
    let host = Host::alone();
    let job = Watched::launch(job(Mpi::Mpich4, &host).env("LOOPS", "4"), Mpi::Mpich4, "threads", 2);
    for _ in 0..15 {
        assert!(run(host.rucx().args(["snapshot", "-i", "100ms"])).contains("threads.c"));
    }
    job.release();
}

fn a_sleeper_is_a_finding_once_it_has_been_seen_to_sleep_for_long(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "sleep", 2);
    let told = finding(&host, &[], "not_progressing", &[1]);
    assert!(
        told.to_string().contains("a rank is asleep while others wait for it; watching for 10 s"),
        "{told}"
    );
}

/// A process that lacks the capabilities of another may not trace it.
fn where_the_kernel_refuses_it_says_so_and_gives_the_rest(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "mismatch", 3);
    let powerless = || {
        let mut command = host.command("setpriv");
        command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(rucx_tests::prefix().join("bin/rucx"));
        command
    };
    let told = Diagnosis::once(powerless, &[], |it| !it.findings().is_empty());
    assert_eq!(
        (told.findings(), told.note("no_stacks")),
        (vec![("mismatched_collective", vec![2])], Some(vec![0, 1, 2]))
    );
    told.assert_says(&["the kernel "]);
}

fn a_rank_with_other_settings_is_listed(mpi: Mpi) {
    let host = Host::alone();
    let job = job(mpi, &host).wrapped_in([
        "sh",
        "-c",
        r#"[ ${PMI_RANK-$OMPI_COMM_WORLD_RANK} != 1 ] || export UCX_RNDV_THRESH=4K; exec "$0""#,
    ]);
    let job = Watched::launch(job, mpi, "resting", 3);
    note(&host, "differing", &[1])
        .assert_says(&[r#"UCX_RNDV_THRESH is \"auto\" on ranks 0 and 2; \"4K\" on rank 1"#]);
    job.release();
}

under_each!([mpich4: Mpich4, openmpi4: OpenMpi4] [
    a_sleeper_is_a_finding_once_it_has_been_seen_to_sleep_for_long,
    where_the_kernel_refuses_it_says_so_and_gives_the_rest,
    a_rank_with_other_settings_is_listed,
]);
