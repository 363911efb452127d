//! One connected shm endpoint: messages as records in the pair's rings.
//!
//! After its first word a record has the header's words, then either the payload, or the payload's
//! total length and the place of its next piece in the sender's staging pool. When other peers hold all of the
//! pool, the piece follows in the record instead.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::{Duration, Instant};

use super::heap::PeerHeap;
use super::hints::{CACHE_LINE, Distance, Stores, Streak};
use super::layout::{Channel, PairSegment, WorkerSegment};
use super::ring::{CELL, Cells, Consumer, Corrupt, Position, Producer, Seen};
use super::staging::{BLOCK, Lease, Pool};
use crate::{Arrival, Control, Found, Header, Line, Span};

/// The longest payload that fits in a record.
pub(super) const MAX_INLINE: usize = crate::MAX_SHORT;

/// The longest that, with a header of one word, fits in one cell.
pub(super) const MAX_IN_CELL: usize = CELL - 16;

/// A staged payload up to this long is one record.
pub(super) const SHORTEST_PIECE: usize = 4 << 10;

/// Stands for the offset in the pool of a piece that follows in its record.
const IN_RECORD: usize = 0xffff_ffff;
const _: () = assert!(
    2 * ((8 * (3 + Header::MAX_WORDS) + SHORTEST_PIECE).div_ceil(CELL) + 1) + RELEASE_BATCH <= Channel::COUNT,
    "a record with a piece must fit whatever the consumer has yet to release"
);

/// A peer that leaves our messages unread is woken again after a pause, which doubles between these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(64);

/// How much of the pool is made ready for the next message, and in steps of how much.
const WARMED: usize = 2 * BLOCK;
const WARMED_AT_ONCE: usize = 1 << 10;

/// The consumer returns cells in batches, since each return moves a cache line between the cores.
const RELEASE_BATCH: usize = 96;

// A record's label: the kind in 8 bits, the count of header words in 3, these flags, and an inline length.
const COUNT_SHIFT: u32 = 8;
const STAGED: u32 = 1 << 11;
const CONTINUES: u32 = 1 << 12;
const LENGTH_SHIFT: u32 = 13;

/// Where the peer's reading stood when it was last nudged, and when to wake it if it has not moved.
struct Nudge {
    consumed: Position,
    due: Option<Instant>,
    pause: Duration,
}

pub(super) struct Pair {
    pub segment: PairSegment,
    producer: Producer,
    consumer: Consumer,
    /// Payload bytes of the peer's current message that are still to come.
    owed: usize,
    /// How much of the peer's pool the unreleased records hold.
    held: usize,
    /// The length of the pieces of our current message.
    piece: usize,
    lease: Lease,
    /// How far the peer had read when a piece last found no room, until it reads on.
    stalled_at: Option<Position>,
    /// The part of what the next staged message may take whose lines have yet to be summoned.
    cold: Range<usize>,
    pub streak: Streak,
    distance: Distance,
    nudge: Option<Nudge>,
    their_worker: WorkerSegment,
    our_bit: u32,
    pub their_heap: PeerHeap,
    pub control: Arc<Control>,
}

impl Pair {
    pub fn new(
        segment: PairSegment,
        their_worker: WorkerSegment,
        our_bit: u32,
        their_heap: PeerHeap,
        control: Arc<Control>,
    ) -> Pair {
        Pair {
            segment,
            producer: Producer::default(),
            consumer: Consumer::default(),
            owed: 0,
            held: 0,
            piece: 0,
            lease: Lease::default(),
            stalled_at: None,
            cold: 0..0,
            streak: Default::default(),
            distance: Distance::default(),
            nudge: None,
            their_worker,
            our_bit,
            their_heap,
            control,
        }
    }

    /// Sends a whole message in one record. False if the ring is full.
    ///
    /// # Safety
    /// `parts` must be readable and hold `total` bytes, at most [`MAX_INLINE`].
    #[inline(always)]
    pub unsafe fn send_inline(&mut self, header: &Header, parts: &[Span], total: usize) -> bool {
        let channel = self.segment.outgoing();
        let cells = self.producer.length_of(8 + size_of_val(header.words()) + total);
        let Some(cell) = self.producer.reserve(channel, cells) else { return false };
        // SAFETY: the record is reserved, and long enough for the words and the payload.
        unsafe { write_words(channel.body(cell, cells), header.words()).gather(parts, 0) };
        self.publish(cells, label_of(header) | (total as u32) << LENGTH_SHIFT);
        true
    }

