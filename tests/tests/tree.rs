//! The tree, mounted for real while MPI jobs run.

use std::collections::BTreeMap;
use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rucx_tests::Transport::Shm;
use rucx_tests::{Finished, Host, Mount, Mpi, Process, Watched, peers, prefix, run, scratch, wait_until};
use rucx_ucs::tree::snapshot::Snapshot;
use rucx_uct::{Domain, DomainFlags};
use rustix::process::Signal;

fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"))
}

fn entries(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut entries: Vec<_> = dir.as_ref().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    entries.sort();
    entries
}

fn only(dir: impl AsRef<Path>) -> PathBuf {
    let [only] = entries(dir).try_into().unwrap();
    only
}

fn attempt(command: &mut Command) -> Finished {
    Process::spawn(command, Duration::from_secs(60)).wait()
}

/// What the files of a domain must hold, with C's `%e` from `printf` itself.
fn expected_files(domain: &Domain) -> BTreeMap<String, String> {
    let attr = domain.query().unwrap();
    let cost = [attr.reg_cost.fixed, attr.reg_cost.per_byte].map(|time| time.0.to_string());
    let cpus: Vec<_> = attr.local_cpus.iter().map(|near| u8::from(*near).to_string()).collect();
    let values = [
        ("capability/max_alloc", attr.max_alloc.to_string()),
        ("capability/max_reg", attr.max_reg.to_string()),
        ("capability/reg_mem_types", attr.reg_mem_types.bits().to_string()),
        ("capability/detect_mem_types", attr.detect_mem_types.bits().to_string()),
        ("capability/alloc_mem_types", attr.alloc_mem_types.bits().to_string()),
        ("capability/access_mem_types", attr.access_mem_types.bits().to_string()),
        ("rkey_packed_size", attr.rkey_packed_size.to_string()),
        ("reg_cost", run(Command::new("printf").env("LC_ALL", "C").arg("f(x) = %e + x * %e").args(cost))),
        ("local_cpus", cpus.join(",")),
    ];
    // In the order of their bits.
    let flags = "alloc reg need_memh need_rkey advise fixed rkey_ptr sockaddr invalidate".split(' ').zip(0..);
    let set = flags.filter(|(_, bit)| attr.flags.contains(DomainFlags::from_bits_retain(1 << bit)));
    let set = set.map(|(flag, _)| (format!("capability/flag/{flag}"), "1\n".into()));
    values.into_iter().map(|(name, value)| (name.into(), value + "\n")).chain(set).collect()
}

fn assert_domains(process: &Path, domains: &[std::sync::Arc<Domain>]) {
    assert!(domains.len() >= 3, "self, shm and cma at least");
    for domain in domains {
        let dir =
            process.join(format!("uct/component/{}/memory_domain/{}", domain.component(), domain.name()));
        let found = run(Command::new("find").current_dir(&dir).args([
            "capability",
            "rkey_packed_size",
            "reg_cost",
            "local_cpus",
            "-type",
            "f",
        ]));
        let files: BTreeMap<_, _> = found.lines().map(|name| (name.into(), read(dir.join(name)))).collect();
        assert_eq!(files, expected_files(domain), "{dir:?}");
    }
}

fn open_domains(tls: &str) -> Vec<std::sync::Arc<Domain>> {
    let mut config = rucx_ucp::settings::read(None).unwrap();
    config.set("TLS", tls).unwrap();
    rucx_uct::open_domains(&config).open
}

#[test]
fn domain_files_agree_with_the_query_with_and_without_a_job() {
    let host = Host::alone();
    let mount = Mount::start(&host);
    assert_eq!(entries(mount.root()), ["host", "metrics"].map(|name| mount.root().join(name)));
    assert_domains(&mount.root().join("host"), &open_domains("sm,self,tcp"));

    let job = Watched::start(&host, Mpi::Mpich4, Shm, "chatter", 2);
    let ranks = [0, 1].map(|rank| mount.of(job.pids[rank]));
    for rank in &ranks {
        assert_domains(rank, &open_domains(Shm.tls()));
        assert!(!rank.join("uct/component/tcp/memory_domain").exists());
        assert_eq!(read(rank.join("uct/component/shm/memory_domain/shm/allocations")).lines().count(), 1);
    }
    let rank = ranks[0].to_str().unwrap();
    assert!(run(Command::new("tree").arg(rank)).contains("memory_domain -> ../../../../component/shm/"));
    assert!(run(Command::new("ls").arg("-lR").arg(mount.root())).contains("snapshot.json"));
    let matches = run(Command::new("grep").args(["-rlx", "serialized", rank]));
    assert!(matches.trim_end().ends_with("/thread_mode"), "{matches}");

    job.release();
    wait_until("the ranks leave the tree", || entries(mount.root()).len() == 2 && !ranks[0].exists());
}

