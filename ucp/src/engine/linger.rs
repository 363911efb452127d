//! Leaving without losing what was sent.
//!
//! A socket that is closed with input unread is reset, and its peer loses what was still queued. So
//! a worker that is destroyed, or whose process exits, reads on until its output has been taken.
#![allow(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rucx_ucs::Status;
use rucx_ucs::fork::PerProcess;
use rucx_uct::{Arrival, Found};

use super::Core;
use super::block::Block;
use super::peer::PeerId;
use super::worker::{Shared, sleep_on};

/// Nothing signals that the peer's kernel has acknowledged our last bytes.
const LOOK_AGAIN: Duration = Duration::from_millis(1);

static WORKERS: PerProcess<Mutex<Vec<Weak<Shared>>>> = PerProcess::new(Mutex::default);

/// Not `atexit`: this must follow every handler and destructor that may still use a worker.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    let workers = WORKERS.get().try_lock_for(LOOK_AGAIN).map(|workers| workers.clone()).unwrap_or_default();
    for worker in workers.iter().filter_map(Weak::upgrade) {
        if let Some(mut core) = worker.core.visit(Duration::from_millis(100)) {
            // The buffers of unfinished operations may have been freed by now.
            let deadline = Instant::now() + core.context.0.tuning.linger;
            core.leave(deadline, false);
        }
    }
}

/// Has `worker` linger if the process exits before it is destroyed.
pub(super) fn enlist(worker: &Arc<Shared>) {
    let mut workers = WORKERS.get().lock();
    workers.retain(|worker| worker.strong_count() > 0);
    workers.push(Arc::downgrade(worker));
    std::hint::black_box(&AT_EXIT);
}

impl Core {
    /// Sends what is queued, cancels all else, and closes every connection.
    pub(super) fn shut_down(&mut self) {
        let deadline = Instant::now() + self.context.0.tuning.linger;
        let is_sending = |peer: &super::Peer| peer.error.is_none() && !peer.outbox.is_empty();
        let is_due =
            |peer: &super::Peer| is_sending(peer) && (peer.link.is_some() || peer.outbox.has_operations());
        while !self.is_shut_down
            && self.peers.iter().any(|(_, peer)| is_due(peer))
            && Instant::now() < deadline
        {
            if self.do_chores() + self.advance() == 0 && self.arm_transports() {
                sleep_on(&[&self.poller], Some(LOOK_AGAIN));
            }
        }
        self.leave(deadline, true);
    }

    fn leave(&mut self, deadline: Instant, has_buffers: bool) {
        if std::mem::replace(&mut self.is_shut_down, true) {
            return;
        }
        let gone = Status::Canceled.because("the worker has shut down");
        self.wireup.close_doors();
        let mut leaving: Vec<_> = self.peers.iter().map(|(id, _)| id).collect();
        if !has_buffers {
            // Finishing a message would read its buffer. Its receiver is told of our death instead.
            let is_cut =
                |core: &Core, id| core.peers.get(id).is_some_and(|peer| peer.outbox.is_mid_request());
            leaving.iter().for_each(|&id| {
                if is_cut(self, id) {
                    self.cut_short(id)
                }
            });
        }
        self.abort_all(|_| true, &gone);
        while {
            self.discard_input(&gone);
            leaving.retain(|&id| !self.take_leave(id));
            !leaving.is_empty() && Instant::now() < deadline
        } {
            self.do_chores();
            sleep_on(&[&self.poller], Some(LOOK_AGAIN));
        }
        for id in leaving {
            if let Some(peer) = self.peers.get(id) {
                rucx_ucs::warn!(
                    "{peer} has not taken all that was sent to it; UCX_LINGER sets how long to wait"
                );
            }
        }
        let mut cursor = 0;
        while let Some(id) = self.peers.next_where(&mut cursor, |peer| peer.error.is_none()) {
            self.fail_peer(id, gone.clone());
        }
        self.events.clear();
        for (lane, count) in &self.sent_to_departed {
            rucx_ucs::info!("sent {count} messages over {lane}");
        }
    }

    fn cut_short(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get_mut(id) {
            (peer.outbox, peer.was_told_goodbye, peer.is_muted) = (Default::default(), true, true);
        }
    }

    fn discard_input(&mut self, gone: &rucx_ucs::Error) {
        self.poll_descriptors();
        let (mut arrival, scratch) = (Arrival::default(), Block::new(16 << 10).unwrap_or_default());
        for index in 0..self.receiving.all().len() {
            let iface = self.receiving.all()[index].index();
            // A peer that never stops sending must not keep us here.
            for _ in 0..1024 {
                let found = self.ifaces[iface].receive(&mut arrival);
                let id = PeerId(arrival.peer.0);
                let Some(peer) = self.peers.get_mut(id).filter(|_| found != Found::Nothing) else { break };
                let left = &mut peer.inflow.left;
                match (found, &peer.link) {
                    (Found::Message, _) => *left = arrival.total.saturating_sub(arrival.part.len()),
                    (Found::More, _) => *left = left.saturating_sub(arrival.part.len()),
                    (Found::Readable, Some(link)) => {
                        let room = [scratch.span().take(*left)];
                        // SAFETY: the block is ours.
                        *left -= unsafe { self.ifaces[iface].read_into(link.messages.ep, &room) };
                    }
                    _ => self.fail_peer(id, gone.clone()),
                }
            }
        }
    }
}
