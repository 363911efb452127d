//! Data that the program has been given a pointer to, and will name by that pointer alone.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use rucx_ucp::raw::{Announced, Block};
use rucx_ucs::Result;

use crate::convert::invalid;

pub enum Item {
    /// The data is this part of the block.
    Bytes(Block, Range<usize>),
    Announced(Announced),
}

/// A message whose handler is running. It stays out of the table unless the handler keeps it.
struct Visit {
    pointer: *mut c_void,
    item: Cell<Option<Item>>,
    /// A block that was given back early. The handler may read it until it returns.
    spent: Cell<Option<Block>>,
    outer: *const Visit,
}

pub struct Lent {
    kept: RefCell<HashMap<*mut c_void, Item>>,
    innermost: Cell<*const Visit>,
    next_token: Cell<usize>,
    token_step: usize,
}

impl Lent {
    pub fn new(alignment: usize) -> Lent {
        Lent {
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
            Item::Bytes(block, part) if part.start < part.end => block[part.clone()].as_mut_ptr().cast(),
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
        let mut visit = Visit {
            pointer,
            item: Cell::new(Some(item)),
            spent: Cell::new(None),
            outer: self.innermost.get(),
        };
        self.innermost.set(&visit);
        let returned = handler();
        self.innermost.set(visit.outer);
        settle(returned, visit.item.get_mut())
    }

    /// Takes back what `pointer` names.
    pub fn take(&self, pointer: *mut c_void) -> Result<Item> {
        let item = match self.visit(pointer) {
            Some(visit) => visit.item.take(),
            None => self.kept.borrow_mut().remove(&pointer),
        };
        item.ok_or_else(|| {
            invalid(format!("{pointer:p} is not data of this worker, or was already given back"))
        })
    }

    /// Frees a block that was taken back, once no handler can be reading it.
    pub fn retire(&self, pointer: *mut c_void, block: Block) {
        if let Some(visit) = self.visit(pointer) {
            visit.spent.set(Some(block));
        }
    }

    fn visit(&self, pointer: *mut c_void) -> Option<&Visit> {
        // SAFETY: the chain holds only the visits of `during` calls that are still on this thread's stack.
        let follow = |visit: *const Visit| unsafe { visit.as_ref() };
        std::iter::successors(follow(self.innermost.get()), |visit| follow(visit.outer))
            .find(|visit| visit.pointer == pointer)
    }
}
