//! Slow jobs, and healthy ones.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use rucx_tests::Transport::Tcp;
use rucx_tests::{Diagnosis, Host, Job, Mpi, RunningJob, Watched, repository, run, scratch, wait_until};

use crate::{job, note};

const LOOKS: usize = 100;
const LONG: Duration = Duration::from_secs(500);

fn a_straggler_is_named_with_its_cost(mpi: Mpi) {
    let host = Host::alone();
    let job = Watched::launch(job(mpi, &host).env("SLOW", "last"), mpi, "uneven", 2);
    note(&host, "straggler", &[1])
        .assert_says(&["rank 1 is a straggler, which costs the job ", "most of all for rank 1"]);
    wait_until("top shows that rank 0 waits more than rank 1", || {
        let screen = run(host.rucx().args(["top", "-i", "500ms"]));
        let share = |line: &str| line.split_whitespace().nth(5)?.strip_suffix('%')?.parse::<u32>().ok();
        let shares: Vec<_> = screen.lines().skip(2).take(2).filter_map(share).collect();
        matches!(shares[..], [waiter, straggler] if waiter > straggler)
    });
    job.release();
}

fn a_link_that_is_far_slower_than_its_like_is_named(mpi: Mpi) {
    let hosts = Host::named_pair(["a", "b"]);
    let shape = format!("qdisc add dev {} root tbf rate 20mbit burst 64k latency 100ms", Host::DEVICE);
    run(hosts[0].command("tc").args(shape.split(' ')));
    // Open MPI's ranks reach their launcher over the cable.
    let job = Job::new(mpi, Tcp).on(&hosts[0]).across(&hosts).env("SLOW", "link");
    let job = job.env("PMIX_MCA_ptl_base_if_include", Host::DEVICE);
    let job = Watched::launch(job.env("PMIX_MCA_ptl_base_remote_connections", "1"), mpi, "uneven", 2);
    wait_until("the doctor names the link", || {
        let saved = scratch();
        hosts.iter().for_each(|host| {
            _ = run(host.rucx().args(["snapshot", "--no-stacks", "-i", "100ms", "-o"]).arg(saved.path()))
        });
        let told = Diagnosis::by(hosts[0].rucx(), &[saved.path().to_str().unwrap()]);
        let direction = format!("from rank 0 (a:{}) to rank 1 (b:{}) over tcp", job.pids[0], job.pids[1]);
        told.note("slow_link").inspect(|_| told.assert_says(&["a link is far slower", &direction])).is_some()
    });
    job.release();
}

under_each!([mpich4: Mpich4, openmpi4: OpenMpi4] [
    a_straggler_is_named_with_its_cost,
    a_link_that_is_far_slower_than_its_like_is_named,
]);

/// Looks at a job of two ranks, which is started again whenever it has ended. Returns the looks that saw both.
fn look_often(host: &Host, start: impl Fn() -> RunningJob) -> Vec<Diagnosis> {
    let (mut running, mut looks) = (start(), Vec::new());
    while looks.len() < LOOKS {
        let told = Diagnosis::by(host.rucx(), &[]);
        assert_eq!(told.findings(), [], "{told}");
        if told.report["processes"] == 2 && told.is_complete() {
            looks.push(told);
        } else if running.process.has_ended() {
            std::mem::replace(&mut running, start()).succeed();
        }
    }
    looks
}

mod healthy {
    use super::*;

    fn looks_at_uneven(mpi: Mpi, slow: &str) -> Vec<Diagnosis> {
        let (host, folder) = (Host::alone(), scratch());
        let program = mpi.compile("uneven", folder.path());
        let job = || job(mpi, &host).env("SLOW", slow).directory(folder.path().into()).limit(LONG);
        look_often(&host, || job().spawn([&program]))
    }

    fn ranks_that_take_turns_at_being_slow(mpi: Mpi) {
        for told in looks_at_uneven(mpi, "turns") {
            assert_eq!(told.note("straggler"), None, "{told}");
        }
    }

    fn a_steadily_imbalanced_job(mpi: Mpi) {
        for told in looks_at_uneven(mpi, "last") {
            assert!(told.note("straggler").is_none_or(|ranks| ranks == [1]), "{told}");
        }
    }

    under_each!([mpich4: Mpich4, openmpi4: OpenMpi4] [ranks_that_take_turns_at_being_slow, a_steadily_imbalanced_job]);

    #[test]
    fn lammps() {
        let (host, input) = (Host::alone(), repository().join("bench/liquid.lammps"));
        let command = [
            "lmp",
            "-log",
            "none",
            "-var",
            "cells",
            "10",
            "-var",
            "steps",
            "20000",
            "-in",
            input.to_str().unwrap(),
        ];
        look_often(&host, || job(Mpi::OpenMpi4, &host).limit(LONG).spawn(command));
    }

    #[test]
    fn hpcc() {
        let (host, folder) = (Host::alone(), scratch());
        symlink(repository().join("bench/hpccinf.txt"), folder.path().join("hpccinf.txt")).unwrap();
        look_often(&host, || {
            job(Mpi::OpenMpi4, &host).directory(folder.path().into()).limit(LONG).spawn(["hpcc"])
        });
        let report = fs::read_to_string(folder.path().join("hpccoutf.txt")).unwrap();
        assert!(!report.contains("Success=0"), "{report}");
    }
}
