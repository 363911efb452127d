//! Settings: declared beside the code that uses them, read from `ucx.conf` and the environment.
//!
//! ```
//! use rucx_ucs::config::{Config, Setting, Size};
//!
//! static SEGMENT: Setting<Size> = Setting::new("DEMO_SEGMENT", "8K", "The size of a segment.");
//!
//! let mut config = Config::defaults(&[&SEGMENT]);
//! assert_eq!(config.get(&SEGMENT).bytes(), 8192);
//! config.set("UCX_DEMO_SEGMENT", "1.5m")?;
//! assert_eq!(config.get(&SEGMENT).bytes(), 1_572_864);
//! # Ok::<(), rucx_ucs::Error>(())
//! ```

mod assignment;
mod condition;
mod file;
mod foreign;
mod installation;
mod names;
mod quantity;
mod setting;
mod value;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use serde::{Deserialize, Serialize};

use assignment::{Assignment, PREFIX};
pub use assignment::{Source, Unused};
pub use foreign::ucx_transports;
pub use names::{NameList, nearest};
pub use quantity::Size;
pub use setting::{AnySetting, Family, Setting};
pub use value::{Auto, ByLocality, PortRange, Ternary, Value};

pub use crate::keywords;
use crate::{Result, Status};

/// A setting and the value in force.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// The variable, with `UCX_`. A family's own entry has `<NAME>` for the part that varies.
    pub name: String,
    /// The value, in its usual spelling.
    pub value: String,
    /// The value when nobody sets it.
    pub default: String,
    /// Who set it.
    pub source: Source,
    /// What it does.
    pub help: String,
    /// What it accepts.
    pub syntax: String,
    /// True for a family's own entry, which is not a variable that can be set.
    pub is_family: bool,
}

/// The values of a list of settings, all checked.
#[derive(Clone)]
pub struct Config {
    schema: Vec<&'static dyn AnySetting>,
    /// By upper-case name, without `UCX_`.
    assigned: BTreeMap<String, Assignment>,
    skipped: Vec<Unused>,
}

