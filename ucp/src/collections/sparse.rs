//! Objects under the ids of a slab of which few have one. It finds them as quickly as a slab does.
//!
//! Its slots are allocated as zeros, so the pages of those that are never filled take no memory.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};

use allocator_api2::boxed::Box;
use rucx_ucs::Result;

use super::paged::{Paged, no_memory};
use super::slab::Id;

struct Slot<T> {
    /// Its object's id. While it has none, a word that leads to another slot.
    word: u64,
    value: MaybeUninit<T>,
}

/// Zero leads to the first slot, so that one needs another mark.
fn vacant(index: usize) -> u64 {
    u64::from(index == 0)
}

pub(crate) struct Sparse<K: Id, T> {
    slots: Box<[Slot<T>], Paged>,
    len: usize,
    key: PhantomData<K>,
}

impl<K: Id, T> Default for Sparse<K, T> {
    fn default() -> Self {
        Sparse { slots: allocator_api2::vec::Vec::new_in(Paged).into_boxed_slice(), len: 0, key: PhantomData }
    }
}

impl<K: Id, T> Sparse<K, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Makes sure that there is a slot of this number.
    pub fn reserve(&mut self, slot: u32) -> Result<()> {
        if (slot as usize) < self.slots.len() {
            return Ok(());
        }
        let count = (slot as usize + 1).next_power_of_two();
        let zeroed = Box::<[Slot<T>], _>::try_new_zeroed_slice_in(count, Paged).map_err(no_memory)?;
        // SAFETY: a slot is valid with a word of zero, and any value.
        let mut slots = unsafe { zeroed.assume_init() };
        slots[0].word = vacant(0);
        for (index, slot) in
            self.slots.iter_mut().enumerate().filter(|(index, slot)| slot.word != vacant(*index))
        {
            mem::swap(slot, &mut slots[index]);
        }
        self.slots = slots;
        Ok(())
    }

    /// Fills a slot that has been reserved, and is free. Otherwise it does nothing.
    pub fn insert(&mut self, id: K, value: T) {
        let index = id.slot() as usize;
        if let Some(slot) = self.slots.get_mut(index).filter(|slot| slot.word == vacant(index)) {
            *slot = Slot { word: id.word(), value: MaybeUninit::new(value) };
            self.len += 1;
        }
    }

    #[inline(always)]
    pub fn get(&self, id: K) -> Option<&T> {
        let slot = self.slots.get(id.slot() as usize).filter(|slot| slot.word == id.word())?;
        // SAFETY: only a slot that has an object has a word that leads to itself.
        Some(unsafe { slot.value.assume_init_ref() })
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: K) -> Option<&mut T> {
        let slot = self.slots.get_mut(id.slot() as usize).filter(|slot| slot.word == id.word())?;
        // SAFETY: as in `get`.
        Some(unsafe { slot.value.assume_init_mut() })
    }

    pub fn remove(&mut self, id: K) -> Option<T> {
        let index = id.slot() as usize;
        let slot = self.slots.get_mut(index).filter(|slot| slot.word == id.word())?;
        (slot.word, self.len) = (vacant(index), self.len - 1);
        // SAFETY: as in `get`, and the slot no longer counts as having it.
        Some(unsafe { slot.value.assume_init_read() })
    }

    /// What its objects take. The pages that they lie on may be more.
    pub fn bytes_held(&self) -> usize {
        self.len * size_of::<Slot<T>>()
    }
}

impl<K: Id, T> Drop for Sparse<K, T> {
    fn drop(&mut self) {
        for index in 0..self.slots.len() {
            if self.slots[index].word != vacant(index) {
                self.remove(K::from_word(self.slots[index].word));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::types::EndpointId;

    #[test]
    fn only_the_ids_that_were_filled_find_anything_and_each_object_is_dropped_once() {
        let (mut table, counted) = (Sparse::default(), Rc::new(()));
        let id = |generation: u64, slot: u64| EndpointId(generation << 32 | slot);
        for slot in [3, 0, 100] {
            table.reserve(slot as u32).unwrap();
            let forged = [id(0, 0), id(0, 1), id(0, slot), id(7, slot), id(7, u32::MAX.into())];
            assert!(forged.iter().all(|id| table.get(*id).is_none()));
            table.insert(id(7, slot), (slot, counted.clone()));
        }
        assert_eq!([0, 3, 100].map(|slot| table.get(id(7, slot)).unwrap().0), [0, 3, 100]);
        assert!(table.remove(id(8, 0)).is_none() && table.remove(id(7, 0)).is_some());
        assert!(table.get(id(7, 0)).is_none() && table.get_mut(id(0, 0)).is_none());
        assert_eq!((table.len(), Rc::strong_count(&counted)), (2, 3));
        drop(table);
        assert_eq!(Rc::strong_count(&counted), 1);
    }
}
