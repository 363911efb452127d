//! The ways in which a user gets rucx without a checkout. Each ends by moving data.
//!
//! Building needs the package registries, so these run outside `tests/bin/lo` and confine what they start.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use rucx_tests::{
    Evidence, Host, Job, Mpi, Process, Transport, consumers_python, loopback_only, python_program,
    repository, run, scratch, skip,
};
use tempfile::TempDir;

const BUILD_LIMIT: Duration = Duration::from_secs(540);
const RUN_LIMIT: Duration = Duration::from_secs(120);

/// A build that looked for libclang or for the headers of libibverbs would fail.
const NO_LIBCLANG: [(&str, &str); 2] =
    [("LIBCLANG_PATH", "/nonexistent"), ("PKG_CONFIG_LIBDIR", "/nonexistent")];

fn workshop() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
}

/// Commits the working tree to a repository of its own, so that uncommitted changes are tested too.
fn git_url() -> String {
    let copy = workshop().join("source.git");
    run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&copy));
    for action in ["add --all", "commit --quiet --allow-empty --no-gpg-sign --no-verify --message source"] {
        run(Command::new("git")
            .current_dir(repository())
            .envs([("GIT_DIR", &*copy), ("GIT_WORK_TREE", repository())])
            .args(["-c", "user.name=test", "-c", "user.email=test@localhost"])
            .args(action.split(' ')));
    }
    format!("file://{}", copy.display())
}

/// Runs a command that builds rucx. The builds share their dependencies, and nothing with the checkout's.
fn build(command: &mut Command) {
    command.envs(NO_LIBCLANG).env("CARGO_TARGET_DIR", workshop().join("installs"));
    // A release build would take minutes more, and is packed in the same way.
    command.envs([("PROFILE", "dev"), ("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0")]);
    Process::spawn(command, BUILD_LIMIT).succeed();
}

fn cargo(folder: &Path, arguments: &[&str]) {
    build(Command::new(env!("CARGO")).current_dir(folder).args(arguments));
}

/// The file with this extension that `make dist` makes. The tests of one run share it.
/// Where it cannot be made, calls [`skip`] and returns `None`.
fn dist(extension: &str) -> Option<PathBuf> {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = workshop().join("dist");
        let stamp = folder.join(env::var("NEXTEST_RUN_ID").unwrap_or_else(|_| process::id().to_string()));
        if !stamp.exists() {
            fs::remove_dir_all(&folder).ok();
            build(Command::new("make").current_dir(repository()).arg("dist").env("DIST", &folder));
            fs::write(stamp, "").unwrap();
        }
        folder
    });
    if Command::new("micromamba").arg("--version").output().is_err() {
        skip("`make dist` needs micromamba");
        return None;
    }
    let mut files = FOLDER.read_dir().unwrap().map(|entry| entry.unwrap().path());
    Some(files.find(|file| file.extension() == Some(extension.as_ref())).expect("a package is missing"))
}

/// The environment with glibc 2.28 that `make dist` links against.
fn old_glibc() -> PathBuf {
    workshop().join("installs/dist/glibc")
}

/// One of the programs that `make dist` uses.
fn dist_tool(name: &str) -> Command {
    let folder = workshop().join("installs/dist/tools/bin");
    let mut command = Command::new(name);
    let path = env::var("PATH").unwrap();
    command.env("PATH", format!("{}/make:{}:{path}", repository().display(), folder.display()));
    command.env("OLD_GLIBC", old_glibc());
    command
}

/// Unpacks the tarball in `folder`, and returns its top.
fn unpack(folder: &Path) -> Option<PathBuf> {
    run(Command::new("tar").current_dir(folder).arg("xf").arg(dist("gz")?));
    Some(only_entry(folder).canonicalize().unwrap())
}

/// A new virtual environment outside the checkout.
struct Venv(TempDir);

impl Venv {
    fn new(python: impl AsRef<OsStr>, name: &str) -> Self {
        let folder = TempDir::with_prefix(name).unwrap();
        run(Command::new(python).args(["-m", "venv"]).arg(folder.path()));
        Self(folder)
    }

