//! Who waits for whom, and for how long: what the doctor sees, whether or not it finds fault.

use std::collections::BTreeSet;

use super::doing::{Doing, Party};
use super::job::MemberId;
use super::pace;
use super::waits::{Wait, Waits, strangers};
use crate::snapshot::words::agree;

/// So few that wait in like calls get a line each, unless they are in one collective.
const TOLD_APART: usize = 4;

pub fn draw(waits: &Waits) -> Vec<String> {
    let mut lines = Vec::new();
    for party in Party::among(waits, waits.job.ids()) {
        let has_operations = party.members.iter().any(|id| !waits.of_member(*id).is_empty());
        if has_operations && party.members.len() <= TOLD_APART && !matches!(party.doing, Doing::Collective(_))
        {
            let singles = party.members.iter().flat_map(|id| Party::among(waits, [*id]));
            lines.extend(singles.map(|single| line(waits, &single)));
        } else {
            lines.push(line(waits, &party));
        }
    }
    lines
}

fn line(waits: &Waits, party: &Party) -> String {
    let (job, sentence) = (waits.job, party.sentence(waits));
    if party.doing == Doing::Communicating {
        let Some((share, awaited)) = pace::waiting_of(job, &party.members) else { return sentence };
        let whom = awaited.map(|id| format!(", most of all for {}", job.names(&[id]))).unwrap_or_default();
        return format!(
            "{sentence}, and {} {:.0}% of the time{whom}",
            agree(party.members.len(), "waits", "wait"),
            100.0 * share
        );
    }
    let is_blocking =
        |wait: &&Wait| !matches!(party.doing, Doing::Collective(_)) || wait.blocking_collective().is_some();
    let open: Vec<_> = party.members.iter().flat_map(|id| waits.of_member(*id)).filter(is_blocking).collect();
    let named: BTreeSet<MemberId> = open.iter().filter_map(|wait| wait.named()).collect();
    let others: Vec<_> =
        named.iter().copied().filter(|id| party.members.binary_search(id).is_err()).collect();
    let whom = match (&open[..], named.is_empty(), &others[..]) {
        ([], ..) => return sentence,
        (_, true, _) => strangers(open.iter().copied()),
        (_, _, []) => agree(party.members.len(), "itself", "one another").into(),
        _ => job.names(&others),
    };
    let doubt = if open.iter().any(|wait| wait.is_guessed()) { ", at a guess" } else { "" };
    format!("{sentence}, waiting for {whom}{doubt}")
}
