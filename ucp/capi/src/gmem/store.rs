//! The store's keys and watches.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::time::Duration;

use rucx_gmem::{Rank, Watch};
use rucx_ucs::Result;

use super::boundary::*;
use super::group::{group_of, rucx_gmem_group};
use crate::abi::ucs_status_t;
use crate::boundary::{Object, Out, c_copy, invalid};

/// What has happened to a key, or which ranks were lost. It keeps the last 1024 notices that have not been taken.
pub struct rucx_gmem_watch(Watched);

object!(rucx_gmem_watch, Self, "the watch");

enum Watched {
    Key(Watch<Option<Vec<u8>>>),
    LostRanks(Watch<Rank>),
}

fn answer_value(
    value: Result<Out<*mut c_void>>,
    length: Result<Out<usize>>,
    body: impl FnOnce() -> Result<Option<Vec<u8>>>,
) -> ucs_status_t {
    answer(value, || {
        let length = length?;
        let found = body()?;
        let copy = found.as_ref().map_or(Ok(ptr::null_mut()), |found| c_copy(found, found.len() + 1))?;
        length.set(found.map_or(0, |found| found.len()));
        Ok(copy)
    })
}

/// A key is 1 to 255 bytes of UTF-8, and a value at most 1 MiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_store_set(
    group: *const rucx_gmem_group,
    key: *const c_char,
    value: *const c_void,
    length: usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, key, value) =
        unsafe { (group_of(group), string(key, "the key"), bytes(value, length, "the value")) };
    call(|| group?.store().set(key?, value?))
}

/// Waits until the key has a value. Here and below, a value is followed by a zero byte, and is released by free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_store_get(
    group: *const rucx_gmem_group,
    key: *const c_char,
    timeout_ms: u32,
    value: *mut *mut c_void,
    length: *mut usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, key, value, length) =
        unsafe { (group_of(group), string(key, "the key"), output(value), output(length)) };
    let timeout = Duration::from_millis(timeout_ms.into());
    answer_value(value, length, || group?.store().get(key?, timeout).map(Some))
}

/// Does not wait: the value is NULL if the key has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_store_peek(
    group: *const rucx_gmem_group,
    key: *const c_char,
    value: *mut *mut c_void,
    length: *mut usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, key, value, length) =
        unsafe { (group_of(group), string(key, "the key"), output(value), output(length)) };
    answer_value(value, length, || group?.store().peek(key?))
}

/// Adds to a number, which is kept as decimal text and starts at 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_store_add(
    group: *const rucx_gmem_group,
    key: *const c_char,
    amount: i64,
    sum: *mut i64,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, key, sum) = unsafe { (group_of(group), string(key, "the key"), output(sum)) };
    answer(sum, || group?.store().add(key?, amount))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_store_append(
    group: *const rucx_gmem_group,
    key: *const c_char,
    more: *const c_void,
    length: usize,
    new_length: *mut usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, key, more, new_length) = unsafe {
        (group_of(group), string(key, "the key"), bytes(more, length, "the value"), output(new_length))
    };
    answer(new_length, || group?.store().append(key?, more?))
}

/// Sets the key if its value is `expected`, and gives the value that it had. NULL stands for having none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_store_compare_swap(
    group: *const rucx_gmem_group,
    key: *const c_char,
    expected: *const c_void,
    expected_length: usize,
    value: *const c_void,
    length: usize,
    old: *mut *mut c_void,
    old_length: *mut usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, key, value, old, old_length) = unsafe {
        (
            group_of(group),
            string(key, "the key"),
            bytes(value, length, "the value"),
            output(old),
            output(old_length),
        )
    };
    answer_value(old, old_length, || {
        // SAFETY: the caller has so many bytes there.
        let read = || unsafe { bytes(expected, expected_length, "the expected value") };
        let expected = (!expected.is_null()).then(read).transpose()?;
        group?.store().compare_swap(key?, expected, value?)
    })
}

/// UCS_ERR_NO_ELEM if the key had no value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_store_remove(
    group: *const rucx_gmem_group,
    key: *const c_char,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, key) = unsafe { (group_of(group), string(key, "the key")) };
    call(|| {
        let key = key?;
        let absent = || rucx_ucs::Status::NoElem.because(format!("{key:?} has no value"));
        group?.store().remove(key)?.then_some(()).ok_or_else(absent)
    })
}

/// Follows a key's value, starting with the present one if there is one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_store_watch(
    group: *const rucx_gmem_group,
    key: *const c_char,
    watch: *mut *mut rucx_gmem_watch,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, key, watch) = unsafe { (group_of(group), string(key, "the key"), output(watch)) };
    answer(watch, || Ok(rucx_gmem_watch(Watched::Key(group?.store().watch(key?)?)).into_handle()))
}

/// Follows the ranks that disconnect, starting with those that already have.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_store_watch_lost_ranks(
    group: *const rucx_gmem_group,
    watch: *mut *mut rucx_gmem_watch,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, watch) = unsafe { (group_of(group), output(watch)) };
    answer(
        watch,
        || Ok(rucx_gmem_watch(Watched::LostRanks(group?.store().watch_lost_ranks()?)).into_handle()),
    )
}

/// Waits for the key's next value, which is NULL if it was removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_watch_next_value(
    watch: *const rucx_gmem_watch,
    timeout_ms: u32,
    value: *mut *mut c_void,
    length: *mut usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (watch, value, length) = unsafe { (rucx_gmem_watch::of(watch), output(value), output(length)) };
    answer_value(value, length, || match &watch?.0 {
        Watched::Key(watch) => watch.next_value(Duration::from_millis(timeout_ms.into())),
        Watched::LostRanks(_) => Err(invalid("this watch is on lost ranks, and not on a key")),
    })
}

/// Waits for the next rank to disconnect. By then it is no member of any pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_watch_next_rank(
    watch: *const rucx_gmem_watch,
    timeout_ms: u32,
    rank: *mut u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (watch, rank) = unsafe { (rucx_gmem_watch::of(watch), output(rank)) };
    answer(rank, || match &watch?.0 {
        Watched::LostRanks(watch) => Ok(watch.next_rank(Duration::from_millis(timeout_ms.into()))?.0),
        Watched::Key(_) => Err(invalid("this watch is on a key, and not on lost ranks")),
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_watch_destroy(watch: *mut rucx_gmem_watch) {
    // SAFETY: the caller's contract.
    unsafe { destroy::<rucx_gmem_watch>(watch) }
}
