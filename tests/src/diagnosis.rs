//! Running `rucx doctor`, and reading what it says.

use std::fmt;
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{Finished, Process, repository};

const LIMIT: Duration = Duration::from_secs(120);

/// A report of `rucx doctor --json`.
pub struct Diagnosis {
    /// All of it.
    pub report: Value,
    finished: Finished,
}

impl Diagnosis {
    /// `rucx` is the command, with no arguments yet. Its exit status must agree with what it says.
    pub fn by(mut rucx: Command, arguments: &[&str]) -> Self {
        let finished =
            Process::spawn(rucx.args(["doctor", "--json", "-i", "300ms"]).args(arguments), LIMIT).wait();
        let report = serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished}"));
        let this = Self { report, finished };
        let status = match (this.findings().is_empty(), this.is_complete()) {
            (false, _) => 1,
            (true, false) => 2,
            (true, true) => 0,
        };
        assert_eq!(this.finished.status.code(), Some(status), "{this}");
        this
    }

    /// Asks until the job has got to where `is_ready` holds.
    pub fn once(rucx: impl Fn() -> Command, arguments: &[&str], is_ready: impl Fn(&Self) -> bool) -> Self {
        let start = Instant::now();
        loop {
            let diagnosis = Self::by(rucx(), arguments);
            if is_ready(&diagnosis) {
                return diagnosis;
            }
            assert!(start.elapsed() < LIMIT, "the doctor never said what was expected: {diagnosis}");
        }
    }

    /// Whether it saw all of the job.
    pub fn is_complete(&self) -> bool {
        self.report["complete"] == true
    }

    /// The kind of each finding, and the ranks that it blames.
    pub fn findings(&self) -> Vec<(&str, Vec<u64>)> {
        items(&self.report["findings"]).map(|finding| (text(&finding["kind"]), ranks(finding))).collect()
    }

    /// The ranks of the note of this kind, if there is one.
    pub fn note(&self, kind: &str) -> Option<Vec<u64>> {
        items(&self.report["notes"]).find(|note| note["kind"] == kind).map(ranks)
    }

    /// The ranks of the stack that passes through the line of `tests/programs/<file>` that ends in `comment`.
    pub fn at(&self, file: &str, comment: &str) -> Option<Vec<u64>> {
        let source =
            fs::read_to_string(repository().join("tests/programs").join(file)).expect("no such program");
        let line =
            1 + source.lines().position(|line| line.ends_with(comment)).expect("no line has that comment");
        let is_there = |frame: &Value| {
            // A function that Dask has pickled keeps its lines, and loses its file.
            frame["line"] == line
                && [file, "<dynamic-code>"].iter().any(|end| text(&frame["file"]).ends_with(end))
        };
        items(&self.report["stacks"]).find(|stack| items(&stack["frames"]).any(is_there)).map(ranks)
    }

    /// Asserts that each phrase is somewhere in the report.
    #[track_caller]
    pub fn assert_says(&self, phrases: &[&str]) {
        for phrase in phrases {
            assert!(self.finished.stdout.contains(phrase), "expected {phrase:?} in: {self}");
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.finished.fmt(f)
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().expect("the report lacks a list").iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn ranks(holder: &Value) -> Vec<u64> {
    items(&holder["processes"]).filter_map(|process| process["rank"].as_u64()).collect()
}
