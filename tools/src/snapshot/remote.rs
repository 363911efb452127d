//! The commands that reach other hosts: `ssh`, and Slurm's `srun`.

use std::env;
use std::ffi::OsStr;
use std::process::{Command, Stdio};
use std::str::FromStr;

use rucx_ucs::tree::plain;
use rucx_ucs::{Error, Result, Status};

use super::selection::SlurmJob;

/// A host's name, or anything else that `ssh` takes for one. No shell ever reads it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostName(pub String);

impl FromStr for HostName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<HostName, Self::Err> {
        // ssh's own configuration may hand the name to a shell, in a `ProxyCommand`.
        let is_plain = |letter: char| letter.is_alphanumeric() || "-._@:%+".contains(letter);
        match text.trim() {
            "" => Err("a host's name is empty"),
            name if name.starts_with('-') || !name.chars().all(is_plain) => {
                Err("expected names such as node1 or me@node2, with commas between them")
            }
            name => Ok(HostName(name.into())),
        }
    }
}

/// Runs `rucx snapshot --agent` on a host.
pub fn by_ssh(HostName(host): &HostName, rucx: &str) -> Result<Command> {
    let rucx = shlex::try_quote(rucx).map_err(|error| Status::InvalidParam.because(error.to_string()))?;
    let mut ssh = Command::new("ssh");
    ssh.args(["-T", "-x", "-o", "BatchMode=yes", "-o", "ClearAllForwardings=yes", "--", host])
        .arg(format!("{rucx} snapshot --agent"));
    Ok(ssh)
}

/// The same inside a job. Each host gets a step of its own, since Slurm ends a step that one host fails to start.
pub fn by_srun(HostName(host): &HostName, SlurmJob(job): SlurmJob, rucx: &str) -> Command {
    let mut srun = slurm("srun");
    srun.args([format!("--jobid={job}"), format!("--nodelist={host}")])
        .args(["--overlap", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--cpu-bind=none", "--mpi=none"])
        .args(["--quiet", "--chdir=/", "--job-name=rucx", rucx, "snapshot", "--agent"])
        .arg(format!("--agent-job={job}"));
    srun
}

/// A job's number and its hosts. An element of an array, such as `123_4`, has a number of its own.
pub fn slurm_hosts(job: &str) -> Result<(SlurmJob, Vec<HostName>)> {
    let listing = output(
        slurm("squeue")
            .args(["--noheader", "--states=RUNNING", "--format=%A %N"])
            .arg(format!("--jobs={job}")),
    )?;
    let running: Vec<_> = listing.lines().filter_map(|line| line.trim().split_once(' ')).collect();
    let (number, hosts) = match running[..] {
        [] => return Err(Status::NoElem.because(format!("Slurm's job {job:?} is not running"))),
        [only] => only,
        _ => {
            return Err(Status::InvalidParam
                .because(format!("{job:?} is several of Slurm's jobs; name one, as in 123_4")));
        }
    };
    let number =
        number.parse().map_err(|_| Status::Io.because(format!("squeue gave {number:?} as a job's id")))?;
    let hosts = output(slurm("scontrol").args(["show", "hostnames", hosts]))?;
    Ok((SlurmJob(number), hosts.lines().map(|host| HostName(host.into())).collect()))
}

/// Slurm's commands take options from the environment, which may be that of another job or step.
fn slurm(program: &str) -> Command {
    let is_option = |name: &OsStr| {
        let starts = |start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
        ["SLURM_", "SRUN_", "SQUEUE_"].into_iter().any(starts)
            && !["SLURM_CONF", "SLURM_JWT"].into_iter().any(starts)
    };
    let mut command = Command::new(program);
    env::vars_os().filter(|(name, _)| is_option(name)).for_each(|(name, _)| _ = command.env_remove(name));
    command
}

fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let done = command
        .stdin(Stdio::null())
        .output()
        .map_err(|error| Error::os(format_args!("run Slurm's {program}"), error))?;
    if !done.status.success() {
        let said = plain(String::from_utf8_lossy(&done.stderr).trim());
        return Err(Status::Io.because(format!("{program} has failed: {said}")));
    }
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_as_it_was_typed_or_is_refused() {
        for name in ["007", "1e3", "me@node-2.example", "fe80::1%eth0"] {
            let ssh = by_ssh(&name.parse().unwrap(), "/my tools/rucx").unwrap();
            let words: Vec<_> = ssh.get_args().collect();
            assert_eq!(words[words.len() - 3..], ["--", name, "'/my tools/rucx' snapshot --agent"]);
        }
        assert!(["", "-v", "a b", "a;b", "$HOME"].iter().all(|name| name.parse::<HostName>().is_err()));
    }
}
