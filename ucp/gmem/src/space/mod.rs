//! What pools and segments have in common: members with shares of memory, and copies between them.
#![allow(unsafe_code)]

mod job;
mod member;
mod member_ops;
mod peer;
mod plan;
mod pool_worker;
mod presence;
mod roster;
mod share;

use std::sync::Arc;

use rucx_ucp::raw::{MemoryType, Pinned, Span};
use rucx_ucs::futex::Mutex;
use rucx_ucs::tree::{self, Published};
use rucx_ucs::{Error, Result, Status};

pub(crate) use self::job::Job;
pub(crate) use self::member::Member;
pub use self::member::Reach;
use self::plan::{End, Remote, Step};
use self::pool_worker::PoolWorker;
pub(crate) use self::roster::Roster;
use self::roster::RosterUpdater;
pub(crate) use self::share::Share;
use crate::address::{Layout, can_be_private};
use crate::ids::SpaceId;
use crate::store::Subscription;
use crate::store::wire::{self, Request, Subject};
use crate::transfer::Role;
use crate::{Group, Location, Memory, Rank, Transfer};

/// A longer copy does not hold its owner's slot, so that news of that member never waits long.
const SHORT_COPY: usize = 64 << 10;

/// Keeps an id from being used twice in this rank.
pub(crate) struct Claim(Group, SpaceId);

impl Claim {
    pub fn new(group: &Group, id: SpaceId) -> Result<Claim> {
        id.check().and(group.client().check_ours())?;
        if !group.0.spaces.lock().insert(id) {
            return Err(Status::AlreadyExists.because(format!("{id} already exists in this rank")));
        }
        Ok(Claim(group.clone(), id))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.0.client().is_inherited() {
            self.0.0.spaces.lock().remove(&self.1);
        }
    }
}

/// From a join to a leave.
struct Membership {
    updater: Arc<RosterUpdater>,
    _notices: Subscription,
}

pub(crate) struct Space {
    pub group: Group,
    pub roster: Arc<Roster>,
    membership: Mutex<Option<Membership>>,
    _published: Published,
    _claim: Claim,
}

impl Space {
    pub fn new(claim: Claim, layout: Layout) -> Space {
        let (group, (kind, number)) = (claim.0.clone(), claim.1.kind_and_number());
        let roster = Arc::new(Roster::new(claim.1, layout, group.rank()));
        let path = format!("{}/{kind}/{number}", group.0.published.path());
        let published = tree::publish(&path, Arc::downgrade(&roster) as _);
        Space { group, roster, membership: Mutex::default(), _published: published, _claim: claim }
    }

    /// Registers a buffer with the worker of this rank's membership, if it is a member.
    ///
    /// # Safety
    /// `buffer` must outlive the result.
    pub unsafe fn pin(&self, buffer: Span) -> Result<Option<Pinned>> {
        let worker = self.membership.lock().as_ref().and_then(|membership| membership.updater.worker());
        // SAFETY: the caller's promise.
        worker.map(|worker| unsafe { worker.raw.enter().pin(buffer) }).transpose()
    }

    /// Does nothing if this rank is a member. On return it knows the others.
    pub fn join(&self, shares: impl FnOnce() -> Result<[Option<Share>; 2]>) -> Result<()> {
        let (client, Roster { id, layout, rank, .. }) = (self.group.client(), &*self.roster);
        client.check_ours()?;
        let mut membership = self.membership.lock();
        if membership.is_some() {
            return self.expulsion().map_or(Ok(()), Err);
        }
        let (kind, number) = id.kind_and_number();
        let worker = PoolWorker::new(&self.group.0.context, &format!("{kind}-{number}"), client.timeout)?;
        let (own, info) = Member::own(*rank, shares()?, &worker)?;
        let updater = Arc::new(RosterUpdater::new(self.roster.clone(), worker));
        let entry = Request::Enter { space: *id, strides: layout.strides, info: wire::encode(&info) };
        let entered = client.watch(Subject::Members(*id), updater.clone()).and_then(|notices| {
            // An entry that timed out may yet be made.
            client.call::<()>(entry).inspect_err(|_| client.tell(&Request::Withdraw(*id))).map(|()| notices)
        });
        let notices = entered.inspect_err(|_| updater.clear())?;
        self.roster.set(*rank, Some(Arc::new(own)));
        *membership = Some(Membership { updater, _notices: notices });
        Ok(())
    }

