//! `rucx run` serves a program however that finds UCX, says so where it cannot, and leaves other programs as they were.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rucx_tests::{Finished, Job, Mpi, Process, Transport, peers, prefix, repository, run, scratch, skip};
use tempfile::TempDir;

const CANNOT_REPLACE: &str = "contains a copy of UCX that rucx cannot replace";
const PRELOADED: &str = "so rucx is preloaded instead";
/// All of Debian's UCX, from its static libraries.
const STATIC_UCX: &str = "-u ucp_init_version -l:libucp.a -l:libuct.a -l:libucs.a -l:libucm.a -lm \
    -Wl,--unresolved-symbols=ignore-all";

/// A folder in which programs are built and run.
struct Workshop(TempDir);

impl Workshop {
    fn new() -> Self {
        Self(scratch())
    }

    /// Runs a line of shell, in which `$programs` is the folder of the sources and `$rucx` the command.
    fn shell(&self, line: &str) -> Finished {
        let mut shell = Command::new("sh");
        shell.current_dir(&self.0).args(["-c", line]);
        shell
            .env("programs", repository().join("tests/programs/reach"))
            .env("rucx", prefix().join("bin/rucx"));
        Process::spawn(&mut shell, Duration::from_secs(100)).succeed()
    }

    fn library(&self, name: &str, source: &str, flags: &str) {
        fs::write(self.0.path().join("source.c"), source).unwrap();
        self.shell(&format!("cc -shared -fPIC source.c -o {name} -Wl,-soname,{name},--no-as-needed {flags}"));
    }

    /// A library with `size` bytes of static thread-local storage, which are aligned to `alignment`.
    fn storage(&self, name: &str, size: usize, alignment: usize) {
        let source = format!(
            "static __thread _Alignas({alignment}) char bytes[{size}]; char *get(void) {{ return bytes; }}"
        );
        self.library(name, &source, "-ftls-model=initial-exec -nostdlib");
    }

    /// A stand-in for one of UCX's libraries.
    fn ucx(&self, name: &str) {
        self.library(name, "void ucs_status_string(void) {}", "");
    }

    /// Builds `./which`, which prints the files that serve it.
    fn which(&self, flags: &str) {
        self.shell(&format!(
            "cc \"$programs/which_library.c\" -o which -fPIC -Wl,--no-as-needed,--disable-new-dtags,-rpath,\"$PWD\" {flags}"
        ));
    }

    /// Builds `./app`, stripped, with Debian's MPICH inside it.
    fn with_static_mpich(&self, source: &str) {
        self.shell(&format!(
            "cc -s \"$programs/{source}\" -o app $(pkg-config --cflags mpich) -l:libmpich.a -lucp -lucs -lhwloc -lm"
        ));
    }

    /// Asserts that `command` finds another library each time by itself, and rucx each time under `rucx run`.
    #[track_caller]
    fn assert_is_redirected(&self, command: &str) {
        let ours = ours();
        let (alone, served) = (self.shell(command), self.shell(&format!("\"$rucx\" run {command}")));
        assert!(
            !alone.stdout.is_empty() && alone.stdout.lines().all(|file| Path::new(file) != ours),
            "{alone}"
        );
        let files: Vec<_> = served.stdout.lines().map(Path::new).collect();
        assert_eq!(files, vec![&ours; alone.stdout.lines().count()], "{served}");
        assert_eq!(served.stderr, "");
    }
}

fn ours() -> PathBuf {
    prefix().canonicalize().unwrap().join("lib/rucx/lib/libucp.so.0")
}

/// The compiler's flags for building against glibc 2.17 and running on it.
fn old_glibc() -> Option<String> {
    let root = peers().join(format!("old-glibc/{}-conda-linux-gnu/sysroot", std::env::consts::ARCH));
    if !root.exists() {
        skip("conda-forge's glibc 2.17 is missing; `make peers` installs it with micromamba");
        return None;
    }
    let root = format!("'{}'", root.display());
    Some(format!(
        "--sysroot={root} -B{root}/usr/lib64 -L{root}/usr/lib64 -Wl,-rpath,{root}/lib64,-I,\"$(echo {root}/lib64/ld-2.*.so)\""
    ))
}

