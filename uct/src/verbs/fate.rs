//! What became of the requests that a queue pair had not finished when it was stopped.

use rucx_ucs::{Error, Result, Status};

use super::packets::{CYCLE, Mtu};
use super::request::{Action, Transfer};
use crate::types::Seq;

/// A failure that the device has reported as the oldest request's own.
pub struct Fault {
    pub error: Error,
    /// Whether it was the peer's device that refused it.
    pub is_refusal: bool,
}

pub struct Evidence<'a> {
    pub mtu: Mtu,
    /// How many of the requests' packets the peer's device says that it has taken.
    pub packets: Option<usize>,
    /// How many sends the peer has had in all.
    pub received: Seq,
    /// Whether the peer's device stopped of itself, as it does when it refuses a packet.
    pub has_peer_failed: bool,
    pub fault: Option<&'a Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The peer has so many of its bytes, and lacks the rest.
    Stopped(usize),
    Done,
    Unknown,
}

impl Fate {
    /// The outcome of a transfer that must not be done again, in whole or in part. A read may always be.
    pub fn outcome(self, transfer: &Transfer, cause: &Error) -> Option<Result<()>> {
        let doubt = match self {
            Fate::Done if transfer.is_write() => return Some(Ok(())),
            Fate::Done if transfer.is_atomic() => "the atomic has taken effect, but its result is lost",
            Fate::Unknown if transfer.is_write() => "the put may or may not have been written",
            Fate::Unknown if transfer.is_atomic() => "the atomic may or may not have taken effect",
            _ => return None,
        };
        Some(Err(Status::EndpointTimeout.because(format!("{doubt}: {cause}"))))
    }
}

/// How far the peer's device got, from the next request on.
pub enum Reach {
    Counted {
        packets: usize,
        mtu: Mtu,
        doubts_last: bool,
    },
    /// So many requests lead up to the last send that has arrived. Nothing is known of the rest.
    AtLeast(usize),
}

impl Reach {
    /// `actions` are those requests, oldest first.
    pub fn of<'a>(actions: impl Iterator<Item = &'a Action> + Clone, evidence: &Evidence<'_>) -> Reach {
        let &Evidence { mtu, received, fault, .. } = evidence;
        // Nothing runs after a refusal, except a read's: its key is checked again whenever it is sent again.
        let oldest = actions.clone().next().and_then(Action::transfer);
        if fault.is_some_and(|it| it.is_refusal) && oldest.is_some_and(|it| it.is_write() || it.is_atomic()) {
            return Reach::Counted { packets: 0, mtu, doubts_last: false };
        }
        let (mut total, mut delivered, mut agrees) = (0, 0, true);
        for (index, action) in actions.enumerate() {
            total += mtu.packets(action.len());
            if let &Action::Send { ordinal, .. } = action {
                agrees &= evidence.packets.is_some_and(|packets| (total <= packets) == (ordinal <= received));
                delivered = if ordinal <= received { index + 1 } else { delivered };
            }
        }
        match evidence.packets.filter(|packets| agrees && *packets <= total && total - packets < CYCLE) {
            // A device may count the packet that it refuses, and we have not heard which that was.
            Some(packets) => {
                Reach::Counted { packets, mtu, doubts_last: evidence.has_peer_failed && fault.is_none() }
            }
            None => Reach::AtLeast(delivered),
        }
    }

    /// Moves past the next request.
    pub fn pass(&mut self, action: &Action) -> Fate {
        match self {
            Reach::AtLeast(0) => Fate::Unknown,
            Reach::AtLeast(requests) => {
                *requests -= 1;
                Fate::Done
            }
            Reach::Counted { packets, mtu, doubts_last } => {
                let needed = mtu.packets(action.len());
                let taken = needed.min(*packets);
                *packets -= taken;
                match taken {
                    1.. if *doubts_last && *packets == 0 => Fate::Unknown,
                    _ if taken == needed => Fate::Done,
                    _ => Fate::Stopped(taken * mtu.bytes()),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Fate::*;
    use super::*;
    use crate::types::{RemoteAddress, Span, Target, TransferToken};

    const MTU: usize = 256;
    const UNCOUNTED: Evidence =
        Evidence { mtu: Mtu(1), packets: None, received: Seq(0), has_peer_failed: false, fault: None };

    fn transfer(transfer: Transfer) -> Action {
        Action::Transfer(TransferToken(0), Target { address: RemoteAddress(0), key: 0 }, transfer)
    }

    fn write(len: usize) -> Action {
        transfer(Transfer::WriteCopy(len))
    }

    fn fates<const N: usize>(actions: &[Action; N], evidence: Evidence<'_>) -> [Fate; N] {
        let mut reach = Reach::of(actions.iter(), &evidence);
        actions.each_ref().map(|action| reach.pass(action))
    }

    /// Of 1, 2, 1, 3 and 1 packets.
    fn mixed() -> [Action; 5] {
        let send = Action::Send { ordinal: Seq(1), len: 0, credits: 0 };
        [write(8), Action::Frame { len: MTU as u32 + 1 }, send, write(3 * MTU), write(8)]
    }

    #[test]
    fn a_count_says_where_the_requests_stopped() {
        let counted = |packets, received| {
            fates(&mixed(), Evidence { packets: Some(packets), received: Seq(received), ..UNCOUNTED })
        };
        assert_eq!(counted(0, 0), [Stopped(0); 5]);
        assert_eq!(counted(6, 1), [Done, Done, Done, Stopped(2 * MTU), Stopped(0)]);
        assert_eq!(counted(8, 1), [Done; 5]);
    }

    #[test]
    fn with_no_count_that_fits_only_a_later_message_vouches_for_a_write() {
        for packets in [None, Some(3), Some(9)] {
            let evidence = Evidence { packets, received: Seq(1), ..UNCOUNTED };
            assert_eq!(fates(&mixed(), evidence), [Done, Done, Done, Unknown, Unknown], "{packets:?}");
        }
        assert_eq!(fates(&mixed(), Evidence { packets: Some(4), ..UNCOUNTED }), [Unknown; 5]);
    }

    #[test]
    fn a_count_that_may_have_gone_round_is_not_believed() {
        assert_eq!(fates(&[write((CYCLE + 1) * MTU)], Evidence { packets: Some(1), ..UNCOUNTED }), [Unknown]);
    }

    #[test]
    fn the_last_packet_of_a_device_that_failed_may_have_been_refused() {
        let evidence = Evidence { packets: Some(2), has_peer_failed: true, ..UNCOUNTED };
        assert_eq!(fates(&[write(8), write(8), write(8)], evidence), [Done, Unknown, Stopped(0)]);
    }

    #[test]
    fn an_atomic_may_have_run_after_a_refused_read_but_not_after_a_refused_write() {
        let fault = Fault { error: Status::InvalidAddr.into(), is_refusal: true };
        let after = |refused, packets| {
            let evidence = Evidence { packets, has_peer_failed: true, fault: Some(&fault), ..UNCOUNTED };
            let [_, fate] = fates(&[refused, transfer(Transfer::FetchAdd(1))], evidence);
            (fate, fate.outcome(&Transfer::FetchAdd(1), &fault.error).is_none())
        };
        let read = || transfer(Transfer::ReadCopy(Span::EMPTY));
        let (again, failed) = ((Stopped(0), true), [(Done, false), (Unknown, false)]);
        assert_eq!([after(read(), Some(2)), after(read(), None)], failed);
        assert_eq!([after(read(), Some(0)), after(write(8), None)], [again; 2]);
    }
}
