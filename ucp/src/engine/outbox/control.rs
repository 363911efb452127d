//! Control messages, which never wait for credit.
#![allow(unsafe_code)]

use std::ops::Range;

use rucx_ucs::Result;

use super::{Control, Rest};
use crate::engine::buffer::Bytes;
use crate::engine::channels::Channel;
use crate::engine::credit::OVERHEAD;
use crate::engine::peer::PeerId;
use crate::engine::request::Stage;
use crate::engine::service::Urgency;
use crate::engine::types::RequestId;
use crate::engine::wire::Message;
use crate::engine::{Core, try_push};

impl Core {
    /// Tells a peer that an endpoint has been closed. Those that must wait share their messages.
    pub(in crate::engine) fn post_closed(&mut self, id: PeerId, channel: Channel) {
        if !self.send_closed(id, channel..channel.next())
            && let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.error.is_none() && !peer.is_muted)
        {
            peer.outbox.closed.insert(channel..channel.next());
            peer.outbox.is_clear = false;
            self.mark_busy(id, Urgency::Later);
        }
    }

    pub(super) fn send_closed(&mut self, id: PeerId, Range { start, end }: Range<Channel>) -> bool {
        let is_sent = self.post_now(id, Message::Closed { start, end });
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.tally.closes_sent += u64::from(is_sent));
        is_sent
    }

    /// Sends a control message if it can leave at once.
    pub(in crate::engine) fn post_now(&mut self, id: PeerId, message: Message) -> bool {
        self.peers
            .get(id)
            .is_some_and(|peer| peer.error.is_none() && !peer.is_muted && peer.outbox.takes_control())
            && self.send_control(id, message, Bytes::of(&[])).is_some()
    }

    /// Sends a control message, now or as soon as there is room.
    #[inline]
    pub(in crate::engine) fn post(&mut self, peer: PeerId, message: Message) {
        self.post_with(peer, message, Bytes::of(&[]));
    }

    #[inline(never)]
    pub(in crate::engine) fn post_with(&mut self, id: PeerId, message: Message, payload: Bytes<'_>) {
        if let Err(error) = self.try_post(id, message, payload) {
            self.doom(id, error);
        }
        if let Message::Done { send, .. } = message {
            self.forget_offer(id, send);
        }
        use Message::{Answer, Credit, Done, Finished, Goodbye, Halt, Refusal, Return, Stay};
        let is_reply =
            matches!(message, Answer { .. } | Done { .. } | Finished { .. } | Stay {} | Goodbye { .. });
        if !is_reply && !matches!(message, Credit { .. } | Refusal { .. } | Return { .. } | Halt { .. }) {
            self.await_peer(id);
        }
    }

    fn try_post(&mut self, id: PeerId, message: Message, payload: Bytes<'_>) -> Result<()> {
        if self.peers.get(id).is_none_or(|peer| peer.error.is_some() || peer.is_muted) {
            return Ok(());
        }
        let may_go = self.peers.get(id).is_some_and(|peer| peer.outbox.takes_control());
        let sent = if may_go { self.send_control(id, message, payload) } else { None };
        let Some(peer) = self.peers.get_mut(id) else { return Ok(()) };
        match sent {
            Some(sent) if sent == payload.len() => return Ok(()),
            Some(sent) => {
                peer.outbox.rest = Some(Rest::Owned { block: payload.skip(sent).to_block()?, at: 0 })
            }
            None => {
                try_push(
                    &mut peer.outbox.control,
                    Control { message, payload: payload.to_block()?, then: None },
                )?;
                peer.outbox.answer_bytes += answer_cost(message, payload.len());
            }
        }
        peer.outbox.is_clear = false;
        self.mark_busy(id, Urgency::Later);
        Ok(())
    }

    /// Ends a request once the control message just posted is safe from this process's death.
    pub(in crate::engine) fn complete_after_post(&mut self, peer: PeerId, id: RequestId) {
        match (
            self.peers.get_mut(peer).and_then(|peer| peer.outbox.control.back_mut()),
            self.requests.get_mut(id),
        ) {
            (Some(control), Some(request)) => (control.then, request.stage) = (Some(id), Stage::Sending),
            _ => self.complete(id),
        }
    }

    /// How much of the payload the transport took, if it took the message.
    fn send_control(&mut self, id: PeerId, message: Message, payload: Bytes<'_>) -> Option<usize> {
        let link = self.peers.get(id)?.link.as_ref()?;
        let (lane, (_, method)) = (link.messages, link.tables.eager(payload.len()));
        let iface = &mut self.ifaces[lane.iface.index()];
        // SAFETY: `Bytes` are readable.
        let sent =
            unsafe { iface.send(lane.ep, &message.header(), &[payload.span()], payload.len(), method) }?;
        self.note_held(id, sent);
        Some(sent.bytes)
    }

    pub(super) fn send_queued_control(&mut self, id: PeerId, control: Control) -> Option<bool> {
        let sent = self.send_control(id, control.message, Bytes::of(&control.payload));
        let outbox = &mut self.peers.get_mut(id)?.outbox;
        let Some(at) = sent else {
            outbox.control.push_front(control);
            return None;
        };
        outbox.answer_bytes -= answer_cost(control.message, control.payload.len());
        if at < control.payload.len() {
            outbox.rest = Some(Rest::Owned { block: control.payload, at });
        }
        control.then.into_iter().for_each(|request| self.complete(request));
        Some(true)
    }
}

fn answer_cost(message: Message, payload: usize) -> usize {
    if matches!(message, Message::Answer { .. }) { payload + OVERHEAD } else { 0 }
}