#[test]
fn a_program_is_served_by_soname_and_so_are_its_children() {
    let shop = Workshop::new();
    shop.which("-DLINKED -lucs -lucp -luct -lucm");
    shop.assert_is_redirected("./which libucp.so.0 libucs.so");
    shop.assert_is_redirected("sh -c 'env -u LD_PRELOAD ./which; true'");
}

#[test]
fn a_program_is_served_in_spite_of_its_rpath() {
    let shop = Workshop::new();
    shop.ucx("libucp.so.0");
    shop.which("-DLINKED ./libucp.so.0");
    shop.assert_is_redirected("./which");
}

#[test]
fn a_library_is_replaced_when_it_is_opened_by_its_path_or_in_another_namespace() {
    let shop = Workshop::new();
    for name in ["libucp.so", "libucs_signal.so", "libuct.so.0.0.0", "libucm.so.0"] {
        shop.ucx(name);
    }
    shop.which("");
    shop.assert_is_redirected("./which \"$PWD\"/libuc*");
    shop.which("-DAPART");
    shop.assert_is_redirected("./which libucp.so");
}

#[test]
fn a_wheels_hashed_names_are_replaced() {
    let shop = Workshop::new();
    for name in ["libucp-b39b3ed9.so.0.0.0", "libucs-14c218c5-0badcafe.so.0", "libucs_signal-77aa00ff.so.0"] {
        shop.ucx(name);
    }
    shop.library("plugin.so", "", "./libuc* -Wl,-rpath,'$ORIGIN'");
    shop.which("");
    shop.assert_is_redirected("./which ./plugin.so ./libuc*");
}

#[test]
fn libraries_with_similar_names_are_left_alone() {
    let shop = Workshop::new();
    let names =
        ["libucc.so.1", "libuct_ib.so.0", "libucp-tools.so", "libucs.something", "ucs.so", "libuc.so"];
    names.iter().for_each(|name| shop.ucx(name));
    shop.which("");
    let served = shop.shell(&format!("\"$rucx\" run ./which {}", names.join(" ")));
    let files: Vec<_> = served.stdout.lines().map(|file| Path::new(file).file_name().unwrap()).collect();
    assert_eq!(files, names);
}

#[test]
fn a_program_that_never_asks_for_ucx_loads_neither_rucx_nor_a_second_libc() {
    let maps = Workshop::new().shell("\"$rucx\" run cat /proc/self/maps").stdout;
    let code = |name| maps.lines().filter(|line| line.contains(" r-xp ") && line.contains(name)).count();
    assert_eq!(["/librucx-audit.so", "/libc.so", "/libucp"].map(code), [1, 1, 0], "{maps}");
}

/// The library checks its UCS as it is loaded, after rucx has been given the same name and the first place in the search.
#[test]
fn a_library_that_is_built_on_ucs_gets_a_real_one_beside_rucx() {
    let shop = Workshop::new();
    shop.shell(
        "cc -shared -fPIC \"$programs/private_ucs.c\" -o collectives.so -Wl,--no-as-needed -lucp -lucs",
    );
    shop.which("-DLINKED -lucs -lucp");
    symlink(ours().parent().unwrap(), shop.0.path().join("link")).unwrap();
    for path in ["", "$(\"$rucx\" prefix)/lib", "link"] {
        let line = format!("LD_LIBRARY_PATH={path} UCX_LOG_BUFFER=3K \"$rucx\" run ./which ./collectives.so");
        let served = shop.shell(&line);
        assert_eq!((served.stdout, served.stderr), (format!("{0}\n{0}\n", ours().display()), String::new()));
    }
}

#[test]
fn a_library_that_is_built_on_ucs_gets_no_real_uct() {
    let shop = Workshop::new();
    let source = "void ucm_set_event_handler(); void *mark = ucm_set_event_handler;";
    shop.library("libhooks.so", source, "-luct -lucm");
    let maps = shop.shell("LD_PRELOAD=./libhooks.so \"$rucx\" run cat /proc/self/maps").stdout;
    assert_eq!(["/libucm.so", "/libuct.so"].map(|name| maps.contains(name)), [true, false], "{maps}");
}

