//! Transfers whose chunks the two processes claim from a shared word, whatever copies them.

use std::collections::VecDeque;
use std::ops::Range;

use rucx_ucs::{Result, memcheck};
use rucx_uct::RemoteAddress;
use rustc_hash::FxHashMap;

use super::interface::{Release, Taken};
use super::rts;
use crate::collections::try_push;
use crate::conn::{Cx, ending, racing, send};
use crate::request::Stage;
use crate::signals::Urgency;
use crate::types::{ConnId, Protocol, RequestId};
use crate::wire::{Chunks, ClaimWord, Copier, Message, Rts, Standing, violation};

/// One side's part in copying a message.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub conn: ConnId,
    pub claim: ClaimWord,
    pub we: Copier,
    pub chunks: Chunks,
    /// The other side's request and buffer.
    theirs: RequestId,
    pub remote: RemoteAddress,
}

/// A chunk that the other side will leave to us.
pub(super) struct Chunk {
    pub id: RequestId,
    pub transfer: Transfer,
    pub range: Range<usize>,
}

#[derive(Default)]
pub(super) struct Transfers {
    all: FxHashMap<RequestId, Transfer>,
    /// Those that may have chunks left for us: receives, and the sends that only we copy.
    required: VecDeque<RequestId>,
    /// Sends that their receivers copy too. They come last: the peer cannot always help with ours in return.
    assisted: VecDeque<RequestId>,
}

