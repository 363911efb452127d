//! What two workers say to each other before they are connected.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;

use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Offer};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use super::descriptors::{self, Loan, MAX_DESCRIPTORS};
use crate::types::{Rejection, WorkerId};
use crate::wire::{Container, HEAD, Places, Profile, Secret};

/// A new socket takes this much in one write.
pub(crate) const CONTAINER: Container = Container { magic: *b"rxHS", what: "the handshake", limit: 12 << 10 };

/// Names the connection that a listener has accepted. It cannot be guessed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LinkId(pub u64);

/// One lane's offer. The first in a list is for the lane that carries messages.
#[derive(Serialize, Deserialize)]
pub(crate) struct PackedOffer {
    transport: String,
    bytes: Vec<u8>,
    descriptors: u8,
}

/// An offer, and the transport that made it.
pub(crate) type NamedOffer = (String, Offer);

/// The dialer's half of a rail, from one of its devices to one of the acceptor's.
#[derive(Serialize, Deserialize)]
pub(crate) struct RailOffer {
    pub from: String,
    pub to: String,
    pub bytes: Vec<u8>,
    /// Whether `to` was chosen by the order in the acceptor's address, so that it may answer with `Reordered`.
    pub is_tentative: bool,
}

/// The acceptor's half, or why there is none.
pub(crate) type RailAnswer = Result<Vec<u8>, String>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub to: WorkerId,
    pub secret: Secret,
    pub link: Option<LinkId>,
    pub from: Profile,
    pub offers: Vec<PackedOffer>,
    /// In place of `offers`, if a rail is to carry the messages.
    pub rails: Vec<RailOffer>,
    /// What the dialer has tried already.
    pub rejected: Vec<Rejection>,
    /// The offers' descriptors, if they are not passed. The acceptor then lends its own too.
    pub loans: Vec<Loan>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    Hello(Hello),
    Welcome {
        offers: Vec<PackedOffer>,
    },
    /// The acceptor is dialling too, and its connection is the one to keep.
    Crossed,
    Refused {
        reason: String,
    },
    /// From a client to a listener.
    Request {
        address: Vec<u8>,
        client_id: Option<u64>,
    },
    Accept {
        address: Vec<u8>,
        link: LinkId,
    },
    /// Asks whether the acceptor is reading, before any descriptor is passed to it or a socket is renewed.
    Knock {
        to: WorkerId,
        secret: Secret,
    },
    Proceed,
    /// The descriptors of the `Welcome` that will follow `Borrowed`.
    Lent {
        loans: Vec<Loan>,
    },
    Borrowed,
    /// Descriptors cannot change hands in the way that the dialer has chosen.
    Congested,
    Rails {
        answers: Vec<RailAnswer>,
    },
    /// For each rail, whether a packet has crossed it both ways.
    Proven {
        passed: Vec<bool>,
    },
    /// The acceptor is ready for messages on the first that has.
    Confirmed,
    /// In place of `Rails`: the acceptor now prefers its ports in this order, and awaits another `Hello`.
    Reordered {
        places: Places,
    },
    /// In place of `Rails`: the acceptor is making room for a queue pair, and awaits another `Hello`.
    Busy,
    /// In place of `Hello`, after `Proceed`: this socket replaces that of a connection over RDMA.
    Renew {
        name: Vec<u8>,
    },
}

/// Tells the other end why it is turned away, if it is still there.
pub(crate) fn refuse(control: &Control, error: &Error) {
    let _ = Frame::Refused { reason: error.to_string() }.send(control, &[]);
}

/// A peer's words, with no control characters. Unlike `escape_debug` alone, it leaves apostrophes as they are.
pub(crate) fn printable(words: &str) -> String {
    words.split('\'').map(|part| part.escape_debug().to_string()).collect::<Vec<_>>().join("'")
}

/// Descriptors in flight count against their sender's user, until their receivers take them.
pub(crate) fn congestion() -> Error {
    Status::NoProgress.because(Error::os("pass descriptors", Errno::TOOMANYREFS).to_string())
}