impl Config {
    /// Every setting at its default, whatever the environment says.
    pub fn defaults(schema: &[&'static dyn AnySetting]) -> Config {
        let mut schema = schema.to_vec();
        let mut seen = std::collections::BTreeSet::new();
        schema.retain(|setting| seen.insert(setting.name()));
        Config { schema, assigned: BTreeMap::new(), skipped: Vec::new() }
    }

    /// Reads the `ucx.conf` files, then `UCX_*`, then `<prefix>_UCX_*`. The last value given wins, and an empty
    /// one counts as not given.
    pub fn read(schema: &[&'static dyn AnySetting], prefix: Option<&str>) -> Result<Config> {
        Config::read_with(schema, prefix, None)
    }

    /// As [`Config::read`], with one more file, if it exists, between the usual ones and the environment.
    pub fn read_with(
        schema: &[&'static dyn AnySetting],
        prefix: Option<&str>,
        file: Option<&Path>,
    ) -> Result<Config> {
        let mut files = file::usual_paths();
        files.extend(file.map(Path::to_owned));
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables: Vec<_> = env::vars_os().map(|(name, value)| (lossy(name), lossy(value))).collect();
        Config::gather(schema, prefix, &files, &variables)
    }

    fn gather(
        schema: &[&'static dyn AnySetting],
        prefix: Option<&str>,
        files: &[PathBuf],
        variables: &[(String, String)],
    ) -> Result<Config> {
        let file::Contents { assignments: given, skipped } = file::read_all(files);
        let mut config = Config { skipped, ..Config::defaults(schema) };
        let source = Source::Environment;
        let environment = variables
            .iter()
            .map(|(name, text)| (name.clone(), Assignment { text: text.clone(), source: source.clone() }));

        let own = prefix.filter(|prefix| !prefix.is_empty());
        let own = own.map(|prefix| format!("{}_{PREFIX}", prefix.to_ascii_uppercase()));
        for layer in [given, environment.collect()] {
            for start in [Some(PREFIX), own.as_deref()].into_iter().flatten() {
                for (name, assignment) in layer.iter().filter(|(_, assignment)| !assignment.is_empty()) {
                    if let Some(name) = name.strip_prefix(start) {
                        config.assigned.insert(name.to_ascii_uppercase(), assignment.clone());
                    }
                }
            }
        }
        config.assigned.iter().try_for_each(|(name, assignment)| config.check(name, assignment))?;
        Ok(config)
    }

    /// Sets a variable, named with or without `UCX_`. One that only UCX has is kept and unused, unless its value
    /// is plainly of the wrong kind. An empty value unsets it.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let name = name.trim().to_ascii_uppercase();
        let name = name.strip_prefix(PREFIX).unwrap_or(&name);
        let assignment = Assignment { text: value.to_owned(), source: Source::Program };
        if let Some(unused) = self.as_unused(name, &assignment).filter(|unused| !unused.known_to_ucx) {
            return Err(Status::NoElem.because(unused.to_string()));
        }
        if assignment.is_empty() {
            self.assigned.remove(name);
            return Ok(());
        }
        self.check(name, &assignment)?;
        self.assigned.insert(name.to_owned(), assignment);
        Ok(())
    }

    /// The value of a setting.
    ///
    /// # Panics
    /// If the setting's own default is malformed.
    pub fn get<T: Value>(&self, setting: &Setting<T>) -> T {
        self.value(setting.name(), setting)
    }

    /// The value for one member of a family, such as `cma` or `mlx5_0`.
    ///
    /// # Panics
    /// If the family's own default is malformed.
    pub fn get_for<T: Value>(&self, family: &Family<T>, member: &str) -> T {
        self.value(&family.name_for(member), family)
    }

    /// True if anybody gave this setting a value.
    pub fn is_set<T: Value>(&self, setting: &Setting<T>) -> bool {
        self.assigned.contains_key(setting.name())
    }

    /// The members, in upper case, for which a family has been given a value.
    pub fn members<T: Value>(&self, family: &Family<T>) -> Vec<&str> {
        self.assigned.keys().filter_map(|name| setting::member(family, name)).collect()
    }

    /// Every setting in the schema's order. A family is followed by those of its members that are set.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for &setting in &self.schema {
            entries.push(self.entry(setting, setting.name()));
            let members = self.assigned.keys().filter(|name| setting::member(setting, name).is_some());
            entries.extend(members.map(|name| self.entry(setting, name)));
        }
        entries
    }

    /// The variables that are set and have no effect here, then what was skipped in the files.
    pub fn unused(&self) -> Vec<Unused> {
        let variables =
            self.assigned.iter().filter_map(|(name, assignment)| self.as_unused(name, assignment));
        variables.chain(self.skipped.iter().cloned()).collect()
    }

    fn value<T: Value>(&self, name: &str, setting: &dyn AnySetting) -> T {
        let given = self.assigned.get(name).and_then(|assignment| T::parse(assignment.text.trim()));
        given
            .or_else(|| T::parse(setting.default()))
            .unwrap_or_else(|| panic!("the default of {PREFIX}{name} is malformed"))
    }

    fn entry(&self, setting: &dyn AnySetting, name: &str) -> Entry {
        let default = setting.respell(setting.default()).unwrap_or_else(|| setting.default().to_owned());
        let assignment = self.assigned.get(name);
        Entry {
            name: format!("{PREFIX}{}", name.replace(setting::MEMBER, "<NAME>")),
            value: assignment
                .and_then(|given| setting.respell(given.text.trim()))
                .unwrap_or_else(|| default.clone()),
            default,
            source: assignment.map_or(Source::Default, |assignment| assignment.source.clone()),
            help: setting.help().to_owned(),
            syntax: setting.syntax(),
            is_family: name.contains(setting::MEMBER),
        }
    }

    fn setting_named(&self, name: &str) -> Option<&'static dyn AnySetting> {
        let settings = || self.schema.iter().copied();
        let exact = settings().find(|setting| setting.name() == name);
        exact.or_else(|| settings().find(|&setting| setting::member(setting, name).is_some()))
    }

    fn check(&self, name: &str, assignment: &Assignment) -> Result<()> {
        let Assignment { text, source } = assignment;
        let expected = match self.setting_named(name) {
            Some(setting) => setting.respell(text.trim()).is_none().then(|| setting.syntax()),
            // A program can act on a refusal. A job should not fail to start for a value that is never used.
            None if *source == Source::Program => foreign::expected(name, text.trim()).map(str::to_owned),
            None => None,
        };
        match expected.filter(|_| !assignment.leaves_the_choice()) {
            Some(expected) => Err(Status::InvalidParam
                .because(format!("{PREFIX}{name}={text:?} ({source}) is malformed: expected {expected}"))),
            None => Ok(()),
        }
    }

    fn as_unused(&self, name: &str, assignment: &Assignment) -> Option<Unused> {
        if self.setting_named(name).is_some() || foreign::is_not_a_setting(name) {
            return None;
        }
        let ours: Vec<_> = self.schema.iter().map(|&setting| setting::closest_form(setting, name)).collect();
        let ours = || ours.iter().map(String::as_str);
        // A slip in one of our own names must not hide behind a prefix that UCX uses, such as IB_.
        let known_to_ucx = foreign::names().any(|known| known == name)
            || foreign::has_ucx_prefix(name) && !ours().any(|known| names::distance(known, name) <= 1);
        let suggestion = nearest(name, ours().chain(foreign::names())).filter(|_| !known_to_ucx);
        Some(Unused {
            name: format!("{PREFIX}{name}"),
            value: assignment.text.clone(),
            source: assignment.source.clone(),
            known_to_ucx,
            suggestion: suggestion.map(|name| format!("{PREFIX}{name}")),
            skipped: None,
        })
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.assigned.iter().map(|(name, given)| (name, &given.text))).finish()
    }
}

#[cfg(test)]
mod tests;
