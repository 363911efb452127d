//! A value that somebody gave to a variable, before it is matched with a setting.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::value;

/// What every variable's name starts with.
pub(super) const PREFIX: &str = "UCX_";

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    /// Nobody set it.
    Default,
    /// A `ucx.conf`.
    File {
        /// The file.
        path: String,
        /// The line, counted from 1.
        line: usize,
    },
    /// The environment.
    Environment,
    /// The program, through [`Config::set`].
    Program,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Source::Default => f.write_str("default"),
            Source::File { path, line } => write!(f, "{path}:{line}"),
            Source::Environment => f.write_str("environment"),
            Source::Program => f.write_str("program"),
        }
    }
}

/// A variable that is set and changes nothing, or a part of a file that was skipped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unused {
    /// The variable, with `UCX_`.
    pub name: String,
    /// Its value, as given.
    pub value: String,
    /// Who set it.
    pub source: Source,
    /// True if UCX has such a variable; false if the name is probably a mistake.
    pub known_to_ucx: bool,
    /// The variable that may have been meant.
    pub suggestion: Option<String>,
    /// For a line or a file that sets no variable, and so has no name or value: why it was skipped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skipped: Option<String>,
}

impl Unused {
    /// The line of a `ucx.conf` that sets it, if it is one of UCX's variables.
    pub fn line(&self) -> Option<String> {
        let line = format!("{}={}", self.name, self.value.trim());
        self.known_to_ucx.then(|| line.replace(char::is_control, " "))
    }
}

impl fmt::Display for Unused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(why) = &self.skipped {
            return write!(f, "{}: {why}", self.source);
        }
        let verdict = if self.known_to_ucx { "has no effect in rucx" } else { "is not a setting" };
        write!(f, "{} ({}) {verdict}", self.name.escape_debug(), self.source)?;
        self.suggestion.iter().try_for_each(|name| write!(f, "; did you mean {name}?"))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Assignment {
    pub text: String,
    pub source: Source,
}

impl Assignment {
    /// What `export UCX_NAME=$UNSET` gives.
    pub fn is_empty(&self) -> bool {
        self.text.trim().is_empty()
    }

    /// UCX takes these for nearly any number. Where one is not a value of ours, it stands for the default.
    pub fn leaves_the_choice(&self) -> bool {
        self.text.trim().eq_ignore_ascii_case("auto") || value::is_infinite(self.text.trim())
    }
}
