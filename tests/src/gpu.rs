//! The CUDA driver for a test: the stand-in in `tests/cuda` or, with `RUCX_GPU=real`, the machine's own.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use crate::process::{Process, run};
use crate::setup::{repository, scratch};

const INSIDE: &str = "RUCX_GPU_TEST";
const LIMIT: Duration = Duration::from_secs(200);

/// Whether the tests are to use a real GPU.
pub fn is_real_gpu() -> bool {
    match env::var("RUCX_GPU").as_deref() {
        Ok("real") => true,
        Err(_) => false,
        Ok(other) => panic!("RUCX_GPU={other} means nothing; it is `real`, or unset for the stand-in"),
    }
}

/// Where the loader must look for the driver, unless it is the machine's own.
pub fn driver_path() -> Option<PathBuf> {
    (!is_real_gpu())
        .then(|| build("stand-in", "libcuda.so.1", &["tests/cuda/libcuda.c"], "-O1 -Wall -Wextra"))
}

/// Lets `command`, and what it starts, find the driver.
pub fn with_driver(command: &mut Command) -> &mut Command {
    command.envs(driver_path().map(|path| ("LD_LIBRARY_PATH", path)))
}

/// Runs `body` in a process of its own that can find the driver, and has yet to load it.
///
/// That process is the calling test again. CUDA does not survive a fork, so start further ones before using it.
pub fn on_gpu(body: impl FnOnce()) {
    run_apart(|| driver_path().map(OsString::from), body);
}

/// The same. With the stand-in driver, that process also finds the libibverbs of `tests/verbs/gpudirect.c`.
pub fn on_gpu_with_rdma(body: impl FnOnce()) {
    let libraries = |driver| {
        let sources = ["tests/verbs/gpudirect.c", "tests/verbs/libibverbs.c"];
        let verbs = build("stand-in-gpudirect", "libibverbs.so.1", &sources, "-Wall");
        // It has none of rdma_cm's functions, and keeps the machine's own library out.
        let _ = symlink("libibverbs.so.1", verbs.join("librdmacm.so.1"));
        env::join_paths([driver, verbs]).expect("a folder's name has a colon")
    };
    run_apart(|| driver_path().map(libraries), body);
}

fn run_apart(libraries: impl FnOnce() -> Option<OsString>, body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let mut again = Command::new(env::current_exe().expect("the test has a program"));
    again.args(["--exact", &name, "--include-ignored", "--nocapture"]).env(INSIDE, "1");
    // The stand-in for libibverbs needs its folder until the process has ended, since workers close in the background.
    let fabric = scratch();
    again.env("FAKE_VERBS_DIR", fabric.path());
    let finished =
        Process::spawn(again.envs(libraries().map(|path| ("LD_LIBRARY_PATH", path))), LIMIT).succeed();
    assert!(finished.stdout.contains("1 passed"), "the test did not run: {finished}");
    finished
        .stdout
        .lines()
        .filter(|line| !line.is_empty() && !line.contains("test"))
        .for_each(|line| println!("{line}"));
}

/// The folder with a stand-in, built from the first of its `sources` if any is newer.
fn build(folder: &str, name: &str, sources: &[&str], flags: &str) -> PathBuf {
    let folder = repository().join("target/tmp").join(folder);
    let changed = |path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if sources.iter().any(|source| changed(folder.join(name)) < changed(repository().join(source))) {
        fs::create_dir_all(&folder).expect("cannot make the stand-in's folder");
        let fresh = tempfile::NamedTempFile::new_in(&folder).expect("cannot make a file").into_temp_path();
        let flags = format!("-shared -fPIC {flags} -Werror -pthread -Wl,-soname,{name} -o");
        run(Command::new("cc").args(flags.split(' ')).arg(&fresh).arg(repository().join(sources[0])));
        fresh.persist(folder.join(name)).expect("cannot put the stand-in in place");
    }
    folder
}
