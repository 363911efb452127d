//! Large messages: announced first, and moved once the receiver has a place for them.
//!
//! The receiver picks the scheme. Where the two processes can copy between each other they claim
//! chunks from a shared word; otherwise, or once a copy is refused, the data is pulled in messages.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{RemoteAddress, Side, Span};

use super::Core;
use super::buffer::Bytes;
use super::gpu::End;
use super::inbox::Destination;
use super::ledger::Place;
use super::peer::{Peer, PeerId};
use super::request::{Job, Request, Stage};
use super::service::Urgency;
use super::transfer::{Chunks, Copier, GpuUse, Share};
use super::types::RequestId;
use super::wire::{Message, violation};
use crate::select::{Operation, Protocol};

/// In an exchange of bursts the peer has ours to copy, and only a longer message repays an invitation.
const ALWAYS_INVITED_PAST: usize = 256 << 10;
/// Control messages can pass between the pieces of pulled data.
const PIECE: usize = 1 << 20;

/// A message whose data is still with its sender.
#[derive(Clone, Copy)]
pub(crate) struct Announcement {
    pub send: RequestId,
    pub length: usize,
    /// Where the data is, if there is a `share` by which to copy it.
    pub address: RemoteAddress,
    pub share: Option<Share>,
}

/// One side's part in copying a message.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(super) share: Share,
    pub copier: Copier,
    pub(super) chunks: Chunks,
    /// The other side's request and buffer.
    pub(super) theirs: RequestId,
    pub(super) remote: RemoteAddress,
}

impl Core {
    pub(super) fn shared_word(&self, peer: PeerId, share: Share, copier: Copier) -> Option<&AtomicU64> {
        let lane = self.link(peer)?.messages;
        let side = if copier == Copier::Sender { Side::Ours } else { Side::Theirs };
        self.ifaces[lane.iface.index()].shared_word(lane.ep, side, share.index.into())
    }

    /// Offers a send's data to its receiver. `planned` is what our own table for this `operation` would use.
    pub(super) fn announce(
        &mut self,
        id: RequestId,
        planned: Protocol,
        operation: Operation,
    ) -> Option<Announcement> {
        if planned == Protocol::RendezvousRdma {
            self.expose(id);
        }
        let (gpu, export) = self.gpu_use(id);
        let request = self.requests.get_mut(id)?;
        let Peer { link, profile, .. } = self.peers.get_mut(request.peer)?;
        let (link, ours) = (link.as_mut()?, self.wireup.address.worker_id());
        let is_lower = profile.as_ref().is_some_and(|theirs| ours < theirs.worker);
        let in_front = if is_lower { Copier::Sender } else { Copier::Receiver };
        let helps = link.model.copier.as_ref().is_ok_and(|copier| copier.attr.write_peer.is_some());
        // Being refused ourselves says nothing about whether the receiver is.
        let offers = planned != Protocol::RendezvousPipeline || link.copier.is_none() || gpu != GpuUse::None;
        let (lane, index) = (link.messages, link.free_words.trailing_zeros() as u16);
        let address = export.map(|(address, _)| address).or(request.buffer.contiguous().map(Span::address));
        let address = address.filter(|_| offers && link.free_words != 0);
        let word = address
            .and_then(|_| self.ifaces[lane.iface.index()].shared_word(lane.ep, Side::Ours, index.into()));
        let in_burst = operation == Operation::TagBurst;
        let share = word.map(|word| Share::open(word, index, helps).with(gpu, in_burst, in_front));
        if share.is_some() {
            link.free_words &= !(1 << index);
        }
        request.stage = Stage::Unmatched(share);
        let (peer, length) = (request.peer, request.buffer.len());
        if request.is_wanted {
            self.hand_over_soon(id);
        }
        if let Some((share, (_, export))) = share.zip(export) {
            self.offer_source(peer, share, &export);
        }
        Some(Announcement { send: id, length, address: share.and(address).unwrap_or_default(), share })
    }

