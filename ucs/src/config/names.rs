//! Lists of transports or devices, and help with a misspelt name.

use std::fmt;

use super::Value;

/// The most names that one range, such as `mlx5_[0-2]`, may stand for.
const LONGEST_RANGE: u32 = 1024;

/// `all`, `a,b`, or `^a,b` for all but those. Letter case does not matter.
///
/// `mlx5_[0-2]:1` stands for three names. `\name` is never taken for an alias.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameList {
    /// `all` is the list that excludes nothing.
    excludes: bool,
    names: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Name {
    text: String,
    literal: bool,
}

impl NameList {
    /// Whether the list lets in the thing called `name`, which also answers to `aliases`.
    pub fn allows(&self, name: &str, aliases: &[&str]) -> bool {
        let listed = self.names.iter().any(|Name { text, literal }| {
            text.eq_ignore_ascii_case(name)
                || !literal && aliases.iter().any(|alias| text.eq_ignore_ascii_case(alias))
        });
        listed != self.excludes
    }

    /// The names mentioned, in lower case and with ranges spelt out. `all` mentions none.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(|name| name.text.as_str())
    }

    /// True for `all`.
    pub fn is_all(&self) -> bool {
        self.names.is_empty()
    }

    /// True for `all` and for a list that starts with `^`: what is not mentioned is allowed.
    pub fn allows_others(&self) -> bool {
        self.excludes
    }
}

impl fmt::Display for NameList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_all() {
            return f.write_str("all");
        }
        let spelt = |name: &Name| format!("{}{}", if name.literal { "\\" } else { "" }, name.text);
        let names: Vec<_> = self.names.iter().map(spelt).collect();
        write!(f, "{}{}", if self.excludes { "^" } else { "" }, names.join(","))
    }
}

impl Value for NameList {
    fn parse(text: &str) -> Option<NameList> {
        let text = text.to_ascii_lowercase();
        let (excludes, list) = text.strip_prefix('^').map_or((false, text.as_str()), |list| (true, list));
        let items: Vec<_> = list.split([',', ' ', '\t']).filter(|item| !item.is_empty()).collect();
        if items == ["all"] && !excludes {
            return Some(NameList { excludes: true, names: Vec::new() });
        }
        let mut names = Vec::new();
        for item in items {
            // `^a,^b` means `^a,b`, and `a,^b` leaves out `b` already.
            let item = match item.strip_prefix('^') {
                Some(excluded) if excludes => excluded,
                Some(_) => continue,
                None => item,
            };
            let (literal, item) = item.strip_prefix('\\').map_or((false, item), |item| (true, item));
            let is_foreign = |c: char| c.is_control() || "^\\;\"'".contains(c);
            if item.is_empty() || item == "all" || item.contains(is_foreign) {
                return None;
            }
            names.extend(spell_out(item)?.into_iter().map(|text| Name { text, literal }));
        }
        (!names.is_empty()).then_some(NameList { excludes, names })
    }

    fn print(&self) -> String {
        self.to_string()
    }

    fn syntax() -> String {
        "all, or names separated by commas; a leading ^ excludes the whole list".to_owned()
    }
}

fn spell_out(item: &str) -> Option<Vec<String>> {
    let Some((before, rest)) = item.split_once('[') else {
        return Some(vec![item.to_owned()]);
    };
    let (range, after) = rest.split_once(']').filter(|(_, after)| !after.contains('['))?;
    let (first, last) = range.split_once('-')?;
    let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
    (last.checked_sub(first)? < LONGEST_RANGE)
        .then(|| (first..=last).map(|number| format!("{before}{number}{after}")).collect())
}

/// The first of the `candidates` most like `typed`, if any is close enough to have been meant.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let tolerated = (typed.len() / 3).clamp(1, 3);
    candidates
        .into_iter()
        .filter(|candidate| candidate.len().abs_diff(typed.len()) <= tolerated)
        .map(|candidate| (distance(candidate, typed), candidate))
        .filter(|&(slips, _)| slips <= tolerated)
        .min_by_key(|&(slips, _)| slips)
        .map(|(_, candidate)| candidate)
}

pub(super) fn distance(one: &str, other: &str) -> usize {
    strsim::osa_distance(&one.to_ascii_lowercase(), &other.to_ascii_lowercase())
}
