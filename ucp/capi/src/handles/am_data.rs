//! Data that the program has been given a pointer to, and will name by that pointer alone.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use rucx_ucp::raw::{Announced, HeapBuf};
use rucx_ucs::Result;

use crate::boundary::invalid;

pub enum Item {
    /// The data is this part of the buffer.
    Bytes(HeapBuf, Range<usize>),
    Announced(Announced),
}

/// A message whose handler is running. It stays out of the table unless the handler keeps it.
struct Delivery {
    pointer: *mut c_void,
    item: Cell<Option<Item>>,
    /// A buffer that was given back early. The handler may read it until it returns.
    spent: Cell<Option<HeapBuf>>,
    outer: *const Delivery,
}

pub struct AmData {
    kept: RefCell<HashMap<*mut c_void, Item>>,
    innermost: Cell<*const Delivery>,
    next_token: Cell<usize>,
    token_step: usize,
}

impl AmData {
    pub fn new(alignment: usize) -> AmData {
        AmData {
            kept: RefCell::default(),
            innermost: Cell::new(ptr::null()),
            // No user-space address has this bit.
            next_token: Cell::new(1 << (usize::BITS - 1)),
            token_step: alignment.max(16),
        }
    }

    /// The pointer that names `item`. One with no bytes to point to gets an aligned token.
    #[inline(always)]
    pub fn pointer_to(&self, item: &mut Item) -> *mut c_void {
        match item {
            Item::Bytes(buffer, part) if part.start < part.end => buffer[part.clone()].as_mut_ptr().cast(),
            _ => {
                ptr::without_provenance_mut(self.next_token.replace(self.next_token.get() + self.token_step))
            }
        }
    }

    pub fn keep(&self, pointer: *mut c_void, item: Item) {
        self.kept.borrow_mut().insert(pointer, item);
    }

    /// Lends `item` while `handler` runs. Then `settle` sees it, unless the handler has used it up: in place, since
    /// moving it out would stall the processor.
    #[inline(always)]
    pub fn during<T, U>(
        &self,
        pointer: *mut c_void,
        item: Item,
        handler: impl FnOnce() -> T,
        settle: impl FnOnce(T, &mut Option<Item>) -> U,
    ) -> U {
        let mut delivery = Delivery {
            pointer,
            item: Cell::new(Some(item)),
            spent: Cell::new(None),
            outer: self.innermost.get(),
        };
        self.innermost.set(&delivery);
        let returned = handler();
        self.innermost.set(delivery.outer);
        settle(returned, delivery.item.get_mut())
    }

    /// Takes back what `pointer` names.
    pub fn take(&self, pointer: *mut c_void) -> Result<Item> {
        let item = match self.delivery(pointer) {
            Some(delivery) => delivery.item.take(),
            None => self.kept.borrow_mut().remove(&pointer),
        };
        item.ok_or_else(|| {
            invalid(format!("{pointer:p} is not data of this worker, or was already given back"))
        })
    }

    /// Frees a buffer that was taken back, once no handler can be reading it.
    pub fn retire(&self, pointer: *mut c_void, buffer: HeapBuf) {
        if let Some(delivery) = self.delivery(pointer) {
            delivery.spent.set(Some(buffer));
        }
    }

    fn delivery(&self, pointer: *mut c_void) -> Option<&Delivery> {
        // SAFETY: the chain holds only the deliveries of `during` calls that are still on this thread's stack.
        let follow = |delivery: *const Delivery| unsafe { delivery.as_ref() };
        std::iter::successors(follow(self.innermost.get()), |delivery| follow(delivery.outer))
            .find(|delivery| delivery.pointer == pointer)
    }
}