/// Nothing is redirected here, so the real library's constructor finds rucx's symbols before its own.
#[test]
fn a_program_that_is_linked_to_rucx_outlives_loading_a_real_libucs() {
    let shop = Workshop::new();
    // The real libucs must find its own libucm, so only libucp is put where the program looks.
    symlink(ours(), shop.0.path().join("libucp.so.0")).unwrap();
    shop.which("-DLINKED ./libucp.so.0");
    let loaded = shop.shell("./which $(cc -print-file-name=libucs.so)");
    assert!(loaded.stdout.ends_with("/libucs.so\n"), "{loaded}");
}

mod is_told_of {
    use super::*;

    #[track_caller]
    fn assert_names(shop: &Workshop, command: &str, file: &str) {
        let finished = shop.shell(&format!("\"$rucx\" run {command}"));
        assert_eq!(finished.stderr.matches(CANNOT_REPLACE).count(), 1, "{finished}");
        assert!(finished.stderr.contains(&format!("{file} {CANNOT_REPLACE}")), "{finished}");
    }

    #[test]
    fn a_copy_of_ucx_under_another_name() {
        let shop = Workshop::new();
        shop.shell("cp $(cc -print-file-name=libucp.so) libvendor.so");
        shop.which("-DLINKED -lucp -lucs");
        assert_names(&shop, "./which ./libvendor.so", "./libvendor.so");
    }

    /// The loader does not ask an audit library about this one kind of request.
    #[test]
    fn a_ucx_that_is_opened_by_its_path_in_another_namespace() {
        let shop = Workshop::new();
        shop.which("-DAPART");
        assert_names(&shop, "./which $(cc -print-file-name=libucp.so)", "/libucp.so");
    }

    #[test]
    fn a_ucx_inside_a_stripped_program_even_in_a_child() {
        let shop = Workshop::new();
        shop.which(&format!("-s {STATIC_UCX}"));
        assert_names(&shop, "sh -c './which; true'", "./which");
    }

    /// Debian's static UCX cannot go into a library, so this one has only the marks that the test above finds in it.
    #[test]
    fn a_ucx_hidden_inside_a_library() {
        let shop = Workshop::new();
        let source = "void shmat(), pthread_spin_init(); void ucs_status_string() {}\n\
            void *marks[] = {shmat, pthread_spin_init, \"core/ucp_worker.c\"};";
        shop.library("libsolver.so", source, "-s");
        shop.which("");
        assert_names(&shop, "./which libsolver.so", "/libsolver.so");
    }

    #[test]
    fn a_ucx_inside_a_program_that_has_no_loader() {
        let shop = Workshop::new();
        shop.shell(&format!("echo 'int main() {{}}' >main.c; cc -static main.c -o plain; cc -static -s main.c -o app {STATIC_UCX}"));
        assert_names(&shop, "./app || true", "./app");
        assert_eq!(shop.shell("\"$rucx\" run ./plain").stderr, "");
    }

    #[test]
    fn a_launcher_that_forwards_only_the_preload() {
        let shop = Workshop::new();
        shop.which("-DLINKED -lucp -lucs");
        let launch = |command: &str| shop.shell(&format!("\"$rucx\" run env -u LD_AUDIT {command}")).stderr;
        let told = launch("./which");
        assert!(told.starts_with("rucx: ./which was given rucx's LD_PRELOAD without its LD_AUDIT"), "{told}");
        assert_eq!(told.lines().count(), 1, "{told}");
        assert_eq!(launch("\"$rucx\" run ./which"), "");
        let spawn = ours().with_file_name("librucx-spawn.so");
        assert_eq!(launch(&format!("LD_PRELOAD={}:{} ./which", spawn.display(), ours().display())), "");
    }

