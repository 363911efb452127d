//! What came of asking one process once.

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::Identity;
use rucx_ucs::tree::snapshot::{FORMAT, Inspection, JobId, Snapshot};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Record {
    Answered(Box<Snapshot>),
    Silent(Silent),
}

/// Stands in for the snapshot of a process that gave none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Silent {
    format: u32,
    process: Identity,
    time: Seconds,
    job: JobId,
    pub silence: Silence,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    inspection: Option<Inspection>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Silence {
    /// By a signal or a debugger.
    Stopped,
    NoAnswer,
    Ended,
    /// It answered, but not in a way that this release understands.
    Unreadable(String),
}

impl Record {
    pub fn silent(process: Identity, job: JobId, time: Seconds, silence: Silence) -> Record {
        Record::Silent(Silent { format: FORMAT, process, time, job, silence, inspection: None })
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        if let Record::Answered(snapshot) = self { Some(snapshot) } else { None }
    }

    pub fn silence(&self) -> Option<&Silence> {
        if let Record::Silent(silent) = self { Some(&silent.silence) } else { None }
    }

    pub fn process(&self) -> &Identity {
        self.heading().0
    }

    pub fn job(&self) -> JobId {
        self.heading().1
    }

    pub fn time(&self) -> Seconds {
        self.heading().2
    }

    fn heading(&self) -> (&Identity, JobId, Seconds) {
        match self {
            Record::Answered(snapshot) => (&snapshot.process, snapshot.job, snapshot.time),
            Record::Silent(silent) => (&silent.process, silent.job, silent.time),
        }
    }

    pub fn inspection(&self) -> Option<&Inspection> {
        match self {
            Record::Answered(snapshot) => snapshot.inspection.as_ref(),
            Record::Silent(silent) => silent.inspection.as_ref(),
        }
    }

    pub fn attach(&mut self, inspection: Inspection) {
        match self {
            Record::Answered(snapshot) => snapshot.inspection = Some(inspection),
            Record::Silent(silent) => silent.inspection = Some(inspection),
        }
    }
}