    /// [`Pair::send_inline`] for a short message that needs several cells, out of the way of those that do not.
    ///
    /// # Safety
    /// As there.
    #[inline(never)]
    pub unsafe fn send_cells(&mut self, kind: u8, word: u64, data: Span) -> bool {
        let (channel, header) = (self.segment.outgoing(), Header::new(kind, [word]));
        let cells = self.producer.length_of(16 + data.len());
        let Some(cell) = self.producer.reserve(channel, cells) else { return false };
        let body = channel.body(cell, cells);
        // The consumer watches the first line, and would take it back while the others are written.
        let watched = CACHE_LINE - cell * CELL % CACHE_LINE - 16;
        // SAFETY: the record is reserved, and long enough for the word and the payload.
        unsafe {
            body.skip(8 + watched).copy_from(data.skip(watched));
            write_words(body, &[word]).copy_from(data.take(watched));
        }
        self.publish(cells, label_of(&header) | (data.len() as u32) << LENGTH_SHIFT);
        true
    }

    /// Copies `parts` into our pool, at `staging`, piece by piece, for as long as there is room.
    /// `start` has the header and total length if they begin a message. `None` if nothing was sent.
    ///
    /// # Safety
    /// `parts` must be readable.
    pub unsafe fn send_staged(
        &mut self,
        mut start: Option<(&Header, usize)>,
        parts: &[Span],
        pool: &mut Pool,
        staging: Span,
    ) -> Option<usize> {
        // Each round retries the sends that wait, so a peer that is stopped must cost next to nothing.
        if self.stalled_at.is_some_and(|at| at == self.producer.consumed(self.segment.outgoing())) {
            return None;
        }
        let warmed = self.cold.start;
        if let Some((_, total)) = start {
            // The receiver starts on the first piece while we copy the second.
            self.piece = (total / 4).next_power_of_two().clamp(SHORTEST_PIECE, 32 << 10);
            let is_cached = self.distance.resolve(pool.stores) == Stores::Cached;
            self.cold = 0..if is_cached { total.min(WARMED) } else { 0 };
        }
        let (available, mut sent) = (Span::total(parts), None);
        while start.is_some() || sent.unwrap_or(0) < available {
            let done = sent.unwrap_or(0);
            let len = self.piece.min(available - done);
            let (words, total, label) = match start {
                Some((header, total)) => (header.words(), total, label_of(header)),
                None => (&[][..], 0, CONTINUES),
            };
            // Blocks that came back now would be given out before those that are warm.
            if self.lease.is_short_of(len.max(1)) && !(done < warmed && self.lease.may_grow(pool)) {
                self.reclaim(pool);
            }
            let is_in_record = self.lease.is_shut_out(pool);
            let carried = if is_in_record { len.min(SHORTEST_PIECE) } else { 0 };
            let len = if is_in_record { carried } else { len };
            let has_room = !self.lease.is_short_of(len.max(1)) || self.lease.may_grow(pool);
            let channel = self.segment.outgoing();
            let cells = self.producer.length_of(8 * (3 + words.len()) + carried);
            let Some(cell) = has_room.then(|| self.producer.reserve(channel, cells)).flatten() else {
                self.stalled_at = Some(self.producer.last_consumed());
                return sent;
            };
            let offset = self.lease.reserve(pool, len.max(1));
            // SAFETY: the piece is leased, or the record reserved for it; the caller vouches for `parts`.
            unsafe {
                if let Some(offset) = offset {
                    self.distance.resolve(pool.stores).gather(staging.skip(offset).take(len), parts, done);
                }
                let rest = write_words(channel.body(cell, cells), words);
                let rest =
                    write_words(rest, &[total as u64, (offset.unwrap_or(IN_RECORD) << 32 | len) as u64]);
                if is_in_record {
                    rest.take(len).gather(parts, done);
                }
            }
            self.publish(cells, label | STAGED);
            self.lease.hold_until(self.producer.head());
            (start, sent) = (None, Some(done + len));
        }
        self.stalled_at = None;
        sent
    }

    #[inline(always)]
    fn publish(&mut self, cells: usize, label: u32) {
        let channel = self.segment.outgoing();
        self.producer.publish(channel, cells, label);
        // The processor may still swap the two, which the consumer's second look makes up for.
        compiler_fence(SeqCst);
        if channel.flags().polled.load(Relaxed) == 0 {
            self.ring_doorbell();
        }
        self.producer.claim_ahead(channel, cells);
    }

