//! A run's results as JSON and as JUnit XML.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use rucx_ucs::{Error, Result};
use serde::{Serialize, Serializer};

use super::case::{Case, CaseNumber};
use super::file::TestFile;
use super::score::{Record, Score};
use super::verdict::{Findings, Verdict};

/// Changes when a field of the JSON goes or changes its meaning.
const JSON_FORMAT: u32 = 1;

type Format = fn(&Results<'_>, &mut dyn Write) -> io::Result<()>;

pub struct Exports {
    files: Vec<(PathBuf, File, Format)>,
    records: Vec<Record>,
}

fn failure(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::os(format_args!("write {}", path.display()), error)
}

impl Exports {
    /// Makes the files now, so that a bad path does not cost a run.
    pub fn create(json: Option<&Path>, junit: Option<&Path>) -> Result<Exports> {
        let formats = [(json, write_json as Format), (junit, write_junit)];
        let wanted = formats.into_iter().filter_map(|(path, format)| Some((path?, format)));
        let files = wanted
            .map(|(path, format)| Ok((path.into(), File::create(path).map_err(failure(path))?, format)));
        Ok(Exports { files: files.collect::<Result<_>>()?, records: Vec::new() })
    }

    pub fn add(&mut self, record: Record) {
        if !self.files.is_empty() {
            self.records.push(record);
        }
    }

    pub fn write(self, path: &Path, file: &TestFile, score: &Score) -> Result<()> {
        let name = path.display().to_string().replace(char::is_control, " ");
        let results = Results { name, file, score, records: &self.records };
        self.files.into_iter().try_for_each(|(path, output, format)| {
            let mut output = BufWriter::new(output);
            format(&results, &mut output)
                .and_then(|()| writeln!(output))
                .and_then(|()| output.flush())
                .map_err(failure(&path))
        })
    }
}

struct Results<'a> {
    name: String,
    file: &'a TestFile,
    score: &'a Score,
    records: &'a [Record],
}

/// As a list of its cases.
impl Serialize for Results<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Entry<'a> {
            number: CaseNumber,
            result: &'a str,
            kind: &'a str,
            reason: Option<&'a str>,
            seconds: f64,
            keys: Case,
            #[serde(flatten)]
            findings: Option<&'a Findings>,
        }
        serializer.collect_seq(self.records.iter().map(|record| Entry {
            number: record.number,
            result: record.verdict().result().name(),
            kind: record.verdict().name(),
            reason: record.ended.as_ref().err().map(|stop| stop.reason.as_str()),
            seconds: record.time.as_secs_f64(),
            keys: self.file.case(record.number),
            findings: record.ended.as_ref().ok(),
        }))
    }
}

fn write_json(results: &Results<'_>, output: &mut dyn Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Document<'a> {
        format: u32,
        file: &'a str,
        loaded: u64,
        seconds: f64,
        summary: BTreeMap<&'a str, u64>,
        cases: &'a Results<'a>,
    }
    let document = Document {
        format: JSON_FORMAT,
        file: &results.name,
        loaded: results.file.count(),
        seconds: results.score.time().as_secs_f64(),
        summary: Verdict::ALL.map(|verdict| (verdict.name(), results.score.of(verdict))).into(),
        cases: results,
    };
    Ok(serde_json::to_writer_pretty(output, &document)?)
}

fn write_junit(results: &Results<'_>, output: &mut dyn Write) -> io::Result<()> {
    let mut suite = TestSuite::new(&results.name);
    suite.set_time(results.score.time());
    suite.add_test_cases(results.records.iter().map(|record| junit_case(results, record)));
    Report::unnamed().add_test_suite(suite).serialize(output).map_err(io::Error::other)
}

fn junit_case(results: &Results<'_>, record: &Record) -> TestCase {
    let mut status = match record.verdict() {
        Verdict::Success => TestCaseStatus::success(),
        Verdict::BadData => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Verdict::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
        Verdict::Invalid | Verdict::NoTransport | Verdict::Unsupported => TestCaseStatus::skipped(),
    };
    if let Err(stop) = &record.ended {
        status.set_message(&stop.reason);
    }
    let mut case =
        TestCase::new(format!("#{} {}", record.number.0, results.file.case(record.number)), status);
    case.set_classname(&results.name).set_time(record.time);
    case
}
