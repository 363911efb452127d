//! Feeds any bytes to a worker as the first words of a connection.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::Control;

use super::frame::{CONTAINER, Frame};
use super::handshakes::Step;
use super::machine::Wireup;
use crate::conn::Cx;
use crate::types::ListenerId;

/// Greets a worker with `bytes` as they are, then in a container, and then with the secret put right.
pub(crate) fn greet_all(wireup: &mut Wireup, cx: &mut Cx, socket: ListenerId, bytes: &[u8]) -> Result<()> {
    greet(wireup, cx, socket, bytes)?;
    greet(wireup, cx, socket, &CONTAINER.wrap(bytes)?)?;
    let Ok(Frame::Hello(mut hello)) = postcard::from_bytes(bytes) else { return Ok(()) };
    (hello.to, hello.secret) = (cx.worker, wireup.address().contents().secret);
    greet(wireup, cx, socket, &CONTAINER.close(&Frame::Hello(hello))?)
}

fn greet(wireup: &mut Wireup, cx: &mut Cx, socket: ListenerId, bytes: &[u8]) -> Result<()> {
    let (ours, mut theirs) = UnixStream::pair().expect("a socket pair");
    theirs.write_all(&bytes[..bytes.len().min(2 * CONTAINER.limit)]).expect("room in a new socket");
    wireup.connector.handshakes.begin(
        Arc::new(Control::new(ours.into())),
        Step::Unidentified { socket },
        None,
    )?;
    wireup.settle(cx);
    drop(theirs);
    wireup.connector.handshakes.look_at_all();
    wireup.settle(cx);
    assert!(!wireup.is_active(), "a handshake outlived its socket");
    Ok(())
}
