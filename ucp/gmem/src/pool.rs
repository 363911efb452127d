//! Memory that ranks contribute as they come and go, behind one range of addresses.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::thread::{self, ThreadId};

use rucx_ucp::raw::Span;
use rucx_ucs::futex::Mutex;
use rucx_ucs::{Error, Result, Status};

use crate::address::Layout;
use crate::ids::SpaceId;
use crate::mapping::Mapping;
use crate::registered::{Registered, Registrations};
use crate::space::{Claim, Job, Share, Space};
use crate::{GlobalAddress, Group, Location, Memory, PoolId, Rank, Reach, Transfer, limits};

/// How much of each memory a pool has. Every size is rounded up to a multiple of [`Pool::GRANULE`].
#[derive(Debug, Default)]
#[must_use]
pub struct PoolOptions {
    shares: [usize; 2],
    strides: [Option<usize>; 2],
    host_file: Option<OwnedFd>,
}

impl PoolOptions {
    /// No memory yet.
    pub fn new() -> PoolOptions {
        PoolOptions::default()
    }

    /// The bytes that this rank contributes.
    pub fn share(mut self, memory: Memory, bytes: usize) -> PoolOptions {
        self.shares[memory as usize] = bytes;
        self
    }

    /// The most bytes that any rank contributes, if not this rank's share. All members must have the same.
    pub fn stride(mut self, memory: Memory, bytes: usize) -> PoolOptions {
        self.strides[memory as usize] = Some(bytes);
        self
    }

    /// Takes the host share from the start of a shared-memory file, which keeps its contents. Other ranks do not
    /// map such a share.
    ///
    /// # Safety
    /// The file must not shrink while this rank is a member: a copy past its end would fault.
    pub unsafe fn host_file(self, file: OwnedFd) -> PoolOptions {
        PoolOptions { host_file: Some(file), ..self }
    }

    /// The share and the stride.
    fn rounded(&self, memory: Memory) -> Result<(usize, usize)> {
        let share = self.shares[memory as usize];
        let stride = self.strides[memory as usize].unwrap_or(share);
        limits::check(&format!("the {memory} stride"), stride, 0..=limits::STRIDE)?;
        limits::check(&format!("the {memory} share"), share, 0..=stride)?;
        Ok((share.next_multiple_of(Pool::GRANULE), stride.next_multiple_of(Pool::GRANULE)))
    }
}

/// The memory of all ranks that have joined. Any thread may copy at any time. Dropping it leaves.
///
/// A copy fails with [`Status::NotConnected`] unless both this rank and the owner are members. Copies that touch
/// the same bytes at the same time are not ordered, and one that fails may have written some of its destination.
pub struct Pool {
    started: Mutex<HashMap<ThreadId, Started>>,
    registrations: Registrations,
    pub(crate) space: Space,
    shares: [usize; 2],
    host_file: Option<OwnedFd>,
}

/// What one thread has given to [`Pool::start`] since it last waited.
#[derive(Default)]
struct Started {
    job: Job,
    /// Kept for this thread, even if another's wait has found it.
    failure: Option<Error>,
}

impl Group {
    /// Describes a pool in this rank alone. It has no memory until it joins.
    pub fn pool(&self, id: PoolId, options: PoolOptions) -> Result<Pool> {
        let id = SpaceId::Pool(id);
        let (host, device) = (options.rounded(Memory::Host)?, options.rounded(Memory::Device)?);
        let (shares, strides) = ([host.0, device.0], [host.1, device.1]);
        if strides == [0; 2] {
            return Err(Status::InvalidParam.because("a pool needs a share or a stride of some memory"));
        }
        let space = Space::new(Claim::new(self, id)?, Layout::unmapped(id, strides, self.size()));
        let (started, registrations) = (Mutex::default(), Registrations::new());
        Ok(Pool { started, registrations, space, shares, host_file: options.host_file })
    }
}

impl Pool {
    /// Shares and strides are multiples of this.
    pub const GRANULE: usize = 2 << 20;

    /// Contributes this rank's shares, zeroed. The other members need call nothing, and joining twice is harmless.
    pub fn join(&self) -> Result<()> {
        let context = &self.space.group.0.context;
        let share = |memory| match (self.shares[memory as usize], &self.host_file) {
            (0, _) => Ok(None),
            (len, Some(file)) if memory == Memory::Host => {
                Share::of_file(context, Mapping::file(file, len)?).map(Some)
            }
            (len, _) => Share::allocate(context, memory, len).map(Some),
        };
        self.space.join(|| Ok([share(Memory::Host)?, share(Memory::Device)?]))?;
        self.registrations.renew(&self.space);
        Ok(())
    }

    /// Waits as [`Pool::wait`] does, and then frees this rank's shares. No other address moves.
    ///
    /// It also waits for a neighbour that is copying with the device share, even one that is stopped.
    pub fn leave(&self) -> Result<()> {
        let waited = self.wait();
        waited.and(self.space.leave().inspect(|()| self.registrations.renew(&self.space)))
    }

    /// The ranks that are members, as far as this one has heard. None, unless it is one itself.
    pub fn members(&self) -> Vec<Rank> {
        self.space.members()
    }

    /// Where a rank's share starts, whether or not it has joined. `None` for a rank outside the group, or for
    /// memory that the pool lacks.
    pub fn address(&self, memory: Memory, rank: Rank) -> Option<GlobalAddress> {
        self.space.roster.layout.address(memory, rank)
    }

    /// Whose share an address falls in, and where.
    pub fn locate(&self, address: GlobalAddress) -> Option<Location> {
        self.space.roster.layout.locate(address.0 as usize)
    }

    /// The bytes from one rank's share to the next one's.
    pub fn stride(&self, memory: Memory) -> usize {
        self.space.roster.layout.strides[memory as usize]
    }

