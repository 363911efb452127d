//! Settings, as C programs read, change and print them.

use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::FILE;
use rucx_ucs::Status;
use rucx_ucs::config::Source;

use crate::abi::*;
use crate::boundary::{Object, Out, Stream, guard, invalid, null, status, text};
use crate::handles::config::Config;

/// Reads `ucx.conf`, then `filename` if it exists, then `UCX_*` and `<env_prefix>_UCX_*`. Both may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_read(
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut ucp_config_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (prefix, file, config_p) = unsafe {
            (
                text(env_prefix),
                (!filename.is_null()).then(|| CStr::from_ptr(filename)),
                Out::new(config_p, "config_p")?,
            )
        };
        let file = file.map(|file| Path::new(OsStr::from_bytes(file.to_bytes())));
        config_p.set(Config::read(prefix.as_deref(), file)?.into_handle());
        Ok(())
    })
}

/// Frees settings. Contexts made from them have their own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_release(config: *mut ucp_config_t) {
    // SAFETY: the caller's contract.
    drop(unsafe { Config::take(config) });
}

/// Changes a setting. One that only UCX has is accepted; any other unknown name gives `UCS_ERR_NO_ELEM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_modify(
    config: *mut ucp_config_t,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: the caller's contract, by which nothing else uses the settings meanwhile.
        let (config, setting) = unsafe { (config.cast::<Config>().as_mut(), text(name).zip(text(value))) };
        let config = config.ok_or_else(|| null(Config::NAME))?;
        let (name, value) = setting.ok_or_else(|| invalid("a setting's name or value is NULL"))?;
        match config.settings.set(&name, &value) {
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
        // SAFETY: the caller's contract.
        let (settings, stream, title) =
            unsafe { (&Config::of(config)?.settings, Stream::new(stream)?, text(title)) };
        stream.print(|out| {
            if shows(UCS_CONFIG_PRINT_HEADER) {
                writeln!(out, "\n#\n# {}\n#\n", title.unwrap_or_default())?;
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
