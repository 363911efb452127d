//! `rucx run`, `rucx prefix` and UCX's names for the tools, which need an installed rucx.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rucx_tests::{Finished, Process, prefix, repository, rucx, run, scratch};

fn finish(command: &mut Command) -> Finished {
    Process::spawn(command, Duration::from_secs(60)).wait()
}

/// What `env` prints under `rucx run`, given only `variables`.
fn environment(options: &[&str], variables: &[(&str, &str)]) -> Finished {
    let mut command = rucx();
    let finished =
        finish(command.env_clear().envs(variables.iter().copied()).arg("run").args(options).arg("env"));
    assert!(finished.status.success(), "{finished}");
    finished
}

fn value<'a>(finished: &'a Finished, name: &str) -> Option<&'a str> {
    finished.stdout.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
}

#[test]
fn run_adds_its_libraries_after_the_users_own_and_in_place_of_an_outer_runs() {
    let mut command = rucx();
    command.env("LD_PRELOAD", "libm.so.6 /elsewhere/librucx-spawn.so:libz.so.1").arg("run");
    let finished = finish(command.arg(prefix().join("bin/rucx")).args(["run", "env"]));
    let ours = |name| prefix().canonicalize().unwrap().join("lib/rucx/lib").join(name).display().to_string();
    let preloads = format!("libm.so.6:libz.so.1:{}", ours("librucx-spawn.so"));
    assert_eq!(value(&finished, "LD_PRELOAD"), Some(&*preloads), "{finished}");
    assert_eq!(value(&finished, "LD_AUDIT"), Some(&*ours("librucx-audit.so")), "{finished}");
}

#[test]
fn run_makes_open_mpi_choose_rucx_unless_told_otherwise() {
    let usual = environment(&[], &[]);
    let chosen = ["OMPI_MCA_pml", "OMPI_MCA_osc"].map(|name| value(&usual, name));
    assert_eq!((chosen, usual.stderr.as_str()), ([Some("ucx"), None], ""));

    let told = environment(&[], &[("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_opal_common_ucx_tls", "tcp")]);
    assert_eq!(["OMPI_MCA_pml", "OMPI_MCA_pml_ucx_tls"].map(|name| value(&told, name)), [Some("ob1"), None]);
    assert!(told.stderr.contains("OMPI_MCA_pml=ob1 is set"), "{told}");
}

#[test]
fn run_says_once_that_mpich_keeps_local_traffic() {
    let rank = |rank| [("PMI_HOSTNAME", "here"), ("MPI_LOCALNRANKS", "2"), ("PMI_RANK", rank)];
    let first = environment(&[], &rank("0"));
    assert!(
        first.stderr.contains("--all-traffic") && value(&first, "MPIR_CVAR_NOLOCAL").is_none(),
        "{first}"
    );
    assert_eq!(environment(&[], &rank("1")).stderr, "");
    let all = environment(&["--all-traffic"], &rank("0"));
    assert_eq!((value(&all, "MPIR_CVAR_NOLOCAL"), all.stderr.as_str()), (Some("1"), ""));
}

#[test]
fn run_passes_arguments_and_status_through() {
    let finished = finish(rucx().args(["run", "sh", "-c", "echo \"$0|$1\"; exit 7", "--help", "a b"]));
    assert_eq!((finished.status.code(), finished.stdout.as_str()), (Some(7), "--help|a b\n"));
    let finished = finish(rucx().args(["run", "./no-such-program"]));
    assert_eq!(finished.status.code(), Some(127));
    assert!(finished.stderr.contains("cannot run \"./no-such-program\""), "{finished}");
}

#[test]
fn a_copy_finds_its_own_prefix_or_says_what_is_missing() {
    let scratch = scratch();
    let copy = scratch.path().canonicalize().unwrap().join("with space");
    run(Command::new("cp").arg("-a").arg(prefix()).arg(&copy));
    let copied = || Command::new(copy.join("bin/rucx"));
    assert_eq!(Path::new(run(copied().arg("prefix")).trim_end()), copy.join("lib/rucx"));
    assert!(finish(copied().args(["run", "true"])).stderr.contains("a path with no space or colon"));
    fs::remove_dir_all(copy.join("lib")).unwrap();
    assert!(finish(copied().args(["run", "true"])).stderr.contains("`make install PREFIX=P`"));
}

#[test]
fn the_prefix_has_ucxs_names_for_the_tools_and_the_manuals_are_installed() {
    let tool = |name| Command::new(Path::new(run(rucx().arg("prefix")).trim_end()).join("bin").join(name));
    assert!(run(tool("ucx_info").arg("-v")).contains("/lib/rucx/lib/libucp.so.0\n"));
    assert!(run(tool("ucx_perftest").args(["-l", "-t", "tag_bw", "-n", "10"])).contains("Final:"));
    assert!(run(tool("ucx_vfs").arg("-h")).contains("rucx vfs"));
    for file in ["share/man/man1/rucx-perf.1", "share/bash-completion/completions/rucx"] {
        assert!(fs::read_to_string(prefix().join(file)).unwrap().contains("server"), "{file}");
    }
}

/// `rdma-sys` needs libclang, and fails to build with a current one.
#[test]
fn nothing_that_is_installed_depends_on_libclang() {
    let mut tree = Command::new(env!("CARGO"));
    tree.current_dir(repository()).args([
        "tree",
        "--offline",
        "--workspace",
        "--all-features",
        "--edges=no-dev",
    ]);
    let crates = run(&mut tree);
    assert!(crates.contains("libloading") && !crates.contains("clang-sys"), "{crates}");
}
