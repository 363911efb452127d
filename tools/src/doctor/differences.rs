//! Ranks whose settings, versions or devices are not those of the rest.

use std::collections::{BTreeMap, BTreeSet};

use rucx_ucs::identity::Identity;

use super::job::Job;
use super::remark::{Kind, Remark};
use crate::snapshot::words;

const VALUES_SHOWN: usize = 3;

pub fn examine(job: &Job) -> Option<Remark> {
    // A server and its clients are not meant to be alike.
    let ranks: Vec<_> = job.snapshots().filter(|snapshot| snapshot.process.rank.is_some()).collect();
    let mut holders = BTreeMap::<&str, BTreeMap<String, Vec<&Identity>>>::new();
    let have_same_settings = ranks.windows(2).all(|pair| pair[0].config == pair[1].config);
    for snapshot in &ranks {
        let devices: BTreeSet<_> =
            snapshot.workers.iter().flat_map(|worker| &worker.devices).cloned().collect();
        let devices =
            (!devices.is_empty()).then(|| ("the set of devices", Vec::from_iter(devices).join(" ")));
        let settings =
            snapshot.config.iter().filter(|_| !have_same_settings).map(|it| (&*it.name, it.value.clone()));
        for (subject, value) in settings.chain([("rucx's version", snapshot.version.clone())]).chain(devices)
        {
            holders.entry(subject).or_default().entry(value).or_default().push(&snapshot.process);
        }
    }
    let (mut odd, mut details) = (Vec::new(), Vec::new());
    for (subject, values) in holders.into_iter().filter(|(_, values)| values.len() > 1) {
        let mut values = Vec::from_iter(values);
        values.sort_by_key(|(_, processes)| (usize::MAX - processes.len(), processes[0].rank));
        odd.extend(values[1..].iter().flat_map(|(_, processes)| processes.iter().copied()));
        let shown = values.iter().take(VALUES_SHOWN);
        let mut parts: Vec<_> =
            shown.map(|(value, on)| format!("{value:?} on {}", words::names(on.iter().copied()))).collect();
        parts.extend(
            (values.len() > VALUES_SHOWN).then(|| format!("{} more values", values.len() - VALUES_SHOWN)),
        );
        details.push(format!("{subject} is {}", parts.join("; ")));
    }
    let summary = format!(
        "the settings, version or devices of {} are not those of the rest",
        words::names(odd.iter().copied())
    );
    (!odd.is_empty()).then(|| Remark::new(Kind::Differing, summary, odd).details(details))
}
