//! The envelope of all that is serialised: addresses, keys and handshakes.
//!
//! Four letters for the kind, the wire version, the length and its complement, the body, and a CRC-32
//! of all that. The first ten bytes keep their meaning in every version.

use rucx_ucs::{Error, Result, Status};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Raise it with any change to a message, a handshake, an address, a key or a shared segment.
const WIRE_VERSION: u16 = 13;
pub(crate) const HEAD: usize = 10;
const CHECKSUM: usize = 4;

/// One kind of serialised value.
pub(crate) struct Container {
    pub magic: [u8; 4],
    /// What to call it in an error.
    pub what: &'static str,
    /// The longest, envelope included.
    pub limit: usize,
}

impl Container {
    pub fn close(&self, value: &impl Serialize) -> Result<Vec<u8>> {
        self.wrap(&postcard::to_allocvec(value).map_err(|error| self.refusal(error))?)
    }

    pub fn wrap(&self, body: &[u8]) -> Result<Vec<u8>> {
        let len = HEAD + body.len() + CHECKSUM;
        if len > self.limit {
            return Err(Status::ExceedsLimit.because(format!("{} exceeds {} bytes", self.what, self.limit)));
        }
        let numbers = [WIRE_VERSION, len as u16, !(len as u16)].map(u16::to_le_bytes);
        let mut bytes = [&self.magic, numbers.as_flattened(), body].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        Ok(bytes)
    }

    /// The whole length of the value that starts with `head`.
    pub fn length(&self, head: &[u8; HEAD]) -> Result<usize> {
        let [version, len, complement] = [4, 6, 8].map(|at| u16::from_le_bytes([head[at], head[at + 1]]));
        if head[..4] != self.magic {
            Err(self.refusal("it is not rucx's (every process of a job must run on rucx)"))
        } else if len != !complement {
            Err(self.refusal("its length is damaged"))
        } else if version != WIRE_VERSION {
            Err(self
                .refusal(format!("it has wire version {version}, and this rucx has version {WIRE_VERSION}")))
        } else if !(HEAD + CHECKSUM..=self.limit).contains(&len.into()) {
            Err(self.refusal(format!("it claims to be {len} bytes long")))
        } else {
            Ok(len.into())
        }
    }

    pub fn is_other_version(&self, head: &[u8; HEAD]) -> bool {
        head[..4] == self.magic && head[4..6] != WIRE_VERSION.to_le_bytes()
    }

    /// Reads the value at the front of `bytes`.
    pub fn open<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        let short = || self.refusal("it is cut short");
        let whole = bytes.get(..self.length(bytes.first_chunk().ok_or_else(short)?)?).ok_or_else(short)?;
        let (covered, checksum) = whole.split_at(whole.len() - CHECKSUM);
        if crc32fast::hash(covered).to_le_bytes() != checksum {
            return Err(self.refusal("its checksum is wrong"));
        }
        postcard::from_bytes(&covered[HEAD..]).map_err(|error| self.refusal(error))
    }

    fn refusal(&self, why: impl std::fmt::Display) -> Error {
        Status::InvalidParam.because(format!("cannot use {}: {why}", self.what))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_refused_naming_both() {
        let seal = Container { magic: *b"test", what: "the value", limit: 64 };
        let mut bytes = seal.close(&"text").unwrap();
        assert_eq!(seal.open::<String>(&bytes).unwrap(), "text");
        bytes[4] = 77;
        let error = seal.open::<String>(&bytes).unwrap_err().to_string();
        assert!(
            error.contains("version 77") && error.contains(&format!("version {WIRE_VERSION}")),
            "{error}"
        );
    }
}
