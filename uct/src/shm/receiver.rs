//! The receiving half of a shm endpoint. The peer can change a record at any time, so each field is read once and checked.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::layout::{MappedChannel, WorkerSegment};
use super::record::{IN_RECORD, Label, RELEASE_BATCH};
use super::ring::{Consumer, Corrupt, Record};
use super::staging::BLOCK;
use crate::sys::Control;
use crate::types::{BytesMut, Found, Packet, PeerToken, Span};

pub(super) struct Receiver {
    pub channel: MappedChannel,
    pub peer: PeerToken,
    consumer: Consumer,
    /// Payload bytes of the peer's current message that are still to come.
    owed: usize,
    /// How much of the peer's pool the unreleased records hold.
    pool_bytes: usize,
    /// How many unreleased cells make a release due.
    release_after: usize,
    is_corrupt: bool,
    their_worker: WorkerSegment,
    control: Arc<Control>,
}

impl Receiver {
    pub fn new(
        channel: MappedChannel,
        peer: PeerToken,
        their_worker: WorkerSegment,
        control: Arc<Control>,
    ) -> Receiver {
        Receiver {
            channel,
            peer,
            consumer: Consumer::default(),
            owed: 0,
            pool_bytes: 0,
            release_after: RELEASE_BATCH,
            is_corrupt: false,
            their_worker,
            control,
        }
    }

    /// Whether the peer's current message has more to come.
    #[inline(always)]
    pub fn is_owed(&self) -> bool {
        self.owed > 0
    }

    /// Whether the peer has written what no sender would. Nothing may be taken after that.
    #[inline(always)]
    pub fn is_corrupt(&self) -> bool {
        self.is_corrupt
    }

    #[inline(always)]
    pub fn has_record(&self) -> bool {
        self.consumer.has_record(&*self.channel)
    }

    #[inline(always)]
    pub fn is_release_due(&self) -> bool {
        self.consumer.unreleased() >= self.release_after
    }

    #[inline(always)]
    pub fn has_unreleased(&self) -> bool {
        self.consumer.unreleased() > 0
    }

    /// Gives back the records taken so far, and the pieces of the pool that they point to.
    #[inline(never)]
    pub fn release(&mut self) {
        if !self.has_unreleased() {
            return;
        }
        (self.pool_bytes, self.release_after) = (0, RELEASE_BATCH);
        self.consumer.release(&*self.channel);
        let wants_room = &self.channel.flags().wants_room;
        if wants_room.load(SeqCst) != 0 && wants_room.swap(0, SeqCst) != 0 {
            self.control.wake();
        }
    }

    /// Takes the messages that come next and lie in one cell each, and says how many. It may leave some for `take_any`.
    #[inline(always)]
    pub fn take_run(&mut self, out: &mut [Packet]) -> usize {
        if self.owed > 0 {
            return 0;
        }
        let (channel, peer) = (&*self.channel, self.peer);
        self.consumer.take_run(channel, Label::IN_CELL_BOUND, out, |packet, record| {
            let (body, label) = (channel.body(record.cell, 1), Label(record.label));
            let data = BytesMut::of_words(&body[1..]).take(label.inline_len());
            packet.set_short(peer, label.kind(), body[0].load(Relaxed), data.span());
        })
    }

    /// Takes records of any kind, and says how many. It stops once they hold much of the peer's pool, so that the
    /// peer can fill one block while we empty another.
    #[inline(never)]
    pub fn take_any(&mut self, out: &mut [Packet]) -> usize {
        let mut count = 0;
        while let Some(packet) = out.get_mut(count).filter(|_| self.pool_bytes < BLOCK / 2) {
            let record = self.consumer.next(&*self.channel);
            match record.and_then(|record| record.map(|record| self.read(record, packet)).transpose()) {
                Ok(Some(())) => count += 1,
                Ok(None) => break,
                Err(Corrupt) => {
                    self.is_corrupt = true;
                    break;
                }
            }
        }
        count
    }

    #[inline(always)]
    fn read(&mut self, record: Record, packet: &mut Packet) -> Result<(), Corrupt> {
        let (label, body) = (Label(record.label), self.channel.body(record.cell, record.cells));
        let (words, rest) = body.split_at_checked(label.words()).ok_or(Corrupt)?;
        if label.continues() != (self.owed > 0) {
            return Err(Corrupt);
        }
        (packet.peer, packet.header.kind, packet.header.count) = (self.peer, label.kind(), words.len() as u8);
        packet.header.words.iter_mut().zip(words).for_each(|(word, shared)| *word = shared.load(Relaxed));
        let part_of = |bytes: BytesMut<'_>, offset, len| Span::part(bytes.span(), offset, len).ok_or(Corrupt);
        if label.is_inline() {
            (packet.found, packet.total) = (Found::Message, label.inline_len());
            packet.part = part_of(BytesMut::of_words(rest), 0, packet.total)?;
            return Ok(());
        }
        let (piece, rest) = rest.split_first_chunk::<2>().ok_or(Corrupt)?;
        let [total, place] = piece.each_ref().map(|word| word.load(Relaxed) as usize);
        packet.part = match (place >> 32, place & 0xffff_ffff) {
            (IN_RECORD, len) => part_of(BytesMut::of_words(rest), 0, len),
            (offset, len) => part_of(self.their_worker.pool(), offset, len),
        }?;
        let (found, expected) =
            if label.continues() { (Found::More, self.owed) } else { (Found::Message, total) };
        (packet.found, packet.total) = (found, total);
        self.owed = expected.checked_sub(packet.part.len()).ok_or(Corrupt)?;
        self.pool_bytes += packet.part.len();
        if self.pool_bytes >= BLOCK / 2 {
            self.release_after = 0;
        }
        Ok(())
    }
}