    /// One that has the wheel, and sees NIXL, UCXX and Dask where the tests keep them.
    fn with_wheel_and_consumers() -> Option<Self> {
        let python = consumers_python()?;
        let venv = Self::new(&python, "rucx-test-");
        run(venv.pip().args(["install", "--no-index"]).arg(dist("whl")?));
        let line = format!("import site; site.addsitedir({:?})", site_packages(&python));
        fs::write(site_packages(&venv.bin("python")).join("consumers.pth"), line).unwrap();
        Some(venv)
    }

    fn bin(&self, name: &str) -> PathBuf {
        self.0.path().join("bin").join(name)
    }

    fn pip(&self) -> Command {
        let mut pip = Command::new(self.bin("python"));
        pip.args(["-m", "pip"]);
        pip
    }

    /// Its files, and those of its folders that are named after rucx.
    fn files(&self) -> BTreeSet<String> {
        let tests = ["-not", "-type", "d", "-o", "-name", "*rucx*"];
        run(Command::new("find").current_dir(&self.0).args(tests)).lines().map(String::from).collect()
    }
}

fn site_packages(python: &Path) -> PathBuf {
    run(Command::new(python).args(["-c", "import site; print(site.getsitepackages()[0], end='')"])).into()
}

/// Runs a program that starts a second process, and checks that the two spoke over shared memory.
fn run_pair(program: &Path, arguments: &[&str]) -> String {
    let evidence = Evidence::default();
    let output = run(evidence.watch(loopback_only(program).args(arguments)));
    evidence.assert_served(2, Transport::Shm);
    output
}

fn assert_perf_runs(rucx: &Path) {
    let csv = run_pair(rucx, &["perf", "-t", "tag_bw", "-n", "1000", "-f", "-v"]);
    assert!(csv.lines().any(|line| line.trim().starts_with("1000,")), "{csv}");
}

/// Runs the C example's server and client, each by the command line `words`.
fn assert_example_runs(words: &[&OsStr]) {
    let host = Host::alone();
    let evidence = Evidence::default();
    let start = |arguments: &[&str]| {
        Process::spawn(evidence.watch(host.command(words[0]).args(&words[1..]).args(arguments)), RUN_LIMIT)
    };
    let mut server = start(&["13337"]);
    server.wait_for_output("\n");
    assert_eq!(start(&["13337", "some words"]).succeed().stdout, "SOME WORDS\n");
    server.succeed();
    evidence.assert_served(2, Transport::Shm);
}

/// Has `command` run one case of a Python program.
fn assert_case_passes(command: &mut Command, program: &str, case: &str) {
    let finished = Process::spawn(command.arg(python_program(program)).arg(case), RUN_LIMIT).succeed();
    assert!(finished.stdout.contains(&format!("{case}: ok")), "{finished}");
}

fn only_entry(folder: &Path) -> PathBuf {
    let entries: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let [entry] = entries.try_into().expect("the folder must hold one entry");
    entry
}

#[test]
fn the_tarball_runs_an_mpi_job_wherever_it_is_unpacked() {
    let [elsewhere, work] = [(); 2].map(|()| scratch());
    let Some(top) = unpack(elsewhere.path()) else { return };
    let rucx = top.join("bin/rucx");

    let program = Mpi::Mpich4.compile("ring", work.path());
    let mut list = Command::new(&rucx);
    let loaded = run(list.args(["run", "env", "LD_TRACE_LOADED_OBJECTS=1"]).arg(&program));
    let libraries: Vec<_> = loaded.lines().filter(|line| line.contains("/libuc")).collect();
    let is_unpacked = |line: &&str| line.contains(top.to_str().unwrap());
    assert!(!libraries.is_empty() && libraries.iter().all(is_unpacked), "{loaded}");

    let finished = Job::new(Mpi::Mpich4, Transport::Shm).with_defaults().rucx(rucx).run([program]);
    assert!(finished.stdout.contains("ring: ok"), "{finished}");
}

