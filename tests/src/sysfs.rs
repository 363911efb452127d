//! A made-up PCI tree, in the sysfs of the stand-in for libibverbs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

/// A host of two sockets, each with four cards and four GPUs. Both are numbered from the first socket on.
#[derive(Clone, Copy)]
pub enum PciTree {
    /// Each GPU shares a switch with the card of its number.
    Pairs,
    /// Two GPUs and two cards share each switch.
    Fours,
    /// Each device has a root port to itself, as in a virtual machine.
    Flat,
}

impl PciTree {
    /// Lays it out under `sysfs`, before the stand-in starts. The GPUs are where the stand-in for CUDA says.
    pub fn make(self, sysfs: &Path) {
        for (number, is_gpu) in (0..8_usize).flat_map(|number| [(number, false), (number, true)]) {
            let (socket, first) =
                (number / 4, if matches!(self, PciTree::Fours) { number & !1 } else { number });
            let name = format!("0000:{number:x}{}:00.0", if is_gpu { 4 } else { 5 });
            let port = 2 * number + usize::from(is_gpu);
            let bridges = match self {
                PciTree::Flat => format!("0000:{socket}0:{port:02x}.0"),
                _ => {
                    format!("0000:{socket}0:{first:02x}.0/0000:{first:x}1:00.0/0000:{first:x}2:{port:02x}.0")
                }
            };
            let folder = sysfs.join(format!("devices/pci0000:{socket}0/{bridges}/{name}"));
            let link = sysfs.join(match is_gpu {
                true => format!("bus/pci/drivers/nvidia/{name}"),
                false => format!("class/infiniband/mlx5_{number}/device"),
            });
            let made = fs::create_dir_all(&folder)
                .and_then(|()| fs::write(folder.join("numa_node"), format!("{socket}\n")))
                .and_then(|()| fs::write(folder.join("local_cpulist"), "0-4095\n"))
                .and_then(|()| link.parent().map_or(Ok(()), fs::create_dir_all))
                .and_then(|()| symlink(&folder, &link));
            made.expect("cannot make the PCI tree");
        }
    }
}
