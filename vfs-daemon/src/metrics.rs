//! The `metrics` file, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::mpsc;

use parking_lot::Mutex;
use rucx_ucs::identity::{Pid, Rank};
use rucx_ucs::tree::plain;
use rucx_ucs::tree::snapshot::{Snapshot, State, Traffic, Worker};

use crate::process_list::ProcessList;

/// Asks all processes at once, so that those that do not answer cost one deadline between them.
pub(crate) fn gather(process_list: &Mutex<ProcessList>) -> String {
    let (results, gathered) = mpsc::channel();
    let mut process_list = process_list.lock();
    process_list.refresh();
    for (&pid, subject) in &process_list.processes {
        let (results, rank) = (results.clone(), subject.listing.and_then(|listing| listing.rank));
        subject.ask(move |asker| drop(results.send((pid, (rank, asker.snapshot().ok())))));
    }
    drop((process_list, results));
    render(&gathered.iter().collect())
}

fn render(processes: &BTreeMap<Pid, (Option<Rank>, Option<Snapshot>)>) -> String {
    let mut page = Page::default();
    page.add("processes", "rucx processes that the daemon can see.", &Labels::default(), processes.len());
    for (pid, (rank, snapshot)) in processes {
        let labels = Labels::default().and("pid", pid.0);
        let labels = rank.map_or(labels.clone(), |rank| labels.and("rank", rank.0));
        page.add("process_up", "1 if the process answered in time.", &labels, u8::from(snapshot.is_some()));
        let Some(snapshot) = snapshot else { continue };
        for worker in snapshot.workers.iter().filter(|worker| !worker.unavailable) {
            page.add_worker(&labels.and("worker", &worker.path), worker);
        }
        for cache in &snapshot.caches {
            let labels = labels.and("domain", &cache.domain);
            page.add("cache_hits_total", "Lookups that found a registration.", &labels, cache.hits);
            page.add("cache_misses_total", "Lookups that had to register.", &labels, cache.misses);
            page.add("cache_evictions_total", "Registrations dropped for room.", &labels, cache.evictions);
            page.add(
                "cache_invalidations_total",
                "Registrations dropped on unmap.",
                &labels,
                cache.invalidations,
            );
            page.add("cache_bytes", "Memory that is registered.", &labels, cache.bytes);
        }
    }
    page.0.into_values().collect()
}

/// The lines of each metric, which the format wants together.
#[derive(Default)]
struct Page(BTreeMap<&'static str, String>);

impl Page {
    fn add(&mut self, name: &'static str, help: &str, labels: &Labels, value: impl Display) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let header = || format!("# HELP rucx_{name} {help}\n# TYPE rucx_{name} {kind}\n");
        let labels = if labels.0.is_empty() { String::new() } else { format!("{{{}}}", labels.0.join(",")) };
        let _ = writeln!(self.0.entry(name).or_insert_with(header), "rucx_{name}{labels} {value}");
    }

    fn add_worker(&mut self, labels: &Labels, worker: &Worker) {
        self.add("progress_calls_total", "Calls to progress.", labels, worker.progress_calls);
        self.add(
            "progress_age_seconds",
            "Time since the last call to progress.",
            labels,
            worker.since_progress.0,
        );
        for (name, queue) in
            [("posted", &worker.posted), ("unexpected", &worker.unexpected), ("pending", &worker.pending)]
        {
            let labels = labels.and("queue", name);
            let oldest = queue.oldest.first().map_or(0.0, |entry| entry.age.0);
            self.add("queue_entries", "Entries in a queue.", &labels, queue.count);
            self.add("queue_bytes", "The sizes of a queue's entries, summed.", &labels, queue.bytes);
            self.add("queue_oldest_age_seconds", "The age of a queue's oldest entry.", &labels, oldest);
        }
        for (holder, bytes) in &worker.memory {
            self.add("memory_bytes", "Memory held.", &labels.and("holder", holder), bytes);
        }
        for state in [State::Unused, State::Connecting, State::Connected, State::Closed, State::Failed] {
            let listed = worker.endpoints.iter().filter(|endpoint| endpoint.state == state).count();
            let count = listed as u64 + if state == State::Unused { worker.unlisted_endpoints } else { 0 };
            self.add("endpoints", "Endpoints in a state.", &labels.and("state", state), count);
        }
        // A series for each endpoint would grow with the square of the job.
        let mut by_protocol = BTreeMap::<&str, Vec<Traffic>>::new();
        for (protocol, traffic) in
            worker.endpoints.iter().flat_map(|endpoint| &endpoint.sent).chain(&worker.sent_by_closed)
        {
            by_protocol.entry(protocol).or_default().push(*traffic);
        }
        for (protocol, parts) in by_protocol {
            let (labels, sent) = (labels.and("protocol", protocol), parts.into_iter().sum::<Traffic>());
            self.add("sent_messages_total", "Messages sent.", &labels, sent.messages);
            self.add("sent_bytes_total", "Payload sent.", &labels, sent.bytes);
        }
    }
}

#[derive(Clone, Default)]
struct Labels(Vec<String>);

impl Labels {
    fn and(&self, name: &str, value: impl Display) -> Labels {
        let value = plain(&value.to_string()).replace('\\', "\\\\").replace('"', "\\\"");
        Labels([&self.0[..], &[format!("{name}=\"{value}\"")]].concat())
    }
}

#[cfg(test)]
mod tests {
    use rucx_ucs::cost::Seconds;
    use rucx_ucs::identity::Identity;

    use super::*;

    #[test]
    fn names_stay_inside_their_label_and_silent_processes_are_down() {
        let mut snapshot = Snapshot::new(Identity::ours().clone(), Seconds(0.0));
        let mut worker = Worker::default();
        worker.path = "a\"} 1\n\\".into();
        worker.posted.count = 50;
        snapshot.workers.push(worker);
        let page = render(&[(Pid(7), (Some(Rank(0)), Some(snapshot))), (Pid(8), (None, None))].into());
        let posted = r#"rucx_queue_entries{pid="7",rank="0",worker="a\"} 1\\n\\",queue="posted"} 50"#;
        assert!(page.lines().any(|line| line == posted), "{page}");
        assert!(
            page.contains("gauge\nrucx_process_up{pid=\"7\",rank=\"0\"} 1\nrucx_process_up{pid=\"8\"} 0\n")
        );
    }
}
