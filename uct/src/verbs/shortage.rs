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
use super::usage::{Question, Unanswered};
use crate::types::Endpoint;

/// A queue pair that has been used since this long ago is not given up for another.
const IDLE: Duration = Duration::from_secs(1);
/// How long a peer that keeps its queue pair is not asked again.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// How long a question goes unanswered before another peer is asked too.
const TURN: Duration = Duration::from_millis(250);
/// How long an answer is waited for, and then how long nobody is asked.
const PATIENCE: Duration = Duration::from_secs(1);

/// Makes a queue pair. `Busy` means that there is no room for one, but that there may be soon.
pub fn new_pair(pairs: &mut Pairs) -> Result<QueuePair> {
    match QueuePair::new(&pairs.device, &pairs.completions, &pairs.receives.shared) {
        Err(error) if error.status() == Status::NoMemory => {
            let may_come = pairs.is_making_room() || seek_room(pairs, Instant::now());
            Err(if may_come { Status::Busy.because(error.to_string()) } else { error })
        }
        made => made.inspect(|_| pairs.unanswered = None),
    }
}

/// Asks a peer if that is due. False if no answer is worth waiting for.
fn seek_room(pairs: &mut Pairs, now: Instant) -> bool {
    pairs.unanswered.take_if(|asked| now - asked.first >= 2 * PATIENCE);
    match pairs.unanswered {
        Some(asked) if now - asked.first >= PATIENCE => return false,
        Some(asked) if now - asked.last < TURN => {}
        _ => ask_idlest(pairs, now),
    }
    pairs.unanswered.is_some()
}

fn is_idle(connection: &Connection, now: Instant) -> bool {
    connection.phase == Phase::Open
        && connection.detour.is_none()
        && connection.requests.iter().all(|request| request.action.is_chore())
        && connection.usage.idle_since(connection.staged).is_some_and(|since| now - since >= IDLE)
        && connection.bypass.as_ref().is_some_and(Bypass::has_socket)
        && !connection.is_doubted
}

fn ask_idlest(pairs: &mut Pairs, now: Instant) {
    let may_ask = |it: &Connection| match it.usage.question {
        Question::Unasked => true,
        Question::Open => false,
        Question::Refused(at) => now - at >= AFTER_REFUSAL,
    };
    // A peer with no queue pair left depends on its socket alone.
    let is_last = |it: &Connection| !it.bypass.as_ref().is_some_and(Bypass::has_other_rail);
    let idle = pairs.connections.iter_mut().map(|(_, it)| it).filter(|it| may_ask(it) && is_idle(it, now));
    let Some(idlest) = idle.min_by_key(|it| (is_last(it), it.usage.idle_since(it.staged))) else {
        return;
    };
    idlest.set_question(Question::Open);
    idlest.tell(&Record::AskToYield);
    let ep = idlest.ep;
    pairs.watch(ep);
    pairs.unanswered =
        Some(Unanswered { first: pairs.unanswered.map_or(now, |asked| asked.first), last: now });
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
    let is_awaited = pairs.unanswered.take().is_some_and(|asked| now - asked.first < PATIENCE);
    if !yields {
        if is_awaited {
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
