//! What the tree costs the reader and the job. `make bench-tree` runs it, and fails if a target is missed.
//! `ARGS` picks among `processes`, `job`, `read`, `doctor` and `pause`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rucx_tests::Transport::Shm;
use rucx_tests::{Host, Job, Mount, Mpi, Process, Watched, python_program, run, scratch};
use serde_json::{Value, json};

const PROCESSES: usize = 64;
const LIMIT: Duration = Duration::from_secs(120);
const WINDOW: Duration = Duration::from_millis(100);
const READ_PAIRS: usize = 100;
const LOOKS: usize = 10;
const MANY_RANKS: u32 = 10_000;
const RANKS_PER_HOST: u32 = 100;

/// Prints its figure, and says whether that meets the target.
type Benchmark = fn(&Host) -> bool;

fn main() -> ExitCode {
    let all: [(&str, Benchmark); 5] = [
        ("processes", separate_processes),
        ("job", one_job),
        ("read", read_while_busy),
        ("doctor", many_ranks),
        ("pause", pauses),
    ];
    let asked: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let chosen = all.iter().filter(|(name, _)| asked.is_empty() || asked.iter().any(|asked| asked == name));
    let missed = chosen.filter(|(_, benchmark)| !benchmark(&Host::alone())).count();
    if missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn separate_processes(host: &Host) -> bool {
    let (mount, folder) = (Mount::start(host), scratch());
    let mut command = host.rucx();
    command.arg("run").arg(Mpi::Mpich4.compile("resting", folder.path())).current_dir(folder.path());
    let mut processes: Vec<_> = (0..PROCESSES).map(|_| Process::spawn(&mut command, LIMIT)).collect();
    processes.iter_mut().for_each(|process| process.wait_for_output("is pid"));
    walk("separate processes", &mount, &[])
}

/// Each rank has a connection to every other, and so five times the files.
fn one_job(host: &Host) -> bool {
    let (mount, job) = (Mount::start(host), Watched::start(host, Mpi::Mpich4, Shm, "connected", PROCESSES));
    let snapshots = ["-maxdepth", "2", "-name", "snapshot.json"];
    let met = walk("ranks, snapshots only", &mount, &snapshots) & walk("ranks", &mount, &[]);
    job.release();
    met
}

fn walk(what: &str, mount: &Mount, filter: &[&str]) -> bool {
    let start = Instant::now();
    let found = run(Command::new("find")
        .arg(mount.root())
        .args(filter)
        .args(["-type", "f", "-printf", "\\0", "-exec", "cat", "{}", "+"]));
    let (seconds, files) = (start.elapsed().as_secs_f64(), found.matches('\0').count());
    println!("find and cat over {PROCESSES} {what}, {files} files: {seconds:.2} s (target: under 2 s)");
    seconds < 2.0
}

/// The snapshots of a real job in which one rank skips a collective, copied for many ranks. Each is connected to its
/// partners in a butterfly, and lists as many unused endpoints as a snapshot can.
fn many_ranks(host: &Host) -> bool {
    let job =
        Watched::launch(Job::new(Mpi::Mpich4, Shm).on(host).env("HANG", "receive"), Mpi::Mpich4, "hangs", 2);
    sleep(10 * WINDOW);
    let real: Vec<Value> =
        run(host.rucx().arg("snapshot")).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    drop(job);
    let identity = |rank: u32| json!({"host": format!("node{}", rank / RANKS_PER_HOST), "pid": 1000 + rank, "rank": rank});
    let copy = |sample: &Value, rank: u32| {
        let mut sample = sample.clone();
        (sample["process"], sample["ranks"]) = (identity(rank), MANY_RANKS.into());
        let endpoints = &mut sample["workers"][0]["endpoints"];
        let used =
            endpoints.as_array().unwrap().iter().find(|it| it["state"] == "connected").unwrap().clone();
        let partners = (0..14).map(|bit| rank ^ 1 << bit).filter(|peer| *peer < MANY_RANKS).map(|peer| {
            let mut endpoint = used.clone();
            endpoint["peer"] = identity(peer);
            endpoint
        });
        *endpoints =
            partners.chain((0..32).map(|peer| json!({"peer": identity(peer), "state": "unused"}))).collect();
        format!("{sample}\n")
    };
    let folder = scratch();
    for first in (0..MANY_RANKS).step_by(RANKS_PER_HOST as usize) {
        let lines = (first..first + RANKS_PER_HOST).flat_map(|rank| {
            let models = real.iter().filter(move |sample| sample["process"]["rank"] == u32::from(rank == 1));
            models.map(move |sample| copy(sample, rank))
        });
        fs::write(folder.path().join(format!("{first}.json")), lines.collect::<String>()).unwrap();
    }
    let start = Instant::now();
    let told = Process::spawn(host.rucx().arg("doctor").arg(folder.path()), LIMIT).wait();
    let (seconds, lines) = (start.elapsed().as_secs_f64(), told.stdout.lines().count());
    assert!(told.stdout.contains("ranks 0 and 2-9999 are in MPI_Allreduce"), "{told}");
    println!(
        "rucx doctor on the snapshots of {MANY_RANKS} ranks, {lines} lines: {seconds:.2} s (target: under 10 s)"
    );
    seconds < 10.0
}

/// The longest time for which a polling thread stands still while its stacks are read, whatever the cause.
fn pauses(host: &Host) -> bool {
    let look = || {
        (0..LOOKS)
            .for_each(|_| assert!(run(host.rucx().args(["snapshot", "-i", "100ms"])).contains("\"line\":")))
    };
    let in_c = |sleepers| {
        let job = Watched::launch(
            Job::new(Mpi::Mpich4, Shm).on(host).env("SLEEPERS", sleepers),
            Mpi::Mpich4,
            "threads",
            2,
        );
        look();
        job.release()
    };
    let in_python = || {
        let folder = scratch();
        let job = Job::new(Mpi::Mpich4, Shm).on(host).ranks(2).limit(LIMIT).directory(folder.path().into());
        let mut job = job.spawn(["python", python_program("pauses").to_str().unwrap()]);
        job.process.wait_for_output("polling");
        look();
        fs::write(folder.path().join("go"), "").unwrap();
        job.succeed()
    };
    let all = [("one thread", in_c("0")), ("501 threads", in_c("500")), ("Python", in_python())];
    let met = all.map(|(what, finished)| {
        let pause = finished.stdout.lines().find_map(|line| line.strip_prefix("longest pause ")).unwrap();
        let pause = 1e3 * pause.parse::<f64>().unwrap();
        println!(
            "the longest pause in {LOOKS} looks at the stacks of {what}: {pause:.1} ms (target: under 100 ms)"
        );
        pause < 100.0
    });
    met == [true; 3]
}

/// Short windows with and without a read alternate, because the rate drifts by far more than the difference.
fn read_while_busy(host: &Host) -> bool {
    let (mount, flood) = (Mount::start(host), Flood::start(host));
    let snapshots = [mount.of(flood.0.pids[1]).join("snapshot.json")];
    let pairs = (0..READ_PAIRS).map(|_| (flood.rate(&[]), flood.rate(&snapshots))).collect();
    flood.0.release();
    judge("reading the receiver's snapshot ten times a second", pairs, 2.0)
}

/// `pairs` are message rates without and with `what`.
fn judge(what: &str, pairs: Vec<(f64, f64)>, target: f64) -> bool {
    let [_, rate, _] = quartiles(pairs.iter().map(|(without, _)| without / 1e6).collect());
    let [low, loss, high] =
        quartiles(pairs.iter().map(|(without, with)| 100.0 * (1.0 - with / without)).collect());
    println!(
        "{what}: {loss:.1}% of {rate:.1} M messages/s, quartiles {low:.1} and {high:.1} (target: under {target}%)"
    );
    loss < target
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

/// `flood.c`, and the file in which it counts.
struct Flood(Watched, File);

impl Flood {
    fn start(host: &Host) -> Flood {
        let job = Job::new(Mpi::Mpich4, Shm).on(host);
        let job = Watched::launch(job, Mpi::Mpich4, "flood", 2);
        let counter = File::open(job.folder.path().join("sent")).unwrap();
        sleep(WINDOW);
        Flood(job, counter)
    }

    /// Messages per second in one window, which starts with reading `snapshots`.
    fn rate(&self, snapshots: &[PathBuf]) -> f64 {
        let (start, before) = (Instant::now(), self.sent());
        snapshots.iter().for_each(|file| assert!(fs::read_to_string(file).unwrap().contains("\"posted\"")));
        sleep(WINDOW.saturating_sub(start.elapsed()));
        (self.sent() - before) as f64 / start.elapsed().as_secs_f64()
    }

    fn sent(&self) -> u64 {
        let mut count = [0; 8];
        self.1.read_exact_at(&mut count, 0).unwrap();
        u64::from_ne_bytes(count)
    }
}