    #[inline(never)]
    fn ring_doorbell(&self) {
        if self.their_worker.doorbell().ring(self.our_bit) {
            self.control.wake();
        }
    }

    #[inline(always)]
    pub fn has_cold_lines(&self) -> bool {
        !self.cold.is_empty()
    }

    /// Uses an idle moment to take some of the next message's lines back from the peer's core. Supposing that it is
    /// as long as the last, it can then be written at the speed of this core's cache.
    #[inline(never)]
    pub fn warm(&mut self, pool: &mut Pool, staging: Span) {
        if self.cold.start == 0 {
            self.reclaim(pool);
        }
        let (step, piece) = (self.cold.len().min(WARMED_AT_ONCE), self.piece.min(self.cold.end));
        if let Some(offset) = self.lease.foresee(pool, self.cold.start, piece) {
            let lines = (offset..offset + step).step_by(CACHE_LINE);
            lines.for_each(|at| Line::at(staging.skip(at)).summon());
        }
        self.cold.start += step;
    }

    /// Returns to the pool what the peer has read.
    pub fn reclaim(&mut self, pool: &mut Pool) {
        if !self.lease.is_empty() {
            let before = self.producer.last_consumed();
            self.distance.time(pool.stores, || self.producer.consumed(self.segment.outgoing()) != before);
            self.lease.reclaim(pool, self.producer.last_consumed());
        }
    }

    /// The same while another peer is being sent to. It leaves `await_room` to find that room has been made.
    pub fn reclaim_in_passing(&mut self, pool: &mut Pool) {
        if !self.lease.is_empty() {
            self.lease.reclaim(pool, self.producer.peek_consumed(self.segment.outgoing()));
        }
    }

    /// Gives up the connection. What the peer has not read stays leased for as long as it might.
    pub fn into_unread(mut self, pool: &mut Pool) -> Option<Pair> {
        self.reclaim(pool);
        if !self.control.is_open() {
            self.lease.reclaim(pool, self.producer.head());
        }
        (!self.lease.is_empty()).then_some(self)
    }

    /// Asks to be woken when the peer makes room. False if it just has.
    pub fn await_room(&mut self) -> bool {
        let (channel, before) = (self.segment.outgoing(), self.producer.last_consumed());
        channel.flags().wants_room.store(1, SeqCst);
        std::sync::atomic::fence(SeqCst);
        self.producer.consumed(channel) == before
    }

    pub fn nudge(&mut self) -> bool {
        let consumed = self.producer.consumed(self.segment.outgoing());
        if consumed == self.producer.head() {
            self.nudge = None;
            return false;
        }
        let Some(nudge) = self.nudge.as_mut().filter(|nudge| nudge.consumed == consumed) else {
            self.nudge = Some(Nudge { consumed, due: None, pause: SHORTEST_PAUSE });
            return true;
        };
        let now = Instant::now();
        if nudge.due.is_none_or(|due| due <= now) {
            (nudge.due, nudge.pause) = (Some(now + nudge.pause), LONGEST_PAUSE.min(2 * nudge.pause));
            self.control.wake();
        }
        true
    }

    /// Whether the peer keeps sending without waiting for anything from us.
    #[inline(always)]
    pub fn is_streaming_in(&self) -> bool {
        self.streak.is_stream(self.producer.head())
    }

    /// Where our answer to the last record will begin, if the one before it was answered.
    #[inline(always)]
    pub fn answer_line(&self) -> Option<Line> {
        self.streak.is_dialogue().then(|| Line::of(self.producer.next_word(self.segment.outgoing())))
    }

