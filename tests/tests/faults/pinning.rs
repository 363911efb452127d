//! The CPU of the service thread.

use std::fs;

use rucx_ucp::{Context, Status};
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

use crate::process::alone;
use crate::support::{LARGE, Transport};
use crate::talk::{echo, meet, ping, worker, worker_with};

const SETTING: &str = "SERVICE_THREAD_CPU";

fn cpus_of(thread: Option<Pid>) -> Vec<usize> {
    let allowed = sched_getaffinity(thread).unwrap();
    (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect()
}

fn service_thread() -> Pid {
    let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let found = threads.find(|thread| fs::read(thread.path().join("comm")).unwrap() == b"rucx-service\n");
    Pid::from_raw(found.unwrap().file_name().to_str().unwrap().parse().unwrap()).unwrap()
}

#[test]
fn the_service_thread_alone_is_pinned_even_outside_the_binding_of_its_process() {
    alone(|| {
        let cpus = cpus_of(None);
        let (first, last, mut binding) = (cpus[0], cpus[cpus.len() - 1], CpuSet::new());
        binding.set(first);
        sched_setaffinity(None, &binding).unwrap();
        for cpu in [last, first, last] {
            let pinned = worker_with(Transport::Shm, &[(SETTING, &cpu.to_string())]);
            let _unset = worker(Transport::Shm);
            assert_eq!((cpus_of(Some(service_thread())), cpus_of(None)), (vec![cpu], vec![first]));
            let (_peer, endpoint) = meet(&pinned, Transport::Shm, |_, endpoint| echo(&endpoint));
            ping(&endpoint, LARGE);
        }
    });
}

#[test]
fn a_cpu_that_is_malformed_or_absent_is_refused_by_name() {
    alone(|| {
        let mut config = Transport::Shm.config(&[]);
        let mut refusals =
            ["0,1", "-2", "first", "1024"].map(|text| config.set(SETTING, text).unwrap_err()).to_vec();
        config.set(SETTING, &(CpuSet::MAX_CPU - 1).to_string()).unwrap();
        refusals.push(Context::with_config(config).unwrap_err());
        for refusal in refusals {
            assert_eq!(refusal.status(), Status::InvalidParam);
            assert!(refusal.to_string().contains("UCX_SERVICE_THREAD_CPU="), "{refusal}");
        }
    });
}
