//! `ucx.conf`: `UCX_NAME=value` lines, `#` comments, and sections for particular machines.
//!
//! The file may be another user's or another program's, so nothing in it but a malformed value stops a process.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::assignment::{Assignment, PREFIX, Source, Unused};
use super::{condition, installation};

const NAME: &str = "ucx.conf";
const LARGEST_FILE: u64 = 1 << 20;
/// How much of a line a warning quotes.
const QUOTED: usize = 60;

/// What the files hold for this machine.
#[derive(Default)]
pub(super) struct Contents {
    /// By upper-case name, weakest first.
    pub assignments: Vec<(String, Assignment)>,
    /// The lines that are not ours, and the files that cannot be read.
    pub skipped: Vec<Unused>,
}

/// The files that are read, weakest first.
pub(super) fn usual_paths() -> Vec<PathBuf> {
    let named = ["HOME", "UCX_CONFIG_DIR"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let installed = installation::prefix().map(|prefix| prefix.join("etc/ucx"));
    let directories =
        [PathBuf::from("/etc/ucx")].into_iter().chain(installed).chain(named).chain([".".into()]);
    directories.map(|directory| directory.join(NAME)).collect()
}

/// Reads those of `paths` that exist, in order. A file that several of them name is read once, in its last place.
pub(super) fn read_all(paths: &[PathBuf]) -> Contents {
    let files: Vec<_> =
        paths.iter().map(|path| path.canonicalize().unwrap_or_else(|_| path.clone())).collect();
    let mut contents = Contents::default();
    for (index, path) in paths.iter().enumerate() {
        // This also passes over a directory that we may not search, and a pipe, which would block.
        if !path.is_file() || files[index + 1..].contains(&files[index]) {
            continue;
        }
        let name = path.to_string_lossy();
        match read_text(path) {
            Ok(text) => contents.parse(&text, &name),
            Err(why) => contents.skip(Source::File { path: name.into_owned(), line: 1 }, why),
        }
    }
    contents
}

fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    match fs::File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)) {
        Err(error) => Err(format!("the file is skipped, as it cannot be read: {error}")),
        Ok(length) if length as u64 > LARGEST_FILE => {
            Err("the file is skipped, as it is larger than 1 MiB".into())
        }
        Ok(_) if bytes.contains(&0) => Err("the file is skipped, as it is not text in UTF-8".into()),
        Ok(_) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
    }
}

impl Contents {
    fn parse(&mut self, text: &str, path: &str) {
        // Where the present section starts in `assignments`, and whether its conditions hold so far.
        let (mut start, mut applies) = (self.assignments.len(), true);
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            let line = without_comment(line).trim();
            if line.starts_with('[') && line.ends_with(']') {
                (start, applies) = (self.assignments.len(), true);
                continue;
            } else if line.is_empty() || !applies {
                continue;
            }
            let source = Source::File { path: path.to_owned(), line: index + 1 };
            let (name, value) = line.split_once(['=', ':']).unwrap_or_default();
            let name = name.strip_prefix("export ").unwrap_or(name).trim().to_ascii_uppercase();
            let value = unquoted(value.trim());
            if name.contains(PREFIX) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                self.assignments.push((name, Assignment { text: value.to_owned(), source }));
                continue;
            }
            match condition::holds(&name, value) {
                Some(true) => {}
                Some(false) => {
                    applies = false;
                    self.assignments.truncate(start);
                }
                None => {
                    let quoted: String = line.chars().take(QUOTED).collect();
                    self.skip(source, format!("{quoted:?} is skipped; expected UCX_NAME=value"));
                }
            }
        }
    }

    fn skip(&mut self, source: Source, why: String) {
        let (name, value, skipped) = (String::new(), String::new(), Some(why));
        self.skipped.push(Unused { name, value, source, known_to_ucx: false, suggestion: None, skipped });
    }
}

/// A comment starts with `#` or `;`, at the start of a line or after a blank.
fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices(['#', ';']).map(|(at, _)| &line[..at]);
    marks.find(|before| before.is_empty() || before.ends_with(char::is_whitespace)).unwrap_or(line)
}

fn unquoted(value: &str) -> &str {
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(value)
}
