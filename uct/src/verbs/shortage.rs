//! Making room for a queue pair, by giving up one that neither end is using.
//!
//! Only the peer knows whether it has puts, gets or atomics under way, so it is asked.
//!
//! ```text
//! the end that is short        its peer
//!    -- AskToYield -->
//!                       <-- Yields --       It posts no more. Or else: Keeps
//!    -- Halted -->                          Once our own transfers have ended
//! ```

use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};

use super::bypass::Bypass;
use super::connection::{Connection, Phase};
use super::detour::Stage;
use super::pairs::Pairs;
use super::queues::QueuePair;
use super::record::Record;
use super::replay::violation;
use super::usage::Question;
use crate::types::Endpoint;

/// A queue pair that has been used since this long ago is not given up for another.
const IDLE: Duration = Duration::from_secs(1);
/// How long a peer that keeps its queue pair is not asked again.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// How long a question may take to bring room: an answer, and the draining of the queue pair.
const PATIENCE: Duration = Duration::from_secs(1);

/// Makes a queue pair. `Busy` means that there is no room for one, but that there may be soon.
pub fn new_pair(pairs: &mut Pairs) -> Result<QueuePair> {
    let error = match QueuePair::new(&pairs.device, &pairs.completions, &pairs.receives.shared) {
        Err(error) if error.status() == Status::NoMemory => error,
        made => return made,
    };
    let now = Instant::now();
    if ask_idlest(pairs, now) {
        pairs.asked_for_room = Some(now);
    }
    Err(if expects_room(pairs, now) { Status::Busy.because(error.to_string()) } else { error })
}

fn expects_room(pairs: &Pairs, now: Instant) -> bool {
    pairs.asked_for_room.is_some_and(|asked| now - asked < PATIENCE)
}

fn is_idle(connection: &Connection, now: Instant) -> bool {
    connection.phase == Phase::Open
        && connection.detour.is_none()
        && connection.requests.iter().all(|request| request.action.is_chore())
        && connection.usage.idle_since(connection.staged).is_some_and(|since| now - since >= IDLE)
        && connection.bypass.as_ref().is_some_and(Bypass::has_socket)
        && !connection.is_doubted
}

/// False if there is nobody to ask.
fn ask_idlest(pairs: &mut Pairs, now: Instant) -> bool {
    let may_ask = |it: &Connection| match it.usage.question {
        Question::Unasked => true,
        Question::Open => false,
        Question::Refused(at) => now - at >= AFTER_REFUSAL,
    };
    // A peer with no queue pair left depends on its socket alone.
    let is_last = |it: &Connection| !it.bypass.as_ref().is_some_and(Bypass::has_other_rail);
    let idle = pairs.connections.iter_mut().map(|(_, it)| it).filter(|it| may_ask(it) && is_idle(it, now));
    let Some(idlest) = idle.min_by_key(|it| (is_last(it), it.usage.idle_since(it.staged))) else {
        return false;
    };
    idlest.set_question(Question::Open);
    idlest.tell(&Record::AskToYield);
    let ep = idlest.ep;
    pairs.watch(ep);
    true
}

fn given_up() -> Error {
    Status::NoResource.because("its queue pair was given up for another peer's")
}

pub fn on_question(pairs: &mut Pairs, ep: Endpoint) {
    let Some(connection) = pairs.connections.get_mut(ep) else { return };
    let yields = is_idle(connection, Instant::now());
    if yields {
        connection.begin_detour(Stage::Yielded, given_up(), &pairs.counters);
    }
    connection.tell(if yields { &Record::Yields } else { &Record::Keeps });
}

pub fn on_answer(pairs: &mut Pairs, ep: Endpoint, yields: bool) -> Result<()> {
    let connection = pairs.connections.get_mut(ep).filter(|it| it.usage.question == Question::Open);
    let (connection, now) = (connection.ok_or_else(violation)?, Instant::now());
    connection.set_question(if yields { Question::Unasked } else { Question::Refused(now) });
    if !yields {
        if expects_room(pairs, now) {
            ask_idlest(pairs, now);
        }
        return Ok(());
    }
    connection.begin_detour(Stage::Yielded, given_up(), &pairs.counters);
    // In any other stage the queue pair has failed meanwhile, and the peer hears of that instead.
    if let Some(detour) = connection.detour.as_mut().filter(|it| matches!(it.stage, Stage::Yielded)) {
        (detour.stage, detour.was_idle) = (Stage::Finishing, true);
        pairs.counters.given_up_pairs.add(1);
    }
    Ok(())
}
