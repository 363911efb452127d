//! Runs a test's body in a process of its own.

use std::env;
use std::process::{Command, Output};
use std::time::Duration;

/// Only a hang reaches it.
pub const PATIENCE: Duration = Duration::from_secs(20);

const INSIDE: &str = "RUCX_TEST_INSIDE";

/// Runs the calling test again in a new process, where this runs `body` and returns `None`.
pub fn however_it_ends(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    if env::var_os(INSIDE).is_some() {
        body();
        return None;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new("timeout");
    command.arg("60").arg(env::current_exe().unwrap()).args(["--exact", &test]);
    Some(command.env(INSIDE, "1").envs(variables.iter().copied()).output().unwrap())
}

/// The same, for a body that must succeed.
pub fn apart(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    however_it_ends(variables, body).inspect(|output| assert!(output.status.success(), "{output:?}"))
}
