//! The processes on one side of a job. They have a deadline, and never outlive the benchmark.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::job::Job;
use super::os;
use super::procfs::{busy_seconds, is_listening};
use super::sample::median;

/// The period of CPU sampling. It is long enough not to disturb a benchmark, and spans several of the
/// kernel's 10 ms ticks.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

pub struct Group {
    job: Job,
    deadline: Instant,
    processes: Vec<Process>,
}

struct Process {
    name: String,
    child: Child,
    stdout: File,
    stderr: File,
}

impl Group {
    pub fn new(job: Job) -> Self {
        Self { job, deadline: Instant::now() + job.time_limit(), processes: Vec::new() }
    }

    pub fn start(&mut self, mut command: Command) -> Result<()> {
        let name = command.get_program().to_string_lossy().into_owned();
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        os::end_with_us(&mut command);
        if self.job.case.servers() > 1 {
            os::confine_to_two_cores(&mut command)?;
        }
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        self.processes.push(Process { name, child, stdout, stderr });
        Ok(())
    }

    /// Starts a server, and waits until `/proc` shows it listening. A test connection would not do, because
    /// these servers take any connection for their client.
    pub fn start_listener(&mut self, command: Command, port: u16) -> Result<()> {
        ensure!(!is_listening(port), "TCP port {port} is in use: choose others with --port");
        self.start(command)?;
        self.wait_until(|| is_listening(port))
    }

    pub fn wait_until(&mut self, is_ready: impl Fn() -> bool) -> Result<()> {
        while !is_ready() {
            ensure!(self.is_running()?, "the server ended before it listened");
            sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// Waits for every process to exit successfully, unless `check` fails first. Returns how many of the
    /// machine's cores were busy.
    ///
    /// The whole machine is counted because kernel rxe and TCP work outside the processes.
    pub fn watch(&mut self, mut check: impl FnMut() -> Result<()>) -> Result<Option<f64>> {
        let mut cores = Vec::new();
        let mut before = (Instant::now(), busy_seconds());
        while self.is_running()? {
            check()?;
            sleep(WATCH_INTERVAL);
            let now = (Instant::now(), busy_seconds());
            cores.push((now.1 - before.1) / (now.0 - before.0).as_secs_f64());
            before = now;
        }
        Ok(while_measuring(cores, self.job.seconds))
    }

    /// Returns true while any process runs. Fails if one has failed, or the deadline has passed.
    pub fn is_running(&mut self) -> Result<bool> {
        let mut running = None;
        for process in &mut self.processes {
            match process.child.try_wait()? {
                None => running = Some(&process.name),
                Some(status) if status.success() => {}
                Some(status) => bail!("{} failed ({status}): {}", process.name.clone(), process.last_words()),
            }
        }
        match running {
            Some(name) if Instant::now() > self.deadline => {
                bail!("{name} did not end within {:?}", self.job.time_limit())
            }
            running => Ok(running.is_some()),
        }
    }

    pub fn outputs(&mut self) -> impl Iterator<Item = String> {
        self.processes.iter_mut().map(|process| contents(&mut process.stdout))
    }
}

/// Returns the median of the busiest `seconds` of samples. That leaves out setup and reporting, which keep
/// fewer cores busy and may last longer than the measurement.
fn while_measuring(mut cores: Vec<f64>, seconds: u32) -> Option<f64> {
    cores.sort_by(|a, b| b.total_cmp(a));
    cores.truncate(Duration::from_secs(seconds.into()).div_duration_f64(WATCH_INTERVAL) as usize);
    median(cores)
}

impl Process {
    fn last_words(&mut self) -> String {
        let stderr = contents(&mut self.stderr);
        let text = if stderr.trim().is_empty() { contents(&mut self.stdout) } else { stderr };
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        lines[lines.len().saturating_sub(4)..].join("; ")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn contents(file: &mut File) -> String {
    let mut bytes = Vec::new();
    let _ = file.rewind().and_then(|()| file.read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_set_up_does_not_count_towards_the_busy_cores() {
        let second = Duration::from_secs(1).div_duration_f64(WATCH_INTERVAL) as usize;
        let cores = [vec![0.0; second], vec![2.0; second], vec![1.0; second]].concat();
        assert_eq!(while_measuring(cores, 1), Some(2.0));
    }
}
