//! Regions whose key the caller chose. They are not cached, and are pinned piece by piece.

use std::sync::Arc;

use rucx_ucs::Status;
use rucx_ucs::fork::Epoch;
use rucx_ucs::rcache::{Class, Extent};
use rucx_ucs::sync::Mutex;

use super::error::RegistrationError;
use super::family::Family;
use super::pinner::Pin;
use super::rights::Key;
use crate::types::DeviceKeys;

/// Holds a requested key, and the pins behind its region.
pub(super) struct Pieces {
    family: Arc<Family>,
    key: Key,
    class: Class,
    epoch: Epoch,
    /// Oldest first. Where two overlap, the later one has the present pages.
    pinned: Mutex<Vec<(Extent, Pin)>>,
}

impl Pieces {
    /// Takes `key` and pins `extent`, unless some of it has no memory behind it yet.
    pub fn open(
        family: &Arc<Family>,
        key: Key,
        extent: Extent,
        class: Class,
    ) -> Result<Pieces, RegistrationError> {
        if !family.keys_in_use.lock().insert(key) {
            return Err(RegistrationError::KeyInUse(key));
        }
        // From here on, dropping `pieces` gives the key back.
        let pieces =
            Pieces { family: family.clone(), key, class, epoch: Epoch::now(), pinned: Mutex::default() };
        match pieces.bind(&[extent]) {
            Err(RegistrationError::Refused(error)) if error.status() == Status::InvalidAddr => Ok(pieces),
            bound => bound.map(|()| pieces),
        }
    }

    pub fn key(&self) -> Key {
        self.key
    }

    pub fn bind(&self, parts: &[Extent]) -> Result<(), RegistrationError> {
        if !self.epoch.is_current() {
            return Err(RegistrationError::Inherited);
        }
        let pin = |part: &Extent| {
            let pages = part.pages().ok_or(RegistrationError::AddressOverflow)?;
            let pin = || self.family.pinner.pin(pages, self.class).map_err(RegistrationError::Refused);
            Ok((pages, pin().or_else(|error| self.family.retry(error, pin))?))
        };
        let fresh = parts.iter().map(pin).collect::<Result<Vec<_>, RegistrationError>>()?;
        let mut pinned = self.pinned.lock();
        for (pages, pin) in fresh {
            pinned.retain(|(older, _)| !pages.covers(*older));
            pinned.push((pages, pin));
        }
        Ok(())
    }

    pub fn keys_of(&self, part: Extent) -> Option<DeviceKeys> {
        let pinned = self.epoch.is_current().then(|| self.pinned.lock())?;
        let (pages, pin) = pinned.iter().rfind(|(pages, _)| pages.overlaps(part) || pages.covers(part))?;
        pages.covers(part).then(|| pin.keys())
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            self.family.keys_in_use.lock().remove(&self.key);
        } else {
            // The pins are the parent's.
            std::mem::forget(std::mem::take(self.pinned.get_mut()));
        }
    }
}