/// Offers as they travel, and the descriptors to pass beside them.
pub(crate) fn pack(offers: Vec<NamedOffer>) -> (Vec<PackedOffer>, Vec<Arc<Fd>>) {
    let mut descriptors = Vec::new();
    let pack = |(transport, Offer { bytes, fds }): NamedOffer| {
        let count = fds.len() as u8;
        descriptors.extend(fds);
        PackedOffer { transport, bytes, descriptors: count }
    };
    (offers.into_iter().map(pack).collect(), descriptors)
}

impl Frame {
    /// `Status::NoResource` means that it may work later, on another socket. See also [`congestion`].
    pub fn send(&self, control: &Control, descriptors: &[Arc<Fd>]) -> Result<()> {
        let bytes = CONTAINER.close(self)?;
        let descriptors: Vec<_> = descriptors.iter().map(|fd| fd.as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !extra.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            return Err(Status::ExceedsLimit.because("the lanes need too many descriptors"));
        }
        match sendmsg(control, &[IoSlice::new(&bytes)], &mut extra, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
        {
            Ok(sent) if sent == bytes.len() => Ok(()),
            Ok(_) | Err(Errno::AGAIN) => {
                Err(Status::NoResource.because("the socket has no room for a handshake"))
            }
            Err(Errno::TOOMANYREFS) => Err(congestion()),
            Err(error) => Err(Error::os("send a handshake", error)),
        }
    }
}

/// Gathers one frame, and not a byte more: what follows is the transport's.
#[derive(Default)]
pub(crate) struct Reader {
    bytes: Vec<u8>,
    descriptors: Vec<Arc<Fd>>,
}

impl Reader {
    pub fn read(&mut self, control: &Control) -> Result<Option<Frame>> {
        loop {
            let (have, head) = (self.bytes.len(), self.bytes.first_chunk());
            let wanted = head.map_or(Ok(HEAD), |head| CONTAINER.length(head))?;
            if have == wanted {
                return CONTAINER.open(&std::mem::take(&mut self.bytes)).map(Some);
            }
            self.bytes.try_reserve_exact(wanted - have)?;
            self.bytes.resize(wanted, 0);
            let read = self.receive(control, have);
            self.bytes.truncate(have + *read.as_ref().unwrap_or(&0));
            if read? == 0 {
                return Ok(None);
            }
        }
    }

    pub fn is_other_version(&self) -> bool {
        self.bytes.first_chunk().is_some_and(|head| CONTAINER.is_other_version(head))
    }

    fn receive(&mut self, control: &Control, at: usize) -> Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let message = match recvmsg(control, &mut [IoSliceMut::new(&mut self.bytes[at..])], &mut extra, flags)
        {
            Ok(message) if message.bytes > 0 => message,
            Ok(_) | Err(Errno::CONNRESET) => {
                return Err(Status::ConnectionReset.because("it hung up during the handshake"));
            }
            Err(Errno::AGAIN | Errno::INTR) => return Ok(0),
            Err(error) => return Err(Error::os("read a handshake", error)),
        };
        for item in extra.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = item {
                self.descriptors.extend(fds.map(|fd| Arc::new(Fd::new(fd))));
            }
        }
        if message.flags.contains(ReturnFlags::CTRUNC) || self.descriptors.len() > MAX_DESCRIPTORS {
            return Err(Error::os("receive a peer's descriptors", Errno::MFILE));
        }
        Ok(message.bytes)
    }

    pub fn has_descriptors(&self) -> bool {
        !self.descriptors.is_empty()
    }

    /// Opens what the peer has lent, as if it had been passed.
    pub fn borrow(&mut self, control: &Control, loans: &[Loan]) -> Result<()> {
        descriptors::borrow(control, loans).map(|borrowed| self.descriptors = borrowed)
    }

    /// The offers of the frame that was read, with the descriptors that came beside it.
    pub fn attach_descriptors(self, offers: Vec<PackedOffer>) -> Vec<NamedOffer> {
        let mut fds = self.descriptors.into_iter();
        let attach = |PackedOffer { transport, bytes, descriptors }| {
            (transport, Offer { bytes, fds: fds.by_ref().take(descriptors.into()).collect() })
        };
        offers.into_iter().map(attach).collect()
    }
}
