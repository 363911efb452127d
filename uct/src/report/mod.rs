//! What domains and interfaces show in the tree, at UCX's paths and in its formats.

mod capabilities;
mod domain;
mod iface;
#[cfg(test)]
mod tests;

pub use domain::COMPONENTS_DIR;
pub use iface::IfaceReport;
