//! The CUDA driver for a test: the stand-in in `tests/cuda` or, with `RUCX_GPU=real`, the machine's own.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use crate::process::{Process, run};
use crate::setup::repository;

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
    (!is_real_gpu()).then(stand_in)
}

/// Lets `command`, and what it starts, find the driver.
pub fn with_driver(command: &mut Command) -> &mut Command {
    command.envs(driver_path().map(|path| ("LD_LIBRARY_PATH", path)))
}

/// Runs `body` in a process of its own that can find the driver, and has yet to load it.
///
/// That process is the calling test again. CUDA does not survive a fork, so start further ones before using it.
pub fn on_gpu(body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let mut again = Command::new(env::current_exe().expect("the test has a program"));
    again.args(["--exact", &name, "--include-ignored", "--nocapture"]).env(INSIDE, "1");
    let finished = Process::spawn(with_driver(&mut again), LIMIT).succeed();
    assert!(finished.stdout.contains("1 passed"), "the test did not run: {finished}");
    finished
        .stdout
        .lines()
        .filter(|line| !line.is_empty() && !line.contains("test"))
        .for_each(|line| println!("{line}"));
}

/// The folder with the stand-in, built if its source is newer.
fn stand_in() -> PathBuf {
    let (source, folder) =
        (repository().join("tests/cuda/libcuda.c"), repository().join("target/tmp/stand-in"));
    let library = folder.join("libcuda.so.1");
    let changed = |path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if changed(&library) < changed(&source) {
        fs::create_dir_all(&folder).expect("cannot make the stand-in's folder");
        let fresh = tempfile::NamedTempFile::new_in(&folder).expect("cannot make a file").into_temp_path();
        let flags = "-shared -fPIC -O1 -Wall -Wextra -Werror -pthread -Wl,-soname,libcuda.so.1 -o";
        run(Command::new("cc").args(flags.split(' ')).arg(&fresh).arg(&source));
        fresh.persist(&library).expect("cannot put the stand-in in place");
    }
    folder
}