/// Rank 0 of `backlog.c` spins in the library, and rank 1 sleeps outside it.
fn backlog(host: &Host) -> Watched {
    let mut job = Watched::start(host, Mpi::Mpich4, Shm, "backlog", 2);
    job.job.process.wait_for_output("holding");
    job
}

fn worker(process: &Path) -> PathBuf {
    only(only(process.join("ucp/context")).join("worker"))
}

#[test]
fn queues_peers_and_settings_of_a_job_that_started_first() {
    let host = Host::alone();
    let job = backlog(&host);
    let mount = Mount::start(&host);
    let [zero, one] = [0, 1].map(|rank| mount.of(job.pids[rank]));
    assert_eq!([read(zero.join("rank")), read(one.join("rank"))], ["0\n", "1\n"]);
    assert!(read(zero.join("cmdline")).ends_with("/backlog\n"));
    assert!(read(zero.join("config")).contains("\nUCX_TLS=sm,self (environment)\n"));
    assert!(read(zero.join("events")).contains("connected to rank 1"));
    assert!(read(zero.join("memory")).lines().count() > 0);

    let [posted, unexpected, pending] =
        ["posted", "unexpected", "pending"].map(|queue| read(worker(&zero).join(queue)));
    assert_eq!(posted.lines().count(), 50, "{posted}");
    assert!(posted.starts_with("receive tag=0x00000001000003e8 mask=0x"), "{posted}");
    assert_eq!(unexpected.lines().filter(|line| line.contains(" size=29 ")).count(), 100, "{unexpected}");
    assert!(unexpected.ends_with("# the oldest 100 of 150, which hold 4350 bytes\n"), "{unexpected}");
    let peer = format!(":{})", job.pids[1]);
    assert!(pending.starts_with("send tag=0x00000000000007d0 size=16777216 age="), "{pending}");
    assert!(pending.contains(&peer) && pending.lines().count() == 1, "{pending}");
    wait_until("rank 1 has the send", || read(worker(&one).join("unexpected")).contains(" size=16777216 "));
    let away = || read(worker(&one).join("since_progress")).trim_end().parse::<f64>().unwrap();
    let before = away();
    wait_until("rank 1's absence grows", || away() > before + 0.1);

    let leads_to_zero = |ep: &PathBuf| ep.join("peer").canonicalize().is_ok_and(|peer| peer == zero);
    let ep = entries(worker(&one).join("ep")).into_iter().find(leads_to_zero).unwrap();
    assert_eq!([read(ep.join("state")), read(ep.join("error_mode"))], ["connected\n", "none\n"]);
    assert!(read(ep.join("lanes")).contains("shm/memory"));
    assert!(read(ep.join("rejected")).contains("tcp: excluded by UCX_TLS=sm,self"));
    assert!(read(ep.join("protocols")).contains(" ns/B"));
    let snapshot: Snapshot = serde_json::from_str(&read(one.join("snapshot.json"))).unwrap();
    assert!(snapshot.endpoints().any(|ep| ep.total_sent().messages >= 150 && ep.total_sent().bytes >= 4350));

    let metrics = job.folder.path().join("metrics");
    fs::write(&metrics, read(mount.root().join("metrics"))).unwrap();
    assert!(read(&metrics).contains("queue=\"unexpected\"} 150\n"));
    let promtool = peers().join("prometheus/usr/bin/promtool");
    run(Command::new("sh").args(["-c", "\"$0\" check metrics <\"$1\""]).arg(promtool).arg(metrics));

    let payload = attempt(Command::new("grep").args(["-r", "only the ranks may know"]).arg(mount.root()));
    assert!(payload.status.code() == Some(1) && payload.stderr.is_empty(), "{payload}");
    job.release();
}

