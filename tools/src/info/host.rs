//! What `rucx info` says about this build and this machine.

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{env, fs};

use rucx_ucp::raw;
use rucx_ucs::config::Size;
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_getres};

use super::facts::Facts;
use crate::prefix::{Part, Prefix};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const UCX_API: &str = "1.22.0";
const NODES: &str = "/sys/devices/system/node";

/// `-v`
pub fn version() -> Facts {
    let library = Prefix::find().ok().map(|prefix| prefix.file(Part::Ucp));
    // Scripts take the first line for UCX's version.
    Facts::default()
        .with("Library version", UCX_API)
        .with("Implementation", "rucx")
        .with("rucx version", VERSION)
        .with("Library path", library.map(|path| path.display().to_string()))
}

/// `-b`
pub fn build() -> Facts {
    let components: Vec<_> = rucx_uct::components().iter().map(|component| component.name()).collect();
    Facts::default()
        .with("package name", "rucx")
        .with("package version", VERSION)
        .with("UCP API version", UCX_API)
        .with("target arch", env::consts::ARCH)
        .with("enable assert", u8::from(cfg!(debug_assertions)))
        .with("enable MT", 1)
        .with("UCT components", components.join(","))
}

/// `-y`
pub fn type_sizes() -> Facts {
    Facts::default()
        .with("Address", size_of::<raw::Address>())
        .with("Event", size_of::<raw::Event>())
        .with("Outcome", size_of::<raw::Outcome>())
        .with("RemoteKey", size_of::<raw::RemoteKey>())
        .with("Span", size_of::<raw::Span>())
        .with("Worker", size_of::<raw::Worker>())
}

/// `-s`
pub fn system() -> Facts {
    let cpus = read("/proc/cpuinfo").unwrap_or_default();
    let about_cpu =
        |key| cpus.lines().find_map(|line| Some(line.strip_prefix(key)?.split_once(':')?.1.trim()));
    let limit = |resource| getrlimit(resource).current.map_or(Size::INFINITE, Size).to_string();
    Facts::default()
        .with("Kernel", rustix::system::uname().release().to_string_lossy())
        .with("CPU vendor", about_cpu("vendor_id"))
        .with("CPU model", about_cpu("model name"))
        .with("Usable CPUs", std::thread::available_parallelism().map(usize::from).ok())
        .with("Timer resolution ns", clock_getres(ClockId::Monotonic).tv_nsec)
        .with("Page size", rustix::param::page_size())
        .with("Locked memory limit", limit(Resource::Memlock))
        .with("Open file limit", getrlimit(Resource::Nofile).current)
        .with("Yama ptrace scope", read("/proc/sys/kernel/yama/ptrace_scope"))
}

/// `-T`
pub fn topology() -> Facts {
    let nodes = fs::read_dir(NODES).into_iter().flatten().flatten();
    let number = |node: fs::DirEntry| node.file_name().to_str()?.strip_prefix("node")?.parse().ok();
    let mut nodes: Vec<u32> = nodes.filter_map(number).collect();
    nodes.sort_unstable();

    let mut facts = Facts::default().with("NUMA nodes", nodes.len());
    for node in nodes {
        facts = facts
            .with(format_args!("Node {node} CPUs"), read(&format!("{NODES}/node{node}/cpulist")))
            .with(format_args!("Node {node} distances"), read(&format!("{NODES}/node{node}/distance")));
    }
    for class in ["/sys/class/infiniband", "/sys/class/net"] {
        for device in fs::read_dir(class).into_iter().flatten().flatten() {
            let device = device.file_name().to_string_lossy().into_owned();
            let node = read(&format!("{class}/{device}/device/numa_node"));
            if let Some(node) = node.and_then(|node| node.parse::<u32>().ok()) {
                facts = facts.with(format_args!("Device {device} node"), node);
            }
        }
    }
    facts
}

/// `-M`: what one core's `memcpy` does, in MB/s.
pub fn copy_bandwidth() -> Facts {
    const LARGEST: usize = 64 << 20;
    let (from, mut to) = (vec![1u8; LARGEST], vec![2u8; LARGEST]);
    (12..=LARGEST.ilog2()).step_by(2).map(|power| 1 << power).fold(Facts::default(), |facts, size| {
        let (start, mut copied) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_millis(50) {
            for _ in 0..usize::div_ceil(1 << 20, size) {
                black_box(&mut to[..size]).copy_from_slice(black_box(&from[..size]));
                copied += size;
            }
        }
        let speed = (copied >> 20) as f64 / start.elapsed().as_secs_f64();
        facts.with(format_args!("Copy of {} in MB per s", Size(size as u64)), speed as u64)
    })
}

fn read(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}
