//! `rucx vfs`: starts and stops the daemon that mounts the tree.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, thread};

use rucx_ucs::{Error, Result, Status, tree};
use rucx_uct::{COMPONENTS_DIR, Domains};
use rucx_vfs_daemon::MountPoint;

use crate::output;

/// Show this user's rucx processes as files
///
/// DIR/<pid>/ appears for each process in this network namespace, DIR/host/ shows the machine's memory
/// domains, and DIR/metrics is for Prometheus.
#[derive(clap::Args)]
pub struct Args {
    /// Where to mount [default: $XDG_RUNTIME_DIR/rucx, or else /tmp/rucx-<uid>]
    #[arg(short, long)]
    dir: Option<PathBuf>,
    /// Stay in the foreground, and unmount on SIGINT, SIGTERM or SIGHUP
    #[arg(short, long)]
    foreground: bool,
    /// FUSE mount options, separated by commas
    #[arg(short, long, value_delimiter = ',')]
    options: Vec<String>,
    /// Say what was mounted or unmounted
    #[arg(short, long)]
    verbose: bool,
    #[arg(value_enum, default_value_t = Action::Start)]
    action: Action,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Mount, unless a daemon is already serving DIR
    Start,
    /// Unmount, which ends the daemon
    Stop,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let point = MountPoint::new(&args.dir.clone().unwrap_or_else(default_dir))?;
    let dir = point.path().display();
    match args.action {
        Action::Stop if !point.unmount()? => output::note(format_args!("nothing is mounted at {dir}")),
        Action::Stop if args.verbose => output::note(format_args!("unmounted {dir}")),
        Action::Stop => {}
        Action::Start if point.is_served() => output::note(format_args!("{dir} is already mounted")),
        Action::Start if args.foreground => serve(&point, &args)?,
        Action::Start => {
            start_in_background(&point, &args.options)?;
            if args.verbose || args.dir.is_none() {
                output::note(format_args!("mounted {dir}"));
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn default_dir() -> PathBuf {
    match env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|dir| dir.is_dir()) {
        Some(runtime) => runtime.join("rucx"),
        None => format!("/tmp/rucx-{}", rustix::process::geteuid().as_raw()).into(),
    }
}

fn serve(point: &MountPoint, args: &Args) -> Result<()> {
    let host = Arc::new(host_domains()?);
    let _published = tree::publish(COMPONENTS_DIR, Arc::downgrade(&host) as _);
    let Some(daemon) = point.mount(&args.options)? else { return Ok(()) };
    let mounted = MountPoint::new(point.path())?;
    // Open files would keep the daemon running after the unmount, so it does not wait for them.
    let stop = move || std::process::exit(mounted.unmount().map_err(output::note).map_or(1, |_| 0));
    ctrlc::set_handler(stop).map_err(|error| Error::os("catch signals", io::Error::other(error)))?;
    if args.verbose {
        output::note(format_args!("mounted {}", point.path().display()));
    }
    daemon.run()
}

/// All that the machine has, whatever transports the daemon's own environment would choose.
fn host_domains() -> Result<Domains> {
    let mut config = rucx_ucp::settings::read(None)?;
    config.set("TLS", "all")?;
    config.set("NET_DEVICES", "all")?;
    Ok(rucx_uct::open_domains(&config))
}

/// Returns once the tree can be read.
fn start_in_background(point: &MountPoint, options: &[String]) -> Result<()> {
    let failed = |error| Error::os("start the daemon", error);
    let mut daemon = Command::new(env::current_exe().map_err(failed)?)
        .args(["vfs", "--foreground", "--dir"])
        .arg(point.path())
        .args(options.iter().map(|option| format!("--options={option}")))
        .current_dir("/")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(failed)?;
    while !MountPoint::new(point.path())?.is_served() {
        match daemon.try_wait().map_err(failed)? {
            None => thread::sleep(Duration::from_millis(5)),
            Some(status) if status.success() => break,
            Some(status) => {
                let said = daemon.wait_with_output().map_err(failed)?.stderr;
                return Err(Status::Io.because(match String::from_utf8_lossy(&said).trim() {
                    "" => format!("the daemon ended with {status}"),
                    said => said.trim_start_matches("rucx: ").into(),
                }));
            }
        }
    }
    Ok(())
}
