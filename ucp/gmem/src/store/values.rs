//! A store's keys and values, within its limits.

use std::collections::HashMap;

use rucx_ucs::{Result, Status};

use crate::limits;

#[derive(Default)]
pub(super) struct Values {
    by_key: HashMap<String, Vec<u8>>,
    bytes: usize,
}

impl Values {
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.by_key.get(key).map(Vec::as_slice)
    }

    pub fn set(&mut self, key: &str, value: Vec<u8>) -> Result<()> {
        let old = self.get(key).map(<[u8]>::len);
        let bytes = self.bytes - old.unwrap_or(0) + value.len();
        let full = |what, limit| Err(Status::ExceedsLimit.because(format!("{what} at most {limit}")));
        if value.len() > limits::VALUE {
            return full("the bytes of a value are", limits::VALUE);
        } else if bytes > limits::STORED {
            return full("the store is full: its bytes are", limits::STORED);
        } else if old.is_none() && self.by_key.len() == limits::KEYS {
            return full("the store is full: its keys are", limits::KEYS);
        }
        self.by_key.try_reserve(1)?;
        self.by_key.insert(key.to_owned(), value);
        self.bytes = bytes;
        Ok(())
    }

    pub fn add(&mut self, key: &str, amount: i64) -> Result<i64> {
        let count = self.get(key).map_or(Some(0_i64), |text| str::from_utf8(text).ok()?.parse().ok());
        let count = count.ok_or_else(|| Status::InvalidParam.because(format!("{key:?} holds no number")))?;
        let overflow = || Status::OutOfRange.because(format!("adding {amount} to {key:?} overflows"));
        let sum = count.checked_add(amount).ok_or_else(overflow)?;
        self.set(key, sum.to_string().into_bytes()).map(|()| sum)
    }

    pub fn append(&mut self, key: &str, more: &[u8]) -> Result<usize> {
        let value = [self.get(key).unwrap_or_default(), more].concat();
        let len = value.len();
        self.set(key, value).map(|()| len)
    }

    pub fn remove(&mut self, key: &str) -> bool {
        self.by_key.remove(key).map(|value| self.bytes -= value.len()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_store_refuses_more_until_something_is_removed() {
        for (count, len) in [(limits::KEYS, 0), (limits::STORED / limits::VALUE, limits::VALUE)] {
            let mut values = Values::default();
            (0..count).for_each(|key| values.set(&key.to_string(), vec![0; len]).unwrap());
            assert_eq!(values.set("more", vec![0]).unwrap_err().status(), Status::ExceedsLimit);
            assert_eq!(values.set("0", vec![0; len]), Ok(()));
            assert!(values.remove("0"));
            assert_eq!(values.set("more", vec![0]), Ok(()));
        }
    }
}
