//! Variables and `ucx.conf`, as `rucx info -c` shows them.

use std::process::Command;
use std::{env, fs};

use rucx_tests::{conda_environment, repository, run};
use serde_json::Value;

use crate::{PROGRAM, Shell, has, items};

fn entry(shell: &Shell, name: &str) -> Value {
    let report = shell.json("rucx info -c");
    items(&report["settings"]["entries"]).iter().find(|entry| entry["name"] == name).unwrap().clone()
}

#[test]
fn later_places_win_and_are_named() {
    let mut shell = Shell::new();
    assert_eq!(entry(&shell, "UCX_TLS")["source"]["kind"], "default");
    let (home, site) = (shell.path("home"), shell.path("site"));
    shell = shell.with("HOME", home.to_str().unwrap()).with("UCX_CONFIG_DIR", site.to_str().unwrap());
    for (file, value) in [("home/ucx.conf", "self"), ("site/ucx.conf", "cma"), ("./ucx.conf", "tcp")] {
        shell.write(file, format!("\u{feff}# ours\r\n\r\n ucx_tls = {} \r\n", value.to_uppercase()));
        let tls = entry(&shell, "UCX_TLS");
        assert_eq!((&tls["value"], &tls["source"]["line"]), (&value.into(), &3.into()));
        has(tls["source"]["path"].as_str().unwrap(), file);
    }
    has(&shell.with("UCX_TLS", "sm").text("rucx info -f -F tls"), "# set by: environment;");
}

#[test]
fn an_installation_has_a_file_of_its_own() {
    let shell = Shell::new();
    shell.write("opt/lib/rucx/etc/ucx/ucx.conf", "UCX_TLS=tcp");
    // A child does the copying: a descriptor open for writing here could leak into another test's child.
    run(Command::new("install").args(["-D", PROGRAM]).arg(shell.path("opt/bin/rucx")));
    has(&run(Command::new(shell.path("opt/bin/rucx")).env_clear().args(["info", "-c"])), "UCX_TLS=tcp\n");
}

#[test]
fn what_is_printed_can_be_saved_as_ucx_conf() {
    let set = Shell::new()
        .with("UCX_TLS", "^tcp")
        .with("UCX_CMA_REG_GROWTH", "2ns")
        .with("UCX_VFS_ENABLE", "False");
    let plain = set.text("rucx info -c");
    has(&plain, "UCX_VFS_ENABLE=n\n");
    for flags in ["-c", "-cC", "-caf"] {
        let fresh = Shell::new();
        fresh.write("ucx.conf", set.text(&format!("ucx_info {flags}")));
        assert_eq!(fresh.text("rucx info -c"), plain, "{flags}");
    }
    assert_eq!(set.text("ucx_info -cC").lines().filter(|line| !line.starts_with('#')).count(), 3);
    assert_eq!(set.text("ucx_info -c -F VFS_EN"), "UCX_VFS_ENABLE=n\n");
}

#[test]
fn all_that_ucx_prints_reads_as_ucx_conf_without_a_warning() {
    let Some(ucx) = conda_environment("openmpi") else { return };
    let (shell, printed) = (Shell::new(), run(Command::new(ucx.join("bin/ucx_info")).env_clear().arg("-c")));
    assert!(printed.lines().count() > 300, "{printed}");
    shell.write("ucx.conf", printed);
    has(&shell.text("rucx info -cd"), "# UCX_MEM_EVENTS (./ucx.conf:");
}

#[test]
fn a_malformed_value_is_an_error_that_names_it() {
    let shell = Shell::new().with("UCX_CMA_REG_OVERHEAD", "soon");
    shell.refuses(
        "rucx info -d",
        "UCX_CMA_REG_OVERHEAD=\"soon\" (environment) is malformed: expected auto, or a time",
    );
    let shell = Shell::new();
    shell.write("ucx.conf", "\nUCX_LOG_LEVEL=loud\n");
    shell.refuses("rucx info -c", "ucx.conf:2) is malformed: expected one of FATAL");
}

