//! Mounting and unmounting. The mount table is the only record of a running daemon.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::process::Command;

use fuser::{Config, MountOption, Session};
use rucx_ucs::{Error, Result, Status};
use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::filesystem::Filesystem;
use crate::linger::Requests;

const NAME: &str = "rucx";
const DEVICE: &str = "/dev/fuse";
const WITHOUT_FUSE: &str = "rucx doctor, top and snapshot work without a mount";

/// A directory where the tree is, or may be, mounted.
#[derive(Clone, Debug)]
pub struct MountPoint(PathBuf);

/// A mounted tree that is not yet being served.
pub struct Daemon(Session<Filesystem>);

impl MountPoint {
    /// `dir` need not exist.
    pub fn new(dir: &Path) -> Result<MountPoint> {
        let dir: PathBuf = dir.components().collect();
        let found = dir.canonicalize().or_else(|_| path::absolute(&dir));
        found.map(MountPoint).map_err(|error| Error::os(format_args!("find {dir:?}"), error))
    }

    /// The directory, as an absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// True if a daemon of this user answers there.
    pub fn is_served(&self) -> bool {
        // `statfs` is never cached, so it fails if the daemon is dead; `stat` fails for other users.
        self.is_mounted() && rustix::fs::statfs(&self.0).is_ok() && fs::metadata(&self.0).is_ok()
    }

    /// Mounts the tree, first clearing a dead daemon's mount. Gives `None` if it is already served.
    ///
    /// `host/` shows whatever the calling process has published in its own tree.
    pub fn mount(&self, options: &[String]) -> Result<Option<Daemon>> {
        if self.is_mounted() && rustix::fs::statfs(&self.0).is_err() {
            self.unmount()?;
        }
        let failed = |error| Error::os(format_args!("use {:?} as the mount point", self.0), error);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(failed)?;
        let this = MountPoint::new(&self.0)?;
        // Of two daemons that start together, the second waits here and then finds the first.
        let turn = File::open(&this.0).map_err(failed)?;
        rustix::fs::flock(&turn, FlockOperation::LockExclusive).map_err(|error| failed(error.into()))?;
        if this.is_served() {
            return Ok(None);
        }
        let user = rustix::process::geteuid();
        if turn.metadata().map_err(failed)?.uid() != user.as_raw() && !user.is_root() {
            return Err(self.unsuitable("belongs to another user"));
        }
        if fs::read_dir(&this.0).map_err(failed)?.next().is_some() {
            return Err(self.unsuitable("is not empty, and a mount would hide its files"));
        }
        check_device()?;

        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(NAME.into()),
            MountOption::Subtype(NAME.into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
        ];
        config.mount_options.extend(options.iter().cloned().map(MountOption::CUSTOM));
        let start = || {
            let requests = Requests::default();
            let session = Session::new(Filesystem::new(requests.clone())?, &this.0, &config)?;
            requests.come_from(session.as_fd()).map(|()| Some(Daemon(session)))
        };
        start().map_err(|error| {
            let remedy = if error.kind() == ErrorKind::NotFound {
                "; install fusermount3 (package fuse3)"
            } else {
                ""
            };
            Status::Io.because(format!("cannot mount {:?}: {}{remedy}", self.0, error.to_string().trim()))
        })
    }

    /// Removes the mount, dead or alive, and says whether there was one. Its daemon ends once no
    /// file in it is open.
    pub fn unmount(&self) -> Result<bool> {
        if !self.is_mounted() {
            return Ok(false);
        }
        let failed =
            |cause: &str| Status::Io.because(format!("cannot unmount {:?}: {}", self.0, cause.trim()));
        match rustix::mount::unmount(&self.0, UnmountFlags::DETACH) {
            Ok(()) => Ok(true),
            Err(Errno::PERM) => {
                match Command::new("fusermount3").args(["-u", "-z", "--"]).arg(&self.0).output() {
                    Ok(done) if done.status.success() => Ok(true),
                    Ok(done) => Err(failed(&String::from_utf8_lossy(&done.stderr))),
                    Err(error) => Err(failed(&format!("fusermount3 (package fuse3): {error}"))),
                }
            }
            Err(error) => Err(failed(&error.to_string())),
        }
    }

    /// True if the topmost mount there is one of ours.
    fn is_mounted(&self) -> bool {
        let spelt = self.0.as_os_str().as_bytes().iter().flat_map(|byte| match byte {
            b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
            _ => vec![*byte],
        });
        let spelt: Vec<u8> = spelt.collect();
        let table = fs::read("/proc/thread-self/mounts").unwrap_or_default();
        let topmost = table.rsplit(|byte| *byte == b'\n').find_map(|line| {
            let mut fields = line.split(|byte| *byte == b' ');
            let (source, point, kind) = (fields.next()?, fields.next()?, fields.next()?);
            (point == spelt).then_some((source, kind))
        });
        // Only a mount made through `fusermount3` has the subtype.
        topmost.is_some_and(|(source, kind)| {
            kind == format!("fuse.{NAME}").as_bytes() || (kind == b"fuse" && source == NAME.as_bytes())
        })
    }

    fn unsuitable(&self, why: &str) -> Error {
        Status::InvalidParam.because(format!("{:?} {why}; choose another directory with -d", self.0))
    }
}

impl Daemon {
    /// Answers readers until the tree is unmounted.
    pub fn run(self) -> Result<()> {
        self.0.run().map_err(|error| Error::os("serve the mount", error))
    }
}

fn check_device() -> Result<()> {
    OpenOptions::new().read(true).write(true).open(DEVICE).map(drop).map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => "ask an administrator for access to it (its usual mode is 0666)",
            _ => "load the module (modprobe fuse), or start the container with --device /dev/fuse",
        };
        Status::NoDevice.because(format!("cannot open {DEVICE}: {error}; {remedy}. {WITHOUT_FUSE}"))
    })
}
