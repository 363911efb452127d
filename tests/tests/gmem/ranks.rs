//! Who gets which rank, and who serves the store.

use std::env;
use std::process::Command;
use std::time::Duration;

use rucx_gmem::{Group, Options, Rank, Secret, Server, Status};
use rucx_tests::{Process, repository};

use crate::in_process::*;
use crate::site::{PATIENCE, own_url, this_test};

const URL: &str = "TEST_LAUNCHED_URL";

#[test]
fn with_no_rank_given_one_process_serves_and_the_store_hands_them_out() {
    let url = own_url();
    let groups = together(&[(); 5], |()| Group::connect(options(&url, 5, "sm")).unwrap());
    let mut ranks = Vec::from_iter(groups.iter().map(|group| group.rank().0));
    ranks.sort();
    assert_eq!(ranks, [0, 1, 2, 3, 4]);
    together(&groups, |group| group.barrier().unwrap());
    assert_fails(Group::connect(options(&url, 5, "sm")), Status::ExceedsLimit, "all 5 ranks are taken");
    assert_fails(
        Group::connect(options(&url, 5, "sm").rank(Rank(3))),
        Status::AlreadyExists,
        "rank 3 is taken",
    );
    assert_fails(Group::connect(options(&url, 6, "sm")), Status::InvalidParam, "has 5 ranks, and not 6");
    assert_fails(
        Group::connect(options(&url, 5, "sm").rank(Rank(0))),
        Status::Busy,
        "cannot serve the store",
    );
}

#[test]
fn only_rank_0_serves() {
    let hasty = || options(&own_url(), 2, "sm").timeout(Duration::from_millis(50));
    for options in
        [hasty().rank(Rank(1)), hasty().rank(Rank(0)).standalone_store(), hasty().standalone_store()]
    {
        assert_fails(Group::connect(options), Status::TimedOut, "no store answered within 50ms");
    }
}

#[test]
fn the_caller_wins_over_the_launcher_and_the_innermost_launcher_over_the_others() {
    if let Ok(url) = env::var(URL) {
        let base = Options::new(url).standalone_store();
        let options = match env::var("CALLER").as_deref() {
            Ok("rank") => base.rank(Rank(1)),
            Ok("size") => base.size(6),
            Ok("store") => base.rank_from_store(),
            _ => base,
        };
        return match Group::connect(options) {
            Ok(group) => println!("<{} of {}>", group.rank().0, group.size()),
            Err(error) => println!("<{error}>"),
        };
    }
    for (variables, expected) in [
        ("RANK=3 WORLD_SIZE=4", "3 of 4"),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5", "2 of 5"),
        ("PMI_RANK=1 PMI_SIZE=3", "1 of 3"),
        ("SLURM_PROCID=6 SLURM_NTASKS=7", "6 of 7"),
        ("PMIX_RANK=2 SLURM_STEP_NUM_TASKS=3 SLURM_NTASKS=9", "2 of 3"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 RANK=7 WORLD_SIZE=8", "7 of 8"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 PMI_RANK=4 PMI_SIZE=8", "4 of 8"),
        ("RANK=3 WORLD_SIZE=4 CALLER=rank", "1 of 4"),
        ("RANK=3 WORLD_SIZE=4 CALLER=size", "3 of 6"),
        ("RANK=3 WORLD_SIZE=4 CALLER=store", "0 of 4"),
        ("CALLER=size", "0 of 6"),
        ("CALLER=rank", "neither the caller nor a launcher gave the number of ranks"),
        ("RANK=first WORLD_SIZE=4", "RANK is \"first\", which is no number"),
        ("RANK=4 WORLD_SIZE=4", "the rank is 4, and must be from 0 to 3"),
    ] {
        let (server, mut command) = (server(), Command::new(env::current_exe().unwrap()));
        command.env_clear().env("UCX_TLS", "sm").env(URL, server.url());
        command.envs(variables.split(' ').map(|variable| variable.split_once('=').unwrap()));
        let finished = Process::spawn(this_test(&mut command), PATIENCE).succeed();
        assert!(finished.stdout.contains(&format!("<{expected}>")), "{finished}");
    }
}

#[test]
fn real_mpi_launchers_give_the_ranks() {
    if let Ok(url) = env::var(URL) {
        let group = Group::connect(Options::new(url)).unwrap();
        let launchers = env::var("PMI_RANK").or(env::var("OMPI_COMM_WORLD_RANK")).unwrap();
        return println!("<{}>", String::from_utf8(group.allgather(launchers.as_bytes()).unwrap()).unwrap());
    }
    for mpi in ["mpich4", "openmpi4"] {
        let mut command = rucx_tests::loopback_only(repository().join("tests/bin/mpi"));
        command
            .args([mpi, "run", "3"])
            .arg(env::current_exe().unwrap())
            .env(URL, own_url())
            .env("UCX_TLS", "sm");
        let finished = Process::spawn(this_test(&mut command), PATIENCE).succeed();
        assert_eq!(finished.stdout.matches("<012>").count(), 3, "{finished}");
    }
}

#[test]
fn a_store_needs_a_secret_beyond_loopback() {
    const EVERYWHERE: &str = "tcp://0.0.0.0:0";
    if env::var_os(URL).is_none() {
        for secret in ["", "from the environment"] {
            let mut command = rucx_tests::loopback_only(env::current_exe().unwrap());
            command.env(URL, EVERYWHERE).env("RUCX_GMEM_SECRET", secret);
            Process::spawn(this_test(&mut command), PATIENCE).succeed();
        }
        return;
    }
    let alone = || options(EVERYWHERE, 1, "sm");
    let outcomes = [
        Server::start(EVERYWHERE, Secret::default()).map(drop),
        Group::connect(alone().rank(Rank(0))).map(drop),
        Group::connect(alone()).map(drop),
    ];
    let server = Server::start(EVERYWHERE, Secret::new("from the environment").unwrap()).unwrap();
    let guest =
        Group::connect(options(&server.url().replace("0.0.0.0", "127.0.0.1"), 1, "sm").standalone_store());
    if env::var("RUCX_GMEM_SECRET").unwrap().is_empty() {
        outcomes
            .into_iter()
            .for_each(|outcome| assert_fails(outcome, Status::InvalidParam, "RUCX_GMEM_SECRET"));
        assert_fails(guest, Status::Rejected, "same secret");
    } else {
        outcomes.into_iter().chain([guest.map(drop)]).for_each(Result::unwrap);
    }
}