#[test]
fn a_misspelt_name_draws_one_suggestion() {
    for (name, value, advice) in [
        ("UCX_TSL", "tcp", "UCX_TSL (environment) is not a setting; did you mean UCX_TLS?"),
        ("UCX_TLS", "self,tpc", "UCX_TLS: \"tpc\" is not a transport; did you mean tcp?"),
        ("UCX_NET_DEVICES", "lo,loo", "\"loo\" is not a device that is up on this host; did you mean lo?"),
        ("UCX_CAM_REG_GROWTH", "1ns", "\"cam\" is not a memory domain of this host; did you mean cma?"),
    ] {
        let shell = Shell::new().with(name, value);
        let finished = shell.run("rucx info -dc");
        assert_eq!(finished.stderr.lines().count(), 1, "{finished}");
        has(&finished.stderr, advice);
        has(&shell.with("UCX_WARN_UNUSED_ENV_VARS", "n").text("rucx info -dc"), advice);
    }
}

#[test]
fn warnings_of_missing_devices_and_transports_can_be_turned_off_alone() {
    let shell = Shell::new().with("UCX_NET_DEVICES", "loo").with("UCX_TLS", "tpc").with("UCX_TSL", "tcp");
    let finished = shell.with("UCX_WARN_INVALID_CONFIG", "n").run("rucx info -d");
    assert!(finished.stderr.lines().count() == 1 && finished.stderr.contains("UCX_TSL"), "{finished}");
}

#[test]
fn a_foreign_line_draws_one_warning_though_two_places_name_its_file() {
    let shell = Shell::new();
    shell.write("ucx.conf", "UCX_TLS=tcp\nUCC_TLS=ucp\n");
    let here = shell.path(".");
    let finished = shell.with("UCX_CONFIG_DIR", here.to_str().unwrap()).run("rucx info -dc");
    assert_eq!(finished.stderr.lines().count(), 1, "{finished}");
    has(&finished.stderr, "ucx.conf:2: \"UCC_TLS=ucp\" is skipped");
    has(&finished.stdout, "UCX_TLS=tcp\n");
}

#[test]
fn an_unreadable_file_draws_one_warning() {
    let shell = Shell::new();
    // Not even root can read the start of a process's memory.
    std::os::unix::fs::symlink("/proc/self/mem", shell.path("ucx.conf")).unwrap();
    let finished = shell.run("rucx info -d");
    assert!(finished.status.success() && finished.stderr.lines().count() == 1, "{finished}");
    has(&finished.stderr, "ucx.conf:1: the file is skipped, as it cannot be read");
}

#[test]
fn a_variable_of_ucx_alone_is_listed_and_does_not_nag() {
    let shell = Shell::new().with("UCX_MM_ERROR_HANDLING", "y").with("UCX_NET_DEVICES", "^docker7");
    has(&shell.text("rucx info -dc"), "# UCX_MM_ERROR_HANDLING (environment) has no effect in rucx\n");
    assert_eq!(shell.json("rucx info -c")["settings"]["unused"][0]["known_to_ucx"], true);
}

#[test]
fn the_manual_lists_every_setting_as_declared() {
    const HEADING: &str = "| Variable | Default | Meaning | Values |\n|---|---|---|---|\n";
    let report = Shell::new().json("rucx info -c");
    let mut entries = items(&report["settings"]["entries"]).to_vec();
    entries.sort_by_key(|entry| entry["name"].to_string());
    let rows = entries.iter().map(|entry| {
        let [name, default, help, syntax] =
            ["name", "default", "help", "syntax"].map(|key| entry[key].as_str().unwrap().replace('|', "\\|"));
        let default = if default.is_empty() { default } else { format!("`{default}`") };
        format!("| `{name}` | {default} | {help} | {syntax} |\n")
    });

    let path = repository().join("docs/configuration.md");
    let page = fs::read_to_string(&path).unwrap();
    let expected = page.split(HEADING).next().unwrap().to_owned() + HEADING + &rows.collect::<String>();
    if env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, expected).unwrap();
    }
    assert!(
        page == expected,
        "docs/configuration.md is stale: run `UPDATE_DOCS=1 cargo test -p rucx manual`"
    );
}
