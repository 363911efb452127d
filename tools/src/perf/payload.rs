//! The buffers of a test. What is sent is a known pattern, so that what arrives can be checked.

use std::sync::Arc;

use rucx_ucp::{GpuBuffer, Pieces, Sink, Source};
use rucx_ucs::{Result, Status};

use super::plan::Shape;

/// Something to send. Copies share their bytes, as `ucx_perftest`'s sends share one buffer.
pub trait Outgoing: Source + Sized + 'static {
    fn cut(message: Vec<u8>, shape: &Shape) -> Result<Self>;
    fn share(&self) -> Self;
}

/// Room to receive into.
pub trait Incoming: Sink + Sized + 'static {
    fn blank(shape: &Shape) -> Result<Self>;
    fn check(&self) -> Result<()>;
}

impl Outgoing for Arc<Vec<u8>> {
    fn cut(message: Vec<u8>, _: &Shape) -> Result<Self> {
        Ok(Arc::new(message))
    }

    fn share(&self) -> Self {
        self.clone()
    }
}

impl Outgoing for Pieces<Arc<Vec<u8>>> {
    fn cut(message: Vec<u8>, shape: &Shape) -> Result<Self> {
        let mut rest = message.into_iter();
        Ok(Pieces(shape.pieces.iter().map(|&size| Arc::new(rest.by_ref().take(size).collect())).collect()))
    }

    fn share(&self) -> Self {
        Pieces(self.0.clone())
    }
}

impl Incoming for Vec<u8> {
    fn blank(shape: &Shape) -> Result<Self> {
        blank(shape.pieces.iter().sum())
    }

    fn check(&self) -> Result<()> {
        check(self)
    }
}

impl Incoming for Pieces<Vec<u8>> {
    fn blank(shape: &Shape) -> Result<Self> {
        shape.pieces.iter().map(|&size| blank(size)).collect::<Result<_>>().map(Pieces)
    }

    fn check(&self) -> Result<()> {
        check(&self.0.concat())
    }
}

impl Outgoing for Pieces<Arc<GpuBuffer>> {
    fn cut(message: Vec<u8>, shape: &Shape) -> Result<Self> {
        let (Pieces(mut pieces), mut rest) = (Pieces::<GpuBuffer>::blank(shape)?, &message[..]);
        for piece in &mut pieces {
            piece.write(0, rest.split_off(..piece.len()).unwrap_or_default())?;
        }
        Ok(Pieces(pieces.into_iter().map(Arc::new).collect()))
    }

    fn share(&self) -> Self {
        Pieces(self.0.clone())
    }
}

impl Incoming for Pieces<GpuBuffer> {
    fn blank(shape: &Shape) -> Result<Self> {
        shape.pieces.iter().map(|&size| GpuBuffer::new(shape.memory, size)).collect::<Result<_>>().map(Pieces)
    }

    fn check(&self) -> Result<()> {
        check(&self.0.iter().map(GpuBuffer::to_vec).collect::<Result<Vec<_>>>()?.concat())
    }
}

/// Not zeros, so that every page is really there before the clock starts.
fn blank(size: usize) -> Result<Vec<u8>> {
    repeated(&[u8::MAX], size)
}

/// The first `size` bytes of the pattern.
pub fn message(size: usize) -> Result<Vec<u8>> {
    // The period is prime, so a block that lands a power of two away from its place shows.
    repeated(&Vec::from_iter(1..=251), size)
}

/// Fails unless `bytes` are the start of the pattern.
pub fn check(bytes: &[u8]) -> Result<()> {
    let sent = message(bytes.len())?;
    if bytes == sent {
        return Ok(());
    }
    let offset = bytes.iter().zip(sent).take_while(|&(&arrived, sent)| arrived == sent).count();
    Err(Status::Io.because(format!("the data that arrived is wrong at byte {offset}")))
}

fn repeated(unit: &[u8], size: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(size)
        .map_err(|_| Status::NoMemory.because(format!("cannot allocate {size} bytes")))?;
    bytes.extend_from_slice(&unit[..unit.len().min(size)]);
    while bytes.len() < size {
        bytes.extend_from_within(..bytes.len().min(size - bytes.len()));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_byte_is_found() {
        let mut bytes = message(1000).unwrap();
        assert_eq!(bytes.check(), Ok(()));
        bytes[700] ^= 1;
        assert_eq!(bytes.check().unwrap_err().to_string(), "the data that arrived is wrong at byte 700");
        let shape = Shape { pieces: vec![1, 2], memory: Default::default() };
        assert!(Pieces::<Vec<u8>>::blank(&shape).unwrap().check().is_err());
    }
}
