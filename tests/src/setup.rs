//! Where things are: the checkout, the installed rucx and the programs that it is tested with.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use tempfile::TempDir;

use crate::process::{Process, run};

/// The folder that `make gpu-bundle` made, if the tests are running from that, with no checkout or compiler.
pub fn bundle() -> Option<&'static Path> {
    static BUNDLE: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| env::var_os("RUCX_BUNDLE").map(PathBuf::from));
    BUNDLE.as_deref()
}

/// The root of the checkout, or the bundle, which has what its tests need of that.
pub fn repository() -> &'static Path {
    bundle().or(Path::new(env!("CARGO_MANIFEST_DIR")).parent()).expect("the crate lies in the workspace")
}

/// A new folder outside the checkout, removed on drop.
pub fn scratch() -> TempDir {
    TempDir::with_prefix("rucx-test-").expect("cannot make a temporary folder")
}

/// The folder that `tests/bin/peers` fills.
pub fn peers() -> &'static Path {
    static PEERS: LazyLock<PathBuf> = LazyLock::new(|| {
        run(Command::new(repository().join("tests/bin/peers")).arg("--where")).trim_end().into()
    });
    &PEERS
}

/// One of the environments from conda-forge: `mpich`, or `openmpi`, which has UCX 1.22's headers and tools too.
/// Where it is missing, calls [`skip`] and returns `None`.
pub fn conda_environment(name: &str) -> Option<PathBuf> {
    let folder = peers().join(name);
    if !folder.join("bin/mpiexec").exists() {
        skip(&format!("conda-forge's {name} is missing; `make peers` installs it with micromamba"));
        return None;
    }
    Some(folder)
}

/// Says why the calling test is about to return without testing anything. In CI that is a failure.
pub fn skip(reason: &str) {
    assert!(env::var_os("CI").is_none_or(|ci| ci != "true"), "no test may be skipped in CI: {reason}");
    eprintln!("skipped: {reason}");
}

/// The prefix that rucx is installed in: `RUCX_PREFIX`, as `make test` sets it, or else a debug build made now.
pub fn prefix() -> &'static Path {
    static PREFIX: LazyLock<PathBuf> =
        LazyLock::new(|| env::var_os("RUCX_PREFIX").map_or_else(install_debug_build, PathBuf::from));
    &PREFIX
}

fn install_debug_build() -> PathBuf {
    let prefix = repository().join("target/debug/prefix");
    std::fs::create_dir_all(&prefix).expect("cannot make the prefix");
    let lock = File::open(&prefix).expect("cannot open the prefix");
    flock(&lock, FlockOperation::LockExclusive).expect("cannot lock the prefix");
    let mut make = Command::new("make");
    make.current_dir(repository())
        .args(["install", "PROFILE=dev"])
        .arg(format!("PREFIX={}", prefix.display()));
    Process::spawn(&mut make, Duration::from_secs(900)).succeed();
    prefix
}

/// The installed `rucx` command.
pub fn rucx() -> Command {
    Command::new(prefix().join("bin/rucx"))
}
