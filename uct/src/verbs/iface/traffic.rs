//! The data path. Nothing here allocates, locks or calls the kernel while connections are healthy.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};

use super::lifecycle::Live;
use crate::tcp::liveness::{is_partitioned, unacknowledged};
use crate::verbs::abi::ibv_wc;
use crate::verbs::abi::ibv_wc_status::*;
use crate::verbs::address::Envelope;
use crate::verbs::connection::Phase;
use crate::verbs::library::text;
use crate::verbs::outbox::RequestName;
use crate::verbs::queues::{BATCH, QpNumber, Segment};
use crate::verbs::refusal;
use crate::{
    Bytes, Completion, Endpoint, Header, Packet, Polled, Posted, Sent, Span, Target, TransferToken, Work,
};

/// This many messages to one peer leave one by one between two rounds of receiving. The rest share segments.
const PROMPT_MESSAGES: u32 = 4;

impl Live {
    /// Posts what is staged.
    #[inline]
    pub fn ring(&mut self) {
        if let Some(connection) = self.outbox.owner().and_then(|ep| self.connections.get_mut(ep))
            && let Err(error) = self.outbox.ring(connection)
        {
            let ep = connection.ep;
            self.fail(ep, error);
        }
    }

    /// Makes the batch available to `ep`.
    #[inline(always)]
    fn turn_to(&mut self, ep: Endpoint) {
        if self.outbox.owner().is_some_and(|owner| owner != ep) || self.outbox.is_full() {
            self.ring();
        }
    }

    /// Posts a whole message at once, unless it is part of a burst, which does better to share segments.
    #[inline]
    pub fn write_short(&mut self, ep: Endpoint, kind: u8, word: u64, data: Bytes<'_>) -> bool {
        self.turn_to(ep);
        let Some(connection) = self.connections.get_mut(ep) else { return false };
        let is_in_burst = connection.burst.0 == self.round && connection.burst.1 >= PROMPT_MESSAGES;
        !is_in_burst
            && self.outbox.reserve_short(connection, data.len())
            && self.write(ep, Some((&Header::new(kind, [word]), data.len())), &[data]).is_some()
    }

