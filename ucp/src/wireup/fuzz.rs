//! Feeds any bytes to a worker as the first words of a connection.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::Control;

use super::Step;
use super::frame::{Frame, CONTAINER};
use crate::engine::Core;
use crate::engine::types::ListenerId;

impl Core {
    /// Greets this worker with `bytes` as they are, then sealed, and then with the secret put right.
    pub(crate) fn fuzz_handshake(&mut self, door: ListenerId, bytes: &[u8]) -> Result<()> {
        self.greet(door, bytes)?;
        self.greet(door, &CONTAINER.wrap(bytes)?)?;
        let Ok(Frame::Hello(mut hello)) = postcard::from_bytes(bytes) else { return Ok(()) };
        (hello.to, hello.secret) = (self.wireup.address.worker_id(), self.wireup.address.contents().secret);
        self.greet(door, &CONTAINER.close(&Frame::Hello(hello))?)
    }

    fn greet(&mut self, door: ListenerId, bytes: &[u8]) -> Result<()> {
        let (ours, mut theirs) = UnixStream::pair().expect("a socket pair");
        theirs.write_all(&bytes[..bytes.len().min(2 * CONTAINER.limit)]).expect("room in a new socket");
        let id = self.wireup.begin(Arc::new(Control::new(ours.into())), Step::Stranger { door }, None)?;
        self.shake(id);
        drop(theirs);
        self.shake(id);
        assert!(!self.wireup.is_active(), "a handshake outlived its socket");
        assert!(self.peers.is_empty(), "a stranger with no lanes to offer became a peer");
        Ok(())
    }
}
