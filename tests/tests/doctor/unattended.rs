//! The warning of a stall, and `rucx run --watchdog`.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;

use rucx_tests::{Diagnosis, Host, Mpi, Process, rucx, scratch, wait_until};
use rustix::process::Signal;

use crate::{finding, hang, job};

const LIMIT: Duration = Duration::from_secs(60);

fn saved(dir: &Path) -> usize {
    let files = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|end| end == "json")).count()
}

/// Rank 0 waits for anyone and rank 1 for rank 2, from the same moment, both with many standing receives.
fn a_stalled_rank_logs_once_and_a_server_does_not(mpi: Mpi) {
    let host = Host::alone();
    let job = hang(job(mpi, &host).env("UCX_STALL_WARNING", "500ms"), mpi, "server", 3);
    let warnings = || -> Vec<String> {
        let logs = job.job.evidence.logs().concat();
        logs.lines().filter(|line| line.contains("nothing moves")).map(String::from).collect()
    };
    wait_until("a rank has warned", || !warnings().is_empty());
    // By now each has waited for several times the limit.
    crate::note(&host, "busy", &[2]);
    let [warning] = &warnings()[..] else { panic!("{:?}", warnings()) };
    let command = format!("run `rucx doctor {}` on ", job.pids[1]);
    assert!(
        warning.contains("to receive from rank 2 (tag 7, MPI_COMM_WORLD)") && warning.contains(&command),
        "{warning}"
    );
}

fn the_watchdog_saves_a_stalled_job_for_the_morning(mpi: Mpi) {
    let (host, night) = (Host::alone(), scratch());
    let dir = night.path().to_str().unwrap();
    let job = hang(job(mpi, &host).options(["--watchdog", "1s", dir]), mpi, "skip", 3);
    wait_until("every rank is saved", || saved(night.path()) == 3);
    wait_until("rank 0 says so", || job.job.process.stderr().contains(&format!("run `rucx doctor {dir}`")));
    finding(&host, &[dir], "skipped_collective", &[2]);
    drop(job);
    assert_eq!(finding(&host, &[dir], "skipped_collective", &[2]).at("hangs.c", "the sum"), Some(vec![0, 1]));
}

under_each!([mpich4: Mpich4, openmpi4: OpenMpi4] [
    a_stalled_rank_logs_once_and_a_server_does_not,
    the_watchdog_saves_a_stalled_job_for_the_morning,
]);

#[test]
fn what_was_saved_goes_when_the_job_ends_well() {
    let (host, night) = (Host::alone(), scratch());
    let options = ["--watchdog", "1s", night.path().to_str().unwrap()];
    let job = hang(job(Mpi::Mpich4, &host).options(options), Mpi::Mpich4, "spin", 2);
    wait_until("both ranks are saved", || saved(night.path()) == 2);
    job.release();
    assert_eq!(saved(night.path()), 0);
}

#[test]
fn the_watchdog_saves_a_process_that_is_told_to_end() {
    let (host, night, folder) = (Host::alone(), scratch(), scratch());
    let (dir, program) = (night.path().to_str().unwrap(), Mpi::Mpich4.compile("hangs", folder.path()));
    let mut command = host.rucx();
    command.args(["run", "--watchdog", "1h", dir]).arg(program).env("HANG", "spin").current_dir(&folder);
    let mut process = Process::spawn(&mut command, LIMIT);
    Diagnosis::once(|| host.rucx(), &[], |it| it.at("hangs.c", "the loop").is_some());
    assert_eq!(saved(night.path()), 0);
    process.signal(Signal::TERM);
    assert_eq!(process.wait().status.signal(), Some(Signal::TERM.as_raw()));
    let told = Diagnosis::by(host.rucx(), &[dir]);
    assert!(told.at("hangs.c", "the loop").is_some(), "{told}");
}

#[test]
fn the_watchdog_watches_on_after_a_signal_that_the_program_ignores() {
    let (host, night, folder) = (Host::alone(), scratch(), scratch());
    let (dir, program) = (night.path().to_str().unwrap(), Mpi::Mpich4.compile("hangs", folder.path()));
    let script = r#"trap "" HUP; kill -HUP $PPID; exec "$0""#;
    let mut command = host.rucx();
    command.args(["run", "--watchdog", "1s", dir, "sh", "-c", script]).arg(program);
    let process = Process::spawn(command.env("HANG", "spin").current_dir(&folder), LIMIT);
    wait_until("it tells of the stall", || process.stderr().contains("has moved no message for "));
    assert_eq!(saved(night.path()), 1);
    fs::write(folder.path().join("go"), "").unwrap();
    process.succeed();
    assert_eq!(saved(night.path()), 0);
}

#[test]
fn signals_to_the_watchdog_reach_the_program_and_its_crash_is_passed_on() {
    let night = scratch();
    let start = |script: &str| {
        let mut command = rucx();
        Process::spawn(
            command.args(["run", "--watchdog", "10m"]).arg(night.path()).args(["sh", "-c", script]),
            LIMIT,
        )
    };
    assert_eq!(start("ulimit -c 0; kill -SEGV $$").wait().status.signal(), Some(Signal::SEGV.as_raw()));
    let handler = start(r#"trap "exit 5" USR1; kill -USR1 $PPID; while :; do sleep 0.1; done"#);
    assert_eq!(handler.wait().status.code(), Some(5));
    let mut killed = start("echo $$; kill -KILL $PPID; exec sleep 600");
    killed.wait_for_output("\n");
    let stat = format!("/proc/{}/stat", killed.stdout().trim());
    wait_until("the program ends too", || {
        fs::read_to_string(&stat).ok().is_none_or(|stat| stat.contains(") Z "))
    });
}

#[test]
fn the_watchdog_passes_the_status_on_and_refuses_bad_options() {
    let night = scratch();
    let run = |time: &str, dir: &Path, program: &[&str]| {
        Process::spawn(rucx().args(["run", "--watchdog", time]).arg(dir).args(program), LIMIT).wait()
    };
    assert_eq!(run("10m", night.path(), &["sh", "-c", "exit 7"]).status.code(), Some(7));
    assert_eq!(run("10m", night.path(), &["no-such-program"]).status.code(), Some(127));
    for (time, dir, cause) in
        [("soon", night.path(), "such as 10m"), ("10m", Path::new("/dev/null/x"), "directory")]
    {
        let refused = run(time, dir, &["true"]);
        assert!(refused.status.code() == Some(1) && refused.stderr.contains(cause), "{refused}");
    }
    assert_eq!(saved(night.path()), 0);
}
