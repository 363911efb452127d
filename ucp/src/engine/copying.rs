//! Copying the chunks of large messages between two processes.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;

use rucx_ucs::{Result, Status, memcheck};
use rucx_uct::{MAX_IOV, RemoteAddress, Side, Span};

use super::peer::PeerId;
use super::rendezvous::Transfer;
use super::request::Stage;
use super::transfer::{Chunks, Copier, Standing};
use super::types::RequestId;
use super::wire::Message;
use super::{Core, try_push};

/// The messages of a burst share a system call, up to so many and so much.
const MESSAGES_AT_ONCE: usize = 8;
const BYTES_AT_ONCE: usize = 256 << 10;
const _: () = assert!(MESSAGES_AT_ONCE <= MAX_IOV);

/// The transfers that may have chunks left for us.
#[derive(Default)]
pub(super) struct Copying {
    /// Receives, and the sends that only we copy.
    duties: VecDeque<RequestId>,
    /// Sends that their receivers copy too. They come last: the peer cannot always help with our duties in return.
    favours: VecDeque<RequestId>,
}

impl Copying {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.duties.len() | self.favours.len() == 0
    }

    pub fn add(&mut self, id: RequestId, copier: Copier, chunks: Chunks) -> Result<()> {
        let is_duty = copier == Copier::Receiver || chunks.alone;
        try_push(if is_duty { &mut self.duties } else { &mut self.favours }, id)
    }

    fn next_up(&self) -> &VecDeque<RequestId> {
        if self.duties.is_empty() { &self.favours } else { &self.duties }
    }

    fn drop_first(&mut self) {
        self.duties.pop_front().or_else(|| self.favours.pop_front());
    }
}

/// A chunk that the other side will leave to us.
struct Claim {
    id: RequestId,
    peer: PeerId,
    transfer: Transfer,
    chunk: Range<usize>,
}

impl Core {
    /// Copies a chunk of the first transfer that has any left, with those that can go along. Non-zero if it did.
    #[inline(never)]
    pub(super) fn copy_chunk(&mut self) -> usize {
        // Under unending duties, the sends that their receivers have finished would pile up.
        while self.copying.favours.front().is_some_and(|id| self.requests.get(*id).is_none()) {
            self.copying.favours.pop_front();
        }
        while let Some(&id) = self.copying.next_up().front() {
            if let Some((peer, transfer)) = self.transfer_of(id) {
                if let Some(first) = self.claim(id, peer, transfer) {
                    self.copy_from(first);
                    return 1;
                }
                // Nobody else takes chunks of such a transfer, and no message will say what became of it.
                if transfer.copier == Copier::Receiver && transfer.chunks.alone {
                    self.abort(id, self.withdrawn(peer));
                }
            }
            self.copying.drop_first();
        }
        0
    }

    fn transfer_of(&self, id: RequestId) -> Option<(PeerId, Transfer)> {
        let request = self.requests.get(id)?;
        if let Stage::Copying(transfer) = request.stage { Some((request.peer, transfer)) } else { None }
    }

    fn claim(&self, id: RequestId, peer: PeerId, transfer: Transfer) -> Option<Claim> {
        let Transfer { share, copier, chunks, .. } = transfer;
        let chunk = share.claim(self.shared_word(peer, share, copier)?, copier, chunks)?;
        Some(Claim { id, peer, transfer, chunk })
    }

    fn copy_from(&mut self, first: Claim) {
        let mut claims = [const { None }; MESSAGES_AT_ONCE];
        claims[1..].iter_mut().zip(self.claim_after(&first)).for_each(|(place, claim)| *place = Some(claim));
        claims[0] = Some(first);
        // If they fail together, each finds out whether the fault is its own.
        let is_done = claims[1].is_some() && self.copy_on_host(claims.iter().flatten()).is_ok();
        // Acting on one may wait for the peer, so all are released first.
        let ends = claims.map(|claim| {
            let claim @ Claim { id, peer, transfer, .. } = &claim?;
            let Transfer { share, copier, chunks, remote, .. } = *transfer;
            let copied = match chunks.by_gpu {
                true => self.copy_on_gpu(*id, (share, copier), claim.chunk.clone(), remote),
                false if is_done => Ok(()),
                false => self.copy_on_host([claim]),
            };
            let standing =
                share.release(self.shared_word(*peer, share, copier)?, copier, chunks, copied.is_ok());
            Some((*id, *peer, *transfer, standing, copied))
        });
        for (id, peer, transfer, standing, copied) in ends.into_iter().flatten() {
            if let Some(error) =
                copied.err().filter(|_| standing != Standing::Revoked && !transfer.chunks.by_gpu)
            {
                self.drop_copier(peer, &error);
            }
            self.after_chunk(id, peer, transfer, standing);
        }
    }

