//! Unmodified MPICH with `UCX_TLS=rc,self`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rucx_tests::Transport::Verbs;
use rucx_tests::{Host, Job, Mount, Mpi, RunningJob, peers, run, scratch, wait_until};

fn job(guest: &Host) -> Job<'_> {
    Job::new(Mpi::Mpich4, Verbs).on(guest).limit(Duration::from_secs(180))
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{:?}: {error}", path.as_ref())).trim_end().into()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn passes_the_programs() {
    let (guest, folder) = (Host::guest(), scratch());
    for name in ["derived_types", "accumulate"] {
        let finished = job(&guest).run([Mpi::Mpich4.compile(name, folder.path())]);
        assert!(finished.stdout.contains(&format!("{name}: ok")), "{finished}");
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn passes_mpi4py() {
    let (guest, modules) =
        (Host::guest(), ["test_p2p_buf_matched", "test_request", "test_msgzero", "test_win"]);
    let finished = job(&guest)
        .directory(peers().join("mpi4py/test"))
        .run([["python", "main.py"].as_slice(), &modules].concat());
    assert_eq!(finished.stderr.matches("Ran 131 tests").count(), 2, "{finished}");
}

/// The first link, which is down until this is dropped. The second is its other end.
struct LinkDown;

impl LinkDown {
    fn now() -> LinkDown {
        run(Command::new("ip").args(["link", "set", "rail0", "down"]));
        LinkDown
    }
}

impl Drop for LinkDown {
    fn drop(&mut self) {
        run(Command::new("ip").args(["link", "set", "rail0", "up"]));
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_job_outlives_links_that_go_down_and_takes_them_again() {
    let (guest, folder) = (Host::guest(), scratch());
    let mut job =
        job(&guest).directory(folder.path().into()).spawn([Mpi::Mpich4.compile("rounds", folder.path())]);
    let rounds = |job: &RunningJob| job.process.stdout().matches("round ").count();
    let logged = |job: &RunningJob, text| job.evidence.logs().concat().matches(text).count();
    job.process.wait_for_output("round 0");
    for _ in 0..2 {
        let (down, before) = (LinkDown::now(), rounds(&job));
        wait_until("it has gone on without the link", || rounds(&job) > before + 6);
        let (left, returned) = (logged(&job, "traffic leaves"), logged(&job, "traffic again"));
        assert!(left > returned, "{left} rails have been left, and {returned} taken again");
        drop(down);
        wait_until("the rails are back", || logged(&job, "traffic again") == logged(&job, "traffic leaves"));
    }
    fs::write(folder.path().join("go"), "").unwrap();
    assert!(job.succeed().stdout.contains("rounds: ok"));
}

/// What the mounted tree shows of one rank of `ring`, once that has sent each size.
struct Seen {
    reg_cost: String,
    source: String,
    /// The least size at which a tagged send is zero-copy, if any is.
    threshold: Option<usize>,
    read_bytes: usize,
}

fn watch_ring(guest: &Host, ring: &Path, settings: &[(&str, &str)]) -> Seen {
    let (mount, folder) = (Mount::start(guest), scratch());
    let job = settings
        .iter()
        .fold(job(guest).env("UCX_MAX_RNDV_RAILS", "1"), |job, (name, value)| job.env(name, value));
    let release = folder.path().join("go");
    let mut job = job.spawn([ring, &release]);
    job.process.wait_for_output("ring: waiting");

    let rank = children(mount.root()).find(|process| process.join("rank").exists()).unwrap();
    let [used, unused] =
        ["rxe0", "rxe1"].map(|name| rank.join("uct/component/verbs/memory_domain").join(name));
    // Measuring is too slow for the worker's lock, so it is not left to a device's first use.
    assert_eq!(read(unused.join("reg_cost_source")), "measured");
    let workers = children(&rank.join("ucp/context")).flat_map(|context| children(&context.join("worker")));
    let mut endpoints = workers.flat_map(|worker| children(&worker.join("ep")));
    let endpoint = endpoints
        .find(|ep| fs::read_to_string(ep.join("lanes")).is_ok_and(|it| it.contains("rxe0")))
        .unwrap();
    let tables = read(endpoint.join("protocols"));
    let mut tagged = tables.lines().skip(1).take_while(|line| !line.contains("not used"));
    let zero_copy = tagged.find(|line| line.contains("rendezvous-rdma"));
    let seen = Seen {
        reg_cost: read(used.join("reg_cost")),
        source: read(used.join("reg_cost_source")),
        threshold: zero_copy.map(|line| line.trim().split_once("..").unwrap().0.parse().unwrap()),
        read_bytes: read(used.join("counters/read_bytes")).parse().unwrap(),
    };
    fs::write(release, "").unwrap();
    assert!(job.succeed().stdout.contains("ring: ok"));
    seen
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn traffic_follows_the_registration_cost_that_the_tree_shows() {
    let (guest, folder) = (Host::guest(), scratch());
    let ring = Mpi::Mpich4.compile("ring", folder.path());
    let measured = watch_ring(&guest, &ring, &[]);
    let fixed: f64 = measured.reg_cost.split(' ').nth(2).unwrap().parse().unwrap();
    assert!(measured.source == "measured" && fixed > 0.0, "{}", measured.reg_cost);

    let cost = |overhead| {
        watch_ring(&guest, &ring, &[("UCX_RXE0_REG_OVERHEAD", overhead), ("UCX_RXE0_REG_GROWTH", "0")])
    };
    let (cheap, dear) = (cost("10us"), cost("2ms"));
    assert_eq!(dear.reg_cost, "f(x) = 2.000000e-03 + x * 0.000000e+00");
    assert!(cheap.threshold.unwrap() < 64 << 10 && dear.threshold.unwrap() > 1 << 20);
    for seen in [cheap, dear] {
        let sizes = (0..12).map(|power| 4 << (2 * power)).chain([80_000]);
        assert_eq!(seen.read_bytes, sizes.filter(|size| Some(*size) >= seen.threshold).sum::<usize>());
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn what_cannot_be_pinned_is_copied_with_one_warning() {
    let (guest, folder) = (Host::guest(), scratch());
    let ring = Mpi::Mpich4.compile("ring", folder.path());
    let limited =
        ["setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=8388608", ring.to_str().unwrap()];
    // Left to a cost measured under emulation, a rank may copy every size and never try to pin.
    let zero_copy = job(&guest).env("UCX_RNDV_THRESH", "64k").env("UCX_RNDV_SCHEME", "get");
    let mut job = zero_copy.env("UCX_MAX_RNDV_RAILS", "1").spawn(limited);
    job.process.wait_for_output("ring: ok");
    let warnings: Vec<_> =
        job.evidence.logs().iter().map(|log| log.matches("raise RLIMIT_MEMLOCK").count()).collect();
    assert_eq!(warnings, [1, 1]);
    job.succeed();
}
