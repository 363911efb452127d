//! Two hosts with made-up devices, and the two ranks of `tests/programs/cluster/pair.c` on them.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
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
        let (folder, ucx) = (scratch(), prefix().join("lib/rucx"));
        let compiler = |source: &str, output: &str| {
            let mut command = Command::new("cc");
            command.args(["-Wall", "-Werror", "-pthread"]).arg(repository().join(source));
            command.arg("-o").arg(folder.path().join(output));
            command
        };
        run(compiler("tests/verbs/libibverbs.c", "libibverbs.so.1").args(["-shared", "-fPIC"]));
        // It has none of rdma_cm's functions, and keeps the machine's own library out.
        std::os::unix::fs::symlink("libibverbs.so.1", folder.path().join("librdmacm.so.1")).unwrap();
        let flags = ["-I{}/include", "-L{}/lib", "-Wl,-rpath,{}/lib", "-lucp", "-lucs"];
        run(compiler("tests/programs/cluster/pair.c", "pair")
            .args(flags.map(|flag| flag.replace("{}", ucx.to_str().unwrap()))));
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

    /// Runs one host's programs under a command, such as `prlimit --memlock=8388608`.
    pub fn wrap(mut self, host: usize, wrapper: &str) -> Cluster {
        self.wrappers[host].extend(wrapper.split(' ').map(String::from));
        self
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

    /// The amounts on those lines of the stand-in's log that begin with `pattern`, such as `0 mlx5_. send`.
    pub fn logged(&self, pattern: &str) -> Vec<usize> {
        let log = fs::read_to_string(self.folder().join("verbs.log")).unwrap();
        let line = Regex::new(&format!(r"(?m)^(?:{pattern}) (\d+)$")).unwrap();
        line.captures_iter(&log).map(|found| found[found.len() - 1].parse().unwrap()).collect()
    }
}

/// All that a rank printed.
pub fn said(rank: &Finished) -> String {
    format!("{}{}", rank.stdout, rank.stderr)
}