    #[inline]
    pub fn write(
        &mut self,
        ep: Endpoint,
        start: Option<(&Header, usize)>,
        parts: &[Bytes<'_>],
    ) -> Option<Sent> {
        self.turn_to(ep);
        let connection = self.connections.get_mut(ep)?;
        let Some(bytes) = self.outbox.write(connection, start, parts) else {
            self.refused = true;
            self.ring();
            return None;
        };
        if connection.count_in_burst(self.round) > PROMPT_MESSAGES && !self.outbox.has_several() {
            return Some(Sent {
                bytes,
                buffered: (connection.posted < connection.staged).then_some(connection.staged),
            });
        }
        self.ring();
        Some(Sent { bytes, buffered: None })
    }

    /// # Safety
    /// As for `Rma::post`.
    #[inline]
    pub unsafe fn post(
        &mut self,
        ep: Endpoint,
        work: Work,
        at: Target,
        token: TransferToken,
    ) -> Result<Posted> {
        self.turn_to(ep);
        let connection = self.connections.get_mut(ep).ok_or(Status::NotConnected)?;
        if let Some(error) = &connection.error {
            return Err(error.clone());
        }
        // SAFETY: the caller's promise.
        let posted = unsafe { self.outbox.transfer(connection, work, at, token) }?;
        self.refused |= posted == Posted::NoRoom;
        Ok(posted)
    }

    #[inline]
    pub fn completed(&mut self) -> Option<Completion> {
        self.outbox.completed.pop_front()
    }

    /// Whether all that `ep` has sent is acknowledged, or never will be.
    pub fn finish(&mut self, ep: Endpoint) -> bool {
        self.ring();
        if let Some(connection) = self.connections.get_mut(ep).filter(|connection| connection.unsignalled > 0)
        {
            self.outbox.write_marker(connection);
            self.ring();
        }
        self.poll_all();
        self.bury();
        self.resolve_refusals();
        self.connection(ep).is_none_or(|connection| connection.requests.is_empty())
    }

    /// Takes one batch of completions, and says how many there were.
    #[inline]
    fn poll(&mut self) -> usize {
        let mut buffer = [const { MaybeUninit::uninit() }; BATCH];
        let completions = self.completions.poll(&mut buffer);
        for completion in completions {
            match RequestName::unpack(completion.wr_id) {
                Some(name) => self.on_request(name, completion),
                None => self.on_receive(Segment(completion.wr_id as u32), completion),
            }
        }
        completions.len()
    }

    /// Empties the completion queue. That ends, since nothing is posted meanwhile.
    pub(super) fn poll_all(&mut self) -> bool {
        std::iter::repeat_with(|| self.poll()).take_while(|count| *count > 0).count() > 0
    }

    #[inline(always)]
    fn on_request(&mut self, name: RequestName, completion: &ibv_wc) {
        let Some(connection) = self.connections.get_mut(name.ep).filter(|connection| !connection.has_erred)
        else {
            return;
        };
        // A flush says nothing of the unsignalled requests before it.
        if completion.status != IBV_WC_WR_FLUSH_ERR {
            self.outbox.retire(connection, name, completion.status == IBV_WC_SUCCESS);
        }
        if completion.status != IBV_WC_SUCCESS {
            connection.has_erred = true;
            let is_refusal = matches!(completion.status, IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR);
            let error = self.failure(completion);
            match self
                .connections
                .get_mut(name.ep)
                .filter(|c| is_refusal && c.control.is_some() && c.pair.is_some())
            {
                Some(connection) => {
                    (connection.phase, connection.refusal) =
                        (Phase::Refused, Some((error, Instant::now() + refusal::LAG)));
                    self.refusing.push(name.ep);
                }
                None => self.failing.push((name.ep, error)),
            }
        }
    }

    #[inline(always)]
    fn on_receive(&mut self, segment: Segment, completion: &ibv_wc) {
        let from = QpNumber(completion.qp_num);
        if completion.status != IBV_WC_SUCCESS {
            let concerned = self
                .connections
                .iter_mut()
                .find(|(_, connection)| connection.number == from)
                .map(|(ep, _)| ep);
            self.failing.extend(concerned.zip(Some(self.failure(completion))));
            return self.inbox.recycle(segment);
        }
        let envelope = Envelope::unpack(completion.imm_data);
        let Some(connection) =
            self.connections.get_mut(envelope.to).filter(|connection| connection.number == from)
        else {
            return self.inbox.recycle(segment);
        };
        connection.credits = connection.credits.saturating_add(envelope.credits);
        if connection.phase == Phase::Connecting {
            connection.phase = Phase::Open;
        }
        match completion.byte_len as usize {
            0 => self.inbox.recycle(segment),
            len => {
                self.tally.received_bytes.add(len);
                self.inbox.deliver(envelope.to, segment, len);
            }
        }
    }

    #[cold]
    fn failure(&self, completion: &ibv_wc) -> Error {
        let (status, meaning) = match completion.status {
            IBV_WC_RETRY_EXC_ERR => (
                Status::EndpointTimeout,
                "; the peer is gone, or the fabric does not reach it (UCX_TLS=^rc avoids it)",
            ),
            IBV_WC_REM_ACCESS_ERR => {
                (Status::InvalidAddr, "; the key is wrong or stale, or does not cover the access")
            }
            _ => (Status::Io, ""),
        };
        // SAFETY: the library returns a static string for any status.
        let what = unsafe { text((self.device.ibv.ibv_wc_status_str)(completion.status)) };
        status.because(format!("{} reports: {what}{meaning}", self.device.name))
    }

    /// Only a call that gives no packet returns buffers to the device, so the last batch's parts stay intact.
    #[inline(never)]
    pub fn receive(&mut self, out: &mut [Packet]) -> Polled {
        if !std::mem::replace(&mut self.in_round, true) {
            self.ring();
            (self.round, self.refused) = (self.round + 1, false);
            if self.poll() > 0 && !self.failing.is_empty() {
                self.bury();
            }
            if !self.refusing.is_empty() {
                self.resolve_refusals();
            }
        }
        let mut count = 0;
        while count < out.len()
            && let Some(delivery) = self.inbox.arrived.front_mut()
        {
            let (ep, segment) = (delivery.ep, delivery.segment);
            if let Some(connection) = self.connections.get_mut(ep) {
                // SAFETY: the device has written these bytes, and gets the segment back only once they are read.
                let mut bytes =
                    unsafe { std::slice::from_raw_parts(delivery.unread.start(), delivery.unread.len()) };
                let Ok(taken @ 1..) =
                    connection.deframer.take(&mut bytes, connection.peer, &mut out[count..])
                else {
                    self.fail(ep, Status::Io.because("the peer sent a malformed segment"));
                    self.inbox.discard(ep);
                    continue;
                };
                (delivery.unread, count) = (Span::of(bytes), count + taken);
                if !bytes.is_empty() {
                    continue;
                }
                connection.owed = connection.ours.window.get().min(connection.owed + 1);
                if connection.owes_much() && !std::mem::replace(&mut connection.owing, true) {
                    self.owing.push(ep);
                }
            }
            self.inbox.arrived.pop_front();
            self.inbox.recycle(segment);
        }
        if let Some(packet) = out.get_mut(count)
            && let Some(connection) = self.ending.pop_front().and_then(|ep| self.connections.get(ep))
        {
            packet.set_closed(connection.peer, connection.error.clone());
            count += 1;
        }
        if count == 0 {
            self.settle();
            self.in_round = false;
        }
        Polled { count, has_more: count > 0 }
    }

    /// Gives buffers back to the device and credits back to the peers, and posts what is staged.
    #[inline]
    fn settle(&mut self) {
        if let Err(error) = self.inbox.replenish() {
            self.endpoints().into_iter().for_each(|ep| self.fail(ep, error.clone()));
        }
        self.ring();
        if !self.owing.is_empty() {
            self.pay_credits();
        }
    }

    pub(super) fn pay_credits(&mut self) {
        self.ring();
        for index in (0..self.owing.len()).rev() {
            let Some(connection) = self.connections.get_mut(self.owing[index]) else { continue };
            if !connection.owes_much() || connection.error.is_some() || self.outbox.write_credits(connection)
            {
                connection.owing = false;
                self.owing.swap_remove(index);
                self.ring();
            }
        }
    }

    pub fn clear_wakes(&self) {
        self.completions.clear_wakes();
    }

    pub fn arm(&mut self) -> bool {
        self.settle();
        let armed = self.completions.arm();
        // What completed before the arming will wake nobody.
        let has_room = self.poll_all() && (self.refused || !self.owing.is_empty());
        self.bury();
        armed
            && !has_room
            && self.inbox.arrived.is_empty()
            && self.outbox.completed.is_empty()
            && self.ending.is_empty()
            // Nothing would wake us when a refusal's time is up.
            && self.refusing.is_empty()
    }

    /// Only credits tell that the peer has read, and they come late. So it is woken once for
    /// whatever is new, and for as long as it holds all our credits.
    pub fn nudge(&mut self, ep: Endpoint, partition_timeout: Duration) -> bool {
        let Some(connection) = self.connections.get_mut(ep) else { return false };
        // Unanswered wake-ups suspend the socket's keep-alive, and the queue pair may be idle.
        if connection.control.as_ref().is_some_and(|control| is_partitioned(control, partition_timeout)) {
            self.fail(ep, Status::EndpointTimeout.because("its host has stopped answering"));
            return false;
        }
        let is_new = std::mem::replace(&mut connection.nudged, connection.staged) != connection.staged;
        let is_new = is_new || connection.credits == 0 && connection.phase == Phase::Open;
        connection.control.iter().filter(|_| is_new).for_each(|control| control.wake());
        // Only a later call can find that a wake-up stays unanswered.
        is_new || connection.control.as_deref().is_some_and(|control| unacknowledged(control) > 0)
    }
}