    /// Takes a send's shared word back, so that its buffer is no longer on offer.
    pub(super) fn close_share(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(id) else { return };
        let (Stage::Unmatched(Some(share)) | Stage::Copying(Transfer { share, .. })) = request.stage else {
            return;
        };
        let peer = request.peer;
        request.stage = Stage::Unmatched(None);
        self.shared_word(peer, share, Copier::Sender).into_iter().for_each(|word| _ = Share::close(word));
        if let Some(link) = self.peers.get_mut(peer).and_then(|peer| peer.link.as_mut()) {
            link.free_words |= 1 << share.index;
        }
    }

    /// Gives announced data to a receive that has been matched with it.
    pub(super) fn fetch(&mut self, id: RequestId, what: Announcement) {
        match self.requests.get(id).map(|request| request.peer) {
            Some(peer) if self.has_taken_in(peer, what.send) => self.claim_intake(peer, what.send, Some(id)),
            _ => self.start_fetch(id, what),
        }
    }

    /// Starts moving it from its sender.
    pub(super) fn start_fetch(&mut self, id: RequestId, what: Announcement) {
        self.relink(id, Place::Peer);
        let Some(request) = self.requests.get_mut(id) else { return };
        let (peer, length) = (request.peer, what.length.min(request.buffer.len()));
        request.end = length;
        if length == 0 {
            return self.end_receive_if_whole(id);
        }
        let Some(link) =
            self.peers.get(peer).filter(|peer| !peer.is_muted).and_then(|peer| peer.link.as_ref())
        else {
            return self.abort(id, self.peer_error(peer));
        };
        if let Some(share) =
            what.share.filter(|share| share.gpu == GpuUse::Read || request.buffer.staged().is_some())
        {
            return self.fetch_on_gpu(id, what, share, length);
        }
        let (Some(share), Some(memory)) = (what.share, request.buffer.contiguous()) else {
            if link.rails.is_none() || !self.fetch_by_device(id, peer, what.send) {
                self.pull(id, what.send);
            }
            return;
        };
        let burst = || link.tables.protocol(Operation::TagBurst, length);
        let table = match share.helps {
            true if share.in_burst && burst() == Protocol::RendezvousBoth => Operation::TagBurst,
            true => Operation::Rendezvous,
            false => Operation::RendezvousUnaided,
        };
        let (we_copy, they_copy) = match link.tables.protocol(table, length) {
            Protocol::RendezvousGet => (true, false),
            Protocol::RendezvousPut => (false, true),
            Protocol::RendezvousBoth => (
                true,
                length > ALWAYS_INVITED_PAST || !(table == Operation::TagBurst && link.has_open_offers()),
            ),
            _ => return self.pull(id, what.send),
        };
        let chunks = Chunks::new(length, we_copy != they_copy);
        self.start_copying(id, (what, share), chunks, they_copy.then(|| memory.address()));
    }

    /// [`Core::fetch`], when either buffer is a GPU's.
    #[inline(never)]
    fn fetch_on_gpu(&mut self, id: RequestId, what: Announcement, share: Share, length: usize) {
        let chunks = Chunks { length, alone: true, by_gpu: true };
        match self.offer_sink(id, share) {
            None if share.gpu != GpuUse::Read => self.pull(id, what.send),
            sink => self.start_copying(id, (what, share), chunks, sink),
        }
    }

    /// The sender copies if it is given the address of the `sink`. We do unless it does so alone.
    fn start_copying(
        &mut self,
        id: RequestId,
        (what, share): (Announcement, Share),
        chunks: Chunks,
        sink: Option<RemoteAddress>,
    ) {
        let Chunks { length, alone, .. } = chunks;
        if !(alone && sink.is_some()) && self.copying.add(id, Copier::Receiver, chunks).is_err() {
            return self.pull(id, what.send);
        }
        let Some(request) = self.requests.get_mut(id) else { return };
        let (peer, copier) = (request.peer, Copier::Receiver);
        request.stage =
            Stage::Copying(Transfer { share, copier, chunks, theirs: what.send, remote: what.address });
        if let Some(address) = sink {
            self.post(peer, Message::Invite { send: what.send, receive: id, address, length, alone });
        }
        self.wind_alarm(Urgency::Later);
    }

