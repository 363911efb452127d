//! What a worker keeps for its counters and completion queues, so that it can tell them as operations end.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rucx_ucs::futex::Mutex;
use rucx_ucs::{Error, Status};
use slotmap::SlotMap;

use crate::raw::{Access, RegionId, RemoteAccess};

slotmap::new_key_type! {
    pub struct CounterId;
    pub struct QueueId;
    /// A request that a queue holds.
    pub struct HeldId;
}

/// Who hears of one operation's end.
#[derive(Default)]
pub struct Subscribers {
    pub counter: Option<CounterId>,
    /// For a counted receive.
    pub receipt: Option<Arc<Receipt>>,
    pub queue: Option<QueueEntry>,
}

impl Subscribers {
    pub fn or(self, earlier: Subscribers) -> Subscribers {
        Subscribers {
            counter: self.counter.or(earlier.counter),
            receipt: self.receipt.or(earlier.receipt),
            queue: self.queue.or(earlier.queue),
        }
    }
}

/// Whether a counter has told the program of a receive's end. Once it has, the count stands.
pub struct Receipt {
    counter: CounterId,
    /// The counter's, which this may outlive.
    readings: Arc<AtomicU64>,
    stage: Mutex<Stage>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    Undone,
    Counted { readings: u64, is_success: bool },
}

impl Receipt {
    /// Notes the end of the receive. False if it has been undone.
    fn count(&self, is_success: bool) -> bool {
        let mut stage = self.stage.lock();
        if *stage == Stage::Running {
            *stage = Stage::Counted { readings: self.readings.load(Ordering::Relaxed), is_success };
        }
        *stage != Stage::Undone
    }
}

/// A request's place in a queue.
#[derive(Clone, Copy)]
pub struct QueueEntry {
    pub queue: QueueId,
    pub held: HeldId,
    /// Whether only a failure gives an entry.
    pub is_quiet: bool,
}

#[derive(Default)]
pub struct Counts {
    pub successes: u64,
    pub failures: u64,
    /// The first failure since a wait last gave one.
    pub unreported: Option<Error>,
    pub regions: HashMap<RegionId, Access>,
    /// How often the program has been given a count.
    readings: Arc<AtomicU64>,
}

impl Counts {
    pub fn note_reading(&mut self) -> &mut Counts {
        self.readings.fetch_add(1, Ordering::Relaxed);
        self
    }

    fn add(&mut self, error: Option<&Error>) {
        match error {
            None => self.successes += 1,
            Some(error) => {
                self.failures += 1;
                self.unreported.get_or_insert_with(|| error.clone());
            }
        }
    }
}

/// A queue's ended requests. Both lists have room for all that it holds.
#[derive(Default)]
pub struct Ended {
    pub due: VecDeque<HeldId>,
    /// Those that give no entry.
    pub spent: Vec<HeldId>,
    pub takes_puts: bool,
    /// Requests and peers' puts take turns, so that a flood of one cannot hide the other.
    pub is_puts_turn: bool,
}

#[derive(Default)]
pub struct Observers {
    pub counters: SlotMap<CounterId, Counts>,
    pub queues: SlotMap<QueueId, Ended>,
}

impl Observers {
    pub fn tell(&mut self, subscribers: Subscribers, error: Option<&Error>) {
        let stands = subscribers.receipt.is_none_or(|receipt| receipt.count(error.is_none()));
        if let Some(counts) = subscribers.counter.and_then(|id| self.counters.get_mut(id)) {
            if stands { counts.add(error) } else { counts.add(Some(&Status::Canceled.into())) }
        }
        match subscribers.queue.and_then(|entry| Some((entry, self.queues.get_mut(entry.queue)?))) {
            Some((entry, ended)) if entry.is_quiet && error.is_none() => ended.spent.push(entry.held),
            Some((entry, ended)) => ended.due.push_back(entry.held),
            None => {}
        }
    }

    pub fn receipt(&self, counter: CounterId) -> Arc<Receipt> {
        let readings = self.counters[counter].readings.clone();
        Arc::new(Receipt { counter, readings, stage: Mutex::new(Stage::Running) })
    }

    /// Has a receive counted as cancelled. False if the program has already heard otherwise.
    pub fn undo(&mut self, receipt: &Receipt) -> bool {
        let mut stage = receipt.stage.lock();
        if let Stage::Counted { readings, is_success } = *stage {
            if readings != receipt.readings.load(Ordering::Relaxed) {
                return false;
            }
            if let Some(counts) = self.counters.get_mut(receipt.counter).filter(|_| is_success) {
                counts.successes -= 1;
                counts.add(Some(&Status::Canceled.into()));
            }
        }
        *stage = Stage::Undone;
        true
    }

    pub fn count(&mut self, done: &RemoteAccess) {
        for counts in self.counters.values_mut() {
            let watched = counts.regions.get(&done.region);
            counts.successes += u64::from(watched.is_some_and(|access| access.intersects(done.access)));
        }
    }
}