    /// The bytes that a member contributes. This rank's are known before it joins.
    pub fn share(&self, memory: Memory, rank: Rank) -> Result<usize> {
        let shares =
            if rank == self.space.roster.rank { self.shares } else { self.space.member(rank)?.shares };
        Ok(shares[memory as usize])
    }

    /// Where this rank's own share lies in this process until it leaves, for loads, stores and kernels.
    pub fn local(&self, memory: Memory) -> Option<*mut u8> {
        self.space.member(self.space.roster.rank).ok()?.share_here(memory).ok()?.map(Span::start)
    }

    /// How a member is reached. It connects, if no copy has yet.
    pub fn can_reach(&self, rank: Rank) -> Result<Reach> {
        self.space.reach(rank)
    }

    /// Copies a slice in. On return every rank can read it.
    #[inline]
    pub fn put(&self, to: GlobalAddress, from: &[u8]) -> Result<()> {
        self.copy(Transfer::put(to, from))
    }

    /// Fills a slice.
    #[inline]
    pub fn get(&self, to: &mut [u8], from: GlobalAddress) -> Result<()> {
        self.copy(Transfer::get(to, from))
    }

    /// Runs one copy to its end.
    ///
    /// A put that has timed out never lands later. So one whose owner stops after its bytes have left does not time
    /// out, but waits until the owner runs again or has gone.
    #[inline]
    pub fn copy(&self, transfer: Transfer<'_>) -> Result<()> {
        self.space.copy(transfer)
    }

    /// Runs many at once, in no order. If one is invalid, none is started.
    pub fn copy_batch(&self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        self.space.copy_batch(transfers)
    }

    /// Lets `body` start copies and do other work, and then waits for them all.
    pub fn scope<'env, T>(&self, body: impl FnOnce(&mut Scope<'_, 'env>) -> Result<T>) -> Result<T> {
        let mut job = Job::default();
        let result = body(&mut Scope { space: &self.space, job: &mut job, buffers: PhantomData });
        let finished = job.finish();
        result.and_then(|value| finished.map(|()| value))
    }

    /// Starts copies that [`Pool::wait`] ends.
    ///
    /// # Safety
    /// Their private buffers must stay valid, and otherwise unused, until a later `wait` returns or the pool is
    /// dropped. That holds even if this fails.
    pub unsafe fn start(&self, transfers: &[Transfer<'_>]) -> Result<()> {
        self.space.group.client().check_ours()?;
        let mut started = self.started.lock();
        let own = started.entry(thread::current().id()).or_default();
        // SAFETY: the caller's promise.
        unsafe { self.space.start(&mut own.job, transfers) }
    }

    /// Waits for the copies that any thread has given to [`Pool::start`], and reports one that failed.
    ///
    /// The thread that started a failed copy hears of it in its next wait, even if another thread has already.
    pub fn wait(&self) -> Result<()> {
        self.space.group.client().check_ours()?;
        let (mut started, mut outcome) = (self.started.lock(), Ok(()));
        for Started { job, failure } in started.values_mut() {
            outcome = outcome.and(job.finish().inspect_err(|error| _ = failure.get_or_insert(error.clone())));
        }
        started.retain(|_, started| started.failure.is_some());
        started.remove(&thread::current().id()).and_then(|own| own.failure).map_or(outcome, Err)
    }

    /// Keeps a buffer registered whenever this rank is a member, so that no copy pays for that.
    ///
    /// CUDA pins whole pages, and refuses a copy of the program's own that runs from pinned pages into others.
    pub fn register(&self, mut bytes: Vec<u8>) -> Result<Registered> {
        // SAFETY: the bytes neither move nor are freed until `Registered` has unregistered them.
        unsafe { self.register_raw(bytes.as_mut_ptr(), bytes.len()) }?;
        Ok(Registered::new(self.registrations.clone(), bytes))
    }

    /// The same for host or device memory that the caller keeps. Repeating it with the same length is harmless.
    ///
    /// # Safety
    /// The `len` bytes at `start` must stay valid until they are unregistered, or the pool is dropped.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the same promise.
        unsafe { self.registrations.add(&self.space, start, len) }
    }

    /// Undoes [`Pool::register_raw`]. An address that is not registered is harmless.
    pub fn unregister(&self, start: *mut u8) {
        self.registrations.remove(start);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.space.group.client().is_inherited() {
            // In a forked child nothing is under way, and nothing would ever end.
            std::mem::forget(std::mem::take(self.started.get_mut()));
        }
        // The jobs wait as they are dropped.
        self.started.get_mut().clear();
        self.registrations.clear();
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {:?})", self.space.roster.id, self.space.group)
    }
}

/// Starts copies whose buffers stay borrowed until [`Pool::scope`] returns.
///
/// ```compile_fail,E0597
/// # use rucx_gmem::*;
/// # fn early(pool: &Pool, at: GlobalAddress) -> Result<()> {
/// pool.scope(|scope| {
///     let gone_too_soon = [0; 8];
///     scope.start([Transfer::put(at, &gone_too_soon)])
/// })
/// # }
/// ```
pub struct Scope<'scope, 'env> {
    space: &'scope Space,
    job: &'scope mut Job,
    /// Invariant, so that it cannot shrink to fit a shorter borrow.
    buffers: PhantomData<&'env mut &'env ()>,
}

impl<'env> Scope<'_, 'env> {
    /// Starts a batch. If one of it is invalid, none is started.
    pub fn start(&mut self, transfers: impl IntoIterator<Item = Transfer<'env>>) -> Result<()> {
        // SAFETY: the buffers are borrowed for `'env`, which outlasts the job even if the body panics.
        unsafe { self.space.start(self.job, &Vec::from_iter(transfers)) }
    }
}
