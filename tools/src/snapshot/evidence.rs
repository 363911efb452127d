//! All that a look at a job has gathered, and the lines of JSON that keep it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread;

use rucx_ucs::identity::Identity;
use rucx_ucs::tree::snapshot::{FORMAT, Inspection};
use rucx_ucs::tree::{escape, plain};
use rucx_ucs::{Error, Result, Status};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::record::Record;

#[derive(Debug, Default, PartialEq)]
pub struct Evidence {
    pub records: Vec<Record>,
    pub gaps: Vec<Gap>,
}

/// Something that could not be seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gap {
    /// A host gave no snapshots.
    Host {
        host: String,
        cause: String,
    },
    OnUcx {
        process: Identity,
        library: String,
    },
    /// Some or all of a rank's messages take another way.
    Bypassed {
        process: Identity,
        cause: String,
    },
}

impl Gap {
    pub fn process(&self) -> Option<&Identity> {
        match self {
            Gap::Host { .. } => None,
            Gap::OnUcx { process, .. } | Gap::Bypassed { process, .. } => Some(process),
        }
    }
}

/// What tells the kinds of line apart. A gap's line has no more than this.
#[derive(Serialize, Deserialize)]
struct Heading {
    format: Option<u64>,
    #[serde(skip_serializing)]
    silence: Option<IgnoredAny>,
    unseen: Option<Gap>,
}

impl Evidence {
    pub fn add(&mut self, more: Evidence) {
        self.records.extend(more.records);
        self.gaps.extend(more.gaps);
    }

    /// Puts each of the `newer` records in the place of its process's latest. Where there is none, `why_not` is noted.
    pub fn renew(&mut self, newer: Vec<Record>, why_not: &str) {
        let key =
            |record: &Record| (record.process().host.clone(), record.process().pid, record.process().rank);
        let mut newer: HashMap<_, _> = newer.into_iter().map(|record| (key(&record), record)).collect();
        let latest: HashMap<_, _> = self.records.iter().map(key).zip(0..).collect();
        for (key, index) in latest {
            let record: &mut Record = &mut self.records[index];
            match newer.remove(&key) {
                Some(newer) => *record = newer,
                None => record.attach(Inspection { obstacle: Some(why_not.into()), ..Inspection::default() }),
            }
        }
    }

    pub fn to_lines(&self) -> Result<String> {
        let heading =
            |gap: &Gap| Heading { format: Some(FORMAT.into()), silence: None, unseen: Some(gap.clone()) };
        let gaps = self.gaps.iter().map(|gap| serde_json::to_string(&heading(gap)));
        let lines = self
            .records
            .iter()
            .map(serde_json::to_string)
            .chain(gaps)
            .map(|line| line.map(|line| line + "\n"));
        lines.collect::<Result<_, _>>().map_err(|error| Error::os("write a snapshot", error))
    }

    pub fn parse(text: &str) -> Result<Evidence, String> {
        let (text, mut evidence, mut start) = (text.trim_start_matches('\u{feff}'), Evidence::default(), 0);
        let mut headings = serde_json::Deserializer::from_str(text).into_iter::<Heading>();
        while let Some(heading) = headings.next() {
            if !text[start..].trim_start().starts_with('{') {
                return Err("it has no \"format\"".into());
            }
            let (heading, end) = (heading.map_err(|error| error.to_string())?, headings.byte_offset());
            let whole = &text[std::mem::replace(&mut start, end)..end];
            let record = match heading {
                Heading { format: None, .. } => return Err("it has no \"format\"".into()),
                Heading { format: Some(format), .. } if format != u64::from(FORMAT) => {
                    return Err(format!("it has format {format}, and this rucx reads format {FORMAT}"));
                }
                Heading { unseen: Some(gap), .. } => {
                    evidence.gaps.push(gap);
                    continue;
                }
                Heading { silence: Some(_), .. } => serde_json::from_str(whole).map(Record::Silent),
                Heading { .. } => serde_json::from_str(whole).map(Record::Answered),
            };
            evidence.records.push(record.map_err(|error| error.to_string())?);
        }
        Ok(evidence)
    }

