//! Proving knowledge of a shared secret without sending it.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::{env, fmt};

use hmac::{Hmac, KeyInit, Mac};
use rucx_ucs::{Result, Status, identity};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const VARIABLE: &str = "RUCX_GMEM_SECRET";

/// What a store and its ranks all know, and strangers do not.
///
/// The default stands for the value of `RUCX_GMEM_SECRET`. Without that there is no secret, and the store must be at a
/// loopback address.
#[derive(Clone, Default)]
pub struct Secret(Vec<u8>);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Nonce([u64; 2]);

#[derive(Serialize, Deserialize)]
pub(super) struct Proof([u8; 32]);

/// Part of what is signed, so that neither side's proof can be sent back as the other's.
#[derive(Clone, Copy)]
pub(super) enum Prover {
    Client,
    Store,
}

impl Nonce {
    pub fn fresh() -> Result<Nonce> {
        Ok(Nonce([identity::random()?, identity::random()?]))
    }
}

impl Secret {
    /// Use a long random one: whoever records a handshake can try guesses against it.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Secret> {
        let bytes = bytes.into();
        if bytes.is_empty() {
            return Err(Status::InvalidParam.because("the secret is empty, and would keep nobody out"));
        }
        Ok(Secret(bytes))
    }

    pub(crate) fn or_from_environment(self) -> Secret {
        if self.0.is_empty() { Secret(env::var_os(VARIABLE).unwrap_or_default().into_vec()) } else { self }
    }

    /// Those of a store's addresses that are safe with this secret. There is at least one.
    pub(super) fn confine(&self, mut addresses: Vec<SocketAddr>) -> Result<Vec<SocketAddr>> {
        addresses.retain(|address| !self.0.is_empty() || address.ip().to_canonical().is_loopback());
        if addresses.is_empty() {
            return Err(Status::InvalidParam.because(format!(
                "a store beyond loopback needs a secret, or whoever reaches its port reaches the memory; give the store \
                 and every rank the same long random one, in {VARIABLE} or from the program, or meet at 127.0.0.1"
            )));
        }
        Ok(addresses)
    }

    pub(super) fn prove(&self, prover: Prover, nonces: [Nonce; 2]) -> Result<Proof> {
        Ok(Proof(self.sign(prover, nonces)?.finalize().into_bytes().into()))
    }

    pub(super) fn verify(&self, prover: Prover, nonces: [Nonce; 2], proof: &Proof) -> Result<()> {
        let differs = |_| Status::Rejected.because("the rank and the store do not have the same secret");
        self.sign(prover, nonces)?.verify_slice(&proof.0).map_err(differs)
    }

    fn sign(&self, prover: Prover, nonces: [Nonce; 2]) -> Result<Hmac<Sha256>> {
        let mut mac = Hmac::<Sha256>::new_from_slice(&self.0).map_err(|_| Status::InvalidParam)?;
        mac.update(&[prover as u8]);
        nonces.iter().flat_map(|nonce| nonce.0).for_each(|word| mac.update(&word.to_le_bytes()));
        Ok(mac)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_empty() { "Secret(none)" } else { "Secret(hidden)" })
    }
}
