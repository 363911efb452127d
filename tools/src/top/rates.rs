//! What changed between two samples.

use std::collections::HashMap;

use rucx_ucs::identity::Identity;
use rucx_ucs::tree::snapshot::{Snapshot, Traffic, Worker};

use crate::doctor::Condition;
use crate::snapshot::{Evidence, Gap, Silence};

pub struct Rates {
    /// Which processes were looked for.
    pub scope: String,
    /// The hosts that gave no answer, and why.
    pub missing: Vec<String>,
    /// By job and rank.
    pub processes: Vec<Process>,
    /// Busiest first.
    pub flows: Vec<Flow>,
}

pub struct Process {
    pub identity: Identity,
    pub command: String,
    pub condition: Condition,
    /// The share of one core.
    pub cpu: f64,
    /// The share of its time that it waited in the library.
    pub waiting: f64,
    pub per_second: Traffic,
    /// Posted, unexpected and pending.
    pub queues: [u64; 3],
}

/// What one endpoint has sent.
pub struct Flow {
    pub from: Identity,
    pub to: Identity,
    pub lanes: String,
    pub per_second: Traffic,
    pub total: Traffic,
}

impl Rates {
    pub fn between(before: &Evidence, now: &Evidence, scope: String) -> Rates {
        let missing = now.gaps.iter().filter_map(|gap| match gap {
            Gap::Host { host, cause } => Some(format!("{host} is missing: {cause}")),
            _ => None,
        });
        let mut rates = Rates { scope, missing: missing.collect(), processes: Vec::new(), flows: Vec::new() };
        let before: HashMap<_, _> = before
            .records
            .iter()
            .map(|record| ((&record.process().host, record.process().pid, record.job()), record))
            .collect();
        let mut now: Vec<_> =
            now.records.iter().filter(|record| record.silence() != Some(&Silence::Ended)).collect();
        // One job may have another id on each host, so those with ranks are then put in the order of their ranks.
        let is_one_host = now.windows(2).all(|pair| pair[0].process().host == pair[1].process().host);
        now.sort_by_key(|record| {
            (is_one_host.then(|| record.job()), record.process().rank, record.process().pid)
        });
        for record in now {
            let key = (&record.process().host, record.process().pid, record.job());
            let earlier = before.get(&key).copied().unwrap_or(record);
            let mut process = Process {
                identity: record.process().clone(),
                command: String::new(),
                condition: Condition::between(earlier, record),
                cpu: 0.0,
                waiting: 0.0,
                per_second: Traffic::default(),
                queues: [0; 3],
            };
            if let Some(now) = record.snapshot() {
                let then = earlier.snapshot().unwrap_or(now);
                let total = |length: fn(&Worker) -> u64| now.workers.iter().map(length).sum();
                let flows = flows(then, now);
                process.command = now.command.join(" ");
                process.cpu = per_second(then, now, now.cpu_time.0 - then.cpu_time.0);
                process.waiting =
                    if process.condition == Condition::Waiting { 1.0 } else { waiting(then, now) };
                process.per_second = flows.iter().map(|flow| flow.per_second).sum();
                process.queues =
                    [total(|w| w.posted.count), total(|w| w.unexpected.count), total(|w| w.pending.count)];
                rates.flows.extend(flows);
            }
            rates.processes.push(process);
        }
        rates.flows.sort_by_key(|flow| {
            std::cmp::Reverse((flow.per_second.bytes, flow.per_second.messages, flow.total.bytes))
        });
        rates
    }
}

fn per_second(then: &Snapshot, now: &Snapshot, change: f64) -> f64 {
    let elapsed = now.time.0 - then.time.0;
    if elapsed > 0.0 { change.max(0.0) / elapsed } else { 0.0 }
}

/// That of the worker that waited most.
fn waiting(then: &Snapshot, now: &Snapshot) -> f64 {
    let waited = now.workers.iter().filter_map(|worker| {
        let earlier =
            then.workers.iter().find(|earlier| earlier.path == worker.path && !earlier.unavailable)?;
        Some(worker.waiting.total.0 - earlier.waiting.total.0)
    });
    per_second(then, now, waited.fold(0.0, f64::max)).min(1.0)
}

fn flows(then: &Snapshot, now: &Snapshot) -> Vec<Flow> {
    let mut flows = Vec::new();
    for worker in &now.workers {
        let earlier = then.workers.iter().find(|earlier| earlier.path == worker.path);
        let earlier =
            earlier.map_or(
                &[][..],
                |earlier| if earlier.unavailable { &worker.endpoints } else { &earlier.endpoints },
            );
        let earlier: HashMap<_, _> =
            earlier.iter().map(|endpoint| (&endpoint.name, endpoint.total_sent())).collect();
        for endpoint in &worker.endpoints {
            let (total, old) =
                (endpoint.total_sent(), earlier.get(&endpoint.name).copied().unwrap_or_default());
            let rate = |new: u64, old| per_second(then, now, new.saturating_sub(old) as f64).round() as u64;
            flows.extend(endpoint.peer.as_ref().filter(|_| total.messages > 0).map(|peer| Flow {
                from: now.process.clone(),
                to: peer.clone(),
                lanes: endpoint.lanes.join(" "),
                per_second: Traffic {
                    messages: rate(total.messages, old.messages),
                    bytes: rate(total.bytes, old.bytes),
                },
                total,
            }));
        }
    }
    flows
}
