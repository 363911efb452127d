//! Leaving without losing what was sent.
//!
//! A socket that is closed with input unread is reset, and its peer loses what was still queued. So
//! a worker that is destroyed, or whose process exits, reads on until its output has been taken.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rucx_ucs::fork::PerProcess;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Error, Status};
use rucx_uct::{Arrival, Found};

use super::Core;
use super::block::Block;
use super::peer::PeerId;
use super::request::{Job, Owner, Request};
use super::worker::{Shared, sleep_on};

/// Nothing signals that the peer's kernel has acknowledged our last bytes.
const LOOK_AGAIN: Duration = Duration::from_millis(1);

/// For how long an exiting process waits for another thread to leave a worker.
const PATIENCE: Duration = Duration::from_secs(2);

/// One peer that has used up all the time must not cost the others their goodbyes.
const FOR_GOODBYES: Duration = Duration::from_millis(100);

pub(super) static WORKERS: PerProcess<Mutex<Vec<Weak<Shared>>>> = PerProcess::new(Mutex::default);

/// Not `atexit`: this must follow every handler and destructor that may still use a worker.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    let workers = WORKERS.get().try_lock_for(PATIENCE).map(|workers| workers.clone()).unwrap_or_default();
    for worker in workers.iter().filter_map(Weak::upgrade) {
        match worker.core.lock_remote(PATIENCE) {
            Some(mut core) => core.exit(),
            None => rucx_ucs::warn!(
                "the process is exiting during a call on worker {}, so what that has yet to send is lost",
                worker.name
            ),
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

fn gone() -> Error {
    Status::Canceled.because("the worker has shut down")
}

impl Core {
    /// Delivers what is open, cancels all else, and closes every connection.
    pub(super) fn shut_down(&mut self) {
        if !self.is_shut_down {
            let linger = self.context.0.tuning.linger;
            let deadline = Instant::now() + linger;
            self.is_leaving = true;
            self.deliver_rest(deadline);
            self.leave(deadline.max(Instant::now() + linger.min(FOR_GOODBYES)));
        }
    }

    /// The same as the process exits, when the program's buffers may have been freed.
    fn exit(&mut self) {
        self.is_leaving = true;
        let is_kept = |request: &Request| matches!(request.owner, Owner::Library | Owner::Promised);
        let kept: HashSet<_> = self
            .requests
            .iter()
            .filter(|(_, request)| is_kept(request))
            .map(|(_, request)| request.peer)
            .collect();
        let mut cursor = 0;
        while let Some(id) = self.peers.next_where(&mut cursor, |peer| peer.outbox.is_mid_request()) {
            // Finishing a message reads its buffer, which only a completed send behind it is worth.
            if !kept.contains(&id) {
                self.cut_short(id);
            }
        }
        self.abort_all(|request| !is_kept(request) && !matches!(request.job, Job::Close), &gone());
        self.shut_down();
    }

    fn deliver_rest(&mut self, deadline: Instant) {
        let mut cursor = 0;
        while let Some(ep) =
            self.endpoints.next_where(&mut cursor, |endpoint| endpoint.ledger.first().is_some())
        {
            self.want_all_delivered(ep);
        }
        // What it has sent to itself goes with it either way.
        let own = self.by_worker.get(&self.wireup.address.worker_id()).copied();
        let is_due = |request: &Request| request.is_undelivered() && Some(request.peer) != own;
        cursor = 0;
        while let Some(id) = self.requests.next_where(&mut cursor, is_due) {
            while self.requests.get(id).is_some_and(is_due) && Instant::now() < deadline {
                if self.do_chores() + self.advance() == 0 && self.arm_transports() {
                    sleep_on(&[&self.poller], Some(LOOK_AGAIN));
                }
            }
        }
    }

    fn leave(&mut self, deadline: Instant) {
        let gone = gone();
        self.is_shut_down = true;
        self.wireup.close_doors();
        let mut leaving: Vec<_> = self.peers.iter().map(|(id, _)| id).collect();
        // Closes last, since a send counts as lost only while it has its endpoint.
        self.abort_all(|request| !matches!(request.job, Job::Close), &gone);
        self.abort_all(|_| true, &gone);
        let mut cursor = 0;
        while let Some(ep) = self.endpoints.next_where(&mut cursor, |endpoint| endpoint.stream_cut.is_some())
        {
            self.tell_of_cut(ep);
        }
        while {
            self.discard_input(&gone);
            leaving.retain(|&id| !self.take_leave(id));
            !leaving.is_empty() && Instant::now() < deadline
        } {
            self.do_chores();
            sleep_on(&[&self.poller], Some(LOOK_AGAIN));
        }
        for id in leaving {
            if let Some((peer, link)) = self.peers.get(id).and_then(|peer| Some((peer, peer.link.as_ref()?)))
            {
                let in_transport = self.ifaces[link.messages.iface.index()].bytes_at_risk(link.messages.ep);
                rucx_ucs::warn!(
                    "{peer} has not taken all that was sent to it, and may lose up to {} bytes; UCX_LINGER sets how \
                     long to wait",
                    in_transport + peer.outbox.owned_bytes()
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

    fn discard_input(&mut self, gone: &Error) {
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