#[test]
fn after_a_walk_files_are_renewed_and_an_open_one_keeps_its_text() {
    let host = Host::alone();
    let (mount, job) = (Mount::start(&host), backlog(&host));
    let process = mount.of(job.pids[0]);
    let (snapshot, level) = (process.join("snapshot.json"), process.join("ucs/global_opts/log_level"));
    let time = |text: &str| serde_json::from_str::<Snapshot>(text).unwrap().time;
    let walk = || run(Command::new("find").arg(mount.root()).args(["-type", "f", "-exec", "cat", "{}", "+"]));
    assert!(walk().contains("receive tag=0x00000001000003e8"));
    for word in ["DEBUG\n", "INFO\n", "DEBUG\n"] {
        fs::write(&level, word.to_lowercase()).unwrap();
        assert_eq!(read(&level), word);
    }

    let (mut open, mut text) = (fs::File::open(&snapshot).unwrap(), String::new());
    let size = open.metadata().unwrap().len();
    open.by_ref().take(100).read_to_string(&mut text).unwrap();
    let later = time(&read(&snapshot));
    wait_until("the snapshot is renewed", || time(&read(&snapshot)) > later);
    walk();
    open.read_to_string(&mut text).unwrap();
    assert!(text.len() as u64 == size && time(&text) <= later, "{text}");
    drop(open);
    job.release();
}

#[test]
fn a_text_that_processes_share_outlives_the_first_to_show_it() {
    let host = Host::alone();
    let (mount, first, second) = (Mount::start(&host), backlog(&host), backlog(&host));
    let ending = mount.of(first.pids[0]);
    let shown = ending.join("version").metadata().unwrap();
    let (mut open, mut text) =
        (fs::File::open(mount.of(second.pids[0]).join("version")).unwrap(), String::new());
    assert_eq!(open.metadata().unwrap().ino(), shown.ino());
    first.release();
    wait_until("the first job has gone", || !entries(mount.root()).contains(&ending));
    open.read_to_string(&mut text).unwrap();
    assert!(text.contains(env!("CARGO_PKG_VERSION")), "{text}");
    drop(open);
    second.release();
}

