//! Every setting of rucx, gathered from the modules that declare them.

use rucx_ucs::config::{AnySetting, Config, Setting, keywords};
use rucx_ucs::{Result, log, service, tree};

pub use crate::tuning::RNDV_THRESH;

keywords! {
    /// What the C libraries do about a failure that the program has not asked to hear of.
    pub enum UnhandledErrors {
        /// `Exit` in a process that has an MPI loaded, and `Return` in any other.
        Auto = "auto",
        /// Print the peer and the cause, and end the process.
        Exit = "exit",
        /// Complete the operation with the status.
        Return = "return",
    }
}

/// Read by the C libraries only: the Rust API always returns its errors.
pub static UNHANDLED_ERRORS: Setting<UnhandledErrors> = Setting::new(
    "UNHANDLED_ERRORS",
    "auto",
    "What the C libraries do when a send or receive fails on an endpoint with neither peer error mode nor \
     an error handler: print the peer and the cause and end the process, or return the status. With auto, only a \
     process that has an MPI loaded is ended, since some take a failed receive for a success.",
);

/// Every setting.
pub fn schema() -> Vec<&'static dyn AnySetting> {
    let own: &[&'static dyn AnySetting] = &[&UNHANDLED_ERRORS, &service::CPU, &tree::ENABLE];
    [own, crate::tuning::SETTINGS, log::SETTINGS, &rucx_uct::settings()].concat()
}

/// Reads `ucx.conf` and the environment; with a `prefix` such as `MPI`, `MPI_UCX_*` too.
pub fn read(prefix: Option<&str>) -> Result<Config> {
    Config::read(&schema(), prefix)
}
