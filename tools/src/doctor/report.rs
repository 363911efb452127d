//! All that the doctor has to say. As text, it is cut to fit a screen.

use std::collections::BTreeSet;
use std::fmt;

use rucx_ucs::identity::Identity;
use rucx_ucs::tree::plain;
use serde::Serialize;

use super::remark::Remark;
use super::stacks::Stack;
use crate::snapshot::words;

const REMARKS_OF_A_KIND: usize = 2;
const WAITS_SHOWN: usize = 10;
const STACKS_SHOWN: usize = 5;

#[derive(Serialize)]
pub struct Report {
    pub format: u32,
    /// How many were looked at.
    pub processes: usize,
    /// False if there was nothing to look at, or a note tells of something that could not be seen.
    pub complete: bool,
    pub findings: Vec<Remark>,
    pub notes: Vec<Remark>,
    /// Who waits for whom.
    pub waits: Vec<String>,
    pub stacks: Vec<Stack>,
}

impl Report {
    fn verdict(&self) -> Option<&'static str> {
        match () {
            _ if !self.findings.is_empty() || self.processes == 0 => None,
            _ if !self.complete => {
                Some("It cannot tell whether anything is wrong, since a part of the job is unseen.")
            }
            _ if self.notes.iter().any(|note| note.kind.names_a_cause()) => {
                Some("Nothing proves a fault, but something is holding the job back.")
            }
            _ => Some("No findings."),
        }
    }

    /// The majority's, and then those of the processes at fault before the rest.
    fn stacks_by_interest(&self) -> Vec<&Stack> {
        let key = |process: &Identity| (process.rank, process.pid);
        let causes = self.findings.iter().chain(self.notes.iter().filter(|note| note.kind.names_a_cause()));
        let blamed: BTreeSet<_> = causes.flat_map(|remark| &remark.processes).map(key).collect();
        let mut stacks: Vec<_> = self.stacks.iter().collect();
        if let [_, odd @ ..] = &mut stacks[..] {
            odd.sort_by_cached_key(|stack| {
                !stack.processes.iter().any(|process| blamed.contains(&key(process)))
            });
        }
        stacks
    }
}

fn write_remarks(f: &mut fmt::Formatter<'_>, remarks: &[Remark]) -> fmt::Result {
    for alike in remarks.chunk_by(|a, b| a.kind == b.kind) {
        let (shown, rest) = alike.split_at(alike.len().min(REMARKS_OF_A_KIND));
        shown.iter().try_for_each(|remark| write!(f, "\n{remark}"))?;
        if !rest.is_empty() {
            let names = words::names(rest.iter().flat_map(|remark| &remark.processes));
            writeln!(f, "\nAnd {} more of this kind, about {names}, which --json lists.", rest.len())?;
        }
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.verdict().iter().try_for_each(|verdict| writeln!(f, "{verdict}"))?;
        write_remarks(f, &self.findings)?;
        write_remarks(f, &self.notes)?;
        if !self.waits.is_empty() {
            writeln!(f, "\nWho waits for whom:")?;
            self.waits.iter().take(WAITS_SHOWN).try_for_each(|line| writeln!(f, "  {}", plain(line)))?;
            if self.waits.len() > WAITS_SHOWN {
                writeln!(f, "  and {} more, which --json lists", self.waits.len() - WAITS_SHOWN)?;
            }
        }
        if !self.stacks.is_empty() {
            writeln!(f, "\nWhere they are:")?;
            self.stacks_by_interest()
                .into_iter()
                .take(STACKS_SHOWN)
                .try_for_each(|stack| write!(f, "{stack}"))?;
            if self.stacks.len() > STACKS_SHOWN {
                writeln!(f, "  and {} more stacks, which --json lists", self.stacks.len() - STACKS_SHOWN)?;
            }
        }
        Ok(())
    }
}
