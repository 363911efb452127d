//! `ucp/context/<name>/worker/<name>/`

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::Identity;
use rucx_ucs::tree::snapshot::{self, Snapshot};
use rucx_ucs::tree::{self, Dir, Published, Source, escape, plain};
use rucx_uct::IfaceReport;

use super::{endpoint, queues, waiting};
use crate::types::ThreadMode;
use crate::worker::{Driver, Shared};

/// Long enough for an owner that shares its core to leave the call that it is in.
const PATIENCE: Duration = Duration::from_millis(250);
const BUSY: &str = "<the worker is inside a long call>";

type Count = fn(&Driver) -> u64;

const COUNTS: [(&str, Count); 9] = [
    ("progress_calls", |driver| driver.state.cx.signals.progress_calls()),
    ("num_all_eps", |driver| driver.state.cx.endpoints.len() as u64),
    ("counters/ep_creations", |driver| driver.state.cx.counters.endpoints_created),
    ("counters/ep_creation_failures", |driver| driver.state.cx.counters.endpoints_unreached),
    ("counters/ep_closures", |driver| driver.state.cx.counters.endpoints_closed),
    ("counters/ep_failures", |driver| driver.state.cx.counters.endpoints_failed),
    ("counters/takeovers", |driver| driver.takeovers),
    ("counters/suspended_connections", |driver| driver.state.cx.counters.connections_suspended),
    ("counters/stray_connections", |driver| driver.wireup.strays()),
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
        let path = format!("{}/worker/{}", context.published.path(), escape(&worker.name));
        Arc::new_cyclic(|this: &Weak<WorkerReport>| WorkerReport {
            worker: Arc::downgrade(worker),
            ifaces: context
                .memory
                .domains()
                .iter()
                .map(|domain| IfaceReport::publish(&address, domain))
                .collect(),
            published: tree::publish(&path, this.clone()),
        })
    }

    fn visit<T>(&self, look: impl FnOnce(&Driver) -> T) -> Option<T> {
        let worker = self.worker.upgrade()?;
        let mut driver = worker.lock_remote(PATIENCE)?;
        driver.state.with_all_open();
        driver.state.matching.index_fresh().ok()?;
        Some(look(&driver))
    }

    fn live_file<T: Display>(&self, dir: &mut Dir, path: &str, value: impl FnOnce(&Driver) -> T) {
        dir.file_with(path, || self.visit(value).map_or_else(|| BUSY.into(), |value| value.to_string()));
    }

    fn live_dir(&self, dir: &mut Dir, path: &str, fill: fn(&Driver, &mut Dir)) {
        dir.dir(path, |dir| self.visit(|driver| fill(driver, dir)).unwrap_or_else(|| dir.file("busy", BUSY)));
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
            for (iface, domain) in self.ifaces.iter().zip(worker.context.memory.domains()) {
                dir.link(&escape(domain.name()), format_args!("{to_root}{}", iface.path()));
            }
        });
        for (path, count) in COUNTS {
            self.live_file(dir, path, count);
        }
        self.live_file(dir, "since_progress", |driver| {
            format!("{:.3}", driver.last_progress.age().as_secs_f64())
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

fn describe_listeners(driver: &Driver, dir: &mut Dir) {
    for (id, address) in driver.wireup.listeners() {
        dir.file(&format!("{:#x}/ip", id.0), address.ip());
        dir.file(&format!("{:#x}/port", id.0), address.port());
    }
}

fn summarize(driver: &Driver) -> snapshot::Worker {
    let mut worker = snapshot::Worker::default();
    worker.progress_calls = driver.state.cx.signals.progress_calls();
    worker.since_progress = Seconds(driver.last_progress.age().as_secs_f64());
    worker.asleep = driver.wakeup.is_armed;
    let all = &driver.state.cx.endpoints;
    worker.finishing = driver.state.cx.counters.endpoints_created > 0
        && all.ids().all(|ep| all.get(ep).is_some_and(|ep| ep.closing.is_some()));
    worker.posted = queues::posted(driver);
    worker.unexpected = queues::unexpected(driver);
    worker.pending = queues::pending(driver);
    worker.activity = queues::activity(
        driver,
        [&worker.posted, &worker.unexpected, &worker.pending].map(|queue| queue.count),
    );
    for sent in driver.state.cx.counters.sent_by_closed.traffic() {
        worker.sent_by_closed.insert(
            sent.protocol.name().into(),
            snapshot::Traffic { messages: sent.messages, bytes: sent.bytes },
        );
    }
    worker.memory = memory(driver);
    (worker.endpoints, worker.unlisted_endpoints) = endpoint::summarize_all(driver);
    for domain in driver.state.cx.memory.domains() {
        worker.devices.extend(domain.devices().iter().map(|device| format!("{}/{device}", domain.name())));
    }
    worker.waiting = waiting::summarize(driver);
    worker
}

fn memory(driver: &Driver) -> BTreeMap<String, u64> {
    let own = [
        ("requests", driver.state.cx.requests.bytes_held()),
        ("endpoints", driver.state.cx.endpoints.bytes_held() + driver.state.cx.conns.bytes_held()),
        ("unexpected", driver.state.cx.budget.buffered),
    ];
    let ifaces = driver
        .state
        .cx
        .memory
        .ifaces()
        .map(|id| (driver.state.cx.ifaces.get(id), driver.state.cx.memory.domain(id)));
    let ifaces = ifaces.map(|(iface, domain)| (format!("iface/{}", domain.name()), iface.bytes_held()));
    let all = own.into_iter().map(|(holder, bytes)| (holder.to_owned(), bytes));
    all.chain(ifaces.filter(|(_, bytes)| *bytes > 0)).map(|(holder, bytes)| (holder, bytes as u64)).collect()
}
