//! Settings.

use std::path::Path;

use rucx_ucp::settings;
use rucx_ucs::{Result, config, log};

use crate::abi::ucp_config;

pub struct Config {
    pub settings: config::Config,
}

object!(Config, ucp_config, "the config");

impl Config {
    pub fn read(prefix: Option<&str>, file: Option<&Path>) -> Result<Config> {
        // Started first, so that a malformed setting can be reported.
        log::init(&config::Config::defaults(&[]));
        let settings = config::Config::read_with(&settings::schema(), prefix, file)?;
        log::init(&settings);
        Ok(Config { settings })
    }
}