    pub(super) fn pull(&mut self, id: RequestId, send: RequestId) {
        let Some(request) = self.requests.get_mut(id) else { return };
        request.stage = Stage::Arriving { confirm: None };
        let (peer, length) = (request.peer, request.end);
        self.post(peer, Message::Pull { send, receive: id, length });
    }

    /// The send that a peer's message names, if it is one that the peer has been offered.
    fn offered(&mut self, peer: PeerId, id: RequestId) -> Option<&mut Request> {
        self.requests.get_mut(id).filter(|request| {
            request.peer == peer
                && matches!(
                    request.stage,
                    Stage::Unmatched(_) | Stage::Copying(Transfer { copier: Copier::Sender, .. })
                )
        })
    }

    /// The receive that a peer's message names, if it is waiting for that peer's announced data.
    fn fetching(&self, peer: PeerId, id: RequestId) -> Option<&Request> {
        let is_receive = |request: &Request| {
            matches!(
                request.job,
                Job::TagReceive { .. }
                    | Job::LabelledReceive { .. }
                    | Job::AmFetch { .. }
                    | Job::TakeIn { .. }
            )
        };
        self.requests.get(id).filter(|request| request.peer == peer && is_receive(request))
    }

    fn refuse_withdrawn(&mut self, peer: PeerId, receive: RequestId) {
        self.post(peer, Message::Finished { receive, failure: Some(Status::ConnectionReset) });
    }

    pub(super) fn on_invite(
        &mut self,
        peer: PeerId,
        send: RequestId,
        receive: RequestId,
        remote: RemoteAddress,
        chunks: Chunks,
    ) -> Result<()> {
        let share = self.requests.get(send).and_then(|request| match request.stage {
            Stage::Unmatched(share) => share,
            _ => None,
        });
        let chunks = Chunks {
            by_gpu: share.is_some_and(|share| self.export_for(peer, share, End::Sink).is_some()),
            ..chunks
        };
        let Some(request) = self.offered(peer, send) else {
            self.refuse_withdrawn(peer, receive);
            return Ok(());
        };
        match request.stage {
            Stage::Unmatched(Some(share)) if chunks.length <= request.buffer.len() => {
                request.stage = Stage::Copying(Transfer {
                    share,
                    copier: Copier::Sender,
                    chunks,
                    theirs: receive,
                    remote,
                });
            }
            _ => return Err(violation("it asked for a copy that was not on offer")),
        }
        self.served = true;
        self.wind_alarm(Urgency::Later);
        self.copying.add(send, Copier::Sender, chunks)
    }

    pub(super) fn on_pull(
        &mut self,
        peer: PeerId,
        send: RequestId,
        receive: RequestId,
        length: usize,
    ) -> Result<()> {
        self.end_exposure(peer, send);
        let Some(request) = self.offered(peer, send) else {
            self.refuse_withdrawn(peer, receive);
            return Ok(());
        };
        if length == 0 || length > request.buffer.len() || request.done != 0 {
            return Err(violation("it asked for data that was not on offer"));
        }
        let endpoint = request.endpoint;
        self.close_share(send);
        if let Some(request) = self.requests.get_mut(send) {
            (request.stage, request.end) = (Stage::Pipelined { receive }, length);
        }
        self.served = true;
        self.count_sent(peer, endpoint, Protocol::RendezvousPipeline, length);
        self.enqueue_bulk(peer, send)
    }

    pub(super) fn send_piece(&mut self, id: RequestId, receive: RequestId) -> Option<bool> {
        let request = self.requests.get(id)?;
        let len = PIECE.min(request.end - request.done);
        let (_, method) = self.link(request.peer)?.tables.eager(len);
        Some(self.emit(id, Message::Data { receive }, len, method))
    }

    pub(super) fn on_data(
        &mut self,
        peer: PeerId,
        receive: RequestId,
        total: usize,
        part: Bytes<'_>,
    ) -> Result<()> {
        let into = match self.fetching(peer, receive) {
            Some(Request { stage: Stage::Arriving { .. }, done, end, .. }) if total <= end - done => {
                Destination::Receive(receive)
            }
            Some(_) => return Err(violation("it sent data that was not asked for")),
            None => Destination::Nowhere,
        };
        self.flow(peer, into, total, part)
    }

