//! A job on two hosts, seen from one place through a real sshd and a real Slurm.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rucx_tests::Transport::Tcp;
use rucx_tests::{Diagnosis, Host, Job, Mpi, Process, peers, prefix, run, scratch, wait_until};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::hang;

const NAMES: [&str; 2] = ["n1", "007"];
const LIMIT: Duration = Duration::from_secs(400);

/// sshd and Slurm set a login's groups, which the user namespace of an ordinary user's tests forbids.
fn can_change_user() -> bool {
    let is_denied = fs::read_to_string("/proc/self/setgroups").is_ok_and(|it| it.trim() == "deny");
    if is_denied {
        eprintln!("skipped: sshd and Slurm need the real root user");
    }
    !is_denied
}

fn has_finding(diagnosis: &Diagnosis) -> bool {
    !diagnosis.findings().is_empty()
}

fn assert_skip_is_traced(told: &Diagnosis) {
    assert_eq!(
        (told.findings(), told.is_complete()),
        (vec![("skipped_collective", vec![2])], true),
        "{told}"
    );
    assert_eq!(told.at("hangs.c", "the sum"), Some(vec![0, 1]), "{told}");
}

/// The host of rank 1 is missing. Whether the rest proves the fault depends on who rank 0 waits for.
fn assert_second_host_is_missed(told: &Diagnosis, name: &str) {
    assert!(!told.is_complete() && told.report["processes"] == 2, "{told}");
    assert!(told.findings().iter().all(|finding| *finding == ("skipped_collective", vec![2])), "{told}");
    told.assert_says(&[
        &format!("host {name} gave no snapshots"),
        &format!("{name}: it did not answer within"),
    ]);
}

/// An sshd on each host, and a folder whose `ssh` knows them.
struct Ssh {
    servers: Vec<Process>,
    folder: TempDir,
}

impl Ssh {
    fn start(hosts: &[Host; 2]) -> Ssh {
        let folder = scratch();
        let (dir, mut config) = (folder.path().display(), String::new());
        run(Command::new("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f"])
            .arg(folder.path().join("key")));
        for (name, address) in NAMES.iter().zip(Host::ADDRESSES) {
            config += &format!("Host {name}\nHostName {address}\n");
        }
        config += &format!(
            "Host *\nIdentityFile {dir}/key\nUserKnownHostsFile {dir}/known\nStrictHostKeyChecking accept-new\n"
        );
        let users = format!("root:*:0:0::{dir}:/bin/sh\nsshd:*:65534:65534::/run/sshd:/bin/false\n");
        let server = format!(
            "HostKey {dir}/key\nAuthorizedKeysFile {dir}/key.pub\nStrictModes no\nPidFile none\nUseDNS no\n"
        );
        let ssh = format!("#!/bin/sh\nexec /usr/bin/ssh -F {dir}/config \"$@\"\n");
        for (name, text) in [("config", config), ("passwd", users), ("sshd_config", server), ("ssh", ssh)] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        fs::set_permissions(folder.path().join("ssh"), fs::Permissions::from_mode(0o755)).unwrap();
        // The server's user and its folder exist only in a mount namespace of its own.
        let script = format!(
            "mount -t tmpfs -o mode=755 tmpfs /run && mkdir /run/sshd && mount --bind {dir}/passwd /etc/passwd && \
             exec {}/sshd/usr/sbin/sshd -D -e -f {dir}/sshd_config",
            peers().display()
        );
        let start = |host: &Host| {
            Process::spawn(host.command("unshare").args(["--mount", "sh", "-c", &script]), LIMIT)
        };
        let mut servers: Vec<_> = hosts.iter().map(start).collect();
        servers.iter_mut().for_each(|server| server.wait_for_output("Server listening"));
        Ssh { servers, folder }
    }

    fn rucx(&self, host: &Host) -> Command {
        let mut command = host.rucx();
        command.env("PATH", format!("{}:{}", self.folder.path().display(), std::env::var("PATH").unwrap()));
        command
    }
}

/// The hosts of the three ranks on a screen of `top`.
fn hosts_on(screen: &str) -> Vec<&str> {
    screen.lines().skip(2).take(3).filter_map(|line| line.split_whitespace().nth(1)).collect()
}

#[test]
fn ssh_gathers_every_host_and_names_one_that_does_not_answer() {
    if !can_change_user() {
        return;
    }
    let hosts = Host::named_pair(NAMES);
    let mut ssh = Ssh::start(&hosts);
    let _job =
        hang(Job::new(Mpi::Mpich4, Tcp).across(&hosts).env("UCX_TLS", "sm,tcp,self"), Mpi::Mpich4, "skip", 3);
    let all = ["--hosts", "n1,007", "--timeout", "60s"];
    assert_skip_is_traced(&Diagnosis::once(|| ssh.rucx(&hosts[0]), &all, has_finding));

    let alone = Diagnosis::by(hosts[0].rucx(), &[]);
    assert_eq!((alone.findings(), alone.note("not_sampled")), (vec![], Some(vec![1])), "{alone}");

    let screen = run(ssh.rucx(&hosts[0]).arg("top").args(all));
    assert_eq!(hosts_on(&screen), ["n1", "007", "n1"], "{screen}");

    let saved = scratch();
    run(ssh.rucx(&hosts[0]).arg("snapshot").args(all).arg("-o").arg(saved.path()));
    assert_skip_is_traced(&Diagnosis::by(hosts[0].rucx(), &[saved.path().to_str().unwrap()]));

    let misplaced = Diagnosis::by(ssh.rucx(&hosts[0]), &["--hosts", "007", "--remote-rucx", "/no such/rucx"]);
    misplaced.assert_says(&["host 007 gave no snapshots", "/no such/rucx: not found"]);

    ssh.servers[1].signal(Signal::STOP);
    let has_first = |it: &Diagnosis| it.report["processes"] == 2;
    let told = Diagnosis::once(|| ssh.rucx(&hosts[0]), &["--hosts", "n1,007", "--timeout", "5s"], has_first);
    assert_second_host_is_missed(&told, "007");
}