    /// Claims the short transfers that follow the first and go the same way.
    fn claim_after(&self, first: &Claim) -> impl Iterator<Item = Claim> {
        let (way, mut bytes) = ((first.peer, first.transfer.copier), first.chunk.len());
        let may_share = |transfer: &Transfer| transfer.share.in_burst && !transfer.chunks.by_gpu;
        let others = self.copying.next_up().iter().skip(1).take(if may_share(&first.transfer) {
            2 * MESSAGES_AT_ONCE
        } else {
            0
        });
        others.filter_map(move |&id| {
            let (peer, transfer) = self.transfer_of(id)?;
            let fits = (peer, transfer.copier) == way && bytes + transfer.chunks.length <= BYTES_AT_ONCE;
            (fits && may_share(&transfer))
                .then(|| self.claim(id, peer, transfer))?
                .inspect(|claim| bytes += claim.chunk.len())
        })
    }

    /// The claims must go the same way.
    fn copy_on_host<'a>(&mut self, claims: impl IntoIterator<Item = &'a Claim>) -> Result<()> {
        let (mut pieces, mut count, mut way) = ([(Span::EMPTY, RemoteAddress(0)); MESSAGES_AT_ONCE], 0, None);
        for (piece, Claim { id, peer, transfer, chunk }) in pieces.iter_mut().zip(claims) {
            let memory = self.requests.get(*id).and_then(|request| request.buffer.contiguous());
            let here = memory.ok_or(Status::Unsupported)?.skip(chunk.start).take(chunk.len());
            *piece = (here, transfer.remote.offset(chunk.start));
            (count, way) =
                (count + 1, self.link(*peer).and_then(|link| link.copier).zip(Some(transfer.copier)));
        }
        let (lane, copier) = way.ok_or(Status::Unsupported)?;
        let from = if copier == Copier::Sender { Side::Ours } else { Side::Theirs };
        // SAFETY: a receive's buffer is writable and a send's readable; the peer has offered the other side.
        unsafe { self.ifaces[lane.iface.index()].copy_pieces(lane.ep, from, &pieces[..count]) }
    }

    /// Ends a receive whose chunks have all been copied, some of them perhaps by the sender.
    pub(super) fn complete_copied(&mut self, id: RequestId) {
        if let Some(filled) =
            self.requests.get(id).and_then(|receive| Some(receive.buffer.contiguous()?.take(receive.end)))
        {
            memcheck::mark_defined(filled.start(), filled.len());
        }
        self.complete(id);
    }

    fn after_chunk(&mut self, id: RequestId, peer: PeerId, transfer: Transfer, standing: Standing) {
        let Transfer { copier, theirs, .. } = transfer;
        match (standing, copier) {
            (Standing::Open, _) => {}
            (Standing::Revoked, _) => self.abort(id, self.withdrawn(peer)),
            (Standing::Stopped, Copier::Receiver) => self.pull(id, theirs),
            (Standing::Stopped, Copier::Sender) => self.post(peer, Message::Refused { receive: theirs }),
            (Standing::Complete, Copier::Receiver) => {
                self.post(peer, Message::Done { send: theirs, failure: None });
                self.complete_copied(id);
            }
            (Standing::Complete, Copier::Sender) => {
                self.post(peer, Message::Finished { receive: theirs, failure: None });
                self.count_copied(id, false);
                self.close_share(id);
                self.complete_after_post(peer, id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_that_its_receiver_copies_too_waits_for_all_else() {
        let mut copying = Copying::default();
        let transfers = [
            (Copier::Sender, false),
            (Copier::Receiver, false),
            (Copier::Sender, true),
            (Copier::Sender, false),
        ];
        for (number, (copier, alone)) in (1..).zip(transfers) {
            copying.add(RequestId(number), copier, Chunks::new(1 << 20, alone)).unwrap();
        }
        let mut order = Vec::new();
        while !copying.is_empty() {
            order.push(copying.next_up()[0].0);
            copying.drop_first();
        }
        assert_eq!(order, [2, 3, 1, 4]);
    }
}