    #[test]
    fn a_set_id_program() {
        let shop = Workshop::new();
        shop.shell("cp /bin/true app");
        // Only root can give a file away. Anyone else uses a program that belongs to root.
        let app = shop.0.path().join("app");
        let command = if chown(&app, Some(65534), None).is_ok() { "app" } else { "mount --version" };
        fs::set_permissions(app, fs::Permissions::from_mode(0o4755)).unwrap();
        let finished = shop.shell(&format!("PATH=$PATH:$PWD \"$rucx\" run {command}"));
        assert!(finished.stderr.contains("is set-id or has capabilities"), "{finished}");
    }
}

mod starts {
    use super::*;

    #[test]
    fn a_program_built_with_a_sanitizer() {
        let shop = Workshop::new();
        for sanitizer in ["address", "thread", "leak"] {
            shop.which(&format!("-fsanitize={sanitizer} -DLINKED -lucp -lucs"));
            // ThreadSanitizer cannot cope with all the address randomisation of a recent kernel.
            shop.assert_is_redirected("env ASAN_OPTIONS=halt_on_error=1 setarch -R ./which");
        }
    }

    #[test]
    fn a_program_whose_libraries_need_much_thread_storage_and_keeps_its_tunables() {
        let shop = Workshop::new();
        for (name, size) in [("libsome.so", 4096), ("libmuch.so", 1 << 20)] {
            shop.storage(name, size, 16);
        }
        let main = "int system(const char *); int main(int count, char **words) { return system(words[1]); }";
        shop.shell(&format!(
            "echo '{main}' | cc -x c - -o app -Wl,--no-as-needed,-rpath,\"$PWD\" -L. -lsome -lmuch"
        ));
        for tunables in ["", "glibc.malloc.check=0"] {
            let line = format!("GLIBC_TUNABLES={tunables} \"$rucx\" run ./app 'printenv GLIBC_TUNABLES'");
            assert_eq!(shop.shell(&line).stdout.trim_end(), tunables);
        }
    }

    #[test]
    fn a_program_that_opens_a_library_with_thread_storage_later() {
        let shop = Workshop::new();
        shop.storage("libfirst.so", 1000, 16);
        shop.storage("liblater.so", 1000, 16);
        shop.library("plugin.so", "", "./liblater.so -lucs -Wl,-rpath,'$ORIGIN'");
        shop.which("./libfirst.so");
        shop.assert_is_redirected("./which ./plugin.so");
    }

    /// `alias` is a link, so a restart changes the process's name.
    fn build_restarted(shop: &Workshop, flags: &str) {
        shop.shell(&format!(
            "cc \"$programs/restarted.c\" -o app -Wl,--no-as-needed,-rpath,\"$PWD\" {flags}; ln -sf app alias"
        ));
    }

    #[test]
    fn a_program_again_under_its_own_name_even_if_its_file_is_gone() {
        let shop = Workshop::new();
        shop.storage("libmuch.so", 4096, 16);
        build_restarted(&shop, "./libmuch.so");
        assert_eq!(shop.shell("\"$rucx\" run ./alias").stdout, "alias\n");
        assert_eq!(shop.shell("exec 7<app; rm app; \"$rucx\" run /proc/self/fd/7").stdout, "7\n");
    }

    #[test]
    fn a_program_whose_thread_storage_is_widely_aligned_by_preloading() {
        let shop = Workshop::new();
        shop.storage("libmuch.so", 4096, 16);
        shop.storage("libwide.so", 8, 128);
        shop.which("-DLINKED ./libwide.so -lucp -lucs");
        let served = shop.shell("\"$rucx\" run ./which");
        assert_eq!(Path::new(served.stdout.trim_end()), ours());
        assert!(served.stderr.contains("libwide.so needs") && served.stderr.contains(PRELOADED), "{served}");
        assert_eq!(served.stderr.lines().count(), 1, "{served}");

        // This one is restarted twice, first with a tunable.
        build_restarted(&shop, "./libmuch.so ./libwide.so");
        let served = shop.shell(
            "GLIBC_TUNABLES=glibc.malloc.check=0 LD_PRELOAD=libm.so.6 \"$rucx\" run ./alias GLIBC_TUNABLES LD_AUDIT LD_PRELOAD",
        );
        let preloads = ["librucx-spawn.so", "libucp.so.0", "libucs.so.0", "libuct.so.0", "libucm.so.0"]
            .map(|name| ours().with_file_name(name).display().to_string());
        assert_eq!(
            served.stdout,
            format!("alias\nglibc.malloc.check=0\n\nlibm.so.6:{}\n", preloads.join(":"))
        );
    }

