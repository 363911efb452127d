//! Another process's address space: its memory, and what is loaded where.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use proc_maps::MapRange;
use rucx_ucs::identity::Pid;

use super::binary::Binary;

/// Each file is read once, however many processes have loaded it.
#[derive(Default)]
pub struct Binaries(HashMap<(String, usize), Option<Rc<Binary>>>);

/// A binary's code, as one process has it mapped.
pub struct Loaded {
    pub binary: Rc<Binary>,
    pub addresses: Range<u64>,
    /// What the loader has added to the binary's own addresses.
    pub bias: u64,
}

pub struct Space {
    pub pid: Pid,
    pub loaded: Vec<Loaded>,
    maps: Vec<MapRange>,
    memory: File,
}

impl Space {
    /// The kernel allows this to whoever may trace the process.
    pub fn open(pid: Pid, binaries: &mut Binaries) -> io::Result<Space> {
        let memory = File::open(format!("/proc/{}/mem", pid.0))?;
        let mut space =
            Space { pid, loaded: Vec::new(), maps: proc_maps::get_process_maps(pid.0 as _)?, memory };
        let code = space.maps.iter().filter(|map| map.is_exec());
        space.loaded = code.filter_map(|map| space.load(map, binaries)).collect();
        Ok(space)
    }

    fn load(&self, map: &MapRange, binaries: &mut Binaries) -> Option<Loaded> {
        let (path, addresses) = (map.filename()?, addresses(map));
        let name = path.file_name()?.to_string_lossy().trim_end_matches(" (deleted)").to_owned();
        let binary = if name == "[vdso]" {
            Rc::new(Binary::parse(name, &*self.bytes(addresses.start, map.size())?)?)
        } else {
            let open = || Binary::open(name, File::open(self.reach(path)?).ok()?).map(Rc::new);
            binaries.0.entry((map.dev.clone(), map.inode)).or_insert_with(open).clone()?
        };
        let bias = addresses.start.wrapping_sub(map.offset as u64).wrapping_sub(binary.code_shift);
        Some(Loaded { binary, addresses, bias })
    }

    /// The process may be in a container, and its program may have been built again since it started.
    fn reach(&self, path: &Path) -> Option<PathBuf> {
        let folder = Path::new("/proc").join(self.pid.0.to_string());
        let program = folder.join("exe");
        if fs::read_link(&program).is_ok_and(|target| target == path) {
            return Some(program);
        }
        Some(folder.join("root").join(path.strip_prefix("/").ok()?)).filter(|path| path.is_file())
    }

    pub fn code_at(&self, address: u64) -> Option<&Loaded> {
        self.loaded.iter().find(|loaded| loaded.addresses.contains(&address))
    }

    /// Where a library whose name begins so has a variable.
    pub fn variable(&self, library: &str, name: &str) -> Option<Range<u64>> {
        self.loaded.iter().filter(|loaded| loaded.binary.name.starts_with(library)).find_map(|loaded| {
            let Range { start, end } = loaded.binary.symbol_named(name)?.addresses;
            Some(start.wrapping_add(loaded.bias)..end.wrapping_add(loaded.bias))
        })
    }

    /// The initialised variables of the libraries whose names begin so.
    pub fn data_of(&self, library: &str) -> impl Iterator<Item = Vec<u8>> {
        let is_named = move |map: &MapRange| {
            map.filename()
                .and_then(Path::file_name)
                .is_some_and(|name| name.to_string_lossy().starts_with(library))
        };
        let data = self.maps.iter().filter(move |map| map.is_write() && is_named(map));
        data.filter_map(|map| self.bytes(map.start() as u64, map.size()))
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.memory.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        word_in(&self.bytes(address, 8)?, 0)
    }

    pub fn int(&self, address: u64) -> Option<i32> {
        int_in(&self.bytes(address, 4)?, 0)
    }

    pub fn memory(&self) -> &File {
        &self.memory
    }
}

fn addresses(map: &MapRange) -> Range<u64> {
    map.start() as u64..(map.start() + map.size()) as u64
}

pub fn word_in(bytes: &[u8], offset: usize) -> Option<u64> {
    bytes.get(offset..)?.first_chunk().copied().map(u64::from_ne_bytes)
}

pub fn int_in(bytes: &[u8], offset: usize) -> Option<i32> {
    bytes.get(offset..)?.first_chunk().copied().map(i32::from_ne_bytes)
}
