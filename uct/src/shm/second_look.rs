//! One more look at the rings that are no longer polled.
//!
//! A producer pays for no fence between writing a record and reading whether its ring is polled. So just as polling
//! stops, it may skip the doorbell for a record that has yet to leave its core. That takes microseconds at most, and
//! no longer if the producer is stopped or preempted, so a look that comes much later finds the record.

use std::time::Duration;

use rucx_ucs::Result;
use rucx_ucs::timer::Timer;

use crate::sys::{Interest, Registrar, Token};
use crate::types::Endpoint;

const DELAY: Duration = Duration::from_millis(2);

pub(super) struct SecondLook {
    timer: Timer,
    owed: Vec<Endpoint>,
}

impl SecondLook {
    /// No endpoint has this number.
    pub const TOKEN: Token = Token(1 << 32);

    pub fn new(events: &Registrar) -> Result<SecondLook> {
        let timer = Timer::new()?;
        events.add(&timer, SecondLook::TOKEN, Interest::Read)?;
        Ok(SecondLook { timer, owed: Vec::new() })
    }

    pub fn owe(&mut self, ep: Endpoint) {
        if !self.owed.contains(&ep) {
            self.owed.push(ep);
        }
    }

    /// Starts the delay anew. Gives the rings to look at now, so that putting it off again and again delays none.
    pub fn schedule(&self) -> &[Endpoint] {
        self.timer.start(DELAY);
        &self.owed
    }

    /// The rings to look at, if the delay is over.
    pub fn take_due(&mut self) -> impl Iterator<Item = Endpoint> {
        let has_expired = rustix::io::read(&self.timer, &mut [0; 8]).is_ok();
        self.owed.drain(..if has_expired { self.owed.len() } else { 0 })
    }
}
