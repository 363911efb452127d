//! Objects under ids that are safe to put on the wire: a stale or forged id finds nothing.

use std::marker::PhantomData;

use rucx_ucs::{Result, Status};

use super::paged::{List, Paged, no_memory};

/// An empty slab gives its memory back if it has more slots than this.
pub(crate) const KEPT_SLOTS: usize = 1 << 14;
const NONE: u32 = u32::MAX;

/// A generation in the upper half, never zero, and a slot in the lower.
pub(crate) trait Id: Copy {
    fn from_word(word: u64) -> Self;
    fn word(self) -> u64;

    #[inline(always)]
    fn slot(self) -> u32 {
        self.word() as u32
    }
}

macro_rules! ids {
    ($($(#[$doc:meta])* $visibility:vis struct $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name(pub u64);

        impl $crate::collections::Id for $name {
            #[inline(always)]
            fn from_word(word: u64) -> Self {
                $name(word)
            }

            #[inline(always)]
            fn word(self) -> u64 {
                self.0
            }
        }
    )*};
}
pub(crate) use ids;

/// How a slot holds its object.
pub(crate) trait Holder<T>: Default {
    fn get(&self) -> Option<&T>;
    fn get_mut(&mut self) -> Option<&mut T>;
    fn take(&mut self) -> Option<T>;
    /// Fills a free slot.
    fn fill(&mut self, make: impl FnOnce() -> T) -> &mut T;
}

impl<T> Holder<T> for Option<T> {
    #[inline(always)]
    fn get(&self) -> Option<&T> {
        self.as_ref()
    }

    #[inline(always)]
    fn get_mut(&mut self) -> Option<&mut T> {
        self.as_mut()
    }

    #[inline(always)]
    fn take(&mut self) -> Option<T> {
        Option::take(self)
    }

    #[inline(always)]
    fn fill(&mut self, make: impl FnOnce() -> T) -> &mut T {
        self.get_or_insert_with(make)
    }
}

/// Keeps a default object in a free slot, which spares each lookup a test.
#[derive(Default)]
pub(crate) struct Always<T>(T);

impl<T: Default> Holder<T> for Always<T> {
    #[inline(always)]
    fn get(&self) -> Option<&T> {
        Some(&self.0)
    }

    #[inline(always)]
    fn get_mut(&mut self) -> Option<&mut T> {
        Some(&mut self.0)
    }

    fn take(&mut self) -> Option<T> {
        Some(std::mem::take(&mut self.0))
    }

    fn fill(&mut self, make: impl FnOnce() -> T) -> &mut T {
        self.0 = make();
        &mut self.0
    }
}

struct Slot<H> {
    /// Its object's id; or, while it is free, the next free slot, which no id of this one can equal.
    word: u64,
    value: H,
}

pub(crate) struct Slab<K, T, H = Option<T>> {
    slots: List<Slot<H>>,
    free: u32,
    len: u32,
    generation: u32,
    /// Whether a flood has ended, so that it keeps no slots once it is next empty.
    trims_fully: bool,
    key: PhantomData<(K, T)>,
}

impl<K, T, H> Default for Slab<K, T, H> {
    fn default() -> Self {
        Slab {
            slots: List::new_in(Paged),
            free: NONE,
            len: 0,
            generation: 0,
            trims_fully: false,
            key: PhantomData,
        }
    }
}

impl<K: Id, T, H: Holder<T>> Slab<K, T, H> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Makes sure that the next `insert` allocates nothing.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        if self.free == NONE { self.grow() } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> Result<()> {
        if self.slots.len() == NONE as usize {
            return Err(Status::NoMemory.into());
        }
        self.slots.try_reserve(1).map_err(no_memory)?;
        self.free = self.slots.len() as u32;
        self.slots.push(Slot { word: NONE.into(), value: H::default() });
        Ok(())
    }

    /// The slot that the next `insert` takes, after `reserve`.
    #[inline(always)]
    pub fn next_slot(&self) -> u32 {
        self.free
    }

    /// The id that the next `insert` gives, after `reserve`.
    #[inline(always)]
    pub fn next_id(&self) -> K {
        K::from_word(u64::from(self.generation.wrapping_add(1).max(1)) << 32 | u64::from(self.free))
    }

    /// Call `reserve` first where running out of memory must be an error.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> K {
        self.insert_with(|| value).0
    }

    /// The same, but the object is made in its place: moving a value that has just been written stalls.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> (K, &mut T) {
        if self.free == NONE {
            self.free = self.slots.len() as u32;
            self.slots.push(Slot { word: NONE.into(), value: H::default() });
        }
        let id = self.next_id();
        let slot = &mut self.slots[self.free as usize];
        (self.free, self.generation) = (slot.word as u32, (id.word() >> 32) as u32);
        slot.word = id.word();
        self.len += 1;
        (id, slot.value.fill(make))
    }

    #[inline(always)]
    pub fn get(&self, id: K) -> Option<&T> {
        self.slots.get(id.slot() as usize).filter(|slot| slot.word == id.word())?.value.get()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: K) -> Option<&mut T> {
        self.slots.get_mut(id.slot() as usize).filter(|slot| slot.word == id.word())?.value.get_mut()
    }

    /// [`Slab::get_mut`], for an id that cannot be stale.
    #[inline(always)]
    pub fn known_mut(&mut self, id: K) -> Option<&mut T> {
        let slot = self.slots.get_mut(id.slot() as usize)?;
        debug_assert_eq!(slot.word, id.word());
        slot.value.get_mut()
    }

    /// Whatever is in a slot now.
    #[inline(always)]
    pub fn at(&self, index: u32) -> Option<(K, &T)> {
        let slot = self.slots.get(index as usize).filter(|slot| slot.word as u32 == index)?;
        Some((K::from_word(slot.word), slot.value.get()?))
    }

    #[inline(always)]
    pub fn remove(&mut self, id: K) -> Option<T> {
        self.vacate(id)?.take()
    }

    /// Drops an object where it lies.
    #[inline(always)]
    pub fn discard(&mut self, id: K) {
        if let Some(value) = self.vacate(id) {
            *value = H::default();
        }
    }

    /// Frees an object's slot, which the caller must then empty.
    #[inline(always)]
    fn vacate(&mut self, id: K) -> Option<&mut H> {
        let slot = self.slots.get_mut(id.slot() as usize).filter(|slot| slot.word == id.word())?;
        (slot.word, self.free) = (self.free.into(), id.slot());
        self.len -= 1;
        Some(&mut slot.value)
    }

    pub fn trim_fully(&mut self) {
        self.trims_fully = true;
    }

    /// Frees the memory that a flood has left behind. True if there was any.
    pub fn trim(&mut self) -> bool {
        let due = self.len == 0 && (self.trims_fully || self.slots.len() > KEPT_SLOTS);
        if due {
            self.slots = List::new_in(Paged);
            (self.free, self.trims_fully) = (NONE, false);
        }
        due
    }

    pub fn bytes_held(&self) -> usize {
        self.slots.capacity() * size_of::<Slot<H>>()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        (0..self.slots.len() as u32).filter_map(|index| self.at(index))
    }

    /// The first object from slot `cursor` on that `wanted` picks, so that the slab may change between steps.
    pub fn next_where(&self, cursor: &mut u32, wanted: impl Fn(&T) -> bool) -> Option<K> {
        let mut rest = (*cursor..self.slots.len() as u32).filter_map(|index| self.at(index));
        let (id, _) = rest.find(|(_, value)| wanted(value))?;
        *cursor = id.slot() + 1;
        Some(id)
    }
}
