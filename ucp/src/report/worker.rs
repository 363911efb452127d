//! `ucp/context/<name>/worker/<name>/`

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::Identity;
use rucx_ucs::tree::snapshot::{self, Snapshot};
use rucx_ucs::tree::{self, Dir, Published, Source, escape, plain};
use rucx_uct::IfaceReport;

use super::{endpoint, queues};
use crate::engine::Core;
use crate::engine::types::ThreadMode;
use crate::engine::worker::Shared;
use crate::select::Protocol;

/// Long enough for an owner that shares its core to leave the call that it is in.
const PATIENCE: Duration = Duration::from_millis(250);
const BUSY: &str = "<the worker is inside a long call>";

type Count = fn(&Core) -> u64;

const COUNTS: [(&str, Count); 8] = [
    ("progress_calls", |core| core.counters.progress_calls),
    ("num_all_eps", |core| core.endpoints.len() as u64),
    ("counters/ep_creations", |core| core.counters.endpoints_created),
    ("counters/ep_creation_failures", |core| core.counters.endpoints_unreached),
    ("counters/ep_closures", |core| core.counters.endpoints_closed),
    ("counters/ep_failures", |core| core.counters.endpoints_failed),
    ("counters/takeovers", |core| core.counters.takeovers),
    ("counters/stray_connections", |core| core.counters.strays),
];

/// Keeps a worker and its interfaces in the tree.
pub(crate) struct WorkerReport {
    worker: Weak<Shared>,
    ifaces: Vec<Arc<IfaceReport>>,
    published: Published,
}

impl WorkerReport {
    pub fn publish(worker: &Arc<Shared>) -> Arc<WorkerReport> {
        let (context, address) = (&worker.context, format!("{:p}", Arc::as_ptr(worker)));
        let path = format!("{}/worker/{}", context.0.report.path(), escape(&worker.name));
        Arc::new_cyclic(|this: &Weak<WorkerReport>| WorkerReport {
            worker: Arc::downgrade(worker),
            ifaces: context.domains().iter().map(|domain| IfaceReport::publish(&address, domain)).collect(),
            published: tree::publish(&path, this.clone()),
        })
    }

    fn visit<T>(&self, look: impl FnOnce(&Core) -> T) -> Option<T> {
        self.worker.upgrade()?.core.lock_remote(PATIENCE).map(|core| look(&core))
    }

    fn live_file<T: Display>(&self, dir: &mut Dir, path: &str, value: impl FnOnce(&Core) -> T) {
        dir.file_with(path, || self.visit(value).map_or_else(|| BUSY.into(), |value| value.to_string()));
    }

    fn live_dir(&self, dir: &mut Dir, path: &str, fill: fn(&Core, &mut Dir)) {
        dir.dir(path, |dir| self.visit(|core| fill(core, dir)).unwrap_or_else(|| dir.file("busy", BUSY)));
    }
}

impl Source for WorkerReport {
    fn describe(&self, dir: &mut Dir) {
        let Some(worker) = self.worker.upgrade() else { return };
        let Identity { host, pid, .. } = Identity::ours();
        dir.file("memory_address", format_args!("{:p}", Arc::as_ptr(&worker)));
        dir.file_with("address_name", || format!("{}:{}", plain(host), pid.0));
        dir.file_with("thread_mode", || match worker.mode {
            ThreadMode::Single => "single",
            ThreadMode::Serialized => "serialized",
            ThreadMode::Multi => "multi",
        });
        dir.dir("iface", |dir| {
            let to_root = "../".repeat(self.published.path().split('/').count() + 1);
            for (iface, domain) in self.ifaces.iter().zip(worker.context.domains()) {
                dir.link(&escape(domain.name()), format_args!("{to_root}{}", iface.path()));
            }
        });
        for (path, count) in COUNTS {
            self.live_file(dir, path, count);
        }
        self.live_file(dir, "since_progress", |core| {
            format!("{:.3}", core.last_progress.age().as_secs_f64())
        });
        self.live_file(dir, "posted", queues::posted);
        self.live_file(dir, "unexpected", queues::unexpected);
        self.live_file(dir, "pending", queues::pending);
        self.live_dir(dir, "ep", endpoint::describe_all);
        self.live_dir(dir, "listener", describe_listeners);
    }

    fn summarize(&self, snapshot: &mut Snapshot) {
        let summary = self.visit(summarize);
        let unavailable = summary.is_none();
        let mut summary = summary.unwrap_or_default();
        (summary.path, summary.unavailable) = (self.published.path().into(), unavailable);
        snapshot.workers.push(summary);
    }
}

fn describe_listeners(core: &Core, dir: &mut Dir) {
    for (id, address) in core.wireup.listeners() {
        dir.file(&format!("{:#x}/ip", id.0), address.ip());
        dir.file(&format!("{:#x}/port", id.0), address.port());
    }
}

fn summarize(core: &Core) -> snapshot::Worker {
    let mut worker = snapshot::Worker::default();
    worker.progress_calls = core.counters.progress_calls;
    worker.since_progress = Seconds(core.last_progress.age().as_secs_f64());
    worker.asleep = core.armed;
    worker.finishing =
        core.counters.endpoints_created > 0 && core.endpoints.iter().all(|(_, ep)| ep.closing.is_some());
    worker.posted = queues::posted(core);
    worker.unexpected = queues::unexpected(core);
    worker.pending = queues::pending(core);
    worker.activity =
        activity(core, [&worker.posted, &worker.unexpected, &worker.pending].map(|queue| queue.count));
    for (protocol, sent) in Protocol::ALL.iter().zip(core.counters.sent_by_closed) {
        let traffic = snapshot::Traffic { messages: sent.messages, bytes: sent.bytes };
        worker.sent_by_closed.extend((sent.messages > 0).then(|| (protocol.name().into(), traffic)));
    }
    worker.memory = memory(core);
    worker.endpoints = endpoint::summarize_all(core);
    worker
}

/// A digest of all that changes when data moves, so that the fast path needs no counter for it.
fn activity(core: &Core, queue_lengths: [u64; 3]) -> u64 {
    let mut digest = DefaultHasher::new();
    queue_lengths.hash(&mut digest);
    core.peers.iter().for_each(|(_, peer)| (peer.sent, peer.received.messages).hash(&mut digest));
    core.requests.iter().map(|(_, request)| request.done).sum::<usize>().hash(&mut digest);
    // Copies between processes, and by devices, show in no counter of ours until they end.
    core.is_copying().then_some((core.counters.progress_calls, core.counters.takeovers)).hash(&mut digest);
    u64::from(digest.finish() as u32)
}

fn memory(core: &Core) -> BTreeMap<String, u64> {
    let own = [
        ("requests", core.requests.bytes_held()),
        ("endpoints", core.endpoints.bytes_held() + core.peers.bytes_held()),
        ("unexpected", core.budget.buffered),
    ];
    let ifaces = core.ifaces.iter().zip(core.context.domains());
    let ifaces = ifaces.map(|(iface, domain)| (format!("iface/{}", domain.name()), iface.bytes_held()));
    let all = own.into_iter().map(|(holder, bytes)| (holder.to_owned(), bytes));
    all.chain(ifaces.filter(|(_, bytes)| *bytes > 0)).map(|(holder, bytes)| (holder, bytes as u64)).collect()
}