    #[test]
    fn a_program_by_preloading_only_if_the_aligned_storage_is_static() {
        let shop = Workshop::new();
        shop.library("libwide.so", "__thread _Alignas(128) char wide; char get(void) { return wide; }", "");
        for (body, is_static) in [("get()", false), ("wide", true)] {
            let main = format!("extern __thread char wide; char get(void); int main() {{ return {body}; }}");
            shop.shell(&format!("echo '{main}' | cc -x c - -o app -L. -lwide -Wl,-rpath,\"$PWD\""));
            let served = shop.shell("\"$rucx\" run ./app");
            assert_eq!(served.stderr.contains(PRELOADED), is_static, "{served}");
        }
    }

    /// This build of rucx needs a newer glibc, so the audit library is put among stand-ins.
    #[test]
    fn a_program_with_much_thread_storage_on_an_old_glibc_by_preloading() {
        let Some(old) = old_glibc() else { return };
        let shop = Workshop::new();
        let source = "void ucs_status_string(void) {} void ucp_init_version(void) {}";
        for name in ["libucp.so.0", "libucs.so.0", "libuct.so.0", "libucm.so.0"] {
            shop.library(name, source, "-nostdlib");
        }
        shop.shell(&format!(
            "mkdir ours; cp libuc* \"$(\"$rucx\" prefix)/lib/librucx-audit.so\" ours; \
             cc {old} -shared -fPIC \"$programs/../../../tools/src/spawn.c\" -o ours/librucx-spawn.so -ldl"
        ));
        for (size, is_much) in [(64, false), (4096, true)] {
            shop.storage("libstorage.so", size, 16);
            shop.which(&format!("{old} -DLINKED ./libstorage.so ./libucp.so.0 -ldl"));
            let served = shop.shell("LD_AUDIT=$PWD/ours/librucx-audit.so ./which");
            assert!(served.stdout.ends_with("/ours/libucp.so.0\n"), "{served}");
            assert_eq!(served.stderr.contains(PRELOADED), is_much, "{served}");
            assert_eq!(served.stderr.lines().count(), usize::from(is_much), "{served}");
        }
    }

    #[test]
    fn a_program_under_valgrind() {
        let shop = Workshop::new();
        shop.which("-DLINKED -lucp -lucs");
        let valgrind = "valgrind --quiet --error-exitcode=1";
        shop.assert_is_redirected(&format!("{valgrind} ./which"));
        let outside = shop.shell(&format!("{valgrind} --trace-children=yes \"$rucx\" run ./which"));
        assert_eq!(Path::new(outside.stdout.trim_end()), ours());
    }
}

/// Counted on glibc 2.17, whose loader traces every call of an audited process, as most did until 2.35.
#[test]
fn calls_cost_nothing_more_on_an_old_glibc() {
    let Some(old) = old_glibc() else { return };
    let shop = Workshop::new();
    shop.library("idle.so", "unsigned la_version(unsigned version) { return version; }", "-nostdlib");
    let instructions = |audit: &Path, calls: u64| {
        let mut valgrind = Command::new("valgrind");
        valgrind.current_dir(&shop.0).env("LD_AUDIT", audit);
        run(valgrind.args(["--tool=callgrind", "--callgrind-out-file=counts", "./app", &calls.to_string()]));
        let counts = fs::read_to_string(shop.0.path().join("counts")).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse::<u64>().unwrap()
    };
    let per_call = |audit: &Path| (instructions(audit, 20_000) - instructions(audit, 10_000)) / 10_000;
    for binding in ["lazy", "now"] {
        shop.shell(&format!("cc -O1 -fno-builtin {old} -o app \"$programs/many_calls.c\" -Wl,-z,{binding}"));
        let plain = per_call(Path::new(""));
        assert!(per_call(Path::new("./idle.so")) > 2 * plain, "this loader does not trace calls");
        assert_eq!(per_call(&ours().with_file_name("librucx-audit.so")), plain, "bound {binding}");
    }
}

