//! Network namespaces: one with only loopback, or two joined by a cable.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::process::{Child, Command, Stdio};

use crate::process::{run, wait_until};
use crate::setup::repository;

/// A command that can reach nothing but loopback. Under `make test`, whose namespace is already like that, it
/// shares the test's namespace; elsewhere it gets one of its own.
pub fn loopback_only(program: impl AsRef<OsStr>) -> Command {
    let devices = std::fs::read_to_string("/proc/self/net/dev").expect("cannot list network devices");
    if devices.lines().filter_map(|line| line.split_once(':')).all(|(name, _)| name.trim() == "lo") {
        return Command::new(program);
    }
    let mut command = Command::new(repository().join("tests/bin/lo"));
    command.arg(program);
    command
}

/// A network namespace, which lasts until this is dropped or the test dies.
pub struct Host {
    /// Keeps the namespace alive until its input closes.
    keeper: Child,
    /// Whether it has a host name of its own.
    is_named: bool,
}

impl Host {
    /// The name of each end of the cable between a [`Host::pair`].
    pub const DEVICE: &str = "cable0";
    /// The addresses of a [`Host::pair`], in order.
    pub const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(198, 51, 100, 1), Ipv4Addr::new(198, 51, 100, 2)];

    /// A host with only loopback.
    pub fn alone() -> Self {
        Self::kept_by(&["cat"])
    }

    fn kept_by(keeper: &[&str]) -> Self {
        let keeper = Command::new(repository().join("tests/bin/lo"))
            .args(keeper)
            .stdin(Stdio::piped())
            .spawn()
            .expect("cannot start tests/bin/lo");
        let name = format!("/proc/{}/comm", keeper.id());
        wait_until("a network namespace exists", || std::fs::read(&name).is_ok_and(|name| name == b"cat\n"));
        Self { keeper, is_named: false }
    }

    /// The guest that `tests/bin/rdma-tests` boots, which has RDMA devices and no way out.
    pub fn guest() -> Self {
        assert!(std::env::var_os("RDMA_VM_RAILS").is_some(), "run this test with `make test-rdma`");
        Self {
            keeper: Command::new("cat").stdin(Stdio::piped()).spawn().expect("cannot start cat"),
            is_named: false,
        }
    }

    /// Two hosts joined by a veth pair.
    pub fn pair() -> [Self; 2] {
        Self::join([Self::alone(), Self::alone()])
    }

    /// The same with host names of their own, so that the tools take them for two machines.
    pub fn named_pair(names: [&str; 2]) -> [Self; 2] {
        Self::join(names.map(|name| {
            let mut host =
                Self::kept_by(&["unshare", "--uts", "sh", "-c", r#"hostname "$0" && exec cat"#, name]);
            host.is_named = true;
            host
        }))
    }

    fn join(hosts: [Self; 2]) -> [Self; 2] {
        let (device, other) = (Self::DEVICE, hosts[1].keeper.id());
        hosts[0].ip(&format!("link add {device} type veth peer name {device} netns {other}"));
        for (host, address) in hosts.iter().zip(Self::ADDRESSES) {
            host.ip(&format!("address add {address}/24 dev {device}"));
            host.ip(&format!("link set {device} up"));
        }
        for host in &hosts {
            wait_until("the cable is up", || host.ip(&format!("link show {device}")).contains("state UP"));
        }
        hosts
    }

    /// A command that runs on this host, as the very process that is spawned.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(self.is_named.then(|| format!("--uts=/proc/{}/ns/uts", self.keeper.id())));
        command.arg(format!("--net=/proc/{}/ns/net", self.keeper.id())).arg(program);
        command
    }

    /// The pid by which `ip` can name its namespace.
    pub fn keeper_id(&self) -> u32 {
        self.keeper.id()
    }

    /// The namespace, for a process that moves itself there.
    pub fn namespace(&self) -> std::fs::File {
        std::fs::File::open(format!("/proc/{}/ns/net", self.keeper.id())).expect("the host has gone")
    }

    /// Runs `ip` on this host, such as `link set cable0 down`, and returns its output.
    pub fn ip(&self, arguments: &str) -> String {
        run(self.command("ip").args(arguments.split(' ')))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Waiting closes the keeper's input first.
        let _ = self.keeper.wait();
    }
}
