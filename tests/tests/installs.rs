//! The three ways in which a user gets rucx without a checkout. Each ends by moving data.
//!
//! Building needs the crate registry, so these run outside `tests/bin/lo` and confine what they start.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rucx_tests::{Evidence, Job, Mpi, Process, Transport, loopback_only, repository, run, scratch};

const BUILD_LIMIT: Duration = Duration::from_secs(540);

/// A build that looked for libclang or for the headers of libibverbs would fail.
const NO_LIBCLANG: [(&str, &str); 2] =
    [("LIBCLANG_PATH", "/nonexistent"), ("PKG_CONFIG_LIBDIR", "/nonexistent")];

fn workshop() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
}

/// Commits the working tree to a repository of its own, so that uncommitted changes are tested too.
fn git_url() -> String {
    let copy = workshop().join("source.git");
    run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&copy));
    for action in ["add --all", "commit --quiet --allow-empty --no-gpg-sign --no-verify --message source"] {
        run(Command::new("git")
            .current_dir(repository())
            .envs([("GIT_DIR", &*copy), ("GIT_WORK_TREE", repository())])
            .args(["-c", "user.name=test", "-c", "user.email=test@localhost"])
            .args(action.split(' ')));
    }
    format!("file://{}", copy.display())
}

/// Runs Cargo in `folder`. The builds share their dependencies, and nothing with the checkout's.
fn cargo(folder: &Path, arguments: &[&str]) {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.envs(NO_LIBCLANG).current_dir(folder).env("CARGO_TARGET_DIR", workshop().join("installs"));
    Process::spawn(cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").args(arguments), BUILD_LIMIT).succeed();
}

/// Runs a program that starts a second process, and checks that the two spoke over shared memory.
fn run_pair(program: &Path, arguments: &[&str]) -> String {
    let evidence = Evidence::default();
    let output = run(evidence.watch(loopback_only(program).args(arguments)));
    evidence.assert_served(2, Transport::Shm);
    output
}

fn only_entry(folder: &Path) -> PathBuf {
    let entries: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let [entry] = entries.try_into().expect("the folder must hold one entry");
    entry
}

#[test]
fn the_tarball_runs_an_mpi_job_wherever_it_is_unpacked() {
    let [dist, elsewhere, work] = [(); 3].map(|()| scratch());
    let mut make = Command::new("make");
    make.envs(NO_LIBCLANG)
        .current_dir(repository())
        .arg("dist")
        .arg(format!("DIST={}", dist.path().display()));
    Process::spawn(&mut make, BUILD_LIMIT).succeed();
    run(Command::new("tar").current_dir(&elsewhere).arg("xf").arg(only_entry(dist.path())));
    let top = only_entry(elsewhere.path()).canonicalize().unwrap();
    let rucx = top.join("bin/rucx");

    let maps = run(Command::new(&rucx).args(["run", "cat", "/proc/self/maps"]));
    let libraries: Vec<_> = maps.lines().filter(|line| line.contains("/libuc")).collect();
    let is_unpacked = |line: &&str| line.contains(top.to_str().unwrap());
    assert!(!libraries.is_empty() && libraries.iter().all(is_unpacked), "{maps}");

    let program = Mpi::Mpich4.compile("ring", work.path());
    let finished = Job::new(Mpi::Mpich4, Transport::Shm).with_defaults().rucx(rucx).run([program]);
    assert!(finished.stdout.contains("ring: ok"), "{finished}");
}

#[test]
fn cargo_installs_the_command_from_git() {
    let root = scratch();
    cargo(root.path(), &["install", "--git", &git_url(), "rucx", "--debug", "--root", "."]);
    let csv = run_pair(&root.path().join("bin/rucx"), &["perf", "-t", "tag_bw", "-n", "1000", "-f", "-v"]);
    assert!(csv.lines().any(|line| line.trim().starts_with("1000,")), "{csv}");
}

#[test]
fn a_new_crate_depends_on_the_library_by_git_url() {
    let folder = scratch();
    cargo(folder.path(), &["init", "--vcs", "none", "--name", "newcomer"]);
    cargo(folder.path(), &["add", "--git", &git_url(), "rucx-ucp"]);
    fs::copy(repository().join("ucp/examples/ping_pong.rs"), folder.path().join("src/main.rs")).unwrap();
    cargo(folder.path(), &["install", "--path", ".", "--debug", "--root", "."]);
    let output = run_pair(&folder.path().join("bin/newcomer"), &[]);
    assert!(output.contains("one way over shm"), "{output}");
}
