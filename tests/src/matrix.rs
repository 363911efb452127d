//! Running a test file with the installed `rucx matrix`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use crate::process::Process;
use crate::setup::scratch;

/// Runs `file` at quick sizes with `rucx`, which must succeed within `limit`. Each case that passes must have used
/// `transport`. Gives how many did, and the others.
pub fn run_matrix(mut rucx: Command, file: &Path, transport: &str, limit: Duration) -> (usize, Vec<Value>) {
    let folder = scratch();
    let results = folder.path().join("results.json");
    if !rucx.get_args().any(|argument| argument == "matrix") {
        rucx.arg("matrix");
    }
    rucx.args(["--quick", "--tls", transport, "--json"]).arg(&results).arg("-u").arg(file);
    let finished = Process::spawn(&mut rucx, limit).succeed();
    eprintln!("{} over {transport}: {}", file.display(), finished.stdout.lines().last().unwrap_or_default());
    let results: Value = serde_json::from_slice(&std::fs::read(results).unwrap()).unwrap();
    let cases = results["cases"].as_array().unwrap();
    assert_eq!(results["loaded"], cases.len());
    let (passed, others): (Vec<_>, Vec<_>) =
        cases.iter().cloned().partition(|case| case["result"] == "passed");
    for case in &passed {
        assert_eq!(case["transport"].as_str().unwrap().split('/').next(), Some(transport), "{case}");
    }
    (passed.len(), others)
}
