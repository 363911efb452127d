//! Gathers from other hosts, through an agent on each that answers on its standard output.
//!
//! An agent greets, and then answers each line of its input with a sample and an empty line. So all hosts are sampled
//! at one moment, however long each took to reach, and a wait on one is never set beside a later wait on another.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use rucx_ucs::cost::Seconds;
use rucx_ucs::{Error, Result, Status};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

use super::evidence::{Evidence, Gap};
use super::remote::HostName;
use super::survey::{Depth, Survey};
use super::words;
use crate::output;

/// A login script may print before it.
const GREETING: &str = "rucx agent 1";
/// How long an agent's command gets to end by itself, and again after it has been asked to.
const GRACE: Duration = Duration::from_millis(500);

/// `rucx snapshot --agent`. It ends with its input.
pub fn serve(mut survey: Survey) -> Result<()> {
    output::line(format_args!("\n{GREETING}"))?;
    for request in io::stdin().lines() {
        let request = request.map_err(|error| Error::os("read a request", error))?;
        let depth = Depth::from_str(&request, false).map_err(|why| Status::InvalidParam.because(why))?;
        output::line(survey.take(depth)?.to_lines()?)?;
    }
    Ok(())
}

/// What an agent said, or why it will say no more. Its greeting is an empty answer.
type Answer = Result<Evidence, String>;

struct Agent {
    host: HostName,
    command: Child,
    answers: Receiver<Answer>,
}

/// The agents on a job's hosts. One that fails or is late is given up, and is a gap in each sample from then on.
pub struct Agents {
    live: Vec<Agent>,
    lost: Vec<Gap>,
    /// Their commands, which are ending.
    dismissed: Vec<Child>,
    patience: Duration,
}

impl Agents {
    pub fn start(commands: Vec<(HostName, Command)>, patience: Duration) -> Result<Agents> {
        // Each takes three descriptors.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        let mut agents = Agents { live: Vec::new(), lost: Vec::new(), dismissed: Vec::new(), patience };
        for (host, mut command) in commands {
            let started = Agent::start(host, &mut command);
            let program = command.get_program().display();
            agents.live.push(started.map_err(|error| Error::os(format_args!("run {program}"), error))?);
        }
        agents.collect();
        Ok(agents)
    }

    pub fn take(&mut self, depth: Depth) -> Evidence {
        let request =
            depth.to_possible_value().map(|name| format!("{}\n", name.get_name())).unwrap_or_default();
        for input in self.live.iter_mut().filter_map(|agent| agent.command.stdin.as_mut()) {
            // If it has ended, its output tells why.
            let _ = input.write_all(request.as_bytes());
        }
        self.collect()
    }

    /// How many hosts have answered every time, and how many there are.
    pub fn counts(&self) -> (usize, usize) {
        (self.live.len(), self.live.len() + self.lost.len())
    }

    fn collect(&mut self) -> Evidence {
        let (deadline, mut all) = (Instant::now() + self.patience, Evidence::default());
        let late = format!("it did not answer within {}", words::time(Seconds(self.patience.as_secs_f64())));
        for agent in std::mem::take(&mut self.live) {
            let answer = agent.answers.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            match answer.unwrap_or_else(|_| Err(late.clone())) {
                Ok(evidence) => {
                    all.add(evidence);
                    self.live.push(agent);
                }
                Err(cause) => {
                    self.lost.push(Gap::Host { host: agent.host.0, cause });
                    self.dismiss(agent.command);
                }
            }
        }
        all.gaps.extend(self.lost.iter().cloned());
        all
    }

    fn dismiss(&mut self, mut command: Child) {
        command.stdin = None;
        self.dismissed.push(command);
    }
}

impl Drop for Agents {
    /// An `srun` that is killed outright leaves its step behind.
    fn drop(&mut self) {
        std::mem::take(&mut self.live).into_iter().for_each(|agent| self.dismiss(agent.command));
        for signal in [Signal::TERM, Signal::KILL] {
            let deadline = Instant::now() + GRACE;
            while !self.dismissed.is_empty() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
                self.dismissed.retain_mut(|command| matches!(command.try_wait(), Ok(None)));
            }
            self.dismissed.iter().for_each(|command| _ = kill_process(Pid::from_child(command), signal));
        }
    }
}

impl Agent {
    fn start(host: HostName, command: &mut Command) -> io::Result<Agent> {
        let mut command =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (said, complaints) = command.stdout.take().zip(command.stderr.take()).expect("both are piped");
        let (sender, answers) = mpsc::channel();
        let last_complaint =
            thread::Builder::new().spawn(move || lines(complaints).filter(|line| !line.is_empty()).last())?;
        thread::Builder::new().spawn(move || {
            relay(said, &sender);
            let _ = sender.send(Err(last_complaint
                .join()
                .ok()
                .flatten()
                .unwrap_or("the connection has ended".into())));
        })?;
        Ok(Agent { host, command, answers })
    }
}

fn relay(said: impl Read, answers: &Sender<Answer>) {
    let mut text = String::new();
    for line in lines(said).skip_while(|line| line != GREETING) {
        if line.is_empty() || line == GREETING {
            let answer = Evidence::parse(&std::mem::take(&mut text));
            let _ = answers.send(answer.map_err(|why| format!("its answer cannot be read: {why}")));
        } else {
            text += &line;
        }
    }
}

fn lines(source: impl Read) -> impl Iterator<Item = String> {
    let lines = BufReader::new(source).split(b'\n').map_while(Result::ok);
    lines.map(|line| String::from_utf8_lossy(&line).trim_end().to_owned())
}
