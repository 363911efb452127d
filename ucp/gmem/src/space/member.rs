//! One rank's membership of a pool or a segment, as this rank sees it.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bitflags::bitflags;
use rucx_ucp::raw::{Access, Region, RemoteKey, Span};
use rucx_ucs::identity::{Identity, Place};
use rucx_ucs::{Error, Result, Status};

use super::peer::Peer;
use super::pool_worker::PoolWorker;
use super::presence::{Presence, PresenceThread};
use super::share::{MemberInfo, Share};
use crate::{Memory, Rank};

bitflags! {
    /// The ways in which this rank reaches another's memory.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Reach: u32 {
        /// It is mapped here.
        const LOAD_STORE = 1;
        /// By an RDMA device, as far as it is the host's.
        const RDMA = 2;
        /// By messages, which a thread of the library serves in its owner.
        const MESSAGES = 4;
    }
}

/// Whoever holds one keeps its memory mapped here, even after it has left.
pub(crate) struct Member {
    pub rank: Rank,
    pub identity: Identity,
    /// The bytes that it contributes, by [`Memory`].
    pub shares: [usize; 2],
    has_gone: AtomicBool,
    /// Known once it has been asked for.
    direct: OnceLock<Option<Direct>>,
    holding: Holding,
}

enum Holding {
    /// The thread is dropped before the word that it keeps.
    Own {
        _thread: PresenceThread,
        _presence: Region,
        _shares: Box<[Option<Share>; 2]>,
    },
    Peer(Peer),
}

/// What of a member lies in this process's addresses. Of another's memory that is only the host's.
pub(super) struct Direct {
    pub presence: Presence,
    pub shares: [Option<Span>; 2],
}

impl Member {
    /// This rank, and what the others need to reach it.
    pub(super) fn own(
        rank: Rank,
        shares: [Option<Share>; 2],
        worker: &PoolWorker,
    ) -> Result<(Member, MemberInfo)> {
        let word = worker.raw.context().allocate(Presence::LEN, None, Access::all())?;
        // SAFETY: an allocation starts a page, and the member holds this one.
        let presence = unsafe { Presence::at(word.span().start()) };
        let thread = presence.claim()?;
        let regions = shares.each_ref().map(|share| share.as_ref().map(|share| &share.region));
        let spans = regions.map(|region| region.map(Region::span));
        let info = MemberInfo {
            identity: Identity::ours().clone(),
            place: Place::here(),
            worker: worker.raw.address().to_bytes(),
            presence: word.packed_key(),
            keys: regions.map(|region| region.map(Region::packed_key)),
        };
        let member = Member {
            rank,
            identity: info.identity.clone(),
            shares: spans.map(|span| span.map_or(0, Span::len)),
            has_gone: AtomicBool::default(),
            direct: Some(Direct { presence, shares: spans }).into(),
            holding: Holding::Own { _thread: thread, _presence: word, _shares: shares.into() },
        };
        Ok((member, info))
    }

    pub(super) fn other(
        rank: Rank,
        info: MemberInfo,
        worker: &Arc<PoolWorker>,
        here: Place,
    ) -> Result<Member> {
        let peer = Peer::new(&info, format!("rank-{}", rank.0), worker, here)?;
        if peer.presence.len() != Presence::LEN {
            return Err(Status::InvalidParam.because("its description is malformed"));
        }
        Ok(Member {
            rank,
            identity: info.identity,
            shares: peer.keys.each_ref().map(|key| key.as_ref().map_or(0, RemoteKey::len)),
            has_gone: AtomicBool::default(),
            direct: if peer.is_near { OnceLock::new() } else { None.into() },
            holding: Holding::Peer(peer),
        })
    }

    /// `None` for this rank.
    pub(super) fn peer(&self) -> Option<&Peer> {
        match &self.holding {
            Holding::Own { .. } => None,
            Holding::Peer(peer) => Some(peer),
        }
    }

    #[inline(always)]
    pub(super) fn known_direct(&self) -> Option<&Direct> {
        self.direct.get()?.as_ref()
    }

