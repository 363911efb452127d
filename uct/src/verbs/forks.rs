//! Keeping pinned pages with the parent of a fork.
//!
//! Before Linux 5.12, a fork can leave the device with the child's copy of a page. libibverbs avoids that by leaving
//! such pages out of the child, which then faults on whatever else they hold. So it is asked to only where it must.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use rucx_ucs::config::Ternary;
use rucx_ucs::{Result, Status};

use super::library::{Forks, Ibv, check};

/// `IBV_FORK_UNNEEDED`
const UNNEEDED: u32 = 2;

/// It must come before anything is pinned.
pub fn prepare(ibv: &Ibv, wanted: Ternary) -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    let prepare = || match kernel_copies_pinned_pages() {
        true => Ok(()),
        // SAFETY: it takes nothing, and only one thread is here. It fails if another user has pinned memory already.
        false => check(unsafe { (ibv.ibv_fork_init)() }, "prepare libibverbs for forks"),
    };
    match (wanted != Ternary::No).then(|| OUTCOME.get_or_init(prepare)) {
        Some(Err(error)) if wanted == Ternary::Yes => {
            return Err(Status::Unsupported.because(format!("{error}; see UCX_IB_FORK_INIT")));
        }
        Some(Err(error)) => rucx_ucs::debug!("{error}"),
        _ => {}
    }
    Ok(())
}

/// The library knows of backports too, if it is new enough to be asked. Until 2024, `ibv_fork_init` itself did not ask.
fn kernel_copies_pinned_pages() -> bool {
    match Forks::get() {
        // SAFETY: it takes nothing.
        Ok(forks) => UNNEEDED == unsafe { (forks.ibv_is_fork_initialized)() },
        Err(_) => is_new_enough(&rustix::system::uname().release().to_string_lossy()),
    }
}

fn is_new_enough(release: &str) -> bool {
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge([5, 12])
}

#[cfg(test)]
mod tests {
    #[test]
    fn linux_copies_pinned_pages_from_5_12() {
        let releases = ["4.18.0-553.el8", "5.4.0", "5.12-rc1", "5.15.0-91", "6.1.0", ""];
        assert_eq!(releases.map(super::is_new_enough), [false, false, true, true, true, false]);
    }
}