#[test]
fn the_packages_run_on_glibc_2_28() {
    let Some(wheel) = dist("whl") else { return };
    let tag = format!("manylinux_2_28_{}", env::consts::ARCH);
    assert!(wheel.to_str().unwrap().ends_with(&format!("-py3-none-{tag}.whl")), "{wheel:?}");
    let verdict = run(dist_tool("auditwheel").arg("show").arg(&wheel));
    assert!(verdict.contains(&format!("\"{tag}\"")), "{verdict}");

    let glibc = old_glibc().join(format!("{}-conda-linux-gnu/sysroot/lib64", env::consts::ARCH));
    let folders = env::join_paths([glibc.clone(), old_glibc().join("lib")]).unwrap();
    let elsewhere = scratch();
    let Some(top) = unpack(elsewhere.path()) else { return };
    let (rucx, hello, ucx) = (top.join("bin/rucx"), top.join("hello"), top.join("lib/rucx"));
    // It has no run path, so only `rucx run` can lead it to the library.
    let mut compile = dist_tool("cc-glibc-2.28");
    compile.current_dir(&ucx).args(["-O1", "-Iinclude"]).arg(repository().join("examples/c/hello.c"));
    run(compile.args(["-Llib", "-lucp", "-o"]).arg(&hello));
    for program in [&rucx, &hello] {
        let mut patch = dist_tool("patchelf");
        patch.arg("--set-interpreter").arg(glibc.join("ld-2.28.so"));
        run(patch.arg("--force-rpath").arg("--set-rpath").arg(&folders).arg(program));
    }
    let imports =
        run(Command::new("nm").args(["--dynamic", "--undefined-only"]).arg(ucx.join("lib/libucp.so.0")));
    assert!(
        imports.contains(" memcpy@GLIBC"),
        "copies must use glibc's memcpy, which is tuned for the processor"
    );
    // The loader lists what it would load, and each symbol that it could not bind.
    for library in ["libucp.so.0", "librucx-spawn.so", "librucx-audit.so"] {
        let mut loader = Command::new(glibc.join("ld-2.28.so"));
        loader.envs(["LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"].map(|name| (name, "1")));
        loader.arg("--library-path").arg(&folders).arg(ucx.join("lib").join(library));
        let listed = Process::spawn(&mut loader, RUN_LIMIT).succeed();
        let is_old = |line: &str| line.contains(old_glibc().to_str().unwrap()) || !line.contains("=>");
        assert!(listed.stderr.is_empty() && listed.stdout.lines().all(is_old), "{listed}");
    }
    assert_perf_runs(&rucx);
    assert_example_runs(&[rucx.as_ref(), "run".as_ref(), hello.as_ref()]);
}

#[test]
fn the_wheel_runs_a_nixl_transfer_in_a_new_environment() {
    let Some(venv) = Venv::with_wheel_and_consumers() else { return };
    let evidence = Evidence::default();
    let mut command = loopback_only(venv.bin("rucx"));
    evidence.watch(&mut command).current_dir(&venv.0).arg("run").arg(venv.bin("python"));
    assert_case_passes(&mut command, "nixl_transfers", "write_and_read");
    evidence.assert_served(2, Transport::Shm);
}

#[test]
fn activate_puts_a_running_python_and_its_children_on_rucx() {
    let Some(venv) = Venv::with_wheel_and_consumers() else { return };
    let python = venv.bin("python");
    for case in ["nixl", "dask"] {
        let evidence = Evidence::default();
        assert_case_passes(evidence.watch(&mut loopback_only(&python)), "activation", case);
        evidence.assert_served(2, Transport::Shm);
    }
    for case in ["twice", "after_ucxx", "bypassed"] {
        assert_case_passes(&mut loopback_only(&python), "activation", case);
    }
    assert_case_passes(loopback_only(venv.bin("rucx")).arg("run").arg(&python), "activation", "twice");

    let program = python_program("activation");
    let job = |mpi, case: &str| {
        let job = Job::new(mpi, Transport::Shm).with_defaults().without_rucx();
        job.env("PYTHONPATH", site_packages(&python)).spawn([
            OsStr::new("python"),
            program.as_ref(),
            case.as_ref(),
        ])
    };
    for mpi in [Mpi::Mpich4, Mpi::OpenMpi4, Mpi::Mpich5, Mpi::OpenMpi5] {
        if mpi.is_available() {
            job(mpi, "mpi").succeed();
        }
    }
    job(Mpi::OpenMpi4, "after_mpi").process.succeed();
}

