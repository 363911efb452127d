//! The table in which an interface keeps its endpoints.

use super::link::Endpoint;

pub(crate) struct Endpoints<T> {
    slots: Vec<Option<T>>,
    free: Vec<Endpoint>,
}

impl<T> Default for Endpoints<T> {
    fn default() -> Self {
        Endpoints { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Endpoints<T> {
    pub fn insert(&mut self, value: T) -> Endpoint {
        let ep = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            Endpoint(self.slots.len() as u32 - 1)
        });
        self.slots[ep.0 as usize] = Some(value);
        ep
    }

    /// The number that `insert` will give next.
    pub fn next(&self) -> Endpoint {
        self.free.last().copied().unwrap_or(Endpoint(self.bound()))
    }

    pub fn remove(&mut self, ep: Endpoint) -> Option<T> {
        let value = self.slots.get_mut(ep.0 as usize)?.take()?;
        self.free.push(ep);
        Some(value)
    }

    #[inline(always)]
    pub fn get(&self, ep: Endpoint) -> Option<&T> {
        self.slots.get(ep.0 as usize)?.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, ep: Endpoint) -> Option<&mut T> {
        self.slots.get_mut(ep.0 as usize)?.as_mut()
    }

    /// One more than the highest endpoint number ever used.
    pub fn bound(&self) -> u32 {
        self.slots.len() as u32
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Endpoint, &mut T)> {
        (0..).map(Endpoint).zip(&mut self.slots).filter_map(|(ep, slot)| Some((ep, slot.as_mut()?)))
    }
}
