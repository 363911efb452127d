//! How each test takes in what arrives.

use std::rc::Rc;

use rucx_ucp::op::{Read, Receive};
use rucx_ucp::{GpuBuffer, HeapBuf, MemoryType, Mode, Pieces, Selector};
use rucx_ucs::Result;

use super::payload::{self, Incoming};
use super::pipeline::{Link, Pipeline, Receiver, Steps};
use super::plan::{Layout, Plan, StreamReceive, Test};
use super::senders::{AM, DATA, MARKS, rooms};
use crate::region::AnyRegion;

pub fn receiver<M: Mode>(
    link: &Rc<Link<M>>,
    plan: &Plan,
    region: Option<Rc<AnyRegion>>,
) -> Result<Box<dyn Receiver>> {
    let takes_blocks = matches!(plan.test, Test::StreamLat | Test::StreamBw)
        && plan.method.stream_receive == StreamReceive::RecvData;
    let (size, shared) = (plan.size(), link.clone());
    match region {
        Some(region) => Ok(Box::new(Puts { link: shared, region, turn: 0 })),
        None if takes_blocks => Ok(Box::new(Blocks { link: shared, size, unread: 0, last: None })),
        None if plan.uses_gpu() => into_buffers::<Pieces<GpuBuffer>, M>(link, plan),
        None if plan.receive_layout == Layout::Iov => into_buffers::<Pieces<Vec<u8>>, M>(link, plan),
        None => into_buffers::<Vec<u8>, M>(link, plan),
    }
}

fn into_buffers<B: Incoming, M: Mode>(link: &Rc<Link<M>>, plan: &Plan) -> Result<Box<dyn Receiver>> {
    let memory = plan.receive_memory;
    match plan.test {
        Test::UcpAmLat | Test::UcpAmBw => {
            let (room, copies) =
                (rooms::<B>(plan, memory, 1)?.pop(), plan.method.am_copy || memory != MemoryType::Host);
            Ok(Box::new(ActiveMessages { link: link.clone(), room, copies, last: None }))
        }
        Test::StreamLat | Test::StreamBw => {
            let start = |link: &Link<M>, room: B| Ok(link.endpoint.stream_recv_exact(room));
            let steps = Steps::<_, Read<B>, B> { start, end: |read| Ok(read?.1), check: B::check };
            Ok(Pipeline::boxed(link, rooms(plan, memory, 1)?, steps))
        }
        _ => {
            let selector = if plan.method.wildcard { Selector::ANY } else { DATA.into() };
            let unexpected = plan.method.unexpected;
            let start = move |link: &Link<M>, room: B| {
                let worker = link.endpoint.worker();
                if unexpected {
                    link.until(|| worker.probe(selector).now())?;
                }
                Ok(worker.recv(selector, room))
            };
            let steps = Steps::<_, Receive<B>, B> { start, end: |received| Ok(received?.1), check: B::check };
            Ok(Pipeline::boxed(link, rooms(plan, memory, if unexpected { 1 } else { plan.window })?, steps))
        }
    }
}

struct ActiveMessages<B, M: Mode> {
    link: Rc<Link<M>>,
    room: Option<B>,
    copies: bool,
    /// The last message, if its body was left where it arrived.
    last: Option<rucx_ucp::ActiveMessage<M>>,
}

impl<B: Incoming, M: Mode> Receiver for ActiveMessages<B, M> {
    fn receive(&mut self, _: u64) -> Result<()> {
        self.last = None;
        let mut message = self.link.until(|| self.link.endpoint.worker().next_am(AM).now())?;
        match self.room.take_if(|_| self.copies || message.body().is_none()) {
            Some(room) => self.room = Some(self.link.finish(message.fetch(room))??.1),
            None => self.last = Some(message),
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        match self.last.as_ref().and_then(|message| message.body()) {
            Some(body) => payload::check(body),
            None => self.room.as_ref().map_or(Ok(()), B::check),
        }
    }
}

/// A stream's bytes in the library's own blocks, which need not end where messages do.
struct Blocks<M: Mode> {
    link: Rc<Link<M>>,
    size: usize,
    unread: usize,
    last: Option<HeapBuf>,
}

impl<M: Mode> Receiver for Blocks<M> {
    fn receive(&mut self, _: u64) -> Result<()> {
        while self.unread < self.size {
            let block = self.link.until(|| self.link.endpoint.stream_take().transpose())??;
            self.unread += block.len();
            self.last = Some(block);
        }
        self.unread -= self.size;
        Ok(())
    }

    fn check(&self) -> Result<()> {
        // The last block ends as a message does.
        let (mut message, block) = (payload::message(self.size)?, self.last.as_deref().unwrap_or_default());
        message.iter_mut().rev().zip(block.iter().rev()).for_each(|(byte, arrived)| *byte = *arrived);
        payload::check(&message)
    }
}

/// Watches the last byte of our region. A store by the peer wakes nobody, so this always polls.
struct Puts<M: Mode> {
    link: Rc<Link<M>>,
    region: Rc<AnyRegion>,
    turn: usize,
}

impl<M: Mode> Receiver for Puts<M> {
    fn receive(&mut self, _: u64) -> Result<()> {
        let mut last = [0];
        loop {
            self.region.read(self.region.len() - 1, &mut last)?;
            if last[0] == MARKS[self.turn] {
                self.turn ^= 1;
                return Ok(());
            }
            self.link.endpoint.worker().progress();
        }
    }

    fn check(&self) -> Result<()> {
        payload::check(&self.region.to_vec()?[..self.region.len() - 1])
    }
}
