//! Finding out whether long data moves between us and a peer sooner by direct copies, or in messages.
//!
//! No estimate can tell. A direct copy of a buffer that neither program touches stays within the caches, and is twice as
//! quick as messages. It is half as quick if the one has just written the data and the other will read it, or if the
//! two addresses do not suit the processor's copy. Messages, in turn, are slow while their sender is computing. So the
//! way in use is timed, and another is tried now and then.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use crate::types::RequestId;

/// A way is judged over so many transfers and so many bytes, after one that brings the caches round to it.
const LAP_TRANSFERS: u32 = 3;
const LAP_BYTES: usize = 1 << 20;
/// A way that has lost a trial is next tried after so many times the trial's length, which bounds what trials cost.
const REST_AFTER_LOSS: f64 = 32.0;
/// One that has lost its lead is tried sooner, in case that was chance.
const REST_AFTER_UPSET: f64 = 8.0;
const LONGEST_REST: u64 = 1 << 32;
/// A trial that is so much slower is given up at once. A leader that slows by as much is challenged at once.
const HOPELESS: f64 = 3.0;
const SLOWED: f64 = 2.0;
/// The programs pay again after a direct copy, as they take their buffers' lines back from each other's cores.
const UNSEEN: Pace = Pace(0.03e-9);
/// Longer data has left the cores' own caches by then.
const CACHED: usize = 4 << 20;
const MOST_ENTRANTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Direct,
    /// A direct copy with no help from the peer. A put's source then stays in the cache of the core that fills it.
    Unaided,
    Messages,
}

/// Lengths within a factor of four, whose times can be compared.
#[derive(Clone, Copy, PartialEq, Eq)]
struct LengthClass(u32);

impl LengthClass {
    fn of(len: usize) -> LengthClass {
        LengthClass(len.max(1).ilog2() / 2)
    }
}

/// Seconds for each byte.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Pace(f64);

impl Pace {
    const UNKNOWN: Pace = Pace(f64::INFINITY);
}

#[derive(Default)]
struct Lap {
    transfers: u32,
    bytes: usize,
    took: Duration,
}

impl Lap {
    fn add(&mut self, bytes: usize, took: Duration) {
        *self = Lap { transfers: self.transfers + 1, bytes: self.bytes + bytes, took: self.took + took };
    }

    fn pace(&self, way: Way) -> Pace {
        let is_cached = way == Way::Direct && self.bytes < CACHED * self.transfers as usize;
        Pace(self.took.as_secs_f64() / self.bytes as f64 + if is_cached { UNSEEN.0 } else { 0.0 })
    }
}

/// When the next trial may begin, as a count of transfers.
///
/// It begins at a multiple of a power of two. Two peers that exchange data then try a way together, as they must: one
/// that is in the middle of a direct copy sends no messages.
#[derive(Clone, Copy)]
struct Schedule {
    earliest: u64,
    period: u64,
}

impl Schedule {
    const SOON: Schedule = Schedule { earliest: 0, period: 8 };

    fn after(count: u64, rest: f64) -> Schedule {
        let period = (rest as u64).clamp(Schedule::SOON.period, LONGEST_REST).next_power_of_two();
        Schedule { earliest: count + period / 2, period }
    }

    fn is_due(self, count: u64) -> bool {
        count >= self.earliest && count.is_multiple_of(self.period)
    }
}

enum Phase {
    /// The way in use leads.
    Leading { trial: Schedule, won_at: Pace, laps: u32 },
    /// The way in use is on trial, and has done `all` so far.
    Trial { leader: Way, all: Lap },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transfer {
    Receive,
    Put,
    Get,
}

#[derive(Clone, Copy)]
pub(crate) struct Entrant {
    pub id: RequestId,
    pub transfer: Transfer,
    pub len: usize,
}

impl Entrant {
    fn kind(self) -> (Transfer, LengthClass) {
        (self.transfer, LengthClass::of(self.len))
    }
}

/// All the races with one peer.
#[derive(Default)]
pub(crate) struct Races {
    all: Vec<((Transfer, LengthClass), Race)>,
    /// The put that has last gone by messages, until it is known to have landed.
    pub landing: Option<Entrant>,
}

impl Races {
    /// Says which way a transfer is to take, and starts timing it.
    pub fn enter(
        &mut self,
        entrant: Entrant,
        now: Instant,
        is_open: impl Fn(RequestId) -> bool,
    ) -> Option<Way> {
        if self.of(entrant).is_none() {
            self.all.try_reserve_exact(1).ok()?;
            self.all.push((entrant.kind(), Race::new(entrant.transfer, now)));
        }
        let way = self.of(entrant)?.enter(entrant.id, now, is_open);
        if (entrant.transfer, way) == (Transfer::Put, Way::Messages) {
            self.landing = Some(entrant);
        }
        Some(way)
    }

