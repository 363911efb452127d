//! The receiving half of a shm endpoint. The peer can change a record at any time, so each field is read once and checked.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};

use super::hold::{self, Hold};
use super::layout::{Channel, MappedChannel, WorkerSegment};
use super::record::{IN_RECORD, Label, RELEASE_BATCH};
use super::ring::{Consumer, Corrupt, Miss, Record};
use super::staging::BLOCK;
use crate::sys::Control;
use crate::types::{Bytes, BytesMut, Found, Loan, Packet, PeerToken, Span};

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
    /// Whether an earlier part of the current message has been lent.
    has_lent: bool,
    /// It lasts while any loan is out.
    hold: Weak<Hold>,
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
            has_lent: false,
            hold: Weak::new(),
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
    pub fn has_record(&mut self) -> bool {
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

    /// Gives back the records taken so far, and the pieces of the pool that they point to unless any is on loan.
    #[inline(never)]
    pub fn release(&mut self) {
        if !self.has_unreleased() {
            return;
        }
        (self.pool_bytes, self.release_after) = (0, RELEASE_BATCH);
        if let Some(hold) = self.hold() {
            hold.keep_after(self.consumer.released());
        }
        self.consumer.release(&*self.channel);
        let wants_room = &self.channel.flags().wants_room;
        if wants_room.load(SeqCst) != 0 && wants_room.swap(0, SeqCst) != 0 {
            self.control.wake();
        }
    }

    /// Tells the peer that we have stopped reading its pool, as soon as that is so.
    pub fn hang_up(&self) {
        match self.hold() {
            Some(hold) => hold.defer_hang_up(),
            None => hold::hang_up(&self.control),
        }
    }

    #[inline(always)]
    fn hold(&self) -> Option<Arc<Hold>> {
        let hold = self.hold.upgrade();
        // Another thread may have read the last loan.
        fence(Acquire);
        hold
    }

    /// See `Am::lend`. Only a piece in the pool is lent.
    pub fn lend(&mut self, part: Bytes<'_>) -> Option<Loan> {
        let hold = self.hold().unwrap_or_else(|| {
            Arc::new(Hold::new(self.channel.clone(), self.their_worker.clone(), self.control.clone()))
        });
        self.hold = Arc::downgrade(&hold);
        Loan::new(hold, part).inspect(|_| self.has_lent = self.is_owed())
    }

    /// How many records have been taken.
    #[inline(always)]
    pub fn count(&self) -> u64 {
        self.consumer.count()
    }

    /// Lets `take_short` work for as long as that needs no other check: until a release is due.
    #[inline(always)]
    pub fn open_run(&mut self) {
        self.consumer.open_run(if self.owed == 0 { self.release_after } else { 0 });
    }

    #[inline(always)]
    pub fn end_run(&mut self) {
        self.consumer.end_run();
    }

    /// Takes the next message if a run is open, and the message lies in one cell and has a header of one word.
    #[inline(always)]
    pub fn take_short(&mut self, packet: &mut Packet) -> Result<(), Miss> {
        let channel = &*self.channel;
        let record = self.consumer.take_in_run(channel, Label::IN_CELL_BOUND)?;
        read_short(channel, record, self.peer, packet);
        Ok(())
    }

    /// Takes as many such messages as come next and fit. Says how many, and why no more if there was room.
    #[inline(always)]
    pub fn take_shorts(&mut self, out: &mut [Packet]) -> (usize, Option<Miss>) {
        let (channel, peer) = (&*self.channel, self.peer);
        self.consumer.take_run(channel, Label::IN_CELL_BOUND, out, |packet, record| {
            read_short(channel, record, peer, packet)
        })
    }

    /// Starts the trips of the next `cells`.
    #[inline(always)]
    pub fn prefetch(&self, cells: usize) {
        self.consumer.fetch_ahead(&*self.channel, cells);
    }

    /// True only if the ring is empty.
    #[inline(always)]
    pub fn has_caught_up(&self) -> bool {
        self.consumer.has_caught_up(&*self.channel)
    }

    /// Takes records of any kind, and says how many. It stops once they hold much of the peer's pool, so that the
    /// peer can fill one block while we empty another. It leaves no run open.
    #[inline(always)]
    pub fn take_any(&mut self, out: &mut [Packet], is_stream: bool) -> usize {
        let before = self.consumer.unreleased();
        let mut count = 0;
        if is_stream {
            self.open_run();
            (count, _) = self.take_shorts(out);
        }
        self.end_run();
        loop {
            count += self.take_inline(&mut out[count..]);
            let Some(packet) = out.get_mut(count) else { break };
            let outcome = match self.consumer.next(&*self.channel) {
                Ok(Some(record)) => self.read(record, packet),
                Ok(None) => break,
                Err(corrupt) => Err(corrupt),
            };
            if outcome.is_err() {
                self.is_corrupt = true;
                break;
            }
            count += 1;
            if self.release_after == 0 {
                break;
            }
        }
        if is_stream && count == out.len() {
            self.fetch_batch(count, self.consumer.unreleased() - before);
        }
        count
    }

    /// Starts the trips of another batch like the last, which had `count` records in `cells`, if the peer has written
    /// it. Otherwise that would take away the lines that the peer is about to write, and keep it from getting ahead.
    #[inline(never)]
    fn fetch_batch(&self, count: usize, cells: usize) {
        let each = (cells / count.max(1)).max(1);
        let cells = each * count.min(RELEASE_BATCH / each);
        if self.consumer.is_written_after(&*self.channel, cells) {
            self.prefetch(cells);
        }
    }

    /// Takes the whole messages that come next and have a header of one word. It is apart, to keep all in registers.
    #[inline(never)]
    fn take_inline(&mut self, out: &mut [Packet]) -> usize {
        let (channel, peer, bound) =
            (&*self.channel, self.peer, if self.is_owed() { 0 } else { Label::SHORT_BOUND });
        self.consumer.take_while(channel, bound, out, |packet, record| {
            let label = Label(record.label);
            let [word, rest @ ..] = channel.body(record.cell, record.cells) else { return false };
            let data = BytesMut::of_words(rest).span().part(0, label.inline_len());
            data.map(|data| packet.set_short(peer, label.kind(), word.load(Relaxed), data)).is_some()
        })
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
        self.owed = expected.checked_sub(packet.part.len()).ok_or(Corrupt)?;
        let is_short = (found, words.len(), self.owed) == (Found::Message, 1, 0);
        (packet.found, packet.total) = (if is_short { Found::Short } else { found }, total);
        self.pool_bytes += packet.part.len();
        // The batch ends with such a message, since the next would likely be copied for want of a receive.
        if self.has_lent && self.owed == 0 {
            (self.has_lent, self.release_after) = (false, 0);
        }
        if self.pool_bytes >= BLOCK / 2 || label.is_urgent() && self.owed == 0 {
            self.release_after = 0;
        }
        Ok(())
    }
}

#[inline(always)]
fn read_short(channel: &Channel, record: Record, peer: PeerToken, packet: &mut Packet) {
    let (body, label) = (channel.body(record.cell, 1), Label(record.label));
    let data = BytesMut::of_words(&body[1..]).take(label.inline_len());
    packet.set_short(peer, label.kind(), body[0].load(Relaxed), data.span());
}
