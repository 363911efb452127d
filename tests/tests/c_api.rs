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
    limit: Duration,
    _folder: TempDir,
}

impl Program {
    fn build(compiler: &str, sources: &[PathBuf], flags: Vec<OsString>) -> Program {
        let folder = scratch();
        let path = folder.path().join("program");
        let mut words = compiler.split(' ');
        let mut command = Command::new(words.next().unwrap());
        run(command.args(words).args(["-Wall", "-Werror"]).args(sources).args(flags).arg("-o").arg(&path));
        Program { path, limit: LIMIT, _folder: folder }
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
        Process::spawn(Command::new(&self.path).args(arguments), self.limit)
    }

    /// Runs each case whose line in the list is `wanted`, and reports all that fail.
    fn run_cases(&self, wanted: impl Fn(&str) -> bool, command: impl Fn() -> Command) {
        let list = run(&mut command());
        let cases: Vec<_> =
            list.lines().filter(|line| wanted(line)).filter_map(|line| line.split(' ').next()).collect();
        assert!(cases.len() > 40, "too few cases in {}: {cases:?}", self.path.display());
        let outcomes = cases.iter().map(|case| Process::spawn(command().arg(case), self.limit).wait());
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

/// On the cross build that `make test-aarch64` installs, under qemu-user.
mod aarch64 {
    use super::*;

    const COMPILER: &str = "aarch64-linux-gnu-gcc";
    /// The cases that need more of Linux than qemu-user passes on.
    const NOT_EMULATED: [&str; 10] = [
        // It has no cross-memory attach.
        "a_domain_takes_the_settings_that_were_read_for_it",
        // It refuses the `mremap` by which a peer's region is mapped.
        "a_fetch_from_mapped_memory_can_be_forced_to_complete",
        "a_key_points_into_memory_that_is_shared",
        // It crashes when the child of a process with threads starts one.
        "a_forked_child_cannot_harm_its_parents_handles",
        "a_restarted_peer_connects_and_its_old_address_and_key_are_refused",
        // It cuts an unreadable buffer out of a write, which then does not fail.
        "a_write_that_the_kernel_refuses_fails_its_send",
        // It ignores `RLIMIT_DATA`, and its own memory counts as the program's.
        "a_flood_under_a_memory_cap_loses_nothing",
        "running_out_of_memory_fails_the_call_and_no_earlier_one",
        "a_flood_stays_within_the_budget_and_later_tags_get_through",
        "an_unused_endpoint_costs_at_most_256_bytes_and_no_descriptor",
    ];
    /// It cannot share a part of a page that is larger than its host's.
    const NEEDS_THE_HOSTS_PAGES: &str = "memory_is_allocated_at_a_fixed_address";

    fn every_case(transport: Transport, page_size: usize) {
        let flags = ["-I{}/include", "-L{}/lib", "-Wl,-rpath,{}/lib", "-lucp", "-lucs"];
        let flags = flags.map(|flag| flag.replace("{}", prefix().join("lib/rucx").to_str().unwrap()).into());
        let mut program = Program::build(&format!("{COMPILER} -pthread"), &case_sources(), flags.into());
        program.limit = 6 * LIMIT;
        let is_emulated = |line: &str| {
            let case = line.trim_end_matches(" own");
            !NOT_EMULATED.contains(&case) && (page_size == 4 << 10 || case != NEEDS_THE_HOSTS_PAGES)
        };
        program.run_cases(is_emulated, || {
            let mut command = Command::new(repository().join("tests/bin/aarch64"));
            command.arg(&program.path).env("CC", COMPILER);
            command.env("UCX_TLS", transport.tls()).env("QEMU_PAGESIZE", page_size.to_string());
            command
        });
    }

    #[test]
    #[ignore = "make test-aarch64"]
    fn every_case_over_shm_with_pages_of_64_kib() {
        every_case(Transport::Shm, 64 << 10);
    }

    #[test]
    #[ignore = "make test-aarch64"]
    fn every_case_over_tcp_with_pages_of_4_kib() {
        every_case(Transport::Tcp, 4 << 10);
    }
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
    names.retain(|name| cfg!(target_arch = "x86_64") || !name.contains("x86"));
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
