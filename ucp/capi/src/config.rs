//! Settings, as C programs read, change and print them.

use std::ffi::{c_char, c_uint};
use std::fmt::Write;
use std::path::Path;

use libc::FILE;
use rucx_ucp::settings;
use rucx_ucs::config::{self, Source};
use rucx_ucs::{Result, Status, log};

use crate::abi::*;
use crate::boundary::{guard, status};
use crate::convert::{boxed, hand_over, handle, invalid, non_null, text};
use crate::print::print;

pub struct Config {
    pub settings: config::Config,
}

impl Config {
    pub fn read(prefix: Option<&str>, file: Option<&Path>) -> Result<Config> {
        // Started first, so that a malformed setting can be reported.
        log::init(&config::Config::defaults(&[]));
        let settings = config::Config::read_with(&settings::schema(), prefix, file)?;
        log::init(&settings);
        Ok(Config { settings })
    }
}

/// Reads `ucx.conf`, then `filename` if it exists, then `UCX_*` and `<env_prefix>_UCX_*`. Both may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_read(
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut ucp_config_t,
) -> ucs_status_t {
    use std::os::unix::ffi::OsStrExt;
    status(|| {
        let file = (!filename.is_null())
            .then(|| std::ffi::OsStr::from_bytes(std::ffi::CStr::from_ptr(filename).to_bytes()));
        hand_over(config_p, || Config::read(text(env_prefix).as_deref(), file.map(Path::new)).map(boxed))
    })
}

/// Frees settings. Contexts made from them have their own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_release(config: *mut ucp_config_t) {
    if !config.is_null() {
        drop(Box::from_raw(config));
    }
}

/// Changes a setting. One that only UCX has is accepted; any other unknown name gives `UCS_ERR_NO_ELEM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_modify(
    config: *mut ucp_config_t,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    guard(|| {
        non_null(config, "the config")?;
        let (name, value) =
            text(name).zip(text(value)).ok_or_else(|| invalid("a setting's name or value is NULL"))?;
        match (*config).settings.set(&name, &value) {
            // Programs try the names of several versions.
            Err(error) if error.status() == Status::NoElem => {
                rucx_ucs::info!("{error}");
                Ok(Status::NoElem.into())
            }
            result => result.map(|()| ucs_status_t::OK),
        }
    })
}

/// Prints settings as `UCX_NAME=value` lines, with what `ucs_config_print_flags_t` adds as comments.
/// Those that only UCX has follow the others, if they have been set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_print(
    config: *const ucp_config_t,
    stream: *mut FILE,
    title: *const c_char,
    print_flags: c_uint,
) {
    let shows = |flag: ucs_config_print_flags| print_flags & flag as c_uint != 0;
    guard(|| {
        let settings = &handle(config, "the config")?.settings;
        print(stream, |out| {
            if shows(UCS_CONFIG_PRINT_HEADER) {
                writeln!(out, "\n#\n# {}\n#\n", text(title).unwrap_or_default())?;
            }
            if !shows(UCS_CONFIG_PRINT_CONFIG) {
                return Ok(());
            }
            for entry in settings.entries().iter().filter(|entry| !entry.is_family) {
                if shows(UCS_CONFIG_PRINT_DOC) {
                    writeln!(out, "#\n# {}\n#\n# syntax: {}\n#", entry.help, entry.syntax)?;
                }
                let is_comment = shows(UCS_CONFIG_PRINT_COMMENT_DEFAULT) && entry.source == Source::Default;
                writeln!(out, "{}{}={}", if is_comment { "# " } else { "" }, entry.name, entry.value)?;
            }
            for unused in settings.unused() {
                let Some(line) = unused.line() else { continue };
                if shows(UCS_CONFIG_PRINT_DOC) {
                    writeln!(out, "#\n# {unused}.\n#")?;
                }
                writeln!(out, "{line}")?;
            }
            Ok(())
        })
    })
}