#[test]
fn a_failed_transfer_ends_a_rank_whose_mpi_is_linked_in_and_stripped() {
    let shop = Workshop::new();
    shop.with_static_mpich("../lost_rank.c");
    let finished = Job::new(Mpi::Mpich4, Transport::Tcp).spawn([shop.0.path().join("app")]).process.wait();
    assert!(finished.stderr.contains("Ending this process"), "{finished}");
}

mod children_of_a_static_mpi {
    use super::*;

    const REMEDY: &str = "put `rucx run` before the launcher";
    const LOOPBACK: &str = "\"$programs/../../bin/lo\"";

    #[test]
    fn start_on_rucx_with_their_arguments() {
        let shop = Workshop::new();
        shop.with_static_mpich("static_spawn.c");
        let expected = ["", "|--help|two", "|one"].map(|words| format!("{}|./app{words}", ours().display()));
        for line in [
            "mpiexec.mpich -n 1 \"$rucx\" run ./app spawn",
            "mpiexec.mpich -n 1 \"$rucx\" run --all-traffic sh -c './app spawn; true'",
            "\"$rucx\" run mpiexec.mpich -pmi-port -n 1 \"$rucx\" run ./app spawn",
        ] {
            let finished = shop.shell(&format!("{LOOPBACK} {line}"));
            let mut children: Vec<_> = finished.stdout.lines().collect();
            children.sort_unstable();
            assert_eq!(children, expected, "{finished}");
            assert_eq!(finished.stderr, "");
        }
    }

    /// Nobody ships an MPICH that is static and can spawn over UCX. One that is preloaded first also keeps its calls.
    #[test]
    fn exchange_messages_with_their_parents() {
        if !Mpi::Mpich5.is_available() {
            return;
        }
        let folder = scratch();
        Mpi::Mpich5.compile("spawn", folder.path());
        let line = "LD_PRELOAD=$0:$LD_PRELOAD exec ./spawn";
        let job = Job::new(Mpi::Mpich5, Transport::Shm).spawning(3).directory(folder.path().into());
        let finished =
            job.run(["sh".into(), "-c".into(), line.into(), peers().join("mpich/lib/libmpi.so.12")]);
        assert!(finished.stdout.contains("spawn: ok"), "{finished}");
    }

    #[test]
    fn need_no_relay_in_any_other_program() {
        let shop = Workshop::new();
        shop.with_static_mpich("static_spawn.c");
        shop.shell(
            "cc \"$programs/static_spawn.c\" -o shared $(pkg-config --cflags --libs mpich) -Wl,--no-as-needed -lucp -DWITHOUT_PMI",
        );
        let socket_is_kept = |program: &str| {
            let rank =
                format!("export BEFORE=$(readlink /proc/self/fd/$PMI_FD); exec \"$rucx\" run {program}");
            shop.shell(&format!("{LOOPBACK} mpiexec.mpich -n 1 sh -c '{rank}'")).stdout
        };
        assert_eq!(["./shared", "./app"].map(socket_is_kept), ["same socket\n", "another socket\n"]);
    }

    /// Debian has no static Open MPI, so that program has only the marks of one.
    #[test]
    fn are_warned_of_once_where_they_cannot_be_reached() {
        let shop = Workshop::new();
        shop.with_static_mpich("static_spawn.c");
        let main =
            "void ucp_init_version(); void *marks[] = {ucp_init_version, \"MPI_Comm_spawn\"}; int main() {}";
        shop.shell(&format!("echo '{main}' | cc -s -x c - -o open -lucp"));
        for (launcher, program) in [
            ("mpiexec.mpich -pmi-port", "./app"),
            ("mpiexec.openmpi --allow-run-as-root --oversubscribe", "./open"),
        ] {
            let finished = shop.shell(&format!("{LOOPBACK} {launcher} -n 2 \"$rucx\" run {program}"));
            assert_eq!(finished.stderr.matches(REMEDY).count(), 1, "{finished}");
        }
    }
}
