//! Asking whether a queue pair reaches its peer, with empty writes that only the peer's device has to answer.

use std::time::{Duration, Instant};

use crate::types::Seq;

/// How many writes one probe posts at most. The device waits seconds before it sends a lost packet again, but a later
/// packet that does arrive has the peer ask for the lost one at once.
const WRITES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Answered,
    /// Not yet, and it is time for another write.
    WriteAgain,
    Waiting,
    Silent,
}

pub struct Probe {
    /// Any sign of life after this many is an answer.
    heard: Seq,
    patience: Duration,
    first_write: Option<Instant>,
    writes: u32,
}

impl Probe {
    pub fn new(heard: Seq, patience: Duration) -> Probe {
        Probe { heard, patience, first_write: None, writes: 0 }
    }

    /// Notes that a request is on its way. The time runs from the first.
    pub fn note_write(&mut self, now: Instant) {
        self.first_write.get_or_insert(now);
        self.writes += 1;
    }

    pub fn verdict(&self, heard: Seq, now: Instant) -> Verdict {
        match self.first_write.map(|first| now - first) {
            _ if heard > self.heard => Verdict::Answered,
            Some(waited) if waited >= self.patience => Verdict::Silent,
            Some(waited) if waited < self.patience / WRITES * self.writes.min(WRITES) => Verdict::Waiting,
            _ => Verdict::WriteAgain,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_writes_now_and_then_until_its_patience_ends_and_a_late_answer_still_counts() {
        let (start, mut probe) = (Instant::now(), Probe::new(Seq(5), Duration::from_millis(800)));
        let at = |millis| start + Duration::from_millis(millis);
        assert_eq!(probe.verdict(Seq(5), at(9000)), Verdict::WriteAgain);
        probe.note_write(at(0));
        let verdicts = [99, 100, 800].map(|millis| probe.verdict(Seq(5), at(millis)));
        assert_eq!(verdicts, [Verdict::Waiting, Verdict::WriteAgain, Verdict::Silent]);
        assert_eq!(probe.verdict(Seq(6), at(9000)), Verdict::Answered);
    }
}
