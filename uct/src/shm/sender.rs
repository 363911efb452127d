//! The sending half of a shm endpoint.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};
use std::time::{Duration, Instant};

use super::cache::{CACHE_LINE, prefetch_write};
use super::drafts::Draft;
use super::hold;
use super::layout::{Channel, MappedChannel, WorkerSegment};
use super::record::{IN_RECORD, Label, MAX_IN_CELL, MAX_INLINE};
use super::ring::{CELL, Position, Producer};
use super::staging::{BLOCK, Lease, Pool, Room, SHORTEST_PIECE};
use crate::sys::Control;
use crate::types::{Bytes, BytesMut, Header};

/// A peer that leaves our messages unread is woken again after a pause, which doubles between these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(64);

/// How much of the pool is made ready for the next message, and in steps of how much.
const WARMED: usize = 2 * BLOCK;
const WARMED_AT_ONCE: usize = 1 << 10;

/// Where the peer's reading stood when we last looked, and when to wake it if it has not moved.
struct Reminder {
    consumed: Position,
    due: Option<Instant>,
    pause: Duration,
}

pub(super) struct Sender {
    pub channel: MappedChannel,
    producer: Producer,
    /// Set once the peer is gone.
    is_stopped: bool,
    /// The length of the pieces of our current message.
    piece: usize,
    lease: Lease,
    /// The drafts that the peer has yet to read, each with the end of a record that points into it.
    drafts: VecDeque<(Arc<Draft>, Position)>,
    /// How far the peer had read when a piece last found no room, until it reads on.
    stalled_at: Option<Position>,
    /// The part of what the next staged message may take whose lines have yet to be prefetched.
    cold: Range<usize>,
    reminder: Option<Reminder>,
    their_worker: WorkerSegment,
    our_bit: u32,
    pub control: Arc<Control>,
}

impl Sender {
    pub fn new(
        channel: MappedChannel,
        their_worker: WorkerSegment,
        our_bit: u32,
        control: Arc<Control>,
    ) -> Sender {
        Sender {
            channel,
            producer: Producer::default(),
            is_stopped: false,
            piece: 0,
            lease: Lease::default(),
            drafts: VecDeque::new(),
            stalled_at: None,
            cold: 0..0,
            reminder: None,
            their_worker,
            our_bit,
            control,
        }
    }

    /// Refuses all further messages.
    pub fn stop(&mut self) {
        self.is_stopped = true;
        self.producer.end_run();
    }

    /// See `Am::send_short`. For a word or two of payload, it saves no register and makes only tail calls.
    #[inline(always)]
    pub fn send_short(&mut self, data: Bytes<'_>, word: u64, kind: u8) -> bool {
        let (channel, label) = (&*self.channel, Label::inline(kind, 1, data.len()));
        let fill = |cell| _ = BytesMut::of_words(write_words(channel.body(cell, 1), &[word])).copy_from(data);
        if !((8..=MAX_IN_CELL).contains(&data.len()) && self.producer.publish_in_run(channel, label.0, fill))
        {
            return self.send_any_short(data, word, kind);
        }
        is_polled(channel) || self.announce_short()
    }

    #[inline(never)]
    fn announce_short(&self) -> bool {
        self.ring_doorbell();
        // Were the result known, the caller could not simply jump here.
        std::hint::black_box(true)
    }

    #[inline(never)]
    fn send_any_short(&mut self, data: Bytes<'_>, word: u64, kind: u8) -> bool {
        if data.len() > MAX_IN_CELL {
            return data.len() <= MAX_INLINE && self.send_cells(data, word, kind);
        }
        let (channel, label) = (&*self.channel, Label::inline(kind, 1, data.len()));
        let fill = |cell| _ = BytesMut::of_words(write_words(channel.body(cell, 1), &[word])).copy_from(data);
        if data.len() < 8 && self.producer.publish_in_run(channel, label.0, fill) {
            return is_polled(channel) || self.announce_short();
        }
        let Some(cell) = self.producer.reserve(channel, 1).filter(|_| !self.is_stopped) else { return false };
        fill(cell);
        self.publish(1, label);
        self.producer.open_run::<Channel>();
        true
    }