    /// Reads files of snapshots, and each `.json` file in the directories.
    pub fn load(paths: &[PathBuf]) -> Result<Evidence> {
        let files = paths.iter().map(|path| files_at(path)).collect::<Result<Vec<_>>>()?.concat();
        let share = files.len().div_ceil(thread::available_parallelism().map_or(1, usize::from)).max(1);
        let mut all = Evidence::default();
        thread::scope(|scope| {
            let read_all =
                |files: &[PathBuf]| files.iter().map(|file| read(file)).collect::<Result<Vec<_>>>();
            let readers: Vec<_> =
                files.chunks(share).map(|files| scope.spawn(move || read_all(files))).collect();
            readers.into_iter().try_for_each(|reader| {
                let parts = reader.join().expect("reading does not panic");
                parts.map(|parts| parts.into_iter().for_each(|part| all.add(part)))
            })
        })?;
        Ok(all)
    }

    /// The file that this process writes in `dir`.
    pub fn file_in(dir: &Path) -> PathBuf {
        let Identity { host, pid, .. } = Identity::ours();
        dir.join(format!("{}-{}.json", escape(host), pid.0))
    }

    /// A reader never finds half of the file, even if this process is killed.
    pub fn save(&self, dir: &Path) -> Result<()> {
        let (text, file) = (self.to_lines()?, Evidence::file_in(dir));
        let draft = file.with_extension("part");
        let written = fs::create_dir_all(dir).and_then(|()| fs::write(&draft, text));
        written
            .and_then(|()| fs::rename(&draft, &file))
            .map_err(|error| Error::os(format_args!("write {file:?}"), error))
    }
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let files = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = files.map_err(|error| Error::os(format_args!("read {path:?}"), error))?;
    files.retain(|file| {
        file.extension().is_some_and(|end| end.eq_ignore_ascii_case("json")) && file.is_file()
    });
    Ok(files)
}

fn read(file: &Path) -> Result<Evidence> {
    let bytes = fs::read(file).map_err(|error| Error::os(format_args!("read {file:?}"), error))?;
    let parsed = str::from_utf8(&bytes).map_err(|error| error.to_string()).and_then(Evidence::parse);
    parsed.map_err(|why| {
        Status::InvalidParam.because(format!("cannot read {file:?} as a snapshot: {}", plain(&why)))
    })
}

#[cfg(test)]
mod tests {
    use rucx_ucs::cost::Seconds;
    use rucx_ucs::tree::snapshot::{JobId, Snapshot};

    use super::*;
    use crate::snapshot::Silence;

    fn load_text(text: &str) -> Result<Evidence> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("node.JSON"), text).unwrap();
        fs::write(dir.path().join("notes.txt"), "not a snapshot").unwrap();
        Evidence::load(&[dir.path().into()])
    }

    #[test]
    fn records_survive_saving_and_an_editor() {
        let process = Identity::ours();
        let records = vec![
            Record::Answered(Box::new(Snapshot::new(process.clone(), Seconds(1.5)))),
            Record::silent(process.clone(), JobId(3), Seconds(2.5), Silence::Stopped),
        ];
        let evidence =
            Evidence { records, gaps: vec![Gap::Host { host: "007".into(), cause: "late".into() }] };
        let edited = format!("\u{feff}{}", evidence.to_lines().unwrap().replace('\n', "\r\n\r\n"));
        assert_eq!(load_text(&edited).unwrap(), evidence);
    }

    #[test]
    fn format_1_stays_readable() {
        let text = r#"{"format":1,"process":{"host":"a","pid":7,"rank":0},"time":1,"later":true,
            "workers":[{"posted":{"count":1,"oldest":[{"tag":"0xffffffffffffffff"}]}}]}"#;
        let records = load_text(text).unwrap().records;
        assert_eq!(records[0].snapshot().unwrap().workers[0].posted.oldest[0].tag.unwrap().0, u64::MAX);
    }

    #[test]
    fn other_files_are_refused_by_name() {
        for (text, why) in [(r#"{"format":2}"#, "format 2"), ("[1]", "no \"format\""), ("{\"form", "line 1")]
        {
            let error = load_text(text).unwrap_err().to_string();
            assert!(error.contains("node.JSON") && error.contains(why), "{error}");
        }
    }
}
