//! Counters that one worker writes, without a locked instruction, and the tree reads.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::sync::Mutex;
use rucx_ucs::tree::Dir;

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline(always)]
    pub fn add(&self, amount: usize) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount as u64), Relaxed);
    }

    pub fn set(&self, amount: usize) {
        self.0.store(amount as u64, Relaxed);
    }
}

macro_rules! counters {
    ($($name:ident),*) => {
        #[derive(Default)]
        #[repr(align(64))]
        pub struct Counters {
            $(pub $name: Counter,)*
        }

        impl AllCounters {
            pub fn describe(&self, dir: &mut Dir) {
                let all = self.0.lock();
                $(dir.file(stringify!($name), all.iter().map(|counters| counters.$name.0.load(Relaxed)).sum::<u64>());)*
            }
        }
    };
}

counters!(
    connections,
    connections_by_rdma_cm,
    draining_pairs,
    interruptions,
    resumptions,
    given_up_pairs,
    rerouted_bytes,
    doorbells,
    requests,
    signalled_requests,
    inline_requests,
    sent_bytes,
    received_bytes,
    read_bytes,
    written_bytes,
    atomics
);

/// The counters of a device's interfaces, past and present.
#[derive(Default)]
pub struct AllCounters(Mutex<Vec<Arc<Counters>>>);

impl AllCounters {
    /// One that nobody else is writing.
    pub fn claim(&self) -> Arc<Counters> {
        let mut all = self.0.lock();
        let index = all.iter().position(|counters| Arc::strong_count(counters) == 1).unwrap_or(all.len());
        if index == all.len() {
            all.push(Arc::default());
        }
        all[index].clone()
    }
}
