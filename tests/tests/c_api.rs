//! C and C++ programs on the installed libraries: the cases of `tests/programs/ucp`, the example, and the
//! page that lists the exports.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rucx_tests::{Evidence, Process, Transport, conda_environment, prefix, repository, rucx, run, scratch};
use tempfile::TempDir;

const LIMIT: Duration = Duration::from_secs(30);

struct Program {
    path: PathBuf,
    _folder: TempDir,
}

impl Program {
    fn build(compiler: &str, sources: &[PathBuf], flags: Vec<OsString>) -> Program {
        let folder = scratch();
        let path = folder.path().join("program");
        let mut words = compiler.split(' ');
        let mut command = Command::new(words.next().unwrap());
        run(command.args(words).args(["-Wall", "-Werror"]).args(sources).args(flags).arg("-o").arg(&path));
        Program { path, _folder: folder }
    }

    /// Builds as the manual says to.
    fn on_rucx(compiler: &str, sources: &[PathBuf]) -> Program {
        let packages = format!("{}/lib/pkgconfig", run(rucx().arg("prefix")).trim_end());
        let flags = run(Command::new("pkg-config")
            .env("PKG_CONFIG_PATH", packages)
            .args(["--cflags", "--libs", "ucx"]));
        Program::build(compiler, sources, flags.split_whitespace().map(OsString::from).collect())
    }

    fn start(&self, arguments: &[&str]) -> Process {
        Process::spawn(Command::new(&self.path).args(arguments), LIMIT)
    }

    /// Runs each case whose line in the list is `wanted`, and reports all that fail.
    fn run_cases(&self, wanted: impl Fn(&str) -> bool, command: impl Fn() -> Command) {
        let list = run(&mut command());
        let cases: Vec<_> =
            list.lines().filter(|line| wanted(line)).filter_map(|line| line.split(' ').next()).collect();
        assert!(cases.len() > 40, "too few cases in {}: {cases:?}", self.path.display());
        let outcomes = cases.iter().map(|case| Process::spawn(command().arg(case), LIMIT).wait());
        let failures: Vec<_> =
            outcomes.filter(|case| !case.status.success()).map(|case| case.to_string()).collect();
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }
}

fn case_sources() -> Vec<PathBuf> {
    let files = repository().join("tests/programs/ucp").read_dir().unwrap().map(|file| file.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "c")).collect()
}

fn every_case(transport: Transport) {
    let program = Program::on_rucx("cc -pthread", &case_sources());
    program.run_cases(
        |_| true,
        || {
            let mut command = Command::new(&program.path);
            command.env("UCX_TLS", transport.tls());
            command
        },
    );
}

#[test]
fn every_case_over_shm() {
    every_case(Transport::Shm);
}

#[test]
fn every_case_over_tcp() {
    every_case(Transport::Tcp);
}

#[test]
fn valgrind_runs_a_program_and_finds_nothing() {
    let program = Program::on_rucx("cc -pthread", &case_sources());
    for transport in [Transport::Shm, Transport::Tcp] {
        let mut valgrind = Command::new("valgrind");
        valgrind.env("UCX_TLS", transport.tls()).args(["--quiet", "--error-exitcode=9"]);
        run(valgrind.arg(&program.path).arg("a_late_reply_to_a_client_that_has_left_only_fails"));
    }
}

/// The cases describe UCX, and not only rucx; and a binary built for UCX passes them on rucx.
#[test]
fn one_binary_passes_the_common_cases_on_ucx_and_on_rucx() {
    let Some(ucx) = conda_environment("openmpi") else { return };
    let mut sources = case_sources();
    sources.retain(|path| !path.ends_with("support.c") && !path.ends_with("support_uct.c"));
    let flags = ["-I{}/include", "-L{}/lib", "-Wl,-rpath,{}/lib", "-lucp", "-lucs"];
    let flags = flags.map(|flag| flag.replace("{}", ucx.to_str().unwrap()).into());
    let program = Program::build("cc -pthread", &sources, flags.into());
    let evidence = Evidence::default();
    for on_rucx in [false, true] {
        program.run_cases(
            |line| !line.ends_with(" own"),
            || {
                let mut command = if on_rucx { rucx() } else { Command::new(&program.path) };
                if on_rucx {
                    evidence.watch(command.arg("run").arg(&program.path));
                }
                command.env("UCX_TLS", "sm,tcp,self");
                command
            },
        );
    }
    assert!(evidence.logs().iter().any(|log| log.contains(" over shm/")));
}

