//! `rucx info -c`: the settings in force, in a form that `ucx.conf` accepts.

use std::fmt;

use rucx_ucs::config::{Config, Entry, Source, Unused};
use serde::Serialize;

const WIDTH: usize = 98;

#[derive(clap::Args, Clone)]
#[group(skip)]
#[command(next_help_heading = "Settings")]
pub struct Style {
    /// Comment out the settings that are at their defaults
    #[arg(short = 'C')]
    comment_defaults: bool,

    /// Show only the settings whose names contain TEXT
    #[arg(short = 'F', value_name = "TEXT")]
    filter: Option<String>,

    /// Add each setting's help, syntax and source
    #[arg(short = 'f')]
    decorated: bool,

    /// Accepted for ucx_info's sake: rucx hides no setting
    #[arg(short = 'a')]
    hidden: bool,
}

impl Style {
    /// True if a flag was given that only makes sense for settings.
    pub fn is_given(&self) -> bool {
        self.comment_defaults || self.filter.is_some() || self.decorated || self.hidden
    }
}

#[derive(Serialize)]
pub struct Settings {
    entries: Vec<Entry>,
    unused: Vec<Unused>,
    /// Transports, devices and domains that are named, and do not exist.
    misnamed: Vec<String>,
    #[serde(skip)]
    style: Style,
}

impl Settings {
    pub fn of(config: &Config, style: &Style) -> Settings {
        let wanted = style.filter.as_deref().unwrap_or_default().to_ascii_uppercase();
        Settings {
            entries: config.entries().into_iter().filter(|entry| entry.name.contains(&wanted)).collect(),
            unused: config.unused().into_iter().filter(|unused| unused.name.contains(&wanted)).collect(),
            misnamed: rucx_uct::unknown_names(config)
                .into_iter()
                .filter(|text| text.contains(&wanted))
                .collect(),
            style: style.clone(),
        }
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for entry in &self.entries {
            let is_default = entry.source == Source::Default;
            if self.style.decorated {
                comment(f, &entry.help)?;
                comment(f, &format!("syntax: {}", entry.syntax))?;
                if !is_default {
                    comment(f, &format!("set by: {}; the default is {:?}", entry.source, entry.default))?;
                }
            }
            let mark = if entry.is_family || is_default && self.style.comment_defaults { "# " } else { "" };
            let gap = if self.style.decorated { "\n" } else { "" };
            writeln!(f, "{mark}{}={}{gap}", entry.name, entry.value)?;
        }
        for unused in &self.unused {
            writeln!(f, "# {unused}")?;
            if let Some(line) = unused.line() {
                writeln!(f, "{line}")?;
            }
        }
        self.misnamed.iter().try_for_each(|mistake| writeln!(f, "# {mistake}"))
    }
}

fn comment(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    textwrap::wrap(text, WIDTH).iter().try_for_each(|line| writeln!(f, "# {line}"))
}