    /// Maps a neighbour, the first time.
    pub(super) fn direct(&self) -> Result<Option<&Direct>> {
        let (None, Some(peer)) = (self.direct.get(), self.peer()) else { return Ok(self.known_direct()) };
        let direct = match mapped(peer, &peer.presence)? {
            Some(word) => {
                let host =
                    peer.keys[Memory::Host as usize].as_ref().map_or(Ok(None), |key| mapped(peer, key))?;
                // SAFETY: a mapping starts a page, and the member holds the key that keeps this one.
                Some(Direct { presence: unsafe { Presence::at(word.start()) }, shares: [host, None] })
            }
            None => None,
        };
        Ok(self.direct.get_or_init(|| direct).as_ref())
    }

    /// Where a share lies in this process, if it can.
    pub fn share_here(&self, memory: Memory) -> Result<Option<Span>> {
        let Some(direct) = self.direct()? else { return Ok(None) };
        match (self.peer(), memory) {
            (Some(peer), Memory::Device) => {
                peer.keys[memory as usize].as_ref().map_or(Ok(None), |key| mapped(peer, key))
            }
            _ => Ok(direct.shares[memory as usize]),
        }
    }

    pub fn reach(&self) -> Result<Reach> {
        let Some(peer) = self.peer() else { return Ok(Reach::LOAD_STORE) };
        let mut reach = Reach::MESSAGES;
        reach.set(Reach::RDMA, peer.has_rdma_lane(&peer.connect()?.1));
        let first = Memory::ALL.into_iter().find(|&memory| self.shares[memory as usize] > 0);
        reach.set(Reach::LOAD_STORE, first.map_or(Ok(None), |memory| self.share_here(memory))?.is_some());
        Ok(reach)
    }

    /// How copies reach it, in a word.
    pub fn route(&self) -> &'static str {
        match (self.peer(), self.known_direct()) {
            (None, _) => "own",
            (Some(_), Some(direct)) if direct.shares.iter().any(Option::is_some) => "mapped",
            (Some(peer), _) if peer.is_in_use() => "endpoint",
            (Some(_), _) => "unused",
        }
    }

    pub fn is_neighbour(&self) -> bool {
        self.peer().is_some_and(|peer| peer.is_near)
    }

    pub fn is_present(&self) -> bool {
        self.known_direct().is_none_or(|direct| direct.presence.holds())
            && !self.has_gone.load(Ordering::Acquire)
    }

    /// Fails the copies that involve it, here and, if it is this rank, in its neighbours.
    pub(super) fn depart(&self) {
        self.has_gone.store(true, Ordering::Release);
        match self.peer() {
            Some(peer) => peer.hang_up(),
            None => self.known_direct().into_iter().for_each(|direct| direct.presence.clear()),
        }
    }

    /// The outcome of copies that involved it.
    pub(super) fn check_alive<T>(&self, outcome: Result<T>) -> Result<T> {
        use Status::{Canceled, ConnectionReset, InvalidParam, NotConnected, TimedOut};
        let rank = self.rank.0;
        let left = |cause: &str| NotConnected.because(format!("rank {rank} has left or died{cause}"));
        let explain = |error: Error| match error.status() {
            // Ranges were checked before, so a key that is refused is one that has been revoked.
            InvalidParam => left(&format!(": {error}")),
            // Only the store knows whether it lives.
            ConnectionReset | NotConnected => {
                NotConnected.because(format!("the connection to rank {rank} has ended: {error}"))
            }
            // Nothing else closes a working endpoint to a member.
            Canceled => TimedOut.because(format!("cannot copy with rank {rank}: another copy has timed out")),
            _ => error.context(format_args!("cannot copy with rank {rank}")),
        };
        if self.is_present() { outcome.map_err(explain) } else { Err(left("")) }
    }
}

fn mapped(peer: &Peer, key: &RemoteKey) -> Result<Option<Span>> {
    let (endpoint, _) = peer.connect()?;
    match peer.worker.raw.key_pointer(endpoint, key, key.address()) {
        Ok(start) => Ok(Some(Span::new(start, key.len()))),
        Err(error) if error.status() == Status::Unreachable => Ok(None),
        Err(error) => Err(error),
    }
}