    /// Whether the peer's current message has more to come.
    #[inline(always)]
    pub fn is_owed(&self) -> bool {
        self.owed > 0
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<Seen> {
        self.consumer.peek(self.segment.incoming())
    }

    #[inline(always)]
    pub fn is_release_due(&self) -> bool {
        self.consumer.unreleased() >= RELEASE_BATCH || self.held >= BLOCK / 2
    }

    /// Releases the records taken so far if that is due, or if `idle`.
    #[inline(always)]
    pub fn release(&mut self, idle: bool) {
        if self.is_release_due() || idle && self.consumer.unreleased() > 0 {
            self.release_now();
        }
    }

    #[inline(never)]
    fn release_now(&mut self) {
        let channel = self.segment.incoming();
        self.held = 0;
        self.consumer.release(channel);
        let wants_room = &channel.flags().wants_room;
        if wants_room.load(SeqCst) != 0 && wants_room.swap(0, SeqCst) != 0 {
            self.control.wake();
        }
    }

    /// Takes the record just seen if it is a short message of `kind`, and gives its word and payload.
    #[inline(always)]
    pub fn take_short(&mut self, seen: Seen, kind: u8) -> Option<(u64, Span)> {
        let channel = Some(self.segment.incoming()).filter(|_| self.owed == 0)?;
        let short = take_short(&mut self.consumer, channel, seen, kind)?;
        self.streak.extend(self.producer.head());
        Some(short)
    }

    /// The same for as many as fit, after a first. In one tight loop, their lines travel together.
    #[inline(always)]
    pub fn take_shorts(&mut self, kind: u8, into: &mut [(u64, Span)]) -> usize {
        let (mut consumer, channel) = (self.consumer.clone(), self.segment.incoming());
        let shorts = std::iter::from_fn(|| {
            consumer.peek(channel).and_then(|seen| take_short(&mut consumer, channel, seen, kind))
        });
        let count = into.iter_mut().zip(shorts).map(|(place, short)| *place = short).count();
        self.consumer = consumer;
        self.streak.lengthen(count as u32);
        count
    }

    /// Takes the next record. The peer can change it at any time, so each field is read once and checked.
    #[inline(always)]
    pub fn receive(&mut self, arrival: &mut Arrival) -> Result<Found, Corrupt> {
        let channel = self.segment.incoming();
        let Some(record) = self.consumer.next(channel)? else { return Ok(Found::Nothing) };
        self.streak.extend(self.producer.head());
        let (label, header) = (record.label, &mut arrival.header);
        let count = (label >> COUNT_SHIFT) as usize & Header::MAX_WORDS;
        (header.kind, header.count) = (label as u8, count as u8);
        let rest = read_words(channel.body(record.cell, record.cells), &mut header.words[..count])?;
        let continues = label & CONTINUES != 0;
        if continues != (self.owed > 0) {
            return Err(Corrupt);
        }
        if label & (STAGED | CONTINUES) == 0 {
            arrival.total = (label >> LENGTH_SHIFT) as usize;
            arrival.part = rest.part(0, arrival.total).ok_or(Corrupt)?;
            return Ok(Found::Message);
        }
        let mut piece = [0; 2];
        let rest = read_words(rest, &mut piece)?;
        let [total, place] = piece.map(|word| word as usize);
        arrival.total = total;
        arrival.part = match (place >> 32, place & 0xffff_ffff) {
            (IN_RECORD, len) => rest.part(0, len),
            (offset, len) => self.their_worker.pool().part(offset, len),
        }
        .ok_or(Corrupt)?;
        let expected = if continues { self.owed } else { total };
        self.owed = expected.checked_sub(arrival.part.len()).ok_or(Corrupt)?;
        self.held += arrival.part.len();
        Ok(if continues { Found::More } else { Found::Message })
    }
}

#[inline(always)]
fn take_short(consumer: &mut Consumer, channel: &Channel, seen: Seen, kind: u8) -> Option<(u64, Span)> {
    let record = consumer.take_labelled::<Channel>(
        seen,
        label_of(&Header::new(kind, [0])),
        (1 << LENGTH_SHIFT) - 1,
    )?;
    let mut word = [0];
    let rest = read_words(channel.body(record.cell, record.cells), &mut word).ok()?;
    Some((word[0], rest.take((record.label >> LENGTH_SHIFT) as usize)))
}

#[inline(always)]
fn label_of(header: &Header) -> u32 {
    u32::from(header.kind) | (header.words().len() as u32) << COUNT_SHIFT
}

/// Writes `words` at the front of a record's body and gives the rest.
///
/// # Safety
/// `body` must be writable, aligned and long enough.
#[inline(always)]
unsafe fn write_words(body: Span, words: &[u64]) -> Span {
    for (index, word) in words.iter().enumerate() {
        // SAFETY: the caller's promise. Volatile, so that a word or two is not turned into a call.
        unsafe { body.start().cast::<u64>().add(index).write_volatile(*word) };
    }
    body.skip(size_of_val(words))
}

/// Fills `words` from the front of a record's body and gives the rest.
#[inline(always)]
fn read_words(body: Span, words: &mut [u64]) -> Result<Span, Corrupt> {
    let front = body.part(0, size_of_val(words)).ok_or(Corrupt)?;
    for (index, word) in words.iter_mut().enumerate() {
        // SAFETY: callers pass aligned parts of the mapped ring, and the length was just checked.
        *word = unsafe { front.start().cast::<u64>().add(index).read_volatile() };
    }
    Ok(body.skip(front.len()))
}
