//! Programs that the loader keeps rucx out of. The audit library never runs in one, so it cannot tell the user.

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, access, getxattr};
use rustix::process::{getgid, getuid};

/// The text by which the audit library, too, knows a copy of UCX.
const UCX_TEXT: &[u8] = b"core/ucp_worker.c";

/// What to tell the user after the name of `program`, if rucx cannot serve it.
pub fn obstacle(program: &Path) -> Option<&'static str> {
    let path = locate(program)?;
    if gains_privileges(&path)? {
        return Some(
            "is set-id or has capabilities, so the loader keeps rucx out of it and of all that it starts. \
             If those use UCX, their messages will not go through rucx",
        );
    }
    let has_ucx = is_static(&File::open(&path).ok()?)?
        && fs::read(&path).ok()?.windows(UCX_TEXT.len()).any(|bytes| bytes == UCX_TEXT);
    has_ucx.then_some(
        "contains a copy of UCX that rucx cannot replace, so its messages will not go through rucx",
    )
}

fn locate(program: &Path) -> Option<PathBuf> {
    let is_bare = program.parent() == Some(Path::new(""));
    let folders = env::var_os("PATH").filter(|_| is_bare).unwrap_or_default();
    let mut candidates =
        env::split_paths(&folders).map(|folder| folder.join(program)).chain([program.into()]);
    candidates.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

fn gains_privileges(path: &Path) -> Option<bool> {
    let file = path.metadata().ok()?;
    let mode = Mode::from_raw_mode(file.mode());
    Some(
        mode.contains(Mode::SUID) && file.uid() != getuid().as_raw()
            || mode.contains(Mode::SGID) && file.gid() != getgid().as_raw()
            || !getuid().is_root() && getxattr(path, "security.capability", &mut [0u8; 0][..]).is_ok(),
    )
}

/// Whether the file is a 64-bit ELF program that names no loader.
fn is_static(file: &File) -> Option<bool> {
    const MAGIC: u64 = u32::from_le_bytes(*b"\x7fELF") as u64 | 2 << 32;
    const PT_INTERP: u64 = 3;
    let number = |offset, size| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..size], offset).ok().map(|()| u64::from_le_bytes(bytes))
    };
    let (magic, headers, header_size, count) =
        (number(0, 5)?, number(32, 8)?, number(54, 2)?, number(56, 2)?);
    let kind = |index: u64| number(headers.checked_add(index * header_size)?, 4);
    Some(magic == MAGIC && (0..count).all(|index| kind(index) != Some(PT_INTERP)))
}
