//! The examples run, and print what they say they do.

use std::env;
use std::process::Command;

/// Cargo builds the examples with the tests, unless it is asked for one test program only.
fn lines_of(example: &str, transports: &str) -> Vec<String> {
    let program = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples").join(example);
    let output = Command::new(&program).env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo").output();
    let output = output.unwrap_or_else(|error| panic!("{}: {error}", program.display()));
    assert!(output.status.success(), "{output:?}");
    let mut lines: Vec<_> = String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

#[test]
fn ping_pong_names_its_transport() {
    for transport in ["shm", "tcp"] {
        let lines = lines_of("ping_pong", transport);
        assert!(lines[0].ends_with(&format!("s one way over {transport}")), "{lines:?}");
    }
}

#[test]
fn shared_log_holds_every_writers_line() {
    let expected = ["ant", "bee", "cricket", "dragonfly"].map(|name| format!("{name} was here"));
    assert_eq!([lines_of("shared_log", "shm"), lines_of("shared_log", "tcp")], [&expected; 2]);
}

#[cfg(feature = "tokio")]
#[test]
fn tokio_echo_greets_each_client() {
    let expected = ["ant", "bee", "cricket"].map(|name| format!("hello from {name}"));
    assert_eq!([lines_of("tokio_echo", "shm"), lines_of("tokio_echo", "tcp")], [&expected; 2]);
}

#[test]
fn kv_cache_has_every_page_in_place() {
    assert_eq!(
        [lines_of("kv_cache", "shm"), lines_of("kv_cache", "tcp")],
        [["40 of 40 pages are in place"]; 2]
    );
}