    /// Notes that all of a transfer's bytes are in their place, if it is being timed.
    pub fn finish(&mut self, entrant: Entrant, now: impl FnOnce() -> Instant) -> Option<()> {
        self.of(entrant).map(|race| race.finish(entrant.id, entrant.len, now))
    }

    fn of(&mut self, entrant: Entrant) -> Option<&mut Race> {
        self.all.iter_mut().find(|(kind, _)| *kind == entrant.kind()).map(|(_, race)| race)
    }
}

/// The transfers of one kind and class of length.
struct Race {
    way: Way,
    /// The ways that are neither in use nor waiting for a trial's end, in the order of their next trials.
    challengers: ArrayVec<Way, 2>,
    phase: Phase,
    count: u64,
    /// Those under way, oldest first.
    entrants: VecDeque<(RequestId, Way)>,
    /// When the last one ended, or the first of those began.
    since: Instant,
    /// `None` until one has ended with none of the other way's under way.
    lap: Option<Lap>,
    /// The leader's last two laps. The quicker counts, since a process that loses its core spoils one.
    paces: [Pace; 2],
}

impl Race {
    fn new(transfer: Transfer, now: Instant) -> Race {
        let challengers =
            [Way::Messages].into_iter().chain((transfer == Transfer::Put).then_some(Way::Unaided)).collect();
        let phase = Phase::Leading { trial: Schedule::SOON, won_at: Pace::UNKNOWN, laps: 0 };
        let (entrants, paces) = (VecDeque::new(), [Pace::UNKNOWN; 2]);
        Race { way: Way::Direct, challengers, phase, count: 0, entrants, since: now, lap: None, paces }
    }

    fn enter(&mut self, id: RequestId, now: Instant, is_open: impl Fn(RequestId) -> bool) -> Way {
        while self.entrants.front().is_some_and(|&(first, _)| !is_open(first)) {
            self.entrants.pop_front();
        }
        if self.entrants.is_empty() {
            self.since = now;
        }
        if let Phase::Leading { trial, laps: 2.., .. } = self.phase
            && trial.is_due(self.count)
            && self.leaders_pace() > Pace(0.0)
            && let Some(challenger) = self.challengers.pop_at(0)
        {
            (self.way, self.phase, self.lap) =
                (challenger, Phase::Trial { leader: self.way, all: Lap::default() }, None);
        }
        self.count += 1;
        if self.entrants.len() < MOST_ENTRANTS && self.entrants.try_reserve(1).is_ok() {
            self.entrants.push_back((id, self.way));
        }
        self.way
    }

    fn finish(&mut self, id: RequestId, bytes: usize, now: impl FnOnce() -> Instant) {
        let Some(place) = self.entrants.iter().position(|&(entrant, _)| entrant == id) else { return };
        let [oldest, its] = [0, place].map(|place| self.entrants[place].1);
        self.entrants.remove(place);
        let now = now();
        let took = now.saturating_duration_since(std::mem::replace(&mut self.since, now));
        if its == self.way {
            self.judge(bytes, took, oldest == self.way);
        }
    }

    /// Takes a time of the way in use into account. It `is_clean` if the other way has nothing under way.
    fn judge(&mut self, bytes: usize, took: Duration, is_clean: bool) {
        let (way, leaders) = (self.way, self.leaders_pace());
        match &mut self.lap {
            Some(lap) => lap.add(bytes, took),
            none => *none = is_clean.then(Lap::default),
        }
        let lap = self.lap.as_mut().filter(|lap| lap.transfers >= LAP_TRANSFERS && lap.bytes >= LAP_BYTES);
        let pace = lap.map(|lap| std::mem::take(lap).pace(way));
        match (&mut self.phase, pace) {
            (Phase::Trial { leader, all }, _) => {
                all.add(bytes, took);
                let (winner, loser, won_at, rest) = match pace {
                    Some(pace) if pace < leaders => (way, *leader, pace, REST_AFTER_UPSET),
                    None if !is_clean || all.pace(way).0 <= HOPELESS * leaders.0 => return,
                    _ => (*leader, way, leaders, REST_AFTER_LOSS),
                };
                // The short rest after an upset is meant for the way that has lost its lead.
                self.challengers.insert(if winner == way { 0 } else { self.challengers.len() }, loser);
                // The rest of its burst has started already.
                let whole =
                    all.took.as_secs_f64() * (1.0 + self.entrants.len() as f64 / f64::from(all.transfers));
                let trial = Schedule::after(self.count, rest * whole / (won_at.0 * bytes as f64));
                (self.way, self.phase, self.lap) = (winner, Phase::Leading { trial, won_at, laps: 0 }, None);
            }
            (Phase::Leading { trial, won_at, laps }, Some(pace)) => {
                (self.paces, *laps) = ([self.paces[1], pace], laps.saturating_add(1));
                if *laps >= 2 && self.paces.iter().all(|pace| pace.0 > SLOWED * won_at.0) {
                    *trial = Schedule::SOON;
                }
            }
            (Phase::Leading { .. }, None) => {}
        }
    }

