//! A worker's handlers of active messages. The older calls and the newer share one table of ids.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;

use rucx_ucp::raw::{AmId, HeapBuf};

use crate::abi::{ucp_am_callback_t, ucp_am_recv_callback_t};

#[derive(Clone, Copy, Default)]
pub enum Handler {
    #[default]
    None,
    Older(ucp_am_callback_t, *mut c_void),
    Newer(ucp_am_recv_callback_t, *mut c_void),
}

#[derive(Default)]
pub struct Handlers {
    by_id: RefCell<Vec<Handler>>,
    /// Room for the next short message's data.
    pub spare: Cell<Option<HeapBuf>>,
}

impl Handlers {
    pub fn set(&self, id: AmId, handler: Handler) {
        let (mut handlers, index) = (self.by_id.borrow_mut(), usize::from(id.0));
        if handlers.len() <= index {
            handlers.resize(index + 1, Handler::None);
        }
        handlers[index] = handler;
    }

    #[inline(always)]
    pub fn are_in_use(&self) -> bool {
        !self.by_id.borrow().is_empty()
    }

    #[inline(always)]
    pub fn get(&self, id: AmId) -> Handler {
        self.by_id.borrow().get(usize::from(id.0)).copied().unwrap_or_default()
    }
}
