//! Where this copy of rucx is installed.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::sys::loaded_from;

/// `P/lib/rucx`, whether this code runs in the C library under it or in a program in `P/bin`.
pub(super) fn prefix() -> Option<PathBuf> {
    let above = |file: &Path| Some(file.parent()?.parent()?.to_owned());
    match loaded_from() {
        Some(file) if file.file_name()?.as_bytes().starts_with(b"libucp.so") => above(&file),
        _ => Some(above(&env::current_exe().ok()?)?.join("lib/rucx")),
    }
}