impl Transfers {
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.required.len() | self.assisted.len() != 0
    }

    pub fn has(&self, id: RequestId) -> bool {
        self.all.contains_key(&id)
    }

    fn queue(&mut self, id: RequestId, we: Copier, chunks: Chunks) -> Result<()> {
        try_push(
            if we == Copier::Receiver || chunks.alone { &mut self.required } else { &mut self.assisted },
            id,
        )
    }

    fn next_up(&self) -> &VecDeque<RequestId> {
        if self.required.is_empty() { &self.assisted } else { &self.required }
    }

    fn drop_first(&mut self) {
        self.required.pop_front().or_else(|| self.assisted.pop_front());
    }

    /// Puts a peer's transfers behind the others. They keep their order, so that only its first waits for anything.
    fn postpone(&mut self, conn: ConnId) {
        let queue = if self.required.is_empty() { &mut self.assisted } else { &mut self.required };
        let mut at = 0;
        for _ in 0..queue.len() {
            if queue.get(at).and_then(|id| self.all.get(id)).is_some_and(|it| it.conn == conn) {
                let id = queue.remove(at);
                queue.extend(id);
            } else {
                at += 1;
            }
        }
    }

    fn add(&mut self, cx: &mut Cx, id: RequestId, transfer: Transfer, we_copy: bool) -> Result<()> {
        self.all.try_reserve(1)?;
        if we_copy {
            self.queue(id, transfer.we, transfer.chunks)?;
        }
        self.all.insert(id, transfer);
        if let Some(request) = cx.requests.get_mut(id) {
            request.stage = Stage::Running;
        }
        cx.signals.arm_timer(Urgency::Later);
        Ok(())
    }

    /// Starts a receive. The sender copies if it is given the address of the `sink`, and we do unless it does so alone.
    pub fn receive(
        &mut self,
        cx: &mut Cx,
        (id, conn): (RequestId, ConnId),
        (rts, claim): (Rts, ClaimWord),
        chunks: Chunks,
        sink: Option<RemoteAddress>,
    ) -> Result<()> {
        let Chunks { length, alone, by_gpu } = chunks;
        let transfer =
            Transfer { conn, claim, we: Copier::Receiver, chunks, theirs: rts.send, remote: rts.address };
        self.add(cx, id, transfer, !(alone && sink.is_some()))?;
        if let Some(address) = sink {
            send::post(
                cx,
                conn,
                Message::Rtr { send: rts.send, receive: id, address, length, alone, by_gpu },
            );
        }
        Ok(())
    }

    /// Acts on what concerns these transfers. `name` says whether an RTR is for them, and as what it counts.
    pub fn on_message(
        &mut self,
        cx: &mut Cx,
        conn: ConnId,
        message: Message,
        name: fn(Chunks) -> Option<Protocol>,
    ) -> Result<Taken> {
        let mut take = |id, we| {
            self.all
                .get(&id)
                .is_some_and(|it| (it.conn, it.we) == (conn, we))
                .then(|| self.all.remove(&id))?
        };
        match message {
            Message::Rtr { send, receive, address, length, alone, by_gpu } => {
                let chunks = Chunks { length, alone, by_gpu };
                let Some(protocol) = name(chunks) else { return Ok(Taken::No) };
                let Some(request) = rts::offered(cx, conn, send) else {
                    rts::refuse(cx, conn, receive);
                    return Ok(Taken::Yes);
                };
                let claim = request
                    .claim
                    .filter(|_| request.stage == Stage::Unmatched && length <= request.buffer.len());
                let claim = claim.ok_or_else(|| violation("it asked for a copy that was not on offer"))?;
                request.plan = request.plan.map(|plan| plan.counted_as(protocol));
                cx.has_served = true;
                self.add(
                    cx,
                    send,
                    Transfer { conn, claim, we: Copier::Sender, chunks, theirs: receive, remote: address },
                    true,
                )?;
            }
            Message::Finished { receive, failure: None } if take(receive, Copier::Receiver).is_some() => {
                complete_receive(cx, receive)
            }
            Message::Refused { receive } => {
                let Some(transfer) = take(receive, Copier::Receiver) else { return Ok(Taken::No) };
                rts::refetch(cx, receive, transfer.theirs);
            }
            Message::Ack { send, .. } | Message::RtrAm { send, .. } => {
                take(send, Copier::Sender);
                return Ok(Taken::No);
            }
            _ => return Ok(Taken::No),
        }
        Ok(Taken::Yes)
    }

    fn claim(&self, cx: &Cx, id: RequestId, transfer: Transfer) -> Option<Chunk> {
        let Transfer { conn, claim, we, chunks, .. } = transfer;
        Some(Chunk { id, transfer, range: claim.claim(rts::word(cx, conn, claim, we)?, we, chunks)? })
    }

    /// Claims a chunk of the first transfer that has any left.
    pub fn claim_first(&mut self, cx: &mut Cx) -> Option<Chunk> {
        self.claim_first_if(cx, |_, _, _| true)
    }

    /// The same, but unless that transfer `is_ready` it claims nothing, and other peers come first next time.
    pub fn claim_first_if(
        &mut self,
        cx: &mut Cx,
        mut is_ready: impl FnMut(&Cx, RequestId, Transfer) -> bool,
    ) -> Option<Chunk> {
        // While there is always something required, the sends that their receivers have finished would pile up.
        while self.assisted.front().is_some_and(|id| !self.has(*id)) {
            self.assisted.pop_front();
        }
        loop {
            let id = *self.next_up().front()?;
            if let Some(&transfer) = self.all.get(&id).filter(|_| cx.requests.get(id).is_some()) {
                if !is_ready(cx, id, transfer) {
                    self.postpone(transfer.conn);
                    return None;
                }
                if let Some(chunk) = self.claim(cx, id, transfer) {
                    return Some(chunk);
                }
                // Nobody else takes chunks of such a transfer, and no message will say what became of it.
                if transfer.we == Copier::Receiver && transfer.chunks.alone {
                    ending::abort(cx, id, rts::withdrawn(cx, transfer.conn));
                }
            }
            self.drop_first();
        }
    }

    /// Claims a chunk of each of the next `count` transfers that `fits`.
    pub fn claim_following(
        &self,
        cx: &Cx,
        count: usize,
        mut fits: impl FnMut(&Transfer) -> bool,
    ) -> impl Iterator<Item = Chunk> {
        let open = self.next_up().iter().skip(1).take(count).filter(|id| cx.requests.get(**id).is_some());
        open.filter_map(move |&id| self.claim(cx, id, *self.all.get(&id).filter(|transfer| fits(transfer))?))
    }

    /// Ends the copy of a chunk, and tells the other side if that ends the transfer. False if it had been revoked.
    pub fn release(&mut self, cx: &mut Cx, Chunk { id, transfer, .. }: &Chunk, is_copied: bool) -> bool {
        let (id, Transfer { conn, claim, we, chunks, theirs, .. }) = (*id, *transfer);
        let standing = rts::word(cx, conn, claim, we)
            .map_or(Standing::Revoked, |word| claim.release(word, we, chunks, is_copied));
        match (&standing, we) {
            (Standing::Open, _) => {}
            (Standing::Revoked, _) => ending::abort(cx, id, rts::withdrawn(cx, conn)),
            (Standing::Stopped, Copier::Sender) => send::post(cx, conn, Message::Refused { receive: theirs }),
            (Standing::Stopped, Copier::Receiver) => {
                self.all.remove(&id);
                rts::refetch(cx, id, theirs);
            }
            (Standing::Complete, Copier::Receiver) => {
                self.all.remove(&id);
                send::post(cx, conn, Message::Ack { send: theirs, failure: None });
                complete_receive(cx, id);
            }
            (Standing::Complete, Copier::Sender) => {
                self.all.remove(&id);
                send::post(cx, conn, Message::Finished { receive: theirs, failure: None });
                rts::count_copied(cx, id);
                send::complete_after_post(cx, conn, id);
            }
        }
        standing != Standing::Revoked
    }

    pub fn abort(&mut self, cx: &mut Cx, id: RequestId) -> Release {
        let Some(&Transfer { conn, claim, we, theirs, .. }) = self.all.get(&id) else { return Release::Free };
        match we {
            Copier::Receiver if stop(cx, conn, claim, we) == Release::InUse => return Release::InUse,
            Copier::Receiver => {}
            // Closing its word voids any read in progress.
            Copier::Sender => rts::refuse(cx, conn, theirs),
        }
        self.all.remove(&id);
        Release::Free
    }
}

