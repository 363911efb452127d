//! Two hosts with made-up devices, and the two ranks of `tests/programs/cluster/pair.c` on them.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use regex_lite::Regex;
use rucx_tests::{Finished, Host, Process, prefix, repository, run, scratch};
use tempfile::TempDir;

const LIMIT: Duration = Duration::from_secs(120);

pub struct Cluster {
    pub hosts: [Host; 2],
    devices: [String; 2],
    /// The words that go before each host's programs, such as `env NAME=VALUE` or `taskset -c 1`.
    wrappers: [Vec<String>; 2],
    folder: TempDir,
}

impl Cluster {
    /// Both hosts have these devices.
    pub fn alike(devices: &str) -> Cluster {
        Cluster::of([devices; 2])
    }

    pub fn of(devices: [&str; 2]) -> Cluster {
        let (folder, ucx) = (scratch(), prefix().join("lib/rucx").display().to_string());
        let library = build("tests/verbs/libibverbs.c", &["-shared", "-fPIC"]);
        let flags = [
            &format!("-I{ucx}/include"),
            &format!("-L{ucx}/lib"),
            &format!("-Wl,-rpath,{ucx}/lib"),
            "-lucp",
            "-lucs",
        ];
        let program = build("tests/programs/cluster/pair.c", &flags);
        // The stand-in has none of rdma_cm's functions, and keeps the machine's own library out.
        for (file, name) in [(&library, "libibverbs.so.1"), (&library, "librdmacm.so.1"), (&program, "pair")]
        {
            std::os::unix::fs::symlink(file, folder.path().join(name)).unwrap();
        }
        Cluster {
            hosts: Host::pair(),
            devices: devices.map(String::from),
            wrappers: Default::default(),
            folder,
        }
    }

    /// Sets a variable on both hosts.
    pub fn env(self, name: &str, value: &str) -> Cluster {
        let wrapper = format!("env {name}={value}");
        self.wrap(0, &wrapper).wrap(1, &wrapper)
    }

    /// Has both hosts' kernels back off between retransmissions as Linux does before 6.15.
    pub fn uncapped(self) -> Cluster {
        let library = build("tests/programs/cluster/uncapped.c", &["-shared", "-fPIC"]);
        self.env("LD_PRELOAD", library.to_str().unwrap())
    }

    /// Runs one host's programs under a command, such as `prlimit --memlock=8388608`.
    pub fn wrap(mut self, host: usize, wrapper: &str) -> Cluster {
        self.wrappers[host].extend(wrapper.split(' ').map(String::from));
        self
    }

    /// Gives a host NUMA nodes, each with its `cpulist` and its `distance`.
    pub fn add_nodes(&self, host: usize, nodes: &[(String, &str)]) {
        let folder = self.folder().join(format!("sys.{host}/devices/system/node"));
        for (number, (processors, distances)) in nodes.iter().enumerate() {
            let node = folder.join(format!("node{number}"));
            fs::create_dir_all(&node).unwrap();
            fs::write(node.join("cpulist"), processors).unwrap();
            fs::write(node.join("distance"), distances).unwrap();
        }
        fs::write(folder.join("online"), format!("0-{}", nodes.len() - 1)).unwrap();
    }

    /// The folder that the ranks and the stand-in share.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// A program on a host, with that host's devices.
    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.hosts[host].command("env");
        command.args(&self.wrappers[host]).arg(program).env("UCX_LOG_LEVEL", "info");
        command.env("LD_LIBRARY_PATH", self.folder()).env("FAKE_VERBS_DIR", self.folder());
        command.env("FAKE_VERBS_HOST", host.to_string()).env("FAKE_VERBS", &self.devices[host]);
        command
    }

    /// Starts both ranks in one of the program's modes. A cluster serves for one job.
    pub fn start(&self, mode: &str, count: usize) -> [Process; 2] {
        [0, 1].map(|host| {
            let mut rank = self.command(host, self.folder().join("pair"));
            Process::spawn(rank.arg(self.folder()).arg(mode).arg(count.to_string()), LIMIT)
        })
    }

    /// Runs a job that must succeed, and gives what each rank said.
    pub fn run(&self, mode: &str, count: usize) -> [String; 2] {
        self.start(mode, count).map(|rank| said(&rank.succeed()))
    }

    /// The same, for a job whose messages must all go over verbs with no warning.
    pub fn run_over_verbs(&self, mode: &str, count: usize) {
        for said in self.run(mode, count) {
            assert!(
                said.contains("over verbs") && !said.contains("over tcp") && !said.contains("WARN"),
                "{said}"
            );
        }
    }

    /// The devices on which a host has sent messages.
    pub fn senders(&self, host: usize) -> Vec<&str> {
        let names = self.devices[host].split(' ').filter_map(|words| words.split(',').next());
        names.filter(|name| !self.logged(&format!("{host} {name} send")).is_empty()).collect()
    }

    /// Makes an empty file that the ranks or the stand-in look for.
    pub fn raise(&self, flag: &str) {
        fs::write(self.folder().join(flag), "").unwrap();
    }

    pub fn lower(&self, flag: &str) {
        fs::remove_file(self.folder().join(flag)).unwrap();
    }

    /// The packets between the hosts vanish, or arrive again. Neither host is told.
    pub fn set_ip_network(&self, is_up: bool) {
        for (host, other) in self.hosts.iter().zip(Host::ADDRESSES.iter().rev()) {
            let change = if is_up { "delete" } else { "replace" };
            host.ip(&format!("neighbour {change} {other} dev {} lladdr 02:00:00:00:00:03", Host::DEVICE));
        }
    }

    /// The amounts on those lines of the stand-in's log that begin with `pattern`, such as `0 mlx5_. send`.
    pub fn logged(&self, pattern: &str) -> Vec<usize> {
        let log = fs::read_to_string(self.folder().join("verbs.log")).unwrap();
        let line = Regex::new(&format!(r"(?m)^(?:{pattern}) (\d+)$")).unwrap();
        line.captures_iter(&log).map(|found| found[found.len() - 1].parse().unwrap()).collect()
    }
}

/// Compiles a file of the repository, unless an earlier test has compiled the same text in the same way.
fn build(source: &str, flags: &[&str]) -> PathBuf {
    let (source, folder) = (repository().join(source), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let recipe = [fs::read(&source).unwrap(), flags.join(" ").into_bytes()].concat();
    let built = folder.join(format!("cluster-{:08x}", crc32fast::hash(&recipe)));
    if !built.exists() {
        let fresh = tempfile::NamedTempFile::new_in(folder).unwrap().into_temp_path();
        run(Command::new("cc")
            .args(["-Wall", "-Werror", "-pthread", "-o"])
            .arg(&fresh)
            .arg(source)
            .args(flags));
        fresh.persist(&built).unwrap();
    }
    built
}

/// All that a rank printed.
pub fn said(rank: &Finished) -> String {
    format!("{}{}", rank.stdout, rank.stderr)
}

/// The one warning among what a rank said.
#[track_caller]
pub fn warning(said: &str) -> &str {
    let warnings: Vec<_> = said.lines().filter(|line| line.contains("WARN")).collect();
    assert_eq!(warnings.len(), 1, "{said}");
    warnings[0]
}

#[track_caller]
pub fn assert_has_all(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
