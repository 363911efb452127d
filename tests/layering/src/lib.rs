//! Reads a crate's source, and reports where its modules break their layering. `tests/crates.rs` has the rules.
//!
//! A file imports another if it names something that the other defines, by `use` or by a path, through any number of
//! re-exports. Declaring a child module, or re-exporting from one, is not an import. Test code is left out.
//!
//! Macros are not expanded, but the paths in their definitions and arguments count.

mod cycles;
mod module;
mod parse;
mod resolve;
mod rules;

pub use rules::Rules;
