//! The list of components, which is the only place that names them all.

mod components;
mod open;
#[cfg(test)]
mod report_tests;
mod unknown_names;

pub use components::{TLS, components, settings};
pub use open::{Domains, Unavailable, open_domains};
pub use unknown_names::unknown_names;
