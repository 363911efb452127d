//! A peer's chunks, mapped as they come to be needed. A region may have thousands, of which a peer uses few.

use std::task::Poll;
use std::time::{Duration, Instant};

use rucx_ucs::fork::PerProcess;
use rucx_ucs::rcache::Extent;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Error, Result, Status};

use super::context::Gpu;
use super::driver::BufferId;
use super::lender::{ProcessId, Request};
use super::reservation::Reservation;
use crate::types::Span;

/// A worker spins while it waits for an answer. After this long the operation goes by messages, for which it can sleep.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long an owner that has not answered is asked nothing more.
const PAUSE: Duration = Duration::from_secs(5);

/// Those owners, and when each was given up.
static SILENT: PerProcess<Mutex<Vec<(ProcessId, Instant)>>> = PerProcess::new(Mutex::default);

fn is_silent(owner: ProcessId) -> bool {
    let mut silent = SILENT.get().lock();
    silent.retain(|(_, since)| since.elapsed() < PAUSE);
    silent.iter().any(|(process, _)| *process == owner)
}

fn note_silence(owner: ProcessId) {
    let mut silent = SILENT.get().lock();
    if silent.try_reserve(1).is_ok() {
        silent.push((owner, Instant::now()));
    }
}

fn no_answer() -> Error {
    Status::TimedOut.because("the owner of the GPU's memory does not answer")
}

pub(super) struct Borrowed {
    owner: ProcessId,
    id: BufferId,
    /// As the owner sees it.
    theirs: Extent,
    ours: Reservation,
    asked: Option<(Request, Instant)>,
    /// Why the driver maps no more, as between two devices that do not reach each other.
    refusal: Option<Error>,
}

impl Borrowed {
    pub fn new(gpu: Gpu, owner: ProcessId, id: BufferId, theirs: Extent) -> Result<Borrowed> {
        Ok(Borrowed {
            owner,
            id,
            theirs,
            ours: Reservation::new(gpu, theirs.len)?,
            asked: None,
            refusal: None,
        })
    }

    /// All of its addresses here, once those of the owner's `part` are mapped.
    pub fn poll(&mut self, part: Extent) -> Poll<Result<Span>> {
        while let Some(gap) = self.ours.gap_in(self.offsets(part)) {
            match self.fill(gap) {
                Ok(true) => {}
                Ok(false) => return Poll::Pending,
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(self.ours.span()))
    }

    fn offsets(&self, part: Extent) -> Extent {
        Extent::new(part.start.wrapping_sub(self.theirs.start), part.len)
    }

    /// Asks for the chunks at these offsets, unless a request is open. True once an answer has been mapped.
    fn fill(&mut self, gap: Extent) -> Result<bool> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        let wanted = Extent::new(self.theirs.start + gap.start, gap.len);
        let (mut request, since) = match self.asked.take() {
            Some(asked) => asked,
            None if is_silent(self.owner) => return Err(no_answer()),
            None => (Request::new(self.owner, self.id, self.theirs, wanted)?, Instant::now()),
        };
        let Some(chunks) = request.poll()? else {
            if since.elapsed() > PATIENCE {
                note_silence(self.owner);
                return Err(no_answer());
            }
            self.asked = Some((request, since));
            return Ok(false);
        };
        // An answer begins with the chunk that was missing. One that does not would be asked for without end.
        let is_news = chunks.first().is_some_and(|(extent, _)| {
            self.ours.gap_in(self.offsets(*extent)) == Some(self.offsets(*extent))
        });
        let mapped = match is_news {
            true => chunks.iter().try_for_each(|(extent, chunk)| self.ours.map(self.offsets(*extent), chunk)),
            false => Err(Status::InvalidParam.because("its owner sent other chunks than were asked for")),
        };
        mapped.map(|()| true).inspect_err(|error| {
            rucx_ucs::info!("reaching a peer's GPU memory by messages: {error}");
            self.refusal = Some(error.clone());
        })
    }
}
