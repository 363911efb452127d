//! Learning that the program has loaded the driver, which it may do at any time, at no cost until it does.
//!
//! While the dynamic loader's count of [`loads`] is what it was when we looked, nothing has been loaded since.

use std::ffi::c_int;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use rucx_ucs::{Error, Result, Status};

use super::driver::Driver;
use super::loads::{self, DRIVER_NAME, WordRef};

/// They are together so that a call needs only one address.
struct Watch {
    /// A count of loads at which the driver was not among them.
    looked_at: AtomicU64,
    /// That, [`ALWAYS`], or the loader's count. A closer look is due when the two differ.
    word: WordRef,
}

static ALWAYS: AtomicU64 = AtomicU64::new(u64::MAX);
static WATCH: Watch = Watch { looked_at: AtomicU64::new(0), word: WordRef::new(&ALWAYS) };
/// What to watch, once the driver is known to be installed. A look that finds no descriptor free cannot undo that.
static IF_INSTALLED: OnceLock<&AtomicU64> = OnceLock::new();
static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// False only if no pointer can be to a GPU's memory. It is three loads.
#[inline(always)]
pub fn may_be_loaded() -> bool {
    WATCH.word.get().load(Relaxed) != WATCH.looked_at.load(Acquire)
}

/// Whether the program has loaded the driver, even from where the loader would not look for it.
pub fn is_loaded() -> bool {
    look().is_ok_and(|driver| driver.is_some())
}

/// The driver, if the program has loaded it. This may wait for the loader's lock.
#[inline]
pub(super) fn loaded() -> Option<&'static Driver> {
    let is_news = || DRIVER.get().is_some() || loads::count() != WATCH.looked_at.load(Acquire);
    if may_be_loaded() && is_news() { look().ok()? } else { None }
}

/// The same, as last seen, which waits for nothing.
pub(super) fn seen() -> Option<&'static Driver> {
    DRIVER.get()?.as_ref().ok()
}

/// The driver if it is loaded, `None` if it is only installed, and otherwise what is wrong.
pub(super) fn look() -> Result<Option<&'static Driver>> {
    if DRIVER.get().is_none() {
        // Not under the cell's lock, for which a library's initialiser might wait while it holds the loader's.
        if IF_INSTALLED.get().is_none() && open(libc::RTLD_NOLOAD).is_ok() && DRIVER.get().is_none() {
            let _ = IF_INSTALLED.set(loads::word().unwrap_or(&ALWAYS));
        }
        if IF_INSTALLED.get().is_some() {
            let count = loads::count();
            let _ = open(libc::RTLD_NOLOAD);
            if DRIVER.get().is_none() {
                WATCH.looked_at.store(count, SeqCst);
            }
        }
        watch();
    }
    match DRIVER.get() {
        Some(driver) => driver.as_ref().map(Some).map_err(Error::clone),
        None if IF_INSTALLED.get().is_some() => Ok(None),
        None => Err(not_installed()),
    }
}

/// Loads the driver, for a program that asks rucx for a GPU's memory.
pub(super) fn load() -> Result<&'static Driver> {
    if DRIVER.get().is_none() {
        open(0)?;
    }
    look()?.ok_or_else(not_installed)
}

fn not_installed() -> Error {
    Status::NoDevice.because(format!("NVIDIA's driver, {DRIVER_NAME}, is not installed"))
}

fn open(flags: c_int) -> Result<()> {
    match loads::open_driver(flags) {
        Ok(library) => {
            DRIVER.get_or_init(|| Driver::new(library).inspect_err(|error| rucx_ucs::warn!("{error}")));
            watch();
            Ok(())
        }
        // The loader gives no reason when it finds the file and is not to load it.
        Err(libloading::Error::DlOpenUnknown) => Ok(()),
        Err(_) => Err(not_installed()),
    }
}

fn watch() {
    let due = || DRIVER.get().map(|_| &ALWAYS).or(IF_INSTALLED.get().copied()).unwrap_or(&WATCH.looked_at);
    // Another thread may learn more meanwhile.
    while let word = due()
        && !(ptr::eq(WATCH.word.swap(word), word) && ptr::eq(due(), word))
    {}
}
