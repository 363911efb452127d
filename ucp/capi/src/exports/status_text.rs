//! Statuses in words.

use std::ffi::c_char;

use rucx_ucs::Status;

use crate::abi::ucs_status_t;

const ROOM: usize = 64;

/// The text of each of `Status::ALL`, with a terminator.
static TEXTS: [[u8; ROOM]; Status::ALL.len()] = {
    let mut texts = [[0; ROOM]; Status::ALL.len()];
    let mut index = 0;
    while index < texts.len() {
        let text = Status::ALL[index].text().as_bytes();
        assert!(text.len() < ROOM);
        texts[index].split_at_mut(text.len()).0.copy_from_slice(text);
        index += 1;
    }
    texts
};

/// A status in words.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    match (status, Status::ALL.iter().position(|&known| status == known.into())) {
        (_, Some(index)) => TEXTS[index].as_ptr().cast(),
        (ucs_status_t::OK, _) => c"Success".as_ptr(),
        (ucs_status_t::IN_PROGRESS, _) => c"Operation in progress".as_ptr(),
        _ => c"Unknown error".as_ptr(),
    }
}
