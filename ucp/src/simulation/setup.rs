//! The transports and settings of a simulation.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::config::Config;
use rucx_ucs::cost::{Cost, Seconds};
use rucx_uct::sim::{Conditions, Spec};

use super::area::Areas;
use super::buffer::Layout;
use crate::proto::Protocols;
use crate::select::Selector;
use crate::tuning::Tuning;

pub struct Setup {
    /// The first carries the messages.
    pub specs: Vec<Spec>,
    pub settings: Vec<(&'static str, &'static str)>,
    /// Of the buffers in a sweep.
    pub layout: Layout,
    pub areas: Areas,
    /// Its worlds share their tables, which take longer to make than a world takes to run.
    selector: OnceCell<Arc<Selector>>,
}

impl Setup {
    pub fn new(specs: impl Into<Vec<Spec>>) -> Setup {
        // Time passes in long strides, and no close is to give up for that.
        let settings = vec![("LINGER", "1000s")];
        Setup {
            specs: specs.into(),
            settings,
            layout: Layout::Whole,
            areas: Areas::Allocated,
            selector: OnceCell::new(),
        }
    }

    /// Two processes of one host, whose regions are the programs' own memory.
    pub fn with_cma_on_registered_memory() -> Setup {
        Setup { areas: Areas::Registered, ..Setup::new([Spec::mapped_shm(), Spec::cma()]) }
    }

    pub fn with(mut self, name: &'static str, value: &'static str) -> Setup {
        self.settings.push((name, value));
        self
    }

    pub fn laid_out(self, layout: Layout) -> Setup {
        Setup { layout, ..self }
    }

    /// Whether a receiver may have no room for a message, so that a flush need not wait for that.
    pub fn is_short_of_room(&self) -> bool {
        self.settings.iter().any(|(name, _)| *name == "UNEXPECTED_BUDGET")
    }

    pub fn selector(&self) -> &Arc<Selector> {
        self.selector.get_or_init(|| {
            let mut config = Config::defaults(&crate::settings::schema());
            self.settings.iter().for_each(|(name, value)| config.set(name, value).unwrap());
            Arc::new(Selector::new("simulation", Tuning::new(&config), Protocols::estimate))
        })
    }
}

/// Whether to take minutes instead of seconds.
pub fn is_thorough() -> bool {
    std::env::var_os("RUCX_THOROUGH").is_some()
}

/// A device that takes long work in pieces. Registering is free, since the share of misses fades by the real clock.
pub fn verbs() -> Spec {
    let mut spec = Spec { reg_cost: Cost::FREE, ..Spec::verbs() };
    spec.conditions.writes_pass_reads = true;
    let transfers = spec.attr.transfers.as_mut().unwrap();
    (transfers.pinned.max, transfers.copied.max) = (8 << 10, 2 << 10);
    spec
}

/// A further one, whose failure shows only in the work that it is given.
pub fn second_rail() -> Spec {
    Spec { name: "rail".into(), reports_closing: false, ..verbs() }
}

/// Two devices so slow that a put or a get of 8 KiB takes both. The one of index `late` is far behind the other.
pub fn striping_rails(late: usize) -> [Spec; 2] {
    let mut rails = [verbs(), second_rail()];
    for transfers in rails.iter_mut().filter_map(|rail| rail.attr.transfers.as_mut()) {
        (transfers.pinned.cost.per_byte, transfers.copied.cost.per_byte) =
            (Seconds::nanos(1.0), Seconds::nanos(2.0));
    }
    rails[late].conditions.delay = Duration::from_micros(50);
    rails
}

/// Has a message of `len` bytes leave and arrive in parts, and everything spend a step on its way.
pub fn narrow(conditions: &mut Conditions, len: usize) {
    (conditions.room, conditions.max_part) = (len / 2 + 2, len / 3 + 1);
    (conditions.max_transfers, conditions.delay) = (1, Duration::from_micros(1));
}
