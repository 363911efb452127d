//! How much memory the host, and the control groups of this process, allow.

use std::fs;
use std::path::{Path, PathBuf};

/// What a version of cgroups calls its limit, its use, and the part of that which the kernel can drop.
const VERSIONS: [(&str, &str, &str); 3] = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
];

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Memory {
    pub total: usize,
    pub free: usize,
}

impl Memory {
    const UNLIMITED: Memory = Memory { total: 1 << 60, free: 1 << 60 };

    fn within(self, other: Memory) -> Memory {
        Memory { total: self.total.min(other.total), free: self.free.min(other.free) }
    }
}

/// The groups that limit this process's memory. The default is no limit at all.
#[derive(Default)]
pub(crate) struct Allowance {
    root: PathBuf,
    limits: Vec<(PathBuf, usize)>,
}

fn number(file: &Path) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// The number after `name`, in a file of names and numbers.
fn field(file: &Path, name: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    words.nth(1)?.parse().ok()
}

impl Allowance {
    pub fn find() -> Allowance {
        Allowance::under(Path::new("/"))
    }

    fn under(root: &Path) -> Allowance {
        let (groups, mut limits) =
            (fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default(), Vec::new());
        for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"))
        {
            if !controllers.is_empty() && controllers.split(',').all(|controller| controller != "memory") {
                continue;
            }
            // A container may have its own group mounted at the top, under the host's name for it.
            for folder in Path::new(group)
                .ancestors()
                .map(|group| root.join("sys/fs/cgroup").join(controllers).join(group))
            {
                let is_set = |version: &usize| {
                    number(&folder.join(VERSIONS[*version].0))
                        .is_some_and(|limit| limit < Memory::UNLIMITED.total)
                };
                limits.extend((0..VERSIONS.len()).filter(is_set).map(|version| (folder.clone(), version)));
            }
        }
        Allowance { root: root.into(), limits }
    }

    /// Under the groups' limits. With none, it reads nothing.
    pub fn of_groups(&self) -> Memory {
        let of = |(folder, version): &(PathBuf, usize)| {
            let (limit, usage, cache) = VERSIONS[*version];
            let (total, used) = (number(&folder.join(limit))?, number(&folder.join(usage))?);
            let droppable = field(&folder.join("memory.stat"), cache).unwrap_or(0);
            Some(Memory { total, free: total.saturating_sub(used.saturating_sub(droppable)) })
        };
        self.limits.iter().filter_map(of).fold(Memory::UNLIMITED, Memory::within)
    }

    /// Under those and the host's.
    pub fn in_all(&self) -> Memory {
        let host = |name| {
            field(&self.root.join("proc/meminfo"), name).map_or(Memory::UNLIMITED.total, |kib| kib << 10)
        };
        self.of_groups().within(Memory { total: host("MemTotal:"), free: host("MemAvailable:") })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    pub fn with_files(files: &[(&str, String)]) -> (Allowance, tempfile::TempDir) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        (Allowance::under(root.path()), root)
    }

    #[test]
    fn the_tightest_limit_above_the_process_counts_and_cached_files_do_not() {
        let (allowance, _root) = with_files(&[
            ("proc/self/cgroup", "0::/job/step\n".into()),
            ("proc/meminfo", "MemTotal:  4194304 kB\nMemFree: 1 kB\nMemAvailable:  102400 kB\n".into()),
            ("sys/fs/cgroup/job/step/memory.max", "max\n".into()),
            ("sys/fs/cgroup/job/memory.max", format!("{}\n", 512 * MIB)),
            ("sys/fs/cgroup/job/memory.current", format!("{}\n", 300 * MIB)),
            ("sys/fs/cgroup/job/memory.stat", format!("active_file 7\ninactive_file {}\n", 100 * MIB)),
        ]);
        assert_eq!(allowance.of_groups(), Memory { total: 512 * MIB, free: 312 * MIB });
        assert_eq!(allowance.in_all(), Memory { total: 512 * MIB, free: 100 * MIB });
    }

    #[test]
    fn the_first_version_is_read_where_a_container_has_its_group_at_the_top() {
        let (allowance, _root) = with_files(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n".into()),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", format!("{}\n", 64 * MIB)),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", format!("{}\n", 16 * MIB)),
        ]);
        assert_eq!(allowance.of_groups(), Memory { total: 64 * MIB, free: 48 * MIB });
        assert_eq!(with_files(&[]).0.in_all(), Memory::UNLIMITED);
    }
}
