//! A worker's interfaces.

use std::sync::atomic::AtomicU64;

use arrayvec::ArrayVec;
use rucx_ucs::Result;
use rucx_uct::{Am, Health, Iface, IfaceAttr, Registrar, Rma, Side, Source, Transport};

use crate::memory::Memory;
use crate::types::IfaceId;

const IDS: usize = 1 << u8::BITS;

/// An interface's endpoint to a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lane {
    pub iface: IfaceId,
    pub ep: rucx_uct::Endpoint,
}

pub(crate) struct Ifaces {
    /// Each of the context's domains has one in either table. They have room for any id, which spares each send a test.
    ams: [Option<Box<dyn Am>>; IDS],
    helpers: [Option<Box<dyn Iface>>; IDS],
    /// Those that carry some peer's messages, or have a rail to one.
    polled: ArrayVec<IfaceId, IDS>,
    /// The one that has brought a lone message, until the program has been given that.
    pub lone: Option<IfaceId>,
}

impl Ifaces {
    pub fn open(memory: &Memory, registrar: impl Fn(Source) -> Registrar) -> Result<Ifaces> {
        let open = |iface: IfaceId| {
            let domain = memory.domain(iface);
            domain
                .open_iface(registrar(Source(iface.0)))
                .map_err(|error| error.context(format_args!("cannot open {}", domain.name())))
        };
        let mut ifaces = Ifaces {
            ams: [const { None }; IDS],
            helpers: [const { None }; IDS],
            polled: ArrayVec::new(),
            lone: None,
        };
        for id in memory.ifaces() {
            match open(id)? {
                Transport::Am(am) => ifaces.ams[id.index()] = Some(am),
                Transport::Helper(iface) => ifaces.helpers[id.index()] = Some(iface),
            }
        }
        Ok(ifaces)
    }

    pub fn get(&self, id: IfaceId) -> &dyn Iface {
        match &self.ams[id.index()] {
            Some(am) => &**am,
            None => self.helpers[id.index()].as_deref().expect("an id is made only for a domain"),
        }
    }

    pub fn get_mut(&mut self, id: IfaceId) -> &mut dyn Iface {
        match &mut self.ams[id.index()] {
            Some(am) => &mut **am,
            None => self.helpers[id.index()].as_deref_mut().expect("an id is made only for a domain"),
        }
    }

    pub fn attr(&self, id: IfaceId) -> &IfaceAttr {
        self.get(id).attr()
    }

    #[inline(always)]
    pub fn am(&mut self, id: IfaceId) -> Option<&mut dyn Am> {
        Some(&mut **self.ams[id.index()].as_mut()?)
    }

    pub fn rma(&mut self, id: IfaceId) -> Option<&mut dyn Rma> {
        self.get_mut(id).rma()
    }

    pub fn push(&mut self, id: IfaceId) {
        if let Some(am) = self.am(id) {
            am.push();
        }
    }

    /// Notes that the program has been given all that has come.
    #[inline(always)]
    pub fn expect_reply(&mut self) {
        if let Some(id) = self.lone {
            self.lone = None;
            self.am(id).into_iter().for_each(Am::expect_reply);
        }
    }

    pub fn shared_word(&self, lane: Lane, side: Side, index: u16) -> Option<&AtomicU64> {
        self.get(lane.iface).map()?.shared_words(lane.ep, side).get(usize::from(index))
    }

    /// Whether the peer's process may still be running. It asks the kernel.
    pub fn is_alive(&self, lane: Lane) -> bool {
        self.get(lane.iface).is_alive(lane.ep)
    }

    /// Whether a rail has lost its link for now, so that a transfer does better by another way.
    pub fn is_rerouted(&self, lane: Lane) -> bool {
        self.get(lane.iface).health(lane.ep) == Health::Rerouted
    }

    pub fn close(&mut self, lanes: impl IntoIterator<Item = Lane>) {
        for lane in lanes {
            self.get_mut(lane.iface).close(lane.ep);
        }
    }

    /// Has every round of progress look at an interface.
    pub fn start_polling(&mut self, id: IfaceId) {
        if !self.polled.contains(&id) {
            self.polled.push(id);
        }
    }

    /// The `index`th of those, so that the caller need hold no borrow.
    #[inline(always)]
    pub fn polled(&self, index: usize) -> Option<IfaceId> {
        self.polled.get(index).copied()
    }

    /// Whether `holds` for any of them. It is asked of them in turn until it does.
    pub fn any_polled(&mut self, mut holds: impl FnMut(&mut dyn Am) -> bool) -> bool {
        (0..self.polled.len()).any(|index| self.am(self.polled[index]).is_some_and(&mut holds))
    }

    pub fn each_polled(&mut self, mut visit: impl FnMut(&mut dyn Am)) {
        self.any_polled(|am| {
            visit(am);
            false
        });
    }
}