/// A controller on the first host, and a node on each. Dropping it cancels its jobs.
struct Slurm<'a> {
    head: &'a Host,
    nodes: Vec<Process>,
    _controller: Process,
    folder: TempDir,
}

impl<'a> Slurm<'a> {
    fn start(hosts: &'a [Host; 2]) -> Slurm<'a> {
        let folder = scratch();
        let (dir, [first, second]) = (folder.path().display(), Host::ADDRESSES);
        let config = format!(
            "ClusterName=test\nSlurmctldHost=n1({first})\nSlurmUser=root\nAuthType=auth/none\nCredType=cred/none\n\
             ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMessageTimeout=60\n\
             SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\n\
             SlurmdParameters=config_overrides\nMailProg=/bin/true\nStateSaveLocation={dir}/state\n\
             SlurmdSpoolDir={dir}/spool-%n\nSlurmctldPidFile={dir}/controller.pid\nSlurmdPidFile={dir}/%n.pid\n\
             NodeName=n1 NodeAddr={first} CPUs=4\nNodeName=n2 NodeAddr={second} CPUs=4\n\
             PartitionName=all Nodes=n[1-2] Default=yes\n"
        );
        fs::write(folder.path().join("slurm.conf"), config).unwrap();
        let daemon =
            |host: &Host, name| Process::spawn(Slurm::on(host, folder.path(), name).arg("-D"), LIMIT);
        let _controller = daemon(&hosts[0], "/usr/sbin/slurmctld");
        let nodes = hosts.iter().map(|host| daemon(host, "/usr/sbin/slurmd")).collect();
        let slurm = Slurm { head: &hosts[0], nodes, _controller, folder };
        wait_until("both nodes are up", || slurm.ask("sinfo", "%D %t") == "2 idle");
        slurm
    }

    fn on(host: &Host, folder: &Path, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = host.command(program);
        command.env("SLURM_CONF", folder.join("slurm.conf")).current_dir(folder);
        command
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        Slurm::on(self.head, self.folder.path(), program)
    }

    fn ask(&self, program: &str, format: &str) -> String {
        Process::spawn(self.command(program).args(["-h", "-o", format]), LIMIT).wait().stdout.trim().into()
    }

    fn cancel_all(&self) {
        Process::spawn(self.command("scancel").arg("--me"), LIMIT).wait();
        wait_until("the jobs have gone", || self.ask("squeue", "%A").is_empty());
    }
}

impl Drop for Slurm<'_> {
    fn drop(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.signal(Signal::CONT));
        self.cancel_all();
    }
}

#[test]
fn slurm_gathers_one_job_and_its_watchdog_saves_it_when_it_is_cancelled() {
    if !can_change_user() {
        return;
    }
    let (hosts, night) = (Host::named_pair(["n1", "n2"]), scratch());
    let mut slurm = Slurm::start(&hosts);
    let (rucx, dir) = (prefix().join("bin/rucx"), night.path().to_str().unwrap());
    let [hangs, resting] = ["hangs", "resting"].map(|name| Mpi::Mpich4.compile(name, slurm.folder.path()));
    let launch = |ranks: &str, options: &[&str], program: &Path| {
        let mut srun = slurm.command("srun");
        srun.args(["--mpi=pmi2", "-N2", "-m", "cyclic", "-n", ranks])
            .arg(&rucx)
            .arg("run")
            .args(options)
            .arg(program);
        let mut job = Process::spawn(srun.env("HANG", "skip"), LIMIT);
        job.wait_for_output("is pid");
        job
    };
    let _stuck = launch("3", &["--watchdog", "1m", dir], &hangs);
    let id = slurm.ask("squeue", "%A");
    let _other = launch("2", &[], &resting);

    let told = Diagnosis::once(|| slurm.command(&rucx), &["--job", &id, "--timeout", "60s"], has_finding);
    assert_skip_is_traced(&told);
    assert_eq!(told.report["processes"], 3, "{told}");
    let screen = run(slurm.command(&rucx).args(["top", "--job", &id, "--timeout", "60s"]));
    assert_eq!(hosts_on(&screen), ["n1", "n2", "n1"], "{screen}");
    let saved = scratch();
    run(slurm.command(&rucx).args(["snapshot", "--job", &id, "--timeout", "60s", "-o"]).arg(saved.path()));
    assert_skip_is_traced(&Diagnosis::by(hosts[0].rucx(), &[saved.path().to_str().unwrap()]));
    let refused = Process::spawn(slurm.command(&rucx).args(["doctor", "--job", "999"]), LIMIT).wait();
    assert!(refused.status.code() == Some(2) && refused.stderr.contains("Invalid job id"), "{refused}");

    // This takes longer than the time between two looks of a watchdog.
    slurm.nodes[1].signal(Signal::STOP);
    let has_first = |it: &Diagnosis| it.report["processes"] == 2;
    let told = Diagnosis::once(|| slurm.command(&rucx), &["--job", &id, "--timeout", "20s"], has_first);
    assert_second_host_is_missed(&told, "n2");

    drop(slurm);
    assert_skip_is_traced(&Diagnosis::by(hosts[0].rucx(), &[dir]));
}
