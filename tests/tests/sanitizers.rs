//! Memcheck and ThreadSanitizer find nothing in a correct program on rucx, and still find the program's own faults.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rucx_tests::{Finished, Process, Transport, repository, rucx, run, scratch};
use tempfile::TempDir;

const LIMIT: Duration = Duration::from_secs(120);
/// How both tools are told to end a program in which they have found something.
const FOUND: i32 = 66;

/// The cases of one file in `tests/programs/sanitized`, and the tool that they run under.
struct Cases {
    program: PathBuf,
    under: &'static [&'static str],
    _folder: TempDir,
}

impl Cases {
    fn build(source: &str, flags: &[&str], under: &'static [&'static str]) -> Cases {
        let (folder, ucx) = (scratch(), run(rucx().arg("prefix")));
        let (program, ucx) = (folder.path().join("program"), ucx.trim_end());
        run(Command::new("cc")
            .current_dir(repository().join("tests/programs"))
            .args(["-g", "-pthread", "-Wall", "-Werror", "ucp/harness.c", "ucp/process.c", source])
            .args([format!("-I{ucx}/include"), format!("-L{ucx}/lib"), format!("-Wl,-rpath,{ucx}/lib")])
            .args(["-lucp", "-lucs", "-o"])
            .arg(&program)
            .args(flags));
        Cases { program, under, _folder: folder }
    }

    fn for_memcheck() -> Cases {
        Cases::build("sanitized/memcheck.c", &[], &["valgrind", "--quiet", "--error-exitcode=66"])
    }

    fn for_thread_sanitizer() -> Cases {
        Cases::build("sanitized/threads.c", &["-fsanitize=thread"], &["env", "TSAN_OPTIONS=exitcode=66"])
    }

    fn start(&self, case: &str, transport: Transport, settings: &[(&str, &str)]) -> Process {
        let mut command = rucx();
        command.arg("run").args(self.under).arg(&self.program).arg(case);
        Process::spawn(command.env("UCX_TLS", transport.tls()).envs(settings.iter().copied()), LIMIT)
    }
}

#[track_caller]
fn assert_found(finished: Finished, words: &[&str]) {
    let says_it = words.iter().all(|words| finished.stderr.contains(words));
    assert!(finished.status.code() == Some(FOUND) && says_it, "{finished}");
}

#[test]
fn valgrind_takes_received_bytes_as_defined_whoever_copies_them() {
    let cases = Cases::for_memcheck();
    for scheme in ["put", "get", "both", "pipeline"] {
        cases.start("received_bytes_are_defined", Transport::Shm, &[("UCX_RNDV_SCHEME", scheme)]).succeed();
    }
    cases.start("received_bytes_are_defined", Transport::Tcp, &[]).succeed();
}

#[test]
fn valgrind_takes_bytes_that_are_put_or_got_as_defined() {
    let cases = Cases::for_memcheck();
    for transport in [Transport::Shm, Transport::Tcp] {
        cases.start("bytes_that_are_put_or_got_are_defined", transport, &[]).succeed();
    }
}

#[test]
fn valgrind_still_finds_a_byte_that_was_not_received() {
    let (cases, case) = (Cases::for_memcheck(), "the_program_uses_a_byte_past_its_message");
    let finished = cases.start(case, Transport::Shm, &[("UCX_RNDV_SCHEME", "put")]).wait();
    assert_found(finished, &["depends on uninitialised value", case]);
}

fn thread_sanitizer_finds_nothing(transport: Transport) {
    let cases = Cases::for_thread_sanitizer();
    for case in [
        "the_service_thread_connects_and_receives",
        "a_region_is_used_between_the_operations_on_it",
        "buffers_and_callbacks_pass_between_the_threads_of_a_worker",
        "threads_have_workers_of_one_context",
        "threads_have_contexts_of_their_own",
    ] {
        cases.start(case, transport, &[]).succeed();
    }
    // What is logged under a worker's lock passes to a thread of its own.
    cases.start("threads_have_contexts_of_their_own", transport, &[("UCX_LOG_LEVEL", "debug")]).succeed();
}

#[test]
fn thread_sanitizer_finds_nothing_over_shm() {
    thread_sanitizer_finds_nothing(Transport::Shm);
}

#[test]
fn thread_sanitizer_finds_nothing_over_tcp() {
    thread_sanitizer_finds_nothing(Transport::Tcp);
}

#[test]
fn thread_sanitizer_still_finds_the_programs_races() {
    let cases = Cases::for_thread_sanitizer();
    let finished = |case| cases.start(case, Transport::Shm, &[]).wait();
    assert_found(
        finished("the_program_passes_a_worker_on_with_no_lock"),
        &["data race", "global 'unguarded'"],
    );
    let case = "the_program_reads_a_buffer_that_is_being_received_into";
    assert_found(finished(case), &["data race", "heap block of size 201", case]);
}
