//! Contexts.

use rucx_ucp::raw;
use rucx_ucs::Result;
use rucx_ucs::fork::Epoch;

use super::request::Shape;
use crate::abi::ucp_context;
use crate::boundary::made_here;

pub struct Context {
    pub raw: raw::Context,
    pub requests: Shape,
    pub epoch: Epoch,
}

object!(Context, ucp_context, "the context");

impl Context {
    /// Refuses a forked child.
    pub fn ours(&self) -> Result<&Context> {
        made_here(self.epoch).map(|()| self)
    }
}
