//! How far a device is from the machine's processors.
//!
//! Only the socket that its PCI root is on counts. A card behind a switch is not put further than one on the root,
//! since hosts that have both keep the latter for storage, and every rank would crowd onto it.

use std::fs::read_to_string;
use std::path::Path;

use rucx_ucs::cost::Seconds;
use rustix::thread::sched_getaffinity;

const NODES: &str = "devices/system/node";
/// The firmware's distance from a NUMA node to itself, and the usual one to another.
const LOCAL: u32 = 10;
const REMOTE: u32 = 20;
/// What each step of that distance adds to a trip, as in UCX's model.
const STEP: Seconds = Seconds::nanos(10.0);

/// For each processor, its steps beyond those of the nearest.
pub struct Locality(Vec<u32>);

impl Locality {
    /// Reads the sysfs of the device at `class/infiniband/NAME`. A software device is nowhere.
    pub fn read(device: &Path, processors: usize) -> Option<Locality> {
        let mut steps = vec![REMOTE - LOCAL; processors];
        let mut mark = |list: &str, step| {
            for processor in numbers(list).filter(|processor| *processor < processors) {
                steps[processor] = step;
            }
        };
        for (list, distance) in node_distances(device).unwrap_or_default() {
            mark(&list, distance.saturating_sub(LOCAL));
        }
        mark(&read_to_string(device.join("device/local_cpulist")).ok()?, 0);
        Some(Locality(steps))
    }

    /// For each processor, whether none is nearer.
    pub fn nearby(&self) -> Vec<bool> {
        self.0.iter().map(|steps| *steps == 0).collect()
    }

    /// The mean distance from the processors that the calling thread may run on.
    pub fn distance_from_thread(&self) -> Seconds {
        let allowed = sched_getaffinity(None).ok();
        self.distance_from(|processor| {
            allowed.is_none_or(|set| processor < rustix::thread::CpuSet::MAX_CPU && set.is_set(processor))
        })
    }

    fn distance_from(&self, is_used: impl Fn(usize) -> bool) -> Seconds {
        let used = self.0.iter().enumerate().filter(|(processor, _)| is_used(*processor));
        let (sum, count) =
            used.fold((0.0, 0.0), |(sum, count), (_, steps)| (sum + f64::from(*steps), count + 1.0));
        // In whole steps, so that cards that are as good as equal share the ranks.
        Seconds(STEP.0 * (sum / f64::max(count, 1.0)).round())
    }
}

/// The processors of each NUMA node, and its distance from the device's.
fn node_distances(device: &Path) -> Option<Vec<(String, u32)>> {
    let sysfs = device.ancestors().nth(3)?;
    let describe = |(node, distance)| {
        Some((read_to_string(sysfs.join(format!("{NODES}/node{node}/cpulist"))).ok()?, distance))
    };
    distances_from(sysfs, node_of(&device.join("device"))?)?.into_iter().map(describe).collect()
}

/// For the folders of two PCI devices. One socket may have several nodes, which the firmware then puts closer.
pub fn are_on_different_sockets(sysfs: &Path, one: &Path, other: &Path) -> bool {
    let Some((one, other)) = node_of(one).zip(node_of(other)).filter(|(one, other)| one != other) else {
        return false;
    };
    let distances = distances_from(sysfs, one).unwrap_or_default();
    distances.iter().all(|(node, distance)| *node != other || *distance >= REMOTE)
}

fn node_of(pci_device: &Path) -> Option<usize> {
    read_to_string(pci_device.join("numa_node")).ok()?.trim().parse().ok()
}

/// Each NUMA node, and its distance from `own`.
fn distances_from(sysfs: &Path, own: usize) -> Option<Vec<(usize, u32)>> {
    let online = read_to_string(sysfs.join(NODES).join("online")).ok()?;
    let distances = read_to_string(sysfs.join(format!("{NODES}/node{own}/distance"))).ok()?;
    let each = numbers(&online).zip(distances.split_whitespace());
    each.map(|(node, distance)| Some((node, distance.parse().ok()?))).collect()
}

/// Those in one of the kernel's lists, such as `0-15,32-47`.
fn numbers(list: &str) -> impl Iterator<Item = usize> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(usize::from(first.parse::<u16>().ok()?)..=last.parse::<u16>().ok()?.into())
    };
    list.trim().split(',').filter_map(range).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_may_run_anywhere_is_at_the_mean_distance() {
        let locality = Locality(vec![0, 0, 22, 22]);
        let nanos =
            |list| (locality.distance_from(|it| numbers(list).any(|used| used == it)).0 * 1e9).round();
        assert_eq!(["0-1\n", "3", "0,2-3", "0-3", ""].map(nanos), [0.0, 220.0, 150.0, 110.0, 0.0]);
    }
}
