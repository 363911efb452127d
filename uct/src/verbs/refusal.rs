//! Telling a peer that refused an access from one that is dying.
//!
//! The kernel takes a dying process's registrations away before its queue pairs, so its device refuses sound keys for
//! a moment. Either way the control connection may close next; only a living peer says why first.

use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::sys::Control;

/// Any other byte is a wake-up.
const DEVICE_ENDED_IT: u8 = 1;
/// How far a dying process's socket may lag behind its registrations.
pub const LAG: Duration = Duration::from_millis(100);

/// Says that we live, and that our device has ended the connection.
pub fn report_alive(control: &Control) {
    let _ = send(control, &[DEVICE_ENDED_IT], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}

/// Whether the peer whose device has refused a request has died. `None` while it has neither spoken nor hung up.
pub fn has_died(control: &Control) -> Option<bool> {
    let mut bytes = [0; 256];
    loop {
        match recv(control, &mut bytes, RecvFlags::DONTWAIT) {
            Ok((len, _)) if bytes[..len].contains(&DEVICE_ENDED_IT) => return Some(false),
            Ok((1.., _)) => {}
            Err(Errno::AGAIN | Errno::INTR) => return None,
            _ => return Some(true),
        }
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Socket, Type};

    use super::*;

    #[test]
    fn only_a_peer_that_closes_without_a_word_has_died() {
        for (reports, closes) in [(false, false), (true, true), (false, true)] {
            let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
            let (ours, theirs) = (Control::new(ours), Control::new(theirs));
            (0..100).for_each(|_| theirs.wake());
            if reports {
                report_alive(&theirs);
            }
            if closes {
                theirs.socket().shutdown(std::net::Shutdown::Both).unwrap();
            }
            assert_eq!(has_died(&ours), closes.then_some(!reports));
        }
    }
}
