//! A GPU's memory in the installed commands, the C libraries and MPI, on the same driver as `tests/tests/gpu`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rucx_tests::{
    Job, Mpi, Process, Transport, bundle, driver_path, prefix, repository, rucx, run, run_matrix, scratch,
    with_driver,
};
use serde_json::Value;

fn rucx_with(arguments: &str) -> String {
    run(with_driver(&mut rucx()).args(arguments.split(' ')))
}

fn compile_cases(folder: &Path) -> PathBuf {
    let (programs, ucx) = (repository().join("tests/programs"), prefix().join("lib/rucx"));
    let program = folder.join("cases");
    let flags = ["-I{}/include", "-L{}/lib", "-Wl,-rpath,{}/lib", "-lucp", "-lucs", "-Wall", "-Werror", "-o"];
    run(Command::new("cc")
        .args(["gpu/cases.c", "ucp/harness.c"].map(|source| programs.join(source)))
        .args(flags.map(|flag| flag.replace("{}", ucx.to_str().unwrap())))
        .arg(&program));
    program
}

#[test]
fn the_c_cases_pass_on_each_route() {
    let folder = scratch();
    let program = bundle().map_or_else(|| compile_cases(folder.path()), |bundle| bundle.join("cases"));
    let list = run(&mut Command::new(&program));
    assert_eq!(list.lines().count(), 4, "{list}");
    for case in list.lines().filter_map(|line| line.split(' ').next()) {
        for transports in ["sm,cuda", "sm", "tcp"] {
            run(with_driver(&mut Command::new(&program)).env("UCX_TLS", transports).arg(case));
        }
    }
}

#[test]
fn an_unmodified_mpi_passes_device_buffers() {
    for (mpi, transport) in [(Mpi::Mpich4, Transport::Tcp), (Mpi::OpenMpi4, Transport::Shm)] {
        let (folder, mut job) = (scratch(), Job::new(mpi, transport));
        if let Some(path) = driver_path() {
            job = job.env("LD_LIBRARY_PATH", path);
        }
        let job = job.env("UCX_TLS", if transport == Transport::Tcp { "tcp,cuda_copy" } else { "sm,cuda" });
        let finished = job.run([mpi.compile("gpu_ring", folder.path())]);
        assert!(finished.stdout.contains("gpu_ring: ok"), "{finished}");
    }
}

/// `rucx perf` checks the data itself.
#[test]
fn perf_moves_the_memory_that_it_is_asked_to() {
    for (options, protocol) in [
        ("-t tag_bw -m cuda", "rendezvous-ipc"),
        ("-t tag_bw -m host,cuda", "rendezvous-ipc"),
        ("-t tag_lat -m cuda-managed,host", "rendezvous-pipeline"),
        ("-t tag_bw -m cuda -D iov,iov -s 1M,5,1M", "rendezvous-pipeline"),
        ("-t ucp_am_bw -m CUDA", "rendezvous-ipc"),
        ("-t stream_bw -m cuda", "copy"),
        ("-t ucp_put_bw -m host,cuda", "ipc"),
        ("-t ucp_put_lat -m cuda", "ipc"),
        ("-t ucp_get -m cuda,host", "mapped"),
        ("-t ucp_fadd -m cuda -s 8", "inline"),
    ] {
        let report: Value =
            serde_json::from_str(&rucx_with(&format!("perf --json -n 5 -w 1 -s 2M {options}"))).unwrap();
        assert!(report.to_string().contains(&format!("\"protocol\":\"{protocol}\"")), "{options}: {report}");
    }
    assert!(rucx_with("perf -m cuda -s 8,1M -n 5").contains("rendezvous-ipc"));
}

#[test]
fn the_matrix_runs_in_device_memory() {
    let file = repository().join("tests/matrix/core.test");
    for transport in ["shm", "tcp"] {
        let mut command = rucx();
        with_driver(&mut command).arg("matrix").args(["-D", "cuda"]);
        let (passed, others) = run_matrix(command, &file, transport, Duration::from_secs(200));
        assert_eq!((passed, others.len()), (10, 4));
        assert!(
            others.iter().all(|case| case.to_string().contains("atomics needs host memory")),
            "{others:?}"
        );
    }
}

#[test]
fn info_shows_the_domains_and_the_choices() {
    let domains = rucx_with("info -d -t cuda");
    assert!(
        domains.contains("cuda_copy") && domains.contains("cuda_ipc") && domains.contains("cuda_managed"),
        "{domains}"
    );
    let tables = rucx_with("info -e -u tr -m 1M,cuda");
    assert!(
        tables.contains("tagged send, with a GPU's memory") && tables.contains("cuda_ipc/cuda"),
        "{tables}"
    );
    let mut staged = rucx();
    with_driver(&mut staged).env("UCX_TLS", "sm").args(["info", "-e"]);
    let staged = Process::spawn(&mut staged, Duration::from_secs(60)).succeed().stdout;
    assert!(staged.contains("UCX_TLS excludes cuda_ipc"), "{staged}");
}