#[test]
fn the_example_runs_as_c_and_as_cpp() {
    let source = [repository().join("examples/c/hello.c")];
    let c = Program::on_rucx("cc -std=c99 -pedantic -Wextra", &source);
    let cpp = Program::on_rucx("c++ -std=c++11 -pedantic -Wextra -x c++", &source);
    for (server, client) in [(&c, &cpp), (&cpp, &c)] {
        let mut server = server.start(&["0"]);
        server.wait_for_output("\n");
        let greeting = server.stdout();
        let port = greeting.trim_end().rsplit(' ').next().unwrap();
        assert_eq!(client.start(&[port, "some words"]).succeed().stdout, "SOME WORDS\n");
        server.succeed();
    }
}

#[test]
fn valgrind_finds_no_fault_or_leak_in_the_example() {
    let program = Program::on_rucx("cc -g", &[repository().join("examples/c/hello.c")]);
    for transport in [Transport::Shm, Transport::Tcp] {
        let start = |arguments: &[&str]| {
            let mut valgrind = Command::new("valgrind");
            valgrind.args([
                "--error-exitcode=9",
                "--leak-check=full",
                "--errors-for-leak-kinds=definite,indirect",
            ]);
            Process::spawn(
                valgrind.arg("-q").arg(&program.path).args(arguments).env("UCX_TLS", transport.tls()),
                4 * LIMIT,
            )
        };
        let server = start(&["0"]);
        rucx_tests::wait_until("the server listens", || server.stdout().contains('\n'));
        let greeting = server.stdout();
        let port = greeting.trim_end().rsplit(' ').next().unwrap();
        assert_eq!(start(&[port, "some words"]).succeed().stdout, "SOME WORDS\n");
        server.succeed();
    }
}

fn symbols(file: &Path, which: &str) -> BTreeSet<String> {
    let listing = run(Command::new("nm").args(["--dynamic", "--format=just-symbols", which]).arg(file));
    listing.lines().map(String::from).collect()
}

/// The names that `docs/exports.md` lists under the headings that start with `heading`.
fn listed(heading: &str) -> BTreeSet<String> {
    let page = fs::read_to_string(repository().join("docs/exports.md")).unwrap();
    let sections = page.split("\n## ").filter(|section| section.starts_with(heading));
    let cells = sections
        .flat_map(str::lines)
        .filter(|line| line.starts_with('|'))
        .filter_map(|row| row.split('|').nth(2));
    let names: BTreeSet<_> =
        cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(String::from).collect();
    assert!(!names.is_empty(), "nothing is listed under {heading:?}");
    names
}

/// Those of the page's names that exist only on x86-64 are left out elsewhere.
fn on_this_machine(mut names: BTreeSet<String>) -> BTreeSet<String> {
    names.retain(|name| cfg!(target_arch = "x86_64") || !(name.contains("x86") || name.contains("clocks")));
    names
}

#[test]
fn the_page_lists_every_export_and_the_cases_use_all_that_work() {
    let folder = prefix().join("lib/rucx/lib");
    let exported = symbols(&folder.join("libucp.so.0"), "--defined-only");
    let (working, load_only) = (on_this_machine(listed("Working")), listed("Load-only"));
    assert!(working.is_disjoint(&load_only));
    let on_the_page = &(&working | &load_only) | &listed("Global memory");
    assert_eq!(&exported ^ &on_the_page, BTreeSet::new(), "the page and the library differ");
    let uses = |sources: &[PathBuf]| symbols(&Program::on_rucx("cc -pthread", sources).path, "--extern-only");
    let used = &uses(&case_sources()) | &uses(&[repository().join("tests/programs/uct_query.c")]);
    assert_eq!(&working - &used, BTreeSet::new(), "listed as working, but no case uses them");

    for name in ["libucp.so.0", "libucs.so.0", "libuct.so.0", "libucm.so.0"] {
        let section = run(Command::new("readelf").env("LC_ALL", "C").arg("-d").arg(folder.join(name)));
        assert!(
            section.contains(&format!("soname: [{name}]")) && section.contains("[libucp.so.0]"),
            "{section}"
        );
    }
}

#[test]
fn load_only_functions_say_that_they_are() {
    let program = Program::on_rucx("cc", &[repository().join("tests/programs/call_export.c")]);
    for name in listed("Load-only: returns") {
        let call = program.start(&[&name]).succeed();
        let said = format!("{}{}", call.stdout, call.stderr);
        assert!(said.contains("returned: Unsupported operation") && said.contains(&name), "{call}");
    }
    for name in listed("Load-only: ends") {
        let call = program.start(&[&name]).wait();
        assert!(
            call.status.code() == Some(1) && call.stderr.contains(&name) && call.stdout.is_empty(),
            "{call}"
        );
    }
}
