//! Giving a device a request's memory.
#![allow(unsafe_code)]

use std::slice;

use rucx_ucs::Result;
use rucx_uct::{Endpoint, Piece, Posted, Rma, Span, Target, TransferToken, Work};

/// What a device is to do. Its memory is part of a request's buffer, or is kept by its protocol for as long.
#[derive(Clone, Copy)]
pub(crate) enum DeviceWork {
    Read(Piece),
    Write(Piece),
    ReadCopy(Span),
    WriteCopy(Span),
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

impl DeviceWork {
    pub fn len(self) -> usize {
        match self {
            DeviceWork::Read(Piece { span, .. })
            | DeviceWork::Write(Piece { span, .. })
            | DeviceWork::ReadCopy(span)
            | DeviceWork::WriteCopy(span) => span.len(),
            _ => 0,
        }
    }

    /// Only `conn::rdma` calls this, which keeps a request from ending until the device has let go of its buffer.
    pub fn post(
        &self,
        device: &mut dyn Rma,
        ep: Endpoint,
        at: Target,
        token: TransferToken,
    ) -> Result<Posted> {
        let work = match self {
            DeviceWork::Read(into) => Work::Read(slice::from_ref(into)),
            DeviceWork::Write(from) => Work::Write(slice::from_ref(from)),
            DeviceWork::ReadCopy(into) => Work::ReadCopy(*into),
            DeviceWork::WriteCopy(from) => Work::WriteCopy(slice::from_ref(from)),
            DeviceWork::FetchAdd(operand) => Work::FetchAdd(*operand),
            &DeviceWork::CompareSwap { expected, new } => Work::CompareSwap { expected, new },
        };
        // SAFETY: a buffer is valid until its request has ended, and its protocol holds the registration.
        unsafe { device.post(ep, work, at, token) }
    }
}