    pub fn leave(&self) -> Result<()> {
        self.group.client().check_ours()?;
        let mut current = self.membership.lock();
        let membership = current.take().ok_or_else(|| self.absence(self.roster.rank))?;
        // With no store, the others find out from this rank's memory and connections.
        let _ = self.group.client().call::<()>(Request::Withdraw(self.roster.id));
        membership.updater.clear();
        Ok(())
    }

    /// News of a join may still be on its way here, so a rank is not called absent before the store has been asked.
    pub fn member(&self, rank: Rank) -> Result<Arc<Member>> {
        self.group.client().check_ours()?;
        let present = |rank| self.roster.member(rank).filter(|member| member.is_present());
        if let Some(member) = present(rank) {
            return Ok(member);
        }
        self.group.check_rank(rank)?;
        present(self.roster.rank).ok_or_else(|| self.absence(self.roster.rank))?;
        let _ = self.group.client().call::<()>(Request::Sync);
        present(rank).ok_or_else(|| self.absence(rank))
    }

    fn expulsion(&self) -> Option<Error> {
        self.group.client().is_expelled().then(|| {
            Status::NotConnected.because(format!(
                "this rank has lost its connection to the store, and for the others has left {}; connect a new group",
                self.roster.id
            ))
        })
    }

    fn absence(&self, rank: Rank) -> Error {
        if let Some(error) = self.expulsion() {
            return error;
        }
        Status::NotConnected.because(match self.roster.id {
            id if rank == self.roster.rank => format!("this rank has not joined {id}"),
            id => format!("rank {} is not a member of {id}: it has not joined, or has left or died", rank.0),
        })
    }

    pub fn members(&self) -> Vec<Rank> {
        let listed = (!self.group.client().is_inherited()).then(|| self.roster.members());
        listed.into_iter().flatten().filter(|member| member.is_present()).map(|member| member.rank).collect()
    }

    pub fn reach(&self, rank: Rank) -> Result<Reach> {
        let member = self.member(rank)?;
        member.check_alive(member.reach())
    }

    #[inline(always)]
    pub fn copy(&self, transfer: Transfer<'_>) -> Result<()> {
        if self.copy_directly(&transfer).is_some() { Ok(()) } else { self.copy_batch(&mut [transfer]) }
    }

    /// A short copy between the caller's host memory and a share that is mapped here. Anything else, errors
    /// included, is left to the general way.
    #[inline(always)]
    fn copy_directly(&self, transfer: &Transfer<'_>) -> Option<()> {
        let locate = |span: Span| self.roster.layout.locate_in(Memory::Host, span.start().addr());
        let is_put = match transfer.direction.roles() {
            (Role::Host, _) => true,
            (_, Role::Host) => false,
            (Role::Any, _) => locate(transfer.to).is_some(),
            _ => return None,
        };
        let (global, private) =
            if is_put { (transfer.to, transfer.from) } else { (transfer.from, transfer.to) };
        let (place, len) = (locate(global)?, private.len());
        let is_plain = (1..=SHORT_COPY).contains(&len)
            && can_be_private(private.start().addr(), len)
            && !self.group.client().is_inherited()
            && (transfer.is_slice
                || locate(private).is_none()
                    && self.group.0.context.memory_type(private) == MemoryType::Host);
        let slot = self.roster.slots.get(place.rank.0 as usize).filter(|_| is_plain)?.0.read();
        let direct = slot.as_ref()?.known_direct()?;
        let shared = direct.shares[Memory::Host as usize]?.part(place.offset, len)?;
        // A store to memory that has been freed would bring a page of it back.
        direct.presence.holds().then_some(())?;
        // SAFETY: a transfer's private side is valid, and the slot keeps the share mapped.
        unsafe { if is_put { shared.copy_from(private) } else { private.copy_from(shared) } };
        direct.presence.holds().then_some(())
    }

    #[inline(never)]
    pub fn copy_batch(&self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        let mut job = Job::default();
        // SAFETY: the job ends here, within the borrow of the buffers.
        unsafe { self.start(&mut job, transfers) }.and(job.finish())
    }