#[test]
fn only_the_log_level_can_be_written() {
    let host = Host::alone();
    let (mount, job) = (Mount::start(&host), backlog(&host));
    let process = mount.of(job.pids[0]);
    let level = process.join("ucs/global_opts/log_level");
    fs::write(&level, "debug\r\n").unwrap();
    assert_eq!(fs::write(&level, "loud").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(read(&level), "DEBUG\n");
    assert_eq!(read(mount.of(job.pids[1]).join("ucs/global_opts/log_level")), "INFO\n");
    for refused in
        [fs::write(process.join("rank"), "7"), fs::write(process.join("new"), ""), fs::remove_file(&level)]
    {
        assert!(refused.is_err());
    }
    let modes = [&process, &process.join("rank"), &level].map(|path| path.metadata().unwrap().mode() & 0o777);
    assert_eq!(modes, [0o500, 0o400, 0o600]);
    job.release();
}

#[test]
fn neither_a_stopped_process_nor_a_stopped_daemon_holds_anyone_up() {
    let host = Host::alone();
    let (mut mount, job) = (Mount::start(&host), backlog(&host));
    job.signal(1, Signal::STOP);
    job.wait_until_stopped(1);
    let [running, stopped] = [0, 1].map(|rank| mount.of(job.pids[rank]).join("rank"));
    assert_eq!(fs::read(&stopped).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(read(running), "0\n");
    run(Command::new("ls").arg("-l").arg(mount.root()));
    run(Command::new("df").arg(mount.root()));
    let down = format!("rucx_process_up{{pid=\"{}\",rank=\"1\"}} 0\n", job.pids[1]);
    assert!(read(mount.root().join("metrics")).contains(&down));
    job.signal(1, Signal::CONT);
    wait_until("the rank answers again", || fs::read(&stopped).is_ok());

    mount.daemon.signal(Signal::STOP);
    job.release();
    mount.daemon.signal(Signal::CONT);
}

#[test]
fn a_new_daemon_clears_a_killed_ones_mount() {
    let host = Host::alone();
    let (mut mount, job) = (Mount::start(&host), backlog(&host));
    let (root, rank) = (mount.root().to_owned(), mount.of(job.pids[1]).join("rank"));
    let vfs = |action| attempt(host.rucx().args(["vfs", action, "-d"]).arg(&root));
    mount.daemon.signal(Signal::KILL);
    wait_until("the mount is dead", || fs::read(&rank).is_err());

    assert!(vfs("start").status.success());
    assert_eq!(read(&rank), "1\n");
    let again = vfs("start");
    assert!(again.status.success() && again.stderr.contains("already mounted"), "{again}");
    assert!(vfs("stop").status.success());
    assert_eq!(entries(&root), [] as [PathBuf; 0]);
    job.release();
}

#[test]
fn refusals_to_mount_name_the_cause_and_the_remedy() {
    let (host, folder) = (Host::alone(), scratch());
    let without_fuse = "mount -t tmpfs none /dev && exec \"$0\" vfs -f -d \"$1\"";
    let mut command = host.command("unshare");
    command.args(["--mount", "sh", "-c", without_fuse]).arg(prefix().join("bin/rucx")).arg(folder.path());
    let refused = attempt(&mut command);
    assert!(!refused.status.success() && refused.stderr.contains("modprobe fuse"), "{refused}");

    fs::write(folder.path().join("precious"), "data").unwrap();
    let refused = attempt(host.rucx().args(["vfs", "-d"]).arg(folder.path()));
    assert!(!refused.status.success() && refused.stderr.contains("is not empty"), "{refused}");
    assert_eq!(read(folder.path().join("precious")), "data");
}

const AS_NOBODY: [&str; 3] = ["--reuid=65534", "--regid=65534", "--clear-groups"];

/// A folder with a `rucx` that anyone may run, if we can become someone else.
fn public_copy() -> Option<tempfile::TempDir> {
    if !attempt(Command::new("setpriv").args(AS_NOBODY).arg("true")).status.success() {
        rucx_tests::skip("only root can become another user");
        return None;
    }
    let public = scratch();
    fs::copy(prefix().join("bin/rucx"), public.path().join("rucx")).unwrap();
    run(Command::new("chmod").args(["-R", "a+rX"]).arg(public.path()));
    Some(public)
}

#[test]
fn an_ordinary_user_mounts_reads_and_stops() {
    let Some(public) = public_copy() else { return };
    // Without udev the device is root's alone, so this mount namespace gets one with the usual mode.
    let script = r#"
        mkdir dev && mount -t tmpfs none dev && mknod -m 666 dev/fuse c 10 229 && mount --bind dev/fuse /dev/fuse
        install -d -o 65534 tree
        exec setpriv "$@" sh -ec './rucx vfs start -d tree; cat tree/host/uct/component/cma/memory_domain/cma/reg_cost
            ./rucx vfs stop -d tree; ls tree; echo empty'"#;
    let host = Host::alone();
    let mut command = host.command("unshare");
    command.args(["--mount", "sh", "-ec", script, "sh"]).args(AS_NOBODY).current_dir(public.path());
    let said = run(&mut command);
    assert!(said.starts_with("f(x) = ") && said.lines().skip(1).eq(["empty"]), "{said}");
}

#[test]
fn other_users_are_refused() {
    let Some(public) = public_copy() else { return };
    let host = Host::alone();
    let (mount, job) = (Mount::start(&host), backlog(&host));
    let nobody = || {
        let mut command = host.command("setpriv");
        command.args(AS_NOBODY).current_dir("/").env("LC_ALL", "C");
        command
    };
    let listing = attempt(nobody().arg("ls").arg(mount.root()));
    assert!(listing.stderr.contains("Permission denied"), "{listing}");

    let rucx = public.path().join("rucx");
    let told = Process::spawn(nobody().arg(rucx).arg("doctor"), Duration::from_secs(60)).wait();
    assert!(told.status.code() == Some(2) && told.stdout.contains("Looked at 0 rucx processes"), "{told}");

    // The tools leave other users' processes alone, so the process's own check needs a plainer reader.
    let sockets = run(host.command("cat").arg("/proc/self/net/unix"));
    let name = sockets.split_whitespace().find_map(|word| word.strip_prefix("@rucx-tree")).unwrap();
    let script = r#"
import socket, sys
reader = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
reader.connect("\0rucx-tree" + sys.argv[1])
try:
    reader.send(b'{"version":1,"path":"rank","action":"read"}')
    print("answered" if reader.recv(4096) else "refused")
except ConnectionError:
    print("refused")"#;
    assert_eq!(run(host.command("/usr/bin/python3").args(["-c", script, name])), "answered\n");
    assert_eq!(run(nobody().args(["/usr/bin/python3", "-c", script, name])), "refused\n");
    job.release();
}
