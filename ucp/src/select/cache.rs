//! The tables that have been made. Connections with equal lanes share theirs.

use std::sync::Arc;

use rucx_ucs::log;
use rucx_ucs::sync::Mutex;

use super::estimate::{Estimate, Query};
use super::key::{Burst, Local, Operation, Registration, Remote, SelectKey};
use super::lanes::LaneSet;
use super::table::Table;
use crate::tuning::Tuning;
use crate::types::ProtoId;

/// Gives every protocol's rows for a query.
pub(crate) type Estimator = for<'a> fn(Query<'a>) -> Vec<(ProtoId, Estimate<'a>)>;

/// A context's tables.
pub(crate) struct Selector {
    pub tuning: Arc<Tuning>,
    /// The context's, for printing.
    name: String,
    estimator: Estimator,
    known: Mutex<Vec<Arc<Tables>>>,
}

impl Selector {
    pub fn new(name: &str, tuning: Tuning, estimator: Estimator) -> Selector {
        Selector { tuning: Arc::new(tuning), name: name.into(), estimator, known: Mutex::default() }
    }

    pub fn tables(&self, lanes: LaneSet) -> Arc<Tables> {
        let mut known = self.known.lock();
        if let Some(tables) = known.iter().find(|tables| tables.lanes == lanes) {
            return tables.clone();
        }
        let tables = Arc::new(Tables {
            lanes,
            tuning: self.tuning.clone(),
            estimator: self.estimator,
            made: Mutex::default(),
        });
        usual_keys(&tables.lanes).for_each(|key| drop(tables.get(key)));
        known.push(tables.clone());
        drop(known);
        if let Some(wanted) = &self.tuning.printed_tables {
            let printed = tables.all().into_iter().filter(|table| table.key.to_string().contains(wanted));
            let text: String = printed.map(|table| table.to_string()).collect();
            log::print(format!(
                "rucx protocols of {} over {}\n{text}",
                self.name, tables.lanes.messages.name
            ));
        }
        tables
    }
}

/// The tables for one set of lanes.
pub(crate) struct Tables {
    pub lanes: LaneSet,
    tuning: Arc<Tuning>,
    estimator: Estimator,
    made: Mutex<Vec<Arc<Table>>>,
}

impl Tables {
    pub fn get(&self, key: SelectKey) -> Arc<Table> {
        let mut made = self.made.lock();
        if let Some(table) = made.iter().find(|table| table.key == key) {
            return table.clone();
        }
        let query = Query { key, lanes: &self.lanes, tuning: &self.tuning };
        let table = Arc::new(Table::new(query, (self.estimator)(query)));
        made.push(table.clone());
        table
    }

    /// The usual ones, and then any others that have been used.
    pub fn all(&self) -> Vec<Table> {
        self.made.lock().iter().map(|table| Table::clone(table)).collect()
    }
}

fn usual_keys(lanes: &LaneSet) -> impl Iterator<Item = SelectKey> {
    use Operation::*;
    let local = |op, local| SelectKey { local, ..SelectKey::of(op) };
    let remote = |op, remote| SelectKey { remote, ..SelectKey::of(op) };
    let registered = |op, registration| SelectKey { registration, ..SelectKey::of(op) };
    let always = [
        SelectKey::of(Tag),
        SelectKey { burst: Burst::Yes, ..SelectKey::of(Tag) },
        SelectKey { burst: Burst::Exchange, ..SelectKey::of(Tag) },
        local(Tag, Local::Pieces),
        SelectKey::of(ActiveMessage),
        local(ActiveMessage, Local::Pieces),
        SelectKey::of(Stream),
        remote(PutGet, Remote::Allocated),
        SelectKey::of(PutGet),
        remote(Atomic, Remote::Allocated),
        SelectKey::of(Atomic),
        SelectKey::of(Fetch),
        remote(Fetch, Remote::Unaided),
    ];
    let by_registration =
        [Tag, PutGet].map(|op| [Registration::Given, Registration::Uncached].map(|it| registered(op, it)));
    let on_gpus = [local(Tag, Local::Gpu), remote(PutGet, Remote::Gpu)];
    let by_registration = lanes.registers().then_some(by_registration).into_iter().flatten().flatten();
    always
        .into_iter()
        .chain(
            lanes
                .races()
                .then(|| [Fetch, PutGet].map(|op| remote(op, Remote::Outpaced)))
                .into_iter()
                .flatten(),
        )
        .chain(by_registration)
        .chain(lanes.gpu.is_some().then_some(on_gpus).into_iter().flatten())
}
