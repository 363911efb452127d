//! The simulated device: the memory that is pinned, and what a transfer does to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use rucx_ucs::sync::Mutex;
use rucx_ucs::{Result, Status};

use super::spec::Count;
use crate::registration::{Class, DeviceKeys, Extent, Pin, Pinner};
use crate::types::span::{read_in_process, write_in_process};
use crate::types::{Bytes, BytesMut, RemoteAddress, Target};

/// The pins of all domains that have one name.
#[derive(Default)]
pub(super) struct Pins {
    live: BTreeMap<u32, (Extent, Class)>,
    pub made: Count,
    pub refuses: bool,
}

#[derive(Clone, Default)]
pub(super) struct Device(pub Arc<Mutex<Pins>>);

struct Unpinner(Device, u32);

impl Pinner for Device {
    fn pin(&self, pages: Extent, class: Class) -> Result<Pin> {
        let mut pins = self.0.lock();
        if pins.refuses {
            return Err(Status::NoMemory.because("the simulated device refuses to pin"));
        }
        pins.made.note(pages.len);
        let key = pins.made.calls as u32;
        pins.live.insert(key, (pages, class));
        Ok(Pin::new(DeviceKeys { local: key, remote: key }, Unpinner(self.clone(), key)))
    }
}

impl Drop for Unpinner {
    fn drop(&mut self) {
        self.0.0.lock().live.remove(&self.1);
    }
}

/// Posted work. Its memory is valid until its completion, and each piece has its local key, if it needs one.
pub(super) enum Operation {
    Read(Vec<(BytesMut<'static>, Option<u32>)>),
    Write(Vec<(Bytes<'static>, u32)>),
    WriteCopy(Vec<u8>),
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

impl Device {
    /// Carries out `operation` if all its keys allow that, and gives an atomic's old value.
    pub fn run(&self, operation: &Operation, at: Target) -> Result<u64> {
        let mut next = at.address;
        let mut place = |len| (next, next = next.offset(len)).0;
        match operation {
            Operation::Read(pieces) => {
                self.check(
                    at.key,
                    at.address,
                    pieces.iter().map(|(piece, _)| piece.len()).sum(),
                    Class::ReadOnly,
                )?;
                for (piece, key) in pieces {
                    key.map_or(Ok(()), |key| {
                        self.check(key, piece.address(), piece.len(), Class::ReadWrite)
                    })?;
                }
                pieces.iter().for_each(|(piece, _)| read_in_process(&[(*piece, place(piece.len()))]));
                Ok(0)
            }
            Operation::Write(pieces) => {
                self.check(
                    at.key,
                    at.address,
                    pieces.iter().map(|(piece, _)| piece.len()).sum(),
                    Class::ReadWrite,
                )?;
                for (piece, key) in pieces {
                    self.check(*key, piece.address(), piece.len(), Class::ReadOnly)?;
                }
                pieces.iter().for_each(|(piece, _)| write_in_process(&[(*piece, place(piece.len()))]));
                Ok(0)
            }
            Operation::WriteCopy(bytes) => {
                self.check(at.key, at.address, bytes.len(), Class::ReadWrite)?;
                write_in_process(&[(Bytes::of(bytes), at.address)]);
                Ok(0)
            }
            Operation::FetchAdd(addend) => self.update(at, |old| old.wrapping_add(*addend)),
            Operation::CompareSwap { expected, new } => {
                self.update(at, |old| if old == *expected { *new } else { old })
            }
        }
    }

    fn update(&self, at: Target, change: impl FnOnce(u64) -> u64) -> Result<u64> {
        let mut word = [0; 8];
        self.check(at.key, at.address, word.len(), Class::ReadWrite)?;
        read_in_process(&[(BytesMut::of(&mut word), at.address)]);
        let old = u64::from_ne_bytes(word);
        write_in_process(&[(Bytes::of(&change(old).to_ne_bytes()), at.address)]);
        Ok(old)
    }

    fn check(&self, key: u32, start: RemoteAddress, len: usize, needed: Class) -> Result<()> {
        let allows = |(pages, class): &(Extent, Class)| {
            pages.covers(Extent::new(start.0 as usize, len))
                && (needed == Class::ReadOnly || *class == needed)
        };
        if len == 0 || self.0.lock().live.get(&key).is_some_and(allows) {
            return Ok(());
        }
        Err(Status::InvalidAddr.because("the key is wrong or stale, or does not cover the access"))
    }
}
