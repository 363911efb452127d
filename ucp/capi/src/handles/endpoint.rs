//! Endpoints.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_void};
use std::ptr;

use rucx_ucp::raw::EndpointId;

use super::worker::{Entered, Worker};
use crate::abi::*;
use crate::boundary::Object;

/// What the program has said about its peer failing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ErrorMode {
    /// It had no chance to: the endpoint exists only to reply on.
    Unset,
    None,
    Peer,
}

pub struct Endpoint {
    pub worker: &'static Worker,
    pub id: EndpointId,
    pub user_data: Cell<*mut c_void>,
    pub on_error: Cell<ucp_err_handler_cb_t>,
    pub error_mode: Cell<ErrorMode>,
}

object!(Endpoint, ucp_ep, "the endpoint");

impl Endpoint {
    pub fn find(worker: &Entered, id: EndpointId) -> Option<&'static Endpoint> {
        let handle = *worker.endpoints.borrow().get(&id)?;
        // SAFETY: an endpoint leaves its worker's table before it is freed.
        unsafe { Endpoint::optional(handle) }
    }

    /// A peer's active message may name an endpoint before the program makes it.
    pub fn find_or_add(worker: &Entered, id: EndpointId) -> &'static Endpoint {
        Endpoint::find(worker, id).unwrap_or_else(|| {
            let endpoint = Endpoint {
                worker: worker.worker,
                id,
                user_data: Cell::new(ptr::null_mut()),
                on_error: Cell::new(None),
                error_mode: Cell::new(ErrorMode::Unset),
            };
            let handle = endpoint.into_handle();
            worker.endpoints.borrow_mut().insert(id, handle);
            // SAFETY: as in `find`.
            unsafe { &*handle.cast() }
        })
    }

    pub fn handles_errors(&self) -> bool {
        self.error_mode.get() != ErrorMode::None || self.on_error.get().is_some()
    }

    /// `name` as a C string that lasts as long as the endpoint.
    pub fn intern(&self, name: &str) -> *const c_char {
        let name = CString::new(name).unwrap_or_default();
        let mut names = self.worker.lane_names.borrow_mut();
        names.insert(name.clone());
        names.get(&name).map_or(ptr::null(), |name| name.as_ptr())
    }
}
