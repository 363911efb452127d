//! Ties borrowed memory to the scope that lent it.

use std::ptr;

use super::driver::Driver;
use super::slots::ScopeId;

/// Which scope waits for the operations on some borrowed memory.
#[derive(Clone, Copy, Debug)]
pub struct Loan {
    driver_address: usize,
    scope: ScopeId,
}

impl Loan {
    pub fn new(driver: &Driver, scope: ScopeId) -> Loan {
        Loan { driver_address: ptr::from_ref(driver).addr(), scope }
    }

    pub fn is_for(self, driver: &Driver) -> bool {
        self.driver_address == ptr::from_ref(driver).addr()
    }

    pub fn scope(self) -> ScopeId {
        self.scope
    }
}
