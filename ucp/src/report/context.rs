//! `ucp/context/<name>/`

use std::sync::Weak;

use rucx_ucs::config::Config;
use rucx_ucs::tree::{self, Dir, Published, Source, escape};

use crate::engine::context::Shared;

/// Keeps a context in the tree.
pub(crate) struct ContextReport(Published);

impl ContextReport {
    /// The first context also makes the process visible. A program runs just as well if that fails.
    pub fn publish(context: &Weak<Shared>, name: &str, config: &Config) -> ContextReport {
        if let Err(error) = tree::serve(config) {
            rucx_ucs::warn!("rucx doctor and rucx vfs will not see this process: {error}");
        }
        ContextReport(tree::publish(&format!("ucp/context/{}", escape(name)), context.clone()))
    }

    pub fn path(&self) -> &str {
        self.0.path()
    }
}

impl Source for Shared {
    fn describe(&self, dir: &mut Dir) {
        dir.file("memory_address", format_args!("{self:p}"));
        dir.file_with("config", || tree::config_lines(&self.config));
    }
}
