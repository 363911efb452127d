//! `rucx info` on the build, the machine and its transports.

use rucx_ucs::config::Config;
use serde_json::json;

use crate::{Shell, column, has, items};

#[test]
fn the_version_needs_no_valid_settings() {
    let shell = Shell::new().with("UCX_TLS", "^");
    assert!(shell.text("ucx_info -v").starts_with("# Library version: 1.22.0\n"));
    let report = shell.json("rucx info -v");
    assert_eq!(report["format"], 2);
    assert_eq!(report["version"]["rucx_version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn with_no_flag_it_shows_the_version_and_the_transports() {
    let shell = Shell::new();
    assert_eq!(shell.text("rucx info"), shell.text("rucx info -vd"));
}

#[test]
fn domains_are_shown_as_the_library_reports_them() {
    let shell = Shell::new();
    let (report, text) = (shell.json("rucx info -d"), shell.text("rucx info -d"));
    let shown = items(&report["domains"]["available"]);
    let domains = rucx_uct::open_domains(&Config::defaults(&rucx_uct::settings())).open;
    assert!(domains.len() >= 3 && shown.len() == domains.len(), "{report}");
    for (shown, domain) in shown.iter().zip(domains) {
        let attr = domain.query().unwrap();
        assert_eq!(shown["name"], domain.name());
        assert_eq!(shown["max_alloc"], attr.max_alloc);
        assert_eq!(shown["rkey_packed_size"], attr.rkey_packed_size);
        assert_eq!(items(&shown["flags"]).len(), attr.flags.iter().count());
        has(&text, &format!("# Memory domain: {}\n", domain.name()));
    }
    has(&text, "#      Transport: tcp\n#         Device: lo\n");
}

#[test]
fn transports_are_chosen_by_alias_and_the_rest_say_why_not() {
    for (list, chosen) in [
        ("sm", &["self", "shm", "cma"][..]),
        ("shm", &["self", "shm", "cma"]),
        ("posix", &["self", "shm"]),
        ("SysV, Self", &["self", "shm"]),
        ("mm,tcp,ugni,ze", &["self", "shm", "tcp"]),
        (r"\shm", &["self", "shm"]),
        ("^posix,ib", &["self", "shm", "cma", "tcp"]),
        ("^posix,sysv,ib", &["self", "cma", "tcp"]),
        ("^sm,ib,cuda", &["self", "tcp"]),
    ] {
        let domains = &Shell::new().with("UCX_TLS", list).json("rucx info -d")["domains"];
        assert_eq!(column(&domains["available"], "name"), chosen, "{list}");
        assert!(column(&domains["unavailable"], "reason")[0].starts_with("excluded by UCX_TLS="));
    }
    has(
        &Shell::new().with("UCX_TLS", "sm").text("rucx info -d"),
        "Unavailable: tcp: excluded by UCX_TLS=sm\n",
    );
}

#[test]
fn one_transport_can_be_asked_for() {
    let shell = Shell::new().with("UCX_NET_DEVICES", "lo");
    let domains = &shell.json("ucx_info -d -t TCP")["domains"];
    assert_eq!(column(&domains["available"], "name"), ["tcp"]);
    assert_eq!(domains["available"][0]["devices"], json!(["lo"]));
    shell.refuses("rucx info -d -t tpc", "did you mean tcp?");
}

#[test]
fn an_overridden_cost_is_the_one_shown() {
    let shell = Shell::new().with("UCX_CMA_REG_OVERHEAD", "16us").with("UCX_CMA_REG_GROWTH", "0.06ns");
    has(&shell.text("rucx info -d -t cma"), "registration cost: 16us + 60ps per byte\n");
}

#[test]
fn the_build_and_the_machine_are_described() {
    let report = Shell::new().json("ucx_info -bsTM");
    has(report["build"]["uct_components"].as_str().unwrap(), "shm,cma,tcp");
    assert_eq!(report["system"]["page_size"], rustix::param::page_size());
    assert!(report["topology"]["numa_nodes"].is_u64(), "{report}");
    assert!(report["copy_bandwidth"]["copy_of_4k_in_mb_per_s"].as_u64() > Some(0), "{report}");
    has(&Shell::new().text("ucx_info -b"), "#define PACKAGE_NAME             \"rucx\"\n");
}
