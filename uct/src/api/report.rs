//! `uct/worker/<address>/iface/<address>/`

use std::sync::{Arc, Weak};

use rucx_ucs::config::{Size, Value};
use rucx_ucs::tree::{self, Dir, Published, Source};

use super::domain::Domain;
use crate::types::IfaceAttr;

/// Shows one interface in the tree for as long as it lives.
pub struct IfaceReport {
    transport: &'static str,
    domain_path: String,
    attr: IfaceAttr,
    published: Published,
}

impl IfaceReport {
    /// For the interface on `domain` of the worker whose directory is called `worker`.
    pub fn publish(worker: &str, domain: &Arc<Domain>) -> Arc<IfaceReport> {
        Arc::new_cyclic(|this: &Weak<IfaceReport>| IfaceReport {
            transport: domain.component(),
            domain_path: domain.publish().into(),
            attr: domain.iface_attr(),
            published: tree::publish(&format!("uct/worker/{worker}/iface/{:p}", this.as_ptr()), this.clone()),
        })
    }

    /// Its directory, from the root of the process's tree.
    pub fn path(&self) -> &str {
        self.published.path()
    }
}

impl Source for IfaceReport {
    fn describe(&self, dir: &mut Dir) {
        let attr = &self.attr;
        dir.link(
            "memory_domain",
            format_args!("../../../../{}", self.domain_path.trim_start_matches("uct/")),
        );
        dir.file("transport", self.transport);
        dir.file("latency", attr.latency.print());
        if let Some(distance) = attr.distance {
            dir.file("distance", distance.print());
        }
        dir.file("overhead", attr.overhead.print());
        dir.file("bandwidth", attr.bandwidth.print());
        dir.dir("capability", |dir| {
            let can = attr.capabilities();
            for (flag, _) in can.flags.iter_names() {
                dir.file(&format!("flag/{}", flag.to_ascii_lowercase()), 1);
            }
            for (operation, limits) in [("am", can.am), ("put", can.put), ("get", can.get)] {
                for (method, max) in
                    [("short", limits.short), ("bcopy", limits.bcopy), ("zcopy", limits.zcopy)]
                {
                    if let Some(max) = max {
                        dir.file(&format!("{operation}/max_{method}"), Size(max as u64));
                    }
                }
                if let Some(count) = limits.iov {
                    dir.file(&format!("{operation}/max_iov"), count);
                }
            }
        });
    }
}