    /// # Safety
    /// The transfers' buffers must stay as they promise until `job` has finished.
    pub unsafe fn start(&self, job: &mut Job, transfers: &[Transfer<'_>]) -> Result<()> {
        let context = &self.group.0.context;
        // SAFETY: the caller's promise.
        let started =
            self.plan(transfers)?.into_iter().try_for_each(|step| unsafe { job.start(context, step) });
        job.advance();
        started
    }

    /// Refuses the whole batch if any of it is wrong.
    fn plan(&self, transfers: &[Transfer<'_>]) -> Result<Vec<Step>> {
        self.group.client().check_ours()?;
        let mut steps = Vec::new();
        steps.try_reserve_exact(transfers.len())?;
        for (index, transfer) in transfers.iter().enumerate() {
            let named = |error: Error| match transfers.len() {
                1 => error,
                _ => error.context(format_args!("entry {index} of the batch")),
            };
            steps.push(self.step(transfer).map_err(named)?);
        }
        if steps.is_empty() { Err(invalid("the batch is empty")) } else { Ok(steps) }
    }

    fn step(&self, &Transfer { to, from, direction, is_slice, .. }: &Transfer<'_>) -> Result<Step> {
        let ((from_role, to_role), len) = (direction.roles(), to.len());
        let places = [from, to].map(|span| self.roster.layout.locate(span.start().addr()));
        if len == 0 {
            return Err(invalid("the copy has no bytes"));
        } else if places.iter().all(Option::is_some) && to.start().addr().abs_diff(from.start().addr()) < len
        {
            return Err(invalid("the source and the destination overlap"));
        } else if from_role == Role::Any && places == [None; 2] {
            return Err(invalid(format!("neither the source nor the destination is in {}", self.roster.id)));
        }
        let end = |what: &str, span: Span, role, place| match (role, place) {
            _ if span.start().is_null() => Err(invalid(format!("the {what} is NULL"))),
            (Role::GlobalHost, Some(Location { memory: Memory::Device, .. })) => Err(invalid(format!(
                "the {what} is in the device part, and the direction names the host part"
            ))),
            (Role::Global | Role::GlobalHost | Role::Any, Some(place)) => self.global_end(what, place, len),
            (Role::Global | Role::GlobalHost, None) => {
                Err(invalid(format!("the {what}, {:p}, is not in {}", span.start(), self.roster.id)))
            }
            (_, None) if can_be_private(span.start().addr(), len) => {
                self.private_end(what, span, role, is_slice)
            }
            _ => {
                Err(invalid(format!("the {what}, {len} bytes at {:p}, is not private memory", span.start())))
            }
        };
        Ok(Step {
            from: end("source", from, from_role, places[0])?,
            to: end("destination", to, to_role, places[1])?,
            len,
        })
    }

    fn private_end(&self, what: &str, span: Span, role: Role, is_slice: bool) -> Result<End> {
        let found = if is_slice { MemoryType::Host } else { self.group.0.context.memory_type(span) };
        match (role, found) {
            (Role::Host, MemoryType::Cuda) => {
                Err(invalid(format!("the {what} is device memory, and the direction names the host's")))
            }
            (Role::Device, MemoryType::Host) => {
                Err(invalid(format!("the {what} is host memory, and the direction names a device's")))
            }
            _ => Ok(End::Here { span, is_host: found == MemoryType::Host, owner: None }),
        }
    }

    fn global_end(&self, what: &str, Location { rank, memory, offset }: Location, len: usize) -> Result<End> {
        let owner = self.member(rank)?;
        let share = owner.shares[memory as usize];
        if offset.saturating_add(len) > share {
            return Err(invalid(format!(
                "the {what}, {len} bytes at offset {offset}, leaves rank {}'s {memory} share of {share} bytes",
                rank.0
            )));
        }
        Ok(match owner.check_alive(owner.direct())?.and_then(|direct| direct.shares[memory as usize]) {
            Some(share) => End::Here {
                span: share.skip(offset).take(len),
                is_host: memory == Memory::Host,
                owner: Some(owner),
            },
            None => End::There(Remote { owner, memory, offset }),
        })
    }
}

fn invalid(cause: impl Into<String>) -> Error {
    Status::InvalidParam.because(cause)
}

impl Drop for Space {
    fn drop(&mut self) {
        if self.group.client().is_inherited() {
            // A thread that no longer exists may hold the locks on the way.
            std::mem::forget((self.membership.get_mut().take(), self.roster.clone()));
        } else {
            let _ = self.leave();
        }
    }
}
