//! Data to send, before it is known whether its send will outlast the call.
#![allow(unsafe_code)]

use std::{mem, ptr, slice};

use rucx_ucs::{Result, Status};
use rucx_uct::{Span, gpu};

use super::block::Block;
use super::buffer::{Buffer, Data, Extra, Generic};

/// Data to send, for the length of the call that starts the send.
pub(crate) struct Source<'a> {
    /// Its length, and its place unless it is in pieces.
    whole: Span,
    pieces: Option<&'a [Span]>,
    packed: Block,
    /// Set if it is a GPU's. It then has no parts.
    staged: Option<Box<Extra>>,
}

impl<'a> Source<'a> {
    /// # Safety
    /// The data must stay readable for as long as this, and the buffer that `keep` gives, exist.
    #[inline(always)]
    pub unsafe fn new(data: Data<'a>) -> Result<Source<'a>> {
        let source = |whole, pieces, packed, staged| Source { whole, pieces, packed, staged };
        if gpu::may_be_loaded()
            // SAFETY: the caller's promise.
            && let Some(Buffer { whole, extra }) = unsafe { Buffer::on_gpu(&data, false) }?
        {
            return Ok(source(whole, Some(&[][..]), Block::default(), extra));
        }
        match data {
            Data::Bytes(whole) | Data::Registered(whole, _) | Data::Pieces(&[whole]) => {
                Ok(source(whole, None, Block::default(), None))
            }
            Data::Pieces(pieces) => Ok(source(
                Span::new(ptr::null_mut(), Span::total(pieces)),
                Some(pieces),
                Block::default(),
                None,
            )),
            Data::Generic(generic) => pack(generic).map(|packed| source(packed.span(), None, packed, None)),
        }
    }

    #[inline(always)]
    pub fn is_on_gpu(&self) -> bool {
        self.staged.is_some()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.whole.len()
    }

    #[inline(always)]
    pub fn parts(&self) -> &[Span] {
        self.pieces.unwrap_or(slice::from_ref(&self.whole))
    }

    /// The data for a send that outlasts its call.
    #[inline(always)]
    pub fn keep(&mut self) -> Result<Buffer> {
        if self.pieces.is_none() && self.packed.span().is_empty() {
            return Ok(Buffer::of(self.whole));
        }
        if self.is_on_gpu() {
            return Ok(Buffer { whole: self.whole, extra: self.staged.take() });
        }
        Buffer::owning(self.whole, self.pieces, mem::take(&mut self.packed))
    }
}

#[inline(never)]
fn pack(mut generic: Box<dyn Generic>) -> Result<Block> {
    let (block, mut done) = (Block::new(generic.packed_size())?, 0);
    while done < block.len() {
        let room = block.span().skip(done);
        match generic.pack(done, room)? {
            packed if (1..=room.len()).contains(&packed) => done += packed,
            packed => {
                let cause = format!("a generic datatype packed {packed} bytes when asked for {}", room.len());
                return Err(Status::InvalidParam.because(cause));
            }
        }
    }
    Ok(block)
}
