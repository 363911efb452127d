//! UCT's queries, as C programs ask them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rucx_tests::Transport::Shm;
use rucx_tests::{Host, Job, Mount, Mpi, Process, conda_environment, prefix, repository, run, scratch};
use rucx_ucs::config::{Size, Value};
use rucx_ucs::cost::{Bandwidth, Seconds};

/// Each file's text, by its name.
type Files = BTreeMap<String, String>;

/// Builds `uct_query.c` with the headers of the UCX in `headers`, to run on the one in `libraries`.
fn build(folder: &Path, headers: &Path, libraries: &Path) -> PathBuf {
    let (program, libraries) = (folder.join("uct_query"), libraries.join("lib"));
    let mut compiler = Command::new("cc");
    compiler.args(["-Wall", "-Werror", "-I"]).arg(headers.join("include"));
    compiler.arg(repository().join("tests/programs/uct_query.c")).arg("-o").arg(&program);
    compiler.arg("-L").arg(&libraries).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(&libraries);
    run(compiler.args(["-lucp", "-luct", "-lucs"]));
    program
}

fn ours() -> PathBuf {
    prefix().join("lib/rucx")
}

/// What the program printed, by folder, with numbers in the tree's units.
fn answers(printed: &str) -> BTreeMap<&str, Files> {
    let mut folders = BTreeMap::<_, Files>::new();
    for line in printed.lines().filter(|line| *line != "done") {
        let [folder, name, value] = line.split('\t').collect::<Vec<_>>().try_into().unwrap();
        let value = match name.rsplit('/').next().unwrap() {
            "latency" | "overhead" => Seconds(value.parse().unwrap()).print(),
            "bandwidth" => Bandwidth(value.parse().unwrap()).print(),
            "max_short" | "max_bcopy" | "max_zcopy" => Size(value.parse().unwrap()).print(),
            _ => value.to_owned(),
        };
        folders.entry(folder).or_default().insert(name.to_lowercase(), value);
    }
    folders
}

/// The files in and under `paths`.
fn files(folder: &Path, paths: &[&str]) -> Files {
    let names = run(Command::new("find").current_dir(folder).args(paths).args(["-type", "f"]));
    let text = |name: &str| fs::read_to_string(folder.join(name)).unwrap().trim_end().to_owned();
    names.lines().map(|name| (name.trim_start_matches("./").into(), text(name))).collect()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn the_answers_are_those_of_the_mounted_tree() {
    let (host, folder) = (Host::alone(), scratch());
    let (mount, go) = (Mount::start(&host), folder.path().join("go"));
    let mut command = host.command(build(folder.path(), &ours(), &ours()));
    // A cost that no default has.
    command.arg(&go).env("UCX_CMA_REG_OVERHEAD", "16us").env("UCX_CMA_REG_GROWTH", "60ps");
    let mut program = Process::spawn(&mut command, Duration::from_secs(60));
    program.wait_for_output("done\n");
    let printed = program.stdout();
    let mut answers = answers(&printed);
    assert_eq!(
        answers["component/cma/memory_domain/cma"]["reg_cost"],
        "f(x) = 1.600000e-05 + x * 6.000000e-11"
    );

    // The daemon finds the machine's components and domains by itself.
    let (uct, name) =
        (mount.of(program.id()).join("uct"), |path: &Path| path.file_name().unwrap().display().to_string());
    let mut shown = BTreeMap::<String, Files>::new();
    for component in entries(&mount.root().join("host/uct/component")) {
        let domains = entries(&component.join("memory_domain"));
        shown.entry("component".into()).or_default().insert(name(&component), domains.len().to_string());
        for domain in domains {
            let path = format!("component/{}/memory_domain/{}", name(&component), name(&domain));
            let wanted = ["capability", "rkey_packed_size", "reg_cost", "local_cpus", "devices"];
            shown.insert(path.clone(), files(&uct.join(path), &wanted));
        }
    }
    for interface in entries(&uct.join("worker")).iter().flat_map(|worker| entries(&worker.join("iface"))) {
        let files = files(&interface, &["."]);
        shown.insert(format!("interface/{}", files["transport"]), files);
    }
    for transport in ["self", "shm", "cma", "tcp"] {
        assert!(shown.contains_key(&format!("interface/{transport}")), "{printed}");
    }
    for (folder, files) in shown {
        assert_eq!(answers.remove(&*folder), Some(files), "{folder}");
    }
    assert_eq!(answers.into_keys().collect::<BTreeSet<_>>(), BTreeSet::new(), "these are not in the tree");
    fs::write(go, "").unwrap();
    assert_eq!(program.succeed().stderr, "");
}

#[test]
fn programs_built_for_ucx_get_the_same_answers() {
    let (host, folder) = (Host::alone(), scratch());
    let expected = run(&mut host.command(build(folder.path(), &ours(), &ours())));
    assert!(expected.contains("interface/shm"), "{expected}");
    for ucx in [Some("/usr".into()), conda_environment("openmpi")].into_iter().flatten() {
        assert_eq!(run(host.rucx().arg("run").arg(build(folder.path(), &ucx, &ucx))), expected, "{ucx:?}");
    }
}

/// This holds `uct_md_attr_v2_t`, whose header UCX does not install, to UCX's layout.
#[test]
fn a_program_built_with_our_headers_runs_on_ucx() {
    let Some(ucx) = conda_environment("openmpi") else { return };
    let (host, folder) = (Host::alone(), scratch());
    let printed = run(&mut host.command(build(folder.path(), &ours(), &ucx)));
    assert!(printed.contains("component/posix/memory_domain/posix"), "{printed}");
}

#[test]
fn a_process_that_has_mpich_gets_the_same_answers() {
    let (host, folder) = (Host::alone(), scratch());
    let program = build(folder.path(), &ours(), &ours());
    let with_mpich = run(host.rucx().arg("run").arg(&program).env("LD_PRELOAD", "libmpich.so.12"));
    assert_eq!(with_mpich, run(&mut host.command(&program)));
}

#[test]
fn valgrind_finds_no_fault_or_leak_in_the_queries() {
    let folder = scratch();
    let mut valgrind = Command::new("valgrind");
    valgrind.args([
        "-q",
        "--error-exitcode=9",
        "--leak-check=full",
        "--errors-for-leak-kinds=definite,indirect",
    ]);
    run(valgrind.arg(build(folder.path(), &ours(), &ours())));
}

/// By default it takes only domains with names such as `mlx5_0`. Here it is told to take any.
#[test]
fn open_mpis_btl_does_not_choose_a_transport_that_it_cannot_send_through() {
    if !Mpi::OpenMpi5.is_available() {
        return;
    }
    let folder = scratch();
    let job = Job::new(Mpi::OpenMpi5, Shm).with_defaults().env("OMPI_MCA_btl_uct_memory_domains", "all");
    let job = job.spawn([Mpi::OpenMpi5.compile("accumulate", folder.path())]);
    let finished = job.process.succeed();
    assert!(finished.stdout.contains("accumulate: ok"), "{finished}");
    job.evidence.assert_served(2, Shm);
    // A data call that fails logs its name.
    let logs = job.evidence.logs().concat();
    assert!(!logs.contains("uct_"), "{logs}");
}
