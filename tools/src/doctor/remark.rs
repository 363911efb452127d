//! One thing that the doctor has to say.

use std::fmt;

use rucx_ucs::identity::Identity;
use rucx_ucs::tree::plain;
use serde::Serialize;

const DETAILS_SHOWN: usize = 8;

/// The names are part of `--json`'s output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    DeadPeer,
    Stopped,
    Unresponsive,
    WrongTag,
    WrongSource,
    NotProgressing,
    WindowLock,
    SkippedCollective,
    MismatchedCollective,
    DifferingRoots,
    Deadlock,
    GrowingQueue,
    LocalTcp,
    RdmaUnused,
    ThrashingCache,
    // From here on they are notes.
    Pausing,
    Busy,
    Straggler,
    SlowLink,
    OverBudget,
    // From here on they tell what could not be seen.
    HostMissing,
    NotSampled,
    OnUcx,
    Bypassed,
    Unexplained,
    // And from here on, they are about the job's circumstances.
    NoStacks,
    Differing,
    CmaRefused,
    LowMemlock,
    Oversubscribed,
}

impl Kind {
    /// True for a note that says what holds the job back.
    pub fn names_a_cause(self) -> bool {
        (Kind::Pausing..Kind::HostMissing).contains(&self)
    }

    pub fn is_unseen(self) -> bool {
        (Kind::HostMissing..Kind::NoStacks).contains(&self)
    }
}

#[derive(Debug, Serialize)]
pub struct Remark {
    pub kind: Kind,
    pub summary: String,
    /// The processes at fault, not those that only suffer.
    pub processes: Vec<Identity>,
    pub details: Vec<String>,
    pub remedy: Option<String>,
}

impl Remark {
    pub fn new<'a>(kind: Kind, summary: String, processes: impl IntoIterator<Item = &'a Identity>) -> Remark {
        let mut processes: Vec<_> = processes.into_iter().collect();
        processes.sort_by_key(|process| (process.rank, &process.host, process.pid));
        processes.dedup();
        Remark {
            kind,
            summary,
            processes: processes.into_iter().cloned().collect(),
            details: Vec::new(),
            remedy: None,
        }
    }

    pub fn details(self, details: impl IntoIterator<Item = String>) -> Remark {
        Remark { details: details.into_iter().collect(), ..self }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Remark {
        Remark { remedy: Some(remedy.into()), ..self }
    }

    /// A finding is something wrong with the job. Anything else is a note.
    pub fn is_finding(&self) -> bool {
        self.kind < Kind::Pausing
    }
}

impl fmt::Display for Remark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = match (self.is_finding(), self.kind.is_unseen()) {
            (true, _) => "Finding",
            (_, true) => "Unseen",
            _ => "Note",
        };
        writeln!(f, "{label}: {}.", plain(&self.summary))?;
        for detail in self.details.iter().take(DETAILS_SHOWN) {
            writeln!(f, "  - {}", plain(detail))?;
        }
        if self.details.len() > DETAILS_SHOWN {
            writeln!(f, "  - and {} more, which --json lists", self.details.len() - DETAILS_SHOWN)?;
        }
        self.remedy.iter().try_for_each(|remedy| writeln!(f, "  {}", plain(remedy)))
    }
}
