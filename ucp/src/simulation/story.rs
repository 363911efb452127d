//! What can befall a world, and the record of it that a failing test prints.

use super::buffer::Layout;
use super::model::{Kind, Way};
use crate::types::CloseMode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// These two last until nothing else can move.
    Full(Way),
    Stall(Way),
    Delay(Way),
    /// Of every lane, or of the last of several.
    Cut(Way),
    CutLastLane(Way),
    /// This rail loses its link and its traffic takes another way, or it has the link again.
    Reroute(Way, usize),
    Return(Way, usize),
    /// The worker is short of descriptors, and asks to give up this connection.
    Suspend(Way),
    RefuseCopies(Way),
    RefusePins,
    /// Of every open request.
    Cancel(Way),
    Close(Way, CloseMode),
    /// The peer's host goes silent, and a forced close must end all the same. Then the lanes are cut.
    Abandon(Way),
    /// The program has more to send, even if it has just hung up.
    SendMore(Way),
}

pub struct Story(pub String, pub Vec<(usize, Entry)>);

#[derive(Debug)]
#[expect(dead_code, reason = "they are printed")]
pub enum Entry {
    Starts(usize, Way, Kind, usize, Layout),
    Ends(usize, Option<rucx_ucs::Error>),
    Opens(Way),
    Cancels(usize),
    Disowns(usize),
    Suffers(Fault),
}

impl Drop for Story {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in {}:", self.0);
            self.1.iter().for_each(|(step, entry)| eprintln!("  step {step}: {entry:?}"));
        }
    }
}
