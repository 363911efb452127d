//! How far a device is from the machine's GPUs, by the PCI tree in sysfs. It needs no CUDA.

use std::fs;
use std::path::{Path, PathBuf};

use rucx_ucs::cost::{Bandwidth, Seconds};

use super::locality;
use crate::types::{GpuDistance, PciAddress, PciDistance};

/// What each switch after the first adds.
const SWITCH: Seconds = Seconds::nanos(100.0);
/// Processors forward one device's reads of another slowly, above all between sockets. The speeds are UCX's estimates.
const WITHIN_SOCKET: PciDistance =
    PciDistance { latency: Seconds::nanos(300.0), bandwidth: Some(Bandwidth::gigabytes(17.0)) };
const BETWEEN_SOCKETS: PciDistance =
    PciDistance { latency: Seconds::nanos(500.0), bandwidth: Some(Bandwidth::gigabytes(0.22)) };

/// Where one device is.
struct Seat {
    folder: PathBuf,
    /// The root port, two ports for each switch, and last the device.
    chain: Vec<PathBuf>,
}

impl Seat {
    /// A software device has none.
    fn of(link: &Path) -> Option<Seat> {
        let whole = fs::canonicalize(link).ok()?;
        let mut chain: Vec<_> =
            whole.ancestors().filter(|it| address(it).is_some()).map(PathBuf::from).collect();
        chain.reverse();
        Some(Seat { folder: chain.last()?.clone(), chain })
    }

    /// How many switches lie between the two, if they share a root port.
    fn switches_to(&self, other: &Seat) -> Option<usize> {
        let shared = self.chain.iter().zip(&other.chain).take_while(|(ours, theirs)| ours == theirs).count();
        (shared > 0).then(|| (self.chain.len() + other.chain.len() - 2 * shared).saturating_sub(2) / 2)
    }
}

fn address(folder: &Path) -> Option<PciAddress> {
    PciAddress::parse(folder.file_name()?.to_str()?)
}

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// For the device at `class/infiniband/NAME`, in the order of the GPUs' addresses.
pub fn gpu_distances(device: &Path) -> Vec<GpuDistance> {
    let Some((sysfs, card)) = device.ancestors().nth(3).zip(Seat::of(&device.join("device"))) else {
        return Vec::new();
    };
    let gpus = entries(sysfs.join("bus/pci/drivers/nvidia"));
    let mut gpus: Vec<_> = gpus.filter_map(|link| address(&link).zip(Seat::of(&link))).collect();
    gpus.sort_by_key(|(address, _)| *address);
    let cards = entries(sysfs.join("class/infiniband")).filter(|_| !gpus.is_empty());
    let cards: Vec<_> = cards.filter_map(|card| Seat::of(&card.join("device"))).collect();
    let distance = |gpu: &Seat| match card.switches_to(gpu) {
        Some(switches) => PciDistance {
            latency: Seconds(SWITCH.0 * switches.saturating_sub(1).min(2) as f64),
            bandwidth: None,
        },
        None if locality::are_on_different_sockets(sysfs, &card.folder, &gpu.folder) => BETWEEN_SOCKETS,
        None if cards.iter().any(|card| card.switches_to(gpu).is_some()) => WITHIN_SOCKET,
        // A virtual machine hides its switches, and a host with none is built for this way.
        None => PciDistance { bandwidth: None, ..WITHIN_SOCKET },
    };
    gpus.iter().map(|(gpu, seat)| GpuDistance { gpu: *gpu, distance: distance(seat) }).collect()
}
