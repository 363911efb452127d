//! An MPI job on many hosts, of which one has a bad cable.

use std::process::Command;
use std::time::Duration;

use rucx_tests::{Host, Job, Mpi, Process, Transport, repository, run, scratch};
use rustix::process::Signal;

const HOSTS: usize = 16;
const RANKS: usize = 64;
const LOSS_PERCENT: usize = 1;
const DELAY_MS: usize = 2;
const LIMIT: Duration = Duration::from_secs(400);

/// Joins each host to a bridge on the `switch`. The first host's cable is the process that is returned.
fn wire(switch: &Host, hosts: &[Host], mut cable: Command) -> Process {
    let device = Host::DEVICE;
    cable.args(["port0", device, &LOSS_PERCENT.to_string(), &DELAY_MS.to_string()]);
    let mut cable = Process::spawn(&mut cable, LIMIT);
    cable.wait_for_output("ready");
    switch.ip("link add name switch0 up type bridge");
    for (number, host) in hosts.iter().enumerate() {
        if number > 0 {
            switch.ip(&format!("link add port{number} type veth peer name {device}"));
        }
        switch.ip(&format!("link set {device} netns {}", host.keeper_id()));
        switch.ip(&format!("link set port{number} master switch0 up"));
        host.ip(&format!("address add 198.51.100.{}/24 dev {device}", number + 1));
        host.ip(&format!("link set {device} up"));
    }
    cable
}

/// How many TCP segments a host has sent again.
fn resent(host: &Host) -> usize {
    let counters = run(host.command("cat").arg("/proc/self/net/snmp"));
    let rows: Vec<_> = counters.lines().filter(|row| row.starts_with("Tcp:")).collect();
    let mut named = rows[0].split(' ').zip(rows[1].split(' '));
    named.find(|(name, _)| *name == "RetransSegs").unwrap().1.parse().unwrap()
}

#[test]
fn sixty_four_ranks_on_sixteen_hosts_all_talk_though_one_link_loses_and_delays_frames() {
    let (folder, switch, hosts) = (scratch(), Host::alone(), [(); HOSTS].map(|()| Host::alone()));
    let (source, cable) = (repository().join("tests/programs/bad_cable.c"), folder.path().join("bad_cable"));
    run(Command::new("cc").args(["-O2", "-Wall", "-Werror", "-o"]).arg(&cable).arg(source));
    let mut cable = wire(&switch, &hosts, switch.command(cable));

    // MPICH takes all the ranks to be on one host, and would otherwise keep their traffic to itself.
    let job = Job::new(Mpi::Mpich4, Transport::Tcp).env("UCX_TLS", "all").ranks(RANKS).across(&hosts);
    let job = job.limit(LIMIT).spawn([Mpi::Mpich4.compile("ring", folder.path())]);
    let finished = job.process.succeed();
    assert!(finished.stdout.contains("ring: ok"), "{finished}");
    let logs = job.evidence.logs();
    let peers = |log: &str, over: &str| {
        log.lines().filter(|it| it.contains("connected to ") && it.contains(over)).count()
    };
    let mut served = 0;
    for log in logs.iter().filter(|log| log.contains("connected to ")) {
        let neighbours = RANKS / HOSTS - 1;
        assert_eq!(
            [peers(log, " over shm/"), peers(log, " over tcp/")],
            [neighbours, RANKS - 1 - neighbours],
            "{log}"
        );
        assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
        served += 1;
    }
    assert_eq!(served, RANKS);

    cable.signal(Signal::TERM);
    let said = cable.succeed().stdout;
    let [passed, lost] = said.split_whitespace().filter_map(|it| it.parse().ok()).collect::<Vec<usize>>()[..]
    else {
        panic!("{said}")
    };
    let resent = resent(&hosts[0]);
    println!("the cable passed {passed} frames and lost {lost}, and its host sent {resent} segments again");
    assert!(
        passed > 50_000 && lost > passed * LOSS_PERCENT / 200 && resent > 100,
        "{passed} {lost} {resent}"
    );
}