    /// Sends a short message that needs several cells.
    #[inline(never)]
    fn send_cells(&mut self, data: Bytes<'_>, word: u64, kind: u8) -> bool {
        let (channel, cells) = (&*self.channel, self.producer.length_of(16 + data.len()));
        let Some(cell) = self.producer.reserve(channel, cells).filter(|_| !self.is_stopped) else {
            return false;
        };
        let body = channel.body(cell, cells);
        // The consumer watches the first line, and would take it back while the others are written.
        let watched = CACHE_LINE - cell * CELL % CACHE_LINE - 16;
        BytesMut::of_words(body).skip(8 + watched).copy_from(data.skip(watched));
        BytesMut::of_words(write_words(body, &[word])).copy_from(data.take(watched));
        self.publish(cells, Label::inline(kind, 1, data.len()));
        true
    }

    /// Sends a whole message in one record. `parts` hold `total` bytes, at most [`MAX_INLINE`].
    #[inline(always)]
    pub fn send_inline(&mut self, header: &Header, parts: &[Bytes<'_>], total: usize) -> bool {
        let (channel, words) = (&*self.channel, header.words());
        let cells = self.producer.length_of(8 + size_of_val(words) + total);
        let Some(cell) = self.producer.reserve(channel, cells).filter(|_| !self.is_stopped) else {
            return false;
        };
        BytesMut::of_words(write_words(channel.body(cell, cells), words)).gather(parts, 0);
        self.publish(cells, Label::inline(header.kind(), words.len(), total));
        true
    }

    /// Whether a payload is better written straight into a draft. Only a copy can use streaming stores.
    pub fn prefers_draft(&mut self, pool: &mut Pool) -> bool {
        self.reclaim(pool);
        !self.is_stopped && !pool.is_streamed()
    }

    /// `send_staged` for the bytes at `range` of our pool, which lie in `draft`.
    pub fn send_drafted(
        &mut self,
        mut start: Option<(&Header, usize)>,
        range: Range<usize>,
        draft: &Arc<Draft>,
    ) -> Option<usize> {
        let mut sent = None;
        (self.piece, self.cold) = (BLOCK / 2, 0..0);
        for offset in range.clone().step_by(self.piece) {
            let (words, total, label) = Label::of_piece(start.take());
            let (channel, len) = (&*self.channel, self.piece.min(range.end - offset));
            let cells = self.producer.length_of(8 * (3 + words.len()));
            let can_go = !self.is_stopped && self.drafts.try_reserve(1).is_ok();
            let Some(cell) = self.producer.reserve(channel, cells).filter(|_| can_go) else { break };
            write_piece(channel.body(cell, cells), words, total, offset, len);
            self.publish(cells, label);
            self.drafts.push_back((draft.clone(), self.producer.head()));
            sent = Some(offset + len - range.start);
        }
        sent
    }

    /// Copies `parts` into our pool, at `staging`, piece by piece, for as long as there is room.
    /// `start` has the header and total length if they begin a message. `None` if nothing was sent.
    pub fn send_staged(
        &mut self,
        mut start: Option<(&Header, usize)>,
        parts: &[Bytes<'_>],
        pool: &mut Pool,
        staging: BytesMut<'_>,
    ) -> Option<usize> {
        // Each round retries the sends that wait, so a peer that is stopped must cost next to nothing.
        if self.is_stopped || self.stalled_at.is_some_and(|at| at == self.producer.consumed(&*self.channel)) {
            return None;
        }
        let mut piece = self.piece;
        if let Some((_, total)) = start {
            piece = self.lease.piece_for(pool, total);
            (self.piece, self.cold) = (piece, 0..if pool.is_streamed() { 0 } else { total.min(WARMED) });
        }
        let (available, mut done) = (Bytes::total(parts), 0);
        let mut sent = None;
        while start.is_some() || done < available {
            let len = piece.min(available - done);
            let Some(taken) = self.send_piece(start.take(), (parts, done), len, pool, staging) else {
                self.stalled_at = Some(self.producer.last_consumed());
                return sent;
            };
            done += taken;
            sent = Some(done);
        }
        self.stalled_at = None;
        sent
    }

    /// Sends up to `len` bytes of `parts`, from `done` on, and says how many. `None` if there is no room.
    #[inline(always)]
    fn send_piece(
        &mut self,
        start: Option<(&Header, usize)>,
        (parts, done): (&[Bytes<'_>], usize),
        len: usize,
        pool: &mut Pool,
        staging: BytesMut<'_>,
    ) -> Option<usize> {
        let room = if self.lease.is_short_of(len) { self.find_room(pool, len) } else { Room::Held };
        match room {
            Room::Full => return None,
            Room::InRecord => return self.send_in_record(start, (parts, done), len.min(SHORTEST_PIECE)),
            Room::Held | Room::New(_) => {}
        }
        let (channel, (words, total, label)) = (&*self.channel, Label::of_piece(start));
        let cells = self.producer.length_of(8 * (3 + words.len()));
        let cell = self.producer.reserve(channel, cells)?;
        let offset = self.lease.reserve(pool, room, len, len == total)?;
        pool.stores().gather(staging.skip(offset).take(len), parts, done);
        write_piece(channel.body(cell, cells), words, total, offset, len);
        self.publish(cells, if self.lease.is_urgent(pool, self.piece) { label.urgent() } else { label });
        self.lease.hold_until(self.producer.head());
        Some(len)
    }

    #[inline(never)]
    fn find_room(&mut self, pool: &mut Pool, len: usize) -> Room {
        self.reclaim(pool);
        match self.lease.room_for(pool, len) {
            // The peer has all of its share on loan, and the borrower may be waiting for what we send.
            Room::Full if self.lease.is_read(self.producer.last_consumed()) => Room::InRecord,
            room => room,
        }
    }

    #[cold]
    #[inline(never)]
    fn send_in_record(
        &mut self,
        start: Option<(&Header, usize)>,
        (parts, done): (&[Bytes<'_>], usize),
        len: usize,
    ) -> Option<usize> {
        let (channel, (words, total, label)) = (&*self.channel, Label::of_piece(start));
        let cells = self.producer.length_of(8 * (3 + words.len()) + len);
        let cell = self.producer.reserve(channel, cells)?;
        let rest = write_piece(channel.body(cell, cells), words, total, IN_RECORD, len);
        BytesMut::of_words(rest).take(len).gather(parts, done);
        // The pool is short, so what the peer holds of it is wanted back.
        self.publish(cells, label.urgent());
        Some(len)
    }

    #[inline(always)]
    fn publish(&mut self, cells: usize, label: Label) {
        self.producer.publish(&*self.channel, cells, label.0);
        if !is_polled(&self.channel) {
            self.ring_doorbell();
        }
        self.producer.claim_ahead(&*self.channel, cells);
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
    pub fn warm(&mut self, pool: &mut Pool, staging: BytesMut<'_>) {
        if self.cold.start == 0 {
            self.reclaim(pool);
        }
        let (step, piece) = (self.cold.len().min(WARMED_AT_ONCE), self.piece.min(self.cold.end));
        if let Some(offset) = self.lease.foresee(pool, self.cold.start, piece) {
            let lines = (offset..offset + step).step_by(CACHE_LINE);
            lines.for_each(|at| prefetch_write(staging.skip(at).span().start()));
        }
        self.cold.start += step;
    }

    /// Returns to the pool what the peer has read.
    pub fn reclaim(&mut self, pool: &mut Pool) {
        if self.has_unread() {
            let before = self.producer.last_consumed();
            pool.time_trip(|| self.producer.consumed(&*self.channel) != before);
            self.reclaim_until(pool, hold::given_back(&self.channel, self.producer.last_consumed()));
        }
    }

    pub fn has_unread(&self) -> bool {
        !self.lease.is_empty() || !self.drafts.is_empty()
    }

    fn reclaim_until(&mut self, pool: &mut Pool, consumed: Position) {
        self.lease.reclaim(pool, consumed);
        while self.drafts.front().is_some_and(|(_, until)| *until <= consumed) {
            self.drafts.pop_front();
        }
    }

    /// The same while another peer is being sent to. It leaves `await_room` to find that room has been made.
    pub fn reclaim_in_passing(&mut self, pool: &mut Pool) {
        if self.has_unread() {
            let consumed = self.producer.peek_consumed(&*self.channel);
            self.reclaim_until(pool, hold::given_back(&self.channel, consumed));
        }
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Gives up the connection. What the peer has not read stays leased for as long as it might.
    pub fn into_unread(mut self, pool: &mut Pool) -> Option<Sender> {
        self.reclaim(pool);
        if !self.control.is_open() {
            self.reclaim_until(pool, self.producer.head());
        }
        self.has_unread().then_some(self)
    }

    /// Asks to be woken when the peer makes room. False if it just has.
    pub fn await_room(&mut self) -> bool {
        let (channel, before) = (&*self.channel, self.producer.last_consumed());
        channel.flags().wants_room.store(1, SeqCst);
        std::sync::atomic::fence(SeqCst);
        self.producer.consumed(channel) == before
    }

    /// See `Am::wake_peer`.
    pub fn wake_peer(&mut self) -> bool {
        let consumed = self.producer.consumed(&*self.channel);
        if consumed == self.producer.head() {
            self.reminder = None;
            return false;
        }
        let Some(reminder) = self.reminder.as_mut().filter(|reminder| reminder.consumed == consumed) else {
            self.reminder = Some(Reminder { consumed, due: None, pause: SHORTEST_PAUSE });
            return true;
        };
        let now = Instant::now();
        if reminder.due.is_none_or(|due| due <= now) {
            (reminder.due, reminder.pause) =
                (Some(now + reminder.pause), LONGEST_PAUSE.min(2 * reminder.pause));
            self.control.wake();
        }
        true
    }

    /// Where our next record will begin. It changes with each that is sent.
    #[inline(always)]
    pub fn next_cell(&self) -> usize {
        self.producer.next_cell()
    }

    /// Starts taking back the lines of our next `cells`, the first of which the peer may be watching.
    #[inline(always)]
    pub fn prefetch(&self, cells: usize) {
        self.producer.fetch_ahead(&*self.channel, cells);
    }
}

/// Whether the record just published will be found without the doorbell.
#[inline(always)]
fn is_polled(channel: &Channel) -> bool {
    // The processor may still swap the two, which the consumer's second look makes up for.
    compiler_fence(SeqCst);
    channel.flags().polled.load(Relaxed) != 0
}

/// Writes the record of a piece that lies at `offset` of the pool, and gives the rest of its body.
#[inline(always)]
fn write_piece<'a>(
    body: &'a [AtomicU64],
    words: &[u64],
    total: usize,
    offset: usize,
    len: usize,
) -> &'a [AtomicU64] {
    write_words(write_words(body, words), &[total as u64, (offset << 32 | len) as u64])
}

/// Writes `words` at the front of a record's body and gives the rest.
#[inline(always)]
fn write_words<'a>(body: &'a [AtomicU64], words: &[u64]) -> &'a [AtomicU64] {
    let (front, rest) = body.split_at(words.len().min(body.len()));
    front.iter().zip(words).for_each(|(place, word)| place.store(*word, Relaxed));
    rest
}
