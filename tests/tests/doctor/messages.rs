//! Faults in a program's own messages, ranks that have stopped or died, and traffic that cannot be seen.

use std::time::Duration;

use rucx_tests::Transport::{Shm, Tcp};
use rucx_tests::{Diagnosis, Finished, Host, Job, Mpi, Process, Watched, run, scratch, wait_until};
use rustix::process::Signal;

use crate::finding;

fn doctor(host: &Host, arguments: &[&str]) -> Finished {
    Process::spawn(host.rucx().args(["doctor", "-i", "300ms"]).args(arguments), Duration::from_secs(60))
        .wait()
}

fn assert_diagnosis(host: &Host, kind: &str, ranks: &[u64], phrases: &[&str]) {
    finding(host, &[], kind, ranks);
    let told = doctor(host, &[]);
    assert!(phrases.iter().all(|phrase| told.stdout.contains(phrase)), "expected {phrases:?} in: {told}");
}

fn head_to_head_sends(mpi: Mpi) {
    let host = Host::alone();
    let _job = Watched::start(&host, mpi, Shm, "head_to_head", 3);
    let phrases = ["all are sending", "to send 16 MiB to rank 2 (tag 5, MPI_COMM_WORLD)"];
    assert_diagnosis(&host, "deadlock", &[1, 2], &phrases);
}

fn three_rank_cycle(mpi: Mpi) {
    let host = Host::alone();
    let job = Watched::start(&host, mpi, Shm, "cycle", 4);
    assert_diagnosis(&host, "deadlock", &[0, 1, 2], &["to receive 4 B from rank 0 (tag 9, MPI_COMM_WORLD)"]);

    // Snapshots taken a few ranks at a time, as on many hosts, give the same answer once the job is gone.
    let saved = scratch();
    for pids in job.pids.chunks(2) {
        let pids = pids.iter().map(u32::to_string);
        run(host.rucx().args(["snapshot", "-i", "300ms", "-o"]).arg(saved.path()).args(pids));
    }
    drop(job);
    let told = Diagnosis::by(host.rucx(), &[saved.path().to_str().unwrap()]);
    assert_eq!(told.findings(), [("deadlock", vec![0, 1, 2])], "{told}");
}

fn wrong_tag(mpi: Mpi) {
    let host = Host::alone();
    let _job = Watched::start(&host, mpi, Shm, "wrong_tag", 3);
    let phrases = ["from rank 2 (tag 8, MPI_COMM_WORLD)", "ago (tag 7, MPI_COMM_WORLD)"];
    assert_diagnosis(&host, "wrong_tag", &[1, 2], &phrases);
}

fn stopped_rank(mpi: Mpi) {
    let host = Host::alone();
    let job = Watched::start(&host, mpi, Shm, "stopped", 3);
    job.wait_until_stopped(1);
    let remedy = format!("kill -CONT {}", job.pids[1]);
    assert_diagnosis(&host, "stopped", &[1], &[&remedy, "to receive 4 B from rank 1 (tag 3"]);
    job.signal(1, Signal::CONT);
    job.release();
}

fn forced_tcp(mpi: Mpi) {
    let host = Host::alone();
    let job = Watched::start(&host, mpi, Tcp, "chatter", 2);
    assert_diagnosis(&host, "local_tcp", &[0, 1], &["shm was rejected", "UCX_TLS=tcp,self"]);
    job.release();
}

fn healthy_job(mpi: Mpi) {
    let host = Host::alone();
    let mut job = Watched::start(&host, mpi, Shm, "healthy", 4);
    job.job.process.wait_for_output("computing");
    // Only once the others look as stuck as they ever will does silence prove anything.
    wait_until("three ranks wait for the fourth", || {
        let screen = run(host.rucx().args(["top", "-i", "300ms"]));
        (screen.matches(" waiting ").count(), screen.matches(" computing ").count()) == (3, 1)
    });
    let told = doctor(&host, &[&job.pids[0].to_string()]);
    assert!(told.status.success() && told.stdout.contains("4 rucx processes"), "{told}");
    assert!(
        told.stdout.contains("Who waits for whom:") && told.stdout.contains("waiting for rank 3"),
        "{told}"
    );
    assert_eq!(Diagnosis::by(host.rucx(), &[]).findings(), []);
    job.release();
}

