//! The users of UCX that are not MPIs: NIXL, UCXX, Dask and UCC.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::process::run;
use crate::setup::{repository, skip};

fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        run(Command::new(repository().join("tests/bin/consumers")).arg("--where")).trim_end().into()
    });
    &FOLDER
}

/// The folder `part` of those that `tests/bin/consumers` fills, if `witness` is in it.
fn installed(part: &str, witness: &str) -> Option<PathBuf> {
    let folder = folder().join(part);
    if !folder.join(witness).exists() {
        skip(&format!("{} is missing; `tests/bin/consumers {part}` installs it", folder.display()));
        return None;
    }
    Some(folder)
}

/// The Python that has NIXL, UCXX and Dask. Where it is missing, calls [`skip`] and returns `None`.
pub fn consumers_python() -> Option<PathBuf> {
    Some(installed("venv", "installed")?.join("bin/python"))
}

/// The prefix that has UCC, Open MPI 5 and UCX 1.22. Where it is missing, calls [`skip`] and returns `None`.
pub fn ucc_environment() -> Option<PathBuf> {
    installed("ucc", "bin/ucc_info")
}

/// The program `tests/programs/python/NAME.py`.
pub fn python_program(name: &str) -> PathBuf {
    repository().join(format!("tests/programs/python/{name}.py"))
}
