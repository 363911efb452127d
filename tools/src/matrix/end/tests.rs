//! The three kinds of test. Each is written for both ends at once, since over `self` one worker is both.

use std::time::{Duration, Instant};

use rucx_ucp::Mode;

use super::contents::{Contents, Round, verify};
use super::link::GUARD;
use super::pool::{Buffer, PIECE_COUNTS};
use super::side::{Side, Sign};
use super::sizes::{self, Size};
use crate::matrix::protocol::Role;
use crate::matrix::verdict::{Measurement, Step, Stop};
use crate::matrix::words::{Action, TestType};

/// How many operations a stream keeps open.
const CREDITS: usize = 128;
/// Each open operation owns a buffer, so long ones get fewer credits.
const POOL_BYTES: usize = 64 << 20;

impl<M: Mode, B: Buffer> Side<'_, M, B> {
    fn leads(&self) -> bool {
        self.job.role != Role::Server
    }

    fn follows(&self) -> bool {
        self.job.role != Role::Client
    }

    pub fn run(mut self) -> Step<Vec<Measurement>> {
        let (mut measurements, mut round) = (Vec::new(), Round::default());
        for Size { bytes, iterations } in sizes::of(self.case) {
            self.size = bytes;
            let time = match self.case.test_type {
                TestType::Latency => self.latency(round, iterations),
                TestType::Bandwidth => self.bandwidth(round, iterations),
                TestType::Unit => self.unit(round, iterations),
            };
            let at_size = |stop: Stop| stop.verdict.because(format!("{}, with {bytes} bytes", stop.reason));
            let (seconds, count) = (time.map_err(at_size)?.as_secs_f64().max(1e-9), iterations as f64);
            let trips = if self.job.role == Role::Both { count } else { 2.0 * count };
            measurements.push(Measurement {
                bytes,
                iterations,
                seconds,
                latency_seconds: (self.case.test_type == TestType::Latency).then_some(seconds / trips),
                bytes_per_second: (self.case.test_type == TestType::Bandwidth)
                    .then_some(bytes as f64 * count / seconds),
            });
            round.0 += iterations;
        }
        self.conclude().map(|()| measurements)
    }

    /// The follower gives the sign and the leader waits for it.
    fn let_leader_go(&self) -> Step {
        if self.follows() {
            self.give(Sign::Ready);
        }
        if self.leads() { self.await_sign(Sign::Ready) } else { Ok(()) }
    }

    /// Finishes our operations, and tells their target if nothing else does. Gives the last one's buffer.
    fn deliver(&mut self) -> Step<Option<B>> {
        let last = self.drain_to(0)?;
        if !self.is_noticed() {
            self.flush()?;
            self.give(Sign::Done);
        }
        Ok(last)
    }

    /// Waits for what `deliver` at the other end has delivered. Gives a receive's buffer.
    fn accept(&mut self) -> Step<Option<B>> {
        if self.is_noticed() { self.notice() } else { self.await_sign(Sign::Done).map(|()| None) }
    }

    /// Makes `wanted` buffers for each direction in use, or as many as fit. Says how many that is.
    fn stock(&mut self, round: Round, wanted: usize, [sends, receives]: [bool; 2]) -> Step<u64> {
        let (count, action) = (wanted.min(POOL_BYTES / self.size), self.case.action());
        self.contents = Contents::new(self.job, self.size, round)?;
        let has_buffers = sends && !self.case.class_function.injects() && action != Action::Update;
        self.sources.stock(self.size, if has_buffers { count } else { 0 }, &self.contents.sent)?;
        self.sinks.stock(self.size, if receives && action == Action::Send { count } else { 0 }, &[])?;
        Ok(count as u64)
    }

    fn latency(&mut self, round: Round, iterations: u64) -> Step<Duration> {
        let shapes = if self.case.class_function.takes_vectors() { PIECE_COUNTS.len() } else { 1 };
        self.stock(round, shapes.min(iterations as usize), [true, true])?;
        self.let_leader_go()?;
        let start = Instant::now();
        for _ in 0..iterations {
            self.expect()?;
            for sends in [self.leads(), !self.leads()] {
                if sends {
                    self.initiate()?;
                    self.deliver().map(|buffer| self.sources.give(buffer))?;
                } else {
                    self.accept().map(|buffer| self.sinks.give(buffer))?;
                }
            }
        }
        Ok(start.elapsed())
    }

    fn bandwidth(&mut self, round: Round, iterations: u64) -> Step<Duration> {
        let (leads, follows) = (self.leads(), self.follows());
        let credits = self.stock(round, CREDITS.min(iterations as usize), [leads, follows])?;
        if follows {
            (0..credits).try_for_each(|_| self.expect())?;
        }
        self.let_leader_go()?;
        let start = Instant::now();
        for count in 1..=iterations {
            // A target that notices nothing hears now and then, so that a long stream is not taken for a hang.
            let is_told = !self.is_noticed() && count % credits == 0;
            if leads {
                self.drain_to(credits - 1).map(|buffer| self.sources.give(buffer))?;
                self.waits.show_life();
                self.initiate()?;
                if count == iterations {
                    self.deliver()?;
                } else if is_told {
                    self.give(Sign::Done);
                }
            }
            if follows && (self.is_noticed() || is_told || count == iterations) {
                self.accept().map(|buffer| self.sinks.give(buffer))?;
                if count + credits <= iterations {
                    self.expect()?;
                }
            }
        }
        self.let_leader_go()?;
        Ok(start.elapsed())
    }

    /// Each iteration has new buffers, so that nothing stale can pass.
    fn unit(&mut self, Round(first): Round, iterations: u64) -> Step<Duration> {
        let (start, is_one_sided) = (Instant::now(), self.case.action() != Action::Send);
        for round in (first..first + iterations).map(Round) {
            self.stock(round, 0, [false; 2])?;
            if self.follows() {
                self.expect()?;
            }
            if is_one_sided {
                self.prepare_target()?;
                self.let_leader_go()?;
            }
            if self.leads() {
                self.initiate()?;
                if let Some(fetched) = self.deliver()?.filter(|_| self.case.action().fetches()) {
                    verify("what was fetched", &fetched.contents()?, &self.contents.before)?;
                }
            }
            if self.follows() {
                match self.accept()? {
                    Some(received) => verify("the message", &received.contents()?, &self.contents.after)?,
                    None => self.verify_target()?,
                }
            }
        }
        Ok(start.elapsed())
    }

    fn prepare_target(&self) -> Step {
        if self.follows() {
            let (region, offset) = self.link.ours()?;
            region.write(offset, &self.contents.before)?;
            region.write(offset + self.size, GUARD)?;
        }
        Ok(())
    }

    fn verify_target(&self) -> Step {
        let (region, offset) = self.link.ours()?;
        let (mut target, mut guard) = (vec![0; self.size], vec![0; GUARD.len()]);
        region.read(offset, &mut target)?;
        region.read(offset + self.size, &mut guard)?;
        verify("the target", &[target], &self.contents.after)?;
        verify("what follows the target", &[guard], GUARD)
    }

    /// Once all has arrived, checks that no more has than should.
    fn conclude(&self) -> Step {
        if self.leads() {
            self.flush()?;
            self.give(Sign::Done);
        }
        if self.follows() {
            self.await_sign(Sign::Done)?;
            self.flush()?;
        }
        self.let_leader_go()?;
        self.outgoing.conclude()?;
        self.incoming.conclude()
    }
}