    fn leaders_pace(&self) -> Pace {
        Pace(self.paces[0].0.min(self.paces[1].0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 20;

    struct Track {
        race: Race,
        now: Instant,
        next: u64,
    }

    impl Track {
        fn new() -> Track {
            Track::of(Transfer::Receive)
        }

        fn of(transfer: Transfer) -> Track {
            let now = Instant::now();
            Track { race: Race::new(transfer, now), now, next: 0 }
        }

        /// Runs `count` transfers, so many at a time, and gives their mean time in microseconds.
        fn run(&mut self, count: u64, window: u64, micros: impl Fn(Way, u64) -> u64) -> f64 {
            let began = self.now;
            for _ in 0..count / window {
                let ids = (self.next..self.next + window).map(RequestId);
                let started: Vec<_> = ids.map(|id| (id, self.race.enter(id, self.now, |_| true))).collect();
                for (id, way) in started {
                    self.now += Duration::from_micros(micros(way, id.0));
                    self.race.finish(id, LEN, || self.now);
                }
                self.next += window;
            }
            (self.now - began).as_secs_f64() * 1e6 / count as f64
        }
    }

    fn taking(direct: u64, messages: u64) -> impl Fn(Way, u64) -> u64 {
        move |way, _| if way == Way::Direct { direct } else { messages }
    }

    #[test]
    fn the_quicker_way_is_found_and_trials_cost_little() {
        for window in [1, 16, 64] {
            for (direct, messages) in [(70, 140), (400, 150), (150, 2000), (5000, 100)] {
                let mut track = Track::new();
                track.run(64 * window, window, taking(direct, messages));
                let mean = track.run(4096 * window, window, taking(direct, messages));
                assert!(mean < 1.04 * direct.min(messages) as f64, "{window} {direct} {messages}: {mean}");
            }
        }
    }

    #[test]
    fn a_put_finds_the_quickest_of_its_three_ways() {
        for times in [[50, 100, 130], [130, 100, 150], [130, 80, 110], [130, 150, 80], [400, 90, 2000]] {
            let (mut track, taking) = (Track::of(Transfer::Put), |way, _| times[way as usize]);
            track.run(512, 1, taking);
            let (mean, best) = (track.run(4096, 1, taking), times.into_iter().min().unwrap());
            assert!(mean < 1.04 * best as f64, "{times:?}: {mean}");
        }
    }

    #[test]
    fn a_sender_that_is_computing_holds_up_one_transfer_in_hundreds() {
        let mean = Track::new().run(400, 1, taking(150, 2000));
        assert_eq!(mean, (399.0 * 150.0 + 2000.0) / 400.0);
    }

    #[test]
    fn a_copy_that_overlaps_the_receivers_computing_keeps_its_lead() {
        assert!(Track::new().run(4096, 1, taking(500, 570)) < 505.0);
    }

    #[test]
    fn a_way_that_turns_slow_loses_its_lead_within_a_few_laps() {
        let mut track = Track::new();
        track.run(1000, 1, taking(400, 150));
        track.run(16, 1, taking(200, 2000));
        assert_eq!(track.run(20, 1, taking(200, 2000)), 200.0);
    }

    #[test]
    fn losing_the_core_now_and_then_does_not_turn_the_choice() {
        let pause = |number| if number % 101 == 100 { 4000 } else { 0 };
        let mean = Track::new().run(10_100, 1, |way, number| taking(70, 140)(way, number) + pause(number));
        assert!(mean < 1.04 * (70.0 + 4000.0 / 101.0), "{mean}");
    }

    #[test]
    fn peers_that_exchange_data_come_to_try_a_way_together() {
        let mut tracks = [Track::new(), Track::new()];
        // Their first trials end differently.
        tracks[0].run(64, 1, taking(300, 400));
        tracks[1].run(64, 1, taking(300, 5000));
        let exchanges = (64..4096).map(|number| {
            let id = RequestId(number);
            let ways = tracks.each_mut().map(|track| track.race.enter(id, track.now, |_| true));
            let micros = if ways == [Way::Messages; 2] { 150 } else { 300 };
            for (track, way) in tracks.iter_mut().zip(ways) {
                let is_alone = way == Way::Messages && micros == 300;
                track.now += Duration::from_micros(if is_alone { 500 } else { micros });
                track.race.finish(id, LEN, || track.now);
            }
            micros
        });
        assert!(exchanges.skip(2048).filter(|&micros| micros == 300).count() < 100);
    }

    #[test]
    fn transfers_that_were_aborted_are_forgotten() {
        let mut track = Track::new();
        (0..1000).for_each(|number| _ = track.race.enter(RequestId(number), track.now, |_| false));
        assert_eq!(track.race.entrants.len(), 1);
    }
}