    pub(super) fn on_done(&mut self, peer: PeerId, send: RequestId, failure: Option<Status>) {
        let was_exposed = self.end_exposure(peer, send);
        if self.offered(peer, send).is_none() {
            return;
        }
        if failure.is_none() {
            self.count_copied(send, was_exposed);
        }
        self.close_share(send);
        match failure {
            None => self.complete(send),
            Some(status) => {
                // The receiver has finished with it, so there is nothing to withdraw.
                self.requests.get_mut(send).into_iter().for_each(|request| request.stage = Stage::Asked);
                self.abort(send, status.into());
            }
        }
    }

    pub(super) fn count_copied(&mut self, send: RequestId, was_exposed: bool) {
        let Some(request) = self.requests.get(send) else { return };
        let protocol = match request.stage {
            Stage::Copying(Transfer { chunks: Chunks { by_gpu: true, .. }, .. })
            | Stage::Unmatched(Some(Share { gpu: GpuUse::Read, .. })) => Protocol::RendezvousIpc,
            Stage::Copying(Transfer { chunks: Chunks { alone: true, .. }, .. }) => Protocol::RendezvousPut,
            Stage::Copying(_) => Protocol::RendezvousBoth,
            Stage::Unmatched(Some(_)) => Protocol::RendezvousGet,
            _ if was_exposed => Protocol::RendezvousRdma,
            _ => return,
        };
        self.count_sent(request.peer, request.endpoint, protocol, request.buffer.len());
    }

    pub(super) fn on_finished(&mut self, peer: PeerId, receive: RequestId, failure: Option<Status>) {
        match (self.fetching(peer, receive).map(|request| request.stage), failure) {
            (Some(Stage::Copying(_)), None) => self.complete_copied(receive),
            (Some(_), _) => self.abort(receive, self.withdrawn(peer)),
            (None, _) => {}
        }
    }

    pub(super) fn on_refused(&mut self, peer: PeerId, receive: RequestId) {
        if let Some(Stage::Copying(transfer)) = self.fetching(peer, receive).map(|request| request.stage) {
            self.pull(receive, transfer.theirs);
        }
    }

    #[cold]
    pub(super) fn withdrawn(&self, peer: PeerId) -> Error {
        let who = self.peers.get(peer).map(ToString::to_string).unwrap_or_default();
        Status::ConnectionReset
            .because(format!("{who} closed its endpoint before the message had been copied"))
    }

    /// Makes a request's buffer safe to give back, and tells the other side.
    pub(super) fn abandon_rendezvous(&mut self, id: RequestId) {
        let Some(&Request { peer, stage, .. }) = self.requests.get(id) else { return };
        // Unlike the kernel, a GPU's driver does not survive reading memory that has been freed.
        if let Stage::Unmatched(Some(share @ Share { gpu: GpuUse::Read, .. })) = stage {
            self.outwait_copier(peer, share, Copier::Receiver);
        }
        match stage {
            Stage::Copying(Transfer { copier: Copier::Receiver, share, .. }) => {
                return self.outwait_copier(peer, share, Copier::Sender);
            }
            Stage::Copying(Transfer { theirs: receive, .. }) | Stage::Pipelined { receive } => {
                self.close_share(id);
                self.refuse_withdrawn(peer, receive);
            }
            // Its announcement stays, so that the receive which matches that fails, and takes no later message.
            _ => {}
        }
        self.close_share(id);
    }

    /// The one wait that has no deadline: the `other` side, in the middle of a chunk, is using our buffer.
    fn outwait_copier(&self, peer: PeerId, share: Share, other: Copier) {
        let we = if other == Copier::Sender { Copier::Receiver } else { Copier::Sender };
        let (Some(word), Some(link)) = (self.shared_word(peer, share, we), self.link(peer)) else {
            return;
        };
        while share.stop(word, other) && self.ifaces[link.messages.iface.index()].is_alive(link.messages.ep) {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
