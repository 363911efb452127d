//! The system calls that copy between two processes.
#![allow(unsafe_code)]

use std::io;

use rucx_ucs::identity::Pid;
use rucx_ucs::{Error, Result, Status};
use zerocopy::IntoBytes;

use crate::types::{Bytes, BytesMut, MAX_CMA_IOV, RemoteAddress, Span};

pub(super) fn read(pid: Pid, pieces: &[(BytesMut<'_>, RemoteAddress)]) -> Result<()> {
    // SAFETY: the local pieces are writable.
    unsafe {
        copy(libc::process_vm_readv, pid, None, pieces.iter().map(|(here, there)| (here.span(), *there)))
    }
}

/// Each system call first writes a 1 at the `latch`, and so does nothing if it cannot.
pub(super) fn write(
    pid: Pid,
    pieces: &[(Bytes<'_>, RemoteAddress)],
    latch: Option<RemoteAddress>,
) -> Result<()> {
    let first = latch.map(|latch| (Bytes::of(&[1]).span(), latch));
    // SAFETY: the local pieces are readable.
    unsafe {
        copy(libc::process_vm_writev, pid, first, pieces.iter().map(|(here, there)| (here.span(), *there)))
    }
}

pub(super) fn read_words<const N: usize>(pid: Pid, addresses: [RemoteAddress; N]) -> Result<[u64; N]> {
    let mut words = [0u64; N];
    let all = BytesMut::of(words.as_mut_bytes());
    let pieces: [_; N] = std::array::from_fn(|index| (all.skip(8 * index).take(8), addresses[index]));
    read(pid, &pieces).map(|()| words)
}

type Call = unsafe extern "C" fn(i32, *const libc::iovec, u64, *const libc::iovec, u64, u64) -> isize;

/// Copies `pieces`, and `first` with each call that those take.
///
/// # Safety
/// The local pieces must allow what `call` does to them.
unsafe fn copy(
    call: Call,
    pid: Pid,
    first: Option<(Span, RemoteAddress)>,
    pieces: impl ExactSizeIterator<Item = (Span, RemoteAddress)>,
) -> Result<()> {
    let count = pieces.len();
    if count > MAX_CMA_IOV {
        return Err(Status::ExceedsLimit.because(format!("one copy takes at most {MAX_CMA_IOV} pieces")));
    }
    let (mut here, mut there) = ([Span::EMPTY; 1 + MAX_CMA_IOV], [Span::EMPTY; 1 + MAX_CMA_IOV]);
    let repeated = usize::from(first.is_some());
    let (here, there) = (&mut here[..repeated + count], &mut there[..repeated + count]);
    for (index, (local, remote)) in first.into_iter().chain(pieces).enumerate() {
        (here[index], there[index]) = (local, Span::new(remote.0 as *mut u8, local.len()));
    }
    while Span::total(&here[repeated..]) > 0 {
        let count = here.len() as u64;
        // SAFETY: a span is laid out like an iovec. The kernel checks the remote ones, and the caller vouches for ours.
        let copied =
            unsafe { call(pid.0 as i32, here.as_ptr().cast(), count, there.as_ptr().cast(), count, 0) };
        let copied = usize::try_from(copied).map_err(|_| io::Error::last_os_error());
        // A fault after the first byte shows only as a short count.
        let fault = || io::Error::from_raw_os_error(libc::EFAULT);
        let further =
            |all: usize| all.checked_sub(Span::total(&here[..repeated])).filter(|further| *further > 0);
        let mut copied = copied
            .and_then(|all| further(all).ok_or_else(fault))
            .map_err(|error| Error::os("use cross-memory attach", error))?;
        for (local, remote) in here.iter_mut().zip(there.iter_mut()).skip(repeated) {
            (*local, *remote, copied) =
                (local.skip(copied), remote.skip(copied), copied.saturating_sub(local.len()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mapping::{Mapping, Placement, forbid_writes};

    #[test]
    fn a_write_copies_nothing_once_its_latch_is_read_only() {
        let (page, mut target) = (Mapping::private(1, Placement::ANYWHERE).unwrap(), [0]);
        let (to, latch) = (BytesMut::of(&mut target).address(), Some(page.span().address()));
        let put = |byte| write(Pid(std::process::id()), &[(Bytes::of(&[byte]), to)], latch);
        put(1).unwrap();
        forbid_writes(page.span()).unwrap();
        assert!(put(2).is_err());
        assert_eq!(std::hint::black_box(target), [1]);
    }
}
