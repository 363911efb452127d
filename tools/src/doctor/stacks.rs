//! Where the processes are: each distinct stack once, with all that have it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use rucx_ucs::identity::Identity;
use rucx_ucs::tree::plain;
use rucx_ucs::tree::snapshot::{Frame, Thread};
use serde::Serialize;

use super::job::{Condition, Job};
use super::remark::{Kind, Remark};
use crate::snapshot::words;

const FRAMES_SHOWN: usize = 8;

/// Which frames to show.
#[derive(Clone, Copy, PartialEq)]
pub enum Frames {
    /// The program's own, and the function that it has called.
    Own,
    All,
}

#[derive(Serialize)]
pub struct Stack {
    pub processes: Vec<Identity>,
    /// Innermost first.
    pub frames: Vec<Frame>,
    #[serde(skip)]
    most_shown: usize,
}

/// The commonest first.
pub fn group(job: &Job, wanted: Frames) -> Vec<Stack> {
    let mut holders = BTreeMap::<Vec<Frame>, Vec<Identity>>::new();
    for (_, member) in job.members() {
        for thread in member.stacks() {
            let frames = if wanted == Frames::All { thread.frames.clone() } else { own_frames(thread) };
            let processes = holders.entry(frames).or_default();
            if processes.last() != Some(member.process) {
                processes.push(member.process.clone());
            }
        }
    }
    let most_shown = if wanted == Frames::All { usize::MAX } else { FRAMES_SHOWN };
    let stacks = holders.into_iter().filter(|(frames, _)| !frames.is_empty());
    let mut stacks: Vec<_> =
        stacks.map(|(frames, processes)| Stack { processes, frames, most_shown }).collect();
    stacks.sort_by_key(|stack| (usize::MAX - stack.processes.len(), stack.processes[0].rank));
    stacks
}

fn own_frames(thread: &Thread) -> Vec<Frame> {
    let inside = thread.frames.iter().take_while(|frame| frame.is_internal);
    let is_entry = |frame: &&Frame| {
        let module = frame.module.as_deref().unwrap_or_default();
        (module.starts_with("libc.") || module.starts_with("libucp")) && !frame.function.starts_with("0x")
    };
    let entry = thread.mpi_call.clone().or_else(|| Some(inside.last().filter(is_entry)?.function.clone()));
    let entry = entry.map(|function| Frame { function, is_internal: true, ..Frame::default() });
    // The frames beyond the C library's start-up are only the program's entry point.
    let own = thread.frames.iter().take_while(|frame| !frame.function.starts_with("__libc_start"));
    entry.into_iter().chain(own.filter(|frame| !frame.is_internal).cloned()).collect()
}

/// Why some stacks are missing.
pub fn obstacles(job: &Job) -> Option<Remark> {
    let mut by_cause = BTreeMap::<&str, Vec<&Identity>>::new();
    for (_, member) in job.members().filter(|(_, member)| member.condition != Condition::Ended) {
        if let Some(cause) = member.inspection.and_then(|inspection| inspection.obstacle.as_ref()) {
            by_cause.entry(cause).or_default().push(member.process);
        }
    }
    let processes = || by_cause.values().flatten().copied();
    let summary = format!("there are no stacks, or only parts, of {}", words::names(processes()));
    let causes = by_cause.keys().map(|cause| cause.to_string());
    (!by_cause.is_empty()).then(|| Remark::new(Kind::NoStacks, summary, processes()).details(causes))
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.processes[..] {
            [only] => writeln!(f, "  {only}")?,
            all => writeln!(f, "  {}", words::names(all))?,
        }
        let here = std::env::current_dir().unwrap_or_default();
        for Frame { function, file, line, module, .. } in self.frames.iter().take(self.most_shown) {
            let file =
                file.as_ref().map(Path::new).map(|file| file.strip_prefix(&here).unwrap_or(file).display());
            let place = match (file, line, module) {
                (Some(file), Some(line), _) => format!(" at {file}:{line}"),
                (_, _, Some(module)) => format!(" in {module}"),
                _ => String::new(),
            };
            writeln!(f, "      {}", plain(&format!("{function}{place}")))?;
        }
        match self.frames.len().saturating_sub(self.most_shown) {
            0 => Ok(()),
            more => writeln!(f, "      and {more} more, which --all-frames shows"),
        }
    }
}
