//! The ways in which other projects' builds find UCX. Each must give a program that runs on rucx with no preload, though
//! the system has a real UCX, and though the installation has been moved.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rucx_tests::{Process, prefix, repository, run, scratch};
use tempfile::TempDir;

/// A copy of the installation, beside a program's source.
struct Site(TempDir);

impl Site {
    fn new() -> Site {
        let site = Site(scratch());
        run(Command::new("cp").arg("-a").arg(prefix().join("lib/rucx")).arg(site.ucx()));
        fs::copy(repository().join("tests/programs/uses_every_header.c"), site.0.path().join("main.c"))
            .unwrap();
        site
    }

    fn ucx(&self) -> PathBuf {
        self.0.path().join("moved")
    }

    fn shell(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.current_dir(self.0.path()).env("UCX", self.ucx()).args(["-ec", script]);
        shell
    }

    fn assert_runs_on_rucx(&self, program: &str) {
        let library = run(Command::new(self.0.path().join(program)).env_remove("LD_LIBRARY_PATH"));
        let expected = self.ucx().join("lib/libucp.so.0");
        assert_eq!(fs::canonicalize(library.trim_end()).unwrap(), expected.canonicalize().unwrap());
    }
}

#[test]
fn each_header_is_a_file_that_compiles_alone_as_c_and_as_cpp() {
    let site = Site::new();
    assert_eq!(run(&mut site.shell("find $UCX/include -type l")), "");
    // A real UCX's header must not stand in for one that is missing.
    let included = run(&mut site.shell(
        r#"for header in $(cd $UCX/include; find * -name '*.h' ! -name ucp_macros.h ! -name uct_data.h); do
            printf '#include <%s>\nint filler;\n' $header > $(basename $header).c
        done
        for language in "c -std=c99" "c++ -std=c++11"; do
            cc -x $language -pedantic -Wall -Wextra -Werror -fsyntax-only -I$UCX/include *.c
        done
        cc -M -I$UCX/include main.c"#,
    ));
    assert!(included.contains("moved/include/uct/api/version.h") && !included.contains("/usr/include/uc"));
}

/// Mercury's build does not compile this header, but searches it.
#[test]
fn the_version_is_in_the_text_of_its_header() {
    let text = fs::read_to_string(prefix().join("lib/rucx/include/ucp/api/ucp_version.h")).unwrap();
    assert!(text.contains("\n#define UCP_API_MAJOR 1\n#define UCP_API_MINOR 22\n"), "{text}");
}

#[test]
fn pkg_config_has_ucxs_packages() {
    let site = Site::new();
    for package in ["ucx", "ucx-uct", "ucx-ucs"] {
        let flags =
            format!("PKG_CONFIG_PATH=$UCX/lib/pkgconfig pkg-config --cflags --libs '{package} = 1.22.0'");
        run(&mut site.shell(&format!("flags=$({flags}); cc main.c $flags -o {package}")));
        site.assert_runs_on_rucx(package);
    }
}

/// As Open MPI, MPICH and libfabric do: a library is linked with `-L` and `-lucp` alone, and a program with that library.
#[test]
fn libtool_adds_the_run_path() {
    let site = Site::new();
    run(&mut site.shell(
        "libtool --tag=CC --mode=compile cc -I$UCX/include -Dmain=inner -c main.c
        libtool --tag=CC --mode=link cc main.lo -L$UCX/lib -lucp -luct -lucm -lucs -rpath $PWD/out -o libinner.la
        mkdir out && libtool --mode=install cp libinner.la $PWD/out
        echo 'int inner(void); int main(void) { return inner(); }' > outer.c
        libtool --tag=CC --mode=link cc outer.c out/libinner.la -o outer",
    ));
    site.assert_runs_on_rucx("outer");
}

#[test]
fn cmake_finds_the_package_and_its_version() {
    let site = Site::new();
    let project = "cmake_minimum_required(VERSION 3.19)
        project(user C)
        foreach(version 1.23 1.10...1.21 1.10...<1.22)
          find_package(ucx ${version} QUIET PATHS $ENV{UCX} NO_DEFAULT_PATH)
          if(ucx_FOUND)
            message(FATAL_ERROR \"it passed for ${version}\")
          endif()
        endforeach()
        find_package(ucx 1.18...<2 REQUIRED)
        find_package(ucx 1.22.0 EXACT REQUIRED)
        foreach(part ucp uct ucs)
          add_executable(${part} main.c)
          target_link_libraries(${part} ucx::${part})
          install(TARGETS ${part})
        endforeach()";
    fs::write(site.0.path().join("CMakeLists.txt"), project).unwrap();
    let script =
        "cmake -B build -DCMAKE_PREFIX_PATH=$UCX; cmake --build build; cmake --install build --prefix out";
    Process::spawn(&mut site.shell(script), Duration::from_secs(120)).succeed();
    ["out/bin/ucp", "out/bin/uct", "out/bin/ucs"].into_iter().for_each(|it| site.assert_runs_on_rucx(it));
}