#[test]
fn pip_installs_from_git_a_prefix_to_build_against_and_uninstalls_all_of_it() {
    let (venv, work) = (Venv::new("python3", "rucx-test-"), scratch());
    let before = venv.files();
    build(venv.pip().arg("install").arg(format!("git+{}", git_url())));
    let tags = site_packages(&venv.bin("python"))
        .join(format!("rucx-{}.dist-info/WHEEL", env!("CARGO_PKG_VERSION")));
    assert!(fs::read_to_string(tags).unwrap().contains("Tag: py3-none-linux_"));
    assert!(fs::read(venv.bin("rucx")).unwrap().starts_with(b"\x7fELF"));

    let ucx = PathBuf::from(run(Command::new(venv.bin("rucx")).arg("prefix")).trim_end());
    let libraries = venv.files().into_iter().filter(|file| file.contains("/libucp"));
    let loadable: Vec<_> = libraries
        .filter(|file| fs::read(venv.0.path().join(file)).unwrap().starts_with(b"\x7fELF"))
        .collect();
    assert_eq!(loadable, ["./lib/rucx/lib/libucp.so.0"]);

    // The link names and the tool are symbolic links in other installations.
    let mut flags = Command::new("pkg-config");
    let flags =
        run(flags.env("PKG_CONFIG_PATH", ucx.join("lib/pkgconfig")).args(["--cflags", "--libs", "ucx"]));
    let hello = work.path().join("hello");
    let mut compile = Command::new("cc");
    compile.arg(repository().join("examples/c/hello.c"));
    run(compile.args(flags.split_whitespace()).args(["-lucs", "-luct", "-lucm", "-o"]).arg(&hello));
    assert_example_runs(&[hello.as_ref()]);
    let version = run(Command::new(ucx.join("bin/ucx_info")).arg("-v"));
    assert!(version.contains("rucx"), "{version}");

    run(venv.pip().args(["uninstall", "--yes", "rucx"]));
    let left: Vec<_> = venv.files().difference(&before).cloned().collect();
    assert!(left.is_empty(), "{left:?}");
}

#[test]
fn the_wheel_works_for_one_user_and_says_what_a_space_prevents() {
    let Some(wheel) = dist("whl") else { return };
    let venv = Venv::new("python3", "rucx-test-");
    for (name, can_run) in [("rucx-test-", true), ("rucx test ", false)] {
        let base = TempDir::with_prefix(name).unwrap();
        // pip refuses `--user` for an environment's own Python, but not for the one that it was made from.
        let python = || {
            let mut python = Command::new(venv.bin("python").canonicalize().unwrap());
            python.env("PYTHONUSERBASE", base.path());
            python
        };
        let mut pip = python();
        pip.env("PYTHONPATH", site_packages(&venv.bin("python"))).env("PIP_BREAK_SYSTEM_PACKAGES", "1");
        run(pip.args(["-m", "pip", "install", "--user", "--no-index", "--ignore-installed"]).arg(&wheel));
        assert_perf_runs(&base.path().join("bin/rucx"));
        run(Command::new(base.path().join("lib/rucx/bin/ucx_info")).arg("-v"));

        let finished =
            Process::spawn(python().args(["-c", "import rucx; rucx.activate()"]), RUN_LIMIT).wait();
        assert_eq!(finished.status.success(), can_run, "{finished}");
        assert!(can_run || finished.stderr.contains("no space"), "{finished}");
    }
}

#[test]
fn cargo_installs_the_command_from_git() {
    // Cargo would take the crates that it has built from an earlier commit to be fresh.
    let built = fs::read_dir(workshop().join("installs/debug/.fingerprint")).into_iter().flatten().flatten();
    for entry in built.filter(|entry| entry.file_name().to_string_lossy().starts_with("rucx-")) {
        fs::remove_dir_all(entry.path()).unwrap();
    }
    let root = scratch();
    cargo(root.path(), &["install", "--git", &git_url(), "rucx", "--debug", "--root", "."]);
    assert_perf_runs(&root.path().join("bin/rucx"));
}

#[test]
fn a_new_crate_depends_on_the_library_by_git_url() {
    let folder = scratch();
    cargo(folder.path(), &["init", "--vcs", "none", "--name", "newcomer"]);
    cargo(folder.path(), &["add", "--git", &git_url(), "rucx-ucp"]);
    fs::copy(repository().join("ucp/examples/ping_pong.rs"), folder.path().join("src/main.rs")).unwrap();
    cargo(folder.path(), &["install", "--path", ".", "--debug", "--root", "."]);
    let output = run_pair(&folder.path().join("bin/newcomer"), &[]);
    assert!(output.contains("one way over shm"), "{output}");
}