/// Lets no more chunks be claimed. Our buffer is in use for as long as the other side lives and is in the middle of one.
pub(super) fn stop(cx: &Cx, conn: ConnId, claim: ClaimWord, we: Copier) -> Release {
    let other = if we == Copier::Sender { Copier::Receiver } else { Copier::Sender };
    let is_copying = rts::word(cx, conn, claim, we).is_some_and(|word| claim.stop(word, other));
    if is_copying && cx.link(conn).is_some_and(|link| cx.ifaces.is_alive(link.messages)) {
        Release::InUse
    } else {
        Release::Free
    }
}

/// Some of its chunks may have been copied by the sender, which Memcheck has not seen.
fn complete_receive(cx: &mut Cx, id: RequestId) {
    if let Some(filled) =
        cx.requests.get(id).and_then(|receive| Some(receive.buffer.contiguous()?.take(receive.end)))
    {
        memcheck::mark_defined(filled.span().start(), filled.len());
    }
    racing::finish(cx, id);
    ending::complete(cx, id);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_that_its_receiver_copies_too_waits_for_all_else() {
        let mut transfers = Transfers::default();
        let sides = [
            (Copier::Sender, false),
            (Copier::Receiver, false),
            (Copier::Sender, true),
            (Copier::Sender, false),
        ];
        for (number, (we, alone)) in (1..).zip(sides) {
            transfers.queue(RequestId(number), we, Chunks::new(1 << 20, alone)).unwrap();
        }
        let mut order = Vec::new();
        while transfers.is_busy() {
            order.push(transfers.next_up()[0].0);
            transfers.drop_first();
        }
        assert_eq!(order, [2, 3, 1, 4]);
    }
}