under_each!([mpich4: Mpich4, openmpi4: OpenMpi4] [
    head_to_head_sends, three_rank_cycle, wrong_tag, stopped_rank, forced_tcp, healthy_job,
]);

/// Their tags are laid out by other releases.
#[test]
fn the_newer_mpis_tags_are_decoded_too() {
    [Mpi::Mpich5, Mpi::OpenMpi5].into_iter().filter(|mpi| mpi.is_available()).for_each(three_rank_cycle);
}

/// MPICH's launcher ends a job when a rank dies, so it is stopped meanwhile.
#[test]
fn a_killed_rank_is_named() {
    let host = Host::alone();
    let mut job = Watched::start(&host, Mpi::Mpich4, Shm, "backlog", 2);
    job.job.process.wait_for_output("holding");
    job.signal_launcher(Signal::STOP);
    job.signal(0, Signal::KILL);
    assert_diagnosis(&host, "dead_peer", &[0], &["has died", "rank 1 ("]);
    job.signal_launcher(Signal::CONT);
}

/// The pids in the note of this kind, if there is one.
fn noted(host: &Host, arguments: &[&str], kind: &str) -> Vec<u64> {
    let Diagnosis { report, .. } = Diagnosis::by(host.rucx(), arguments);
    let notes = report["notes"].as_array().unwrap().iter().filter(|note| note["kind"] == kind);
    let processes = notes.flat_map(|note| note["processes"].as_array().unwrap());
    processes.map(|process| process["pid"].as_u64().unwrap()).collect()
}

fn sorted_pids(job: &Watched) -> Vec<u64> {
    let mut pids: Vec<_> = job.pids.iter().map(|&pid| u64::from(pid)).collect();
    pids.sort();
    pids
}

#[test]
fn a_job_on_ucx_is_pointed_out() {
    let host = Host::alone();
    let job = Job::new(Mpi::Mpich4, Shm).on(&host).without_rucx();
    let job = Watched::launch(job, Mpi::Mpich4, "resting", 2);
    let pids = sorted_pids(&job);
    assert_eq!(noted(&host, &[], "on_ucx"), pids);
    assert_eq!(noted(&host, &[&pids[0].to_string()], "on_ucx"), pids[..1]);
    assert!(noted(&Host::alone(), &[], "on_ucx").is_empty());
}

#[test]
fn mpich5_on_its_own_transport_is_pointed_out() {
    if Mpi::Mpich5.is_available() {
        let [own, all] = [Host::alone(), Host::alone()];
        let job = Job::new(Mpi::Mpich5, Shm).on(&own).with_defaults();
        let job = Watched::launch(job, Mpi::Mpich5, "resting", 2);
        let _all_traffic = Watched::start(&all, Mpi::Mpich5, Shm, "resting", 2);
        assert_eq!(noted(&own, &[], "bypassed"), sorted_pids(&job));
        let told = doctor(&own, &[]);
        assert!(told.status.code() == Some(2) && !told.stdout.contains("No findings"), "{told}");
        assert!(told.stdout.contains("--all-traffic"), "{told}");
        assert!(noted(&all, &[], "bypassed").is_empty() && noted(&all, &[], "on_ucx").is_empty());
    }
}

#[test]
fn top_shows_who_talks_to_whom() {
    let host = Host::alone();
    let job = Watched::start(&host, Mpi::Mpich4, Shm, "chatter", 2);
    let screen = run(host.rucx().args(["top", "-i", "300ms"]));
    assert_eq!(screen.matches("communicating").count(), 2, "{screen}");
    let flow = screen.lines().find(|line| line.starts_with("rank 0")).unwrap_or_else(|| panic!("{screen}"));
    let cells: Vec<_> = flow.split_whitespace().collect();
    assert!(cells[3..5] == ["rank", "1"] && cells[6] != "0" && flow.contains("shm/"), "{screen}");
    job.release();
}

#[test]
fn what_cannot_be_looked_at_is_an_error_not_a_finding() {
    let host = Host::alone();
    let nothing = doctor(&host, &[]);
    assert!(nothing.status.code() == Some(2) && nothing.stdout.contains("0 rucx processes"), "{nothing}");
    let ours = std::process::id().to_string();
    for (subject, cause) in [(&*ours, "is not a rucx process"), ("Cargo.toml", "as a snapshot")] {
        let refused = doctor(&host, &[subject]);
        assert!(refused.status.code() == Some(2) && refused.stderr.contains(cause), "{refused}");
    }
}
