//! Child processes that have a deadline and never outlive their test.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};
use tempfile::TempDir;

/// A program that is yet to start. Of the test's environment it inherits only `PATH` and `URXE_LOG`.
#[must_use]
pub struct Program {
    command: Command,
    limit: Duration,
}

impl Program {
    /// A command line, split at spaces, to run outside any [`Host`](crate::Host).
    pub fn new(line: &str) -> Self {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().expect("a program"));
        let kept = env::vars_os().filter(|(name, _)| name == "PATH" || name == "URXE_LOG");
        command.args(words).env_clear().envs(kept);
        Self { command, limit: Duration::from_secs(120) }
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn directory(mut self, directory: &Path) -> Self {
        self.command.current_dir(directory);
        self
    }

    /// Sets how long after its start the program counts as hung.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Starts the program. A host's program is killed if the calling thread ends.
    pub fn spawn(mut self) -> Process {
        let logs = TempDir::with_prefix("urxe-test-").expect("a temporary directory");
        let log = |name| File::create(logs.path().join(name)).expect("a log file");
        let words = [self.command.get_program()].into_iter().chain(self.command.get_args());
        let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        self.command.stdin(Stdio::piped()).stdout(log("stdout")).stderr(log("stderr")).process_group(0);
        let child = self.command.spawn().unwrap_or_else(|error| panic!("cannot start {line}: {error}"));
        Process { child, line, logs, deadline: Instant::now() + self.limit, reaped: false }
    }

    /// Runs the program to its end, whatever its status.
    pub fn output(self) -> Output {
        self.spawn().output()
    }

    /// Runs the program, and asserts that it exits with 0.
    #[track_caller]
    pub fn succeeds(self) -> Output {
        self.spawn().succeeds()
    }
}

/// A running program. Dropping it kills its process group.
pub struct Process {
    child: Child,
    line: String,
    logs: TempDir,
    deadline: Instant,
    reaped: bool,
}

/// How a program ended, and what it printed.
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the child has not been reaped");
    }

    /// Writes a line to the program's standard input.
    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().expect("a pipe"), "{line}").expect("the program reads its input");
    }

    pub fn stdout(&self) -> String {
        self.log("stdout")
    }

    pub fn stderr(&self) -> String {
        self.log("stderr")
    }

    /// Waits until the program has printed `text`. Run a program that buffers its output under `stdbuf -oL`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        self.poll(|| self.stdout().contains(text) || self.stderr().contains(text));
    }

    /// Waits until `condition` holds. Fails if the program ends first.
    #[track_caller]
    pub fn wait_until(&mut self, condition: impl FnMut() -> bool) {
        self.poll(condition);
    }

    /// Closes the program's standard input and waits for it to end, whatever its status.
    #[track_caller]
    pub fn output(mut self) -> Output {
        drop(self.child.stdin.take());
        self.poll(|| self.has_ended());
        Output { status: self.reap(), stdout: self.stdout(), stderr: self.stderr() }
    }

    /// Waits for the program to end, and asserts that it exits with 0.
    #[track_caller]
    pub fn succeeds(self) -> Output {
        let line = self.line.clone();
        let output = self.output();
        assert!(output.status.success(), "{line}\n{output}");
        output
    }

    #[track_caller]
    fn poll(&self, mut condition: impl FnMut() -> bool) {
        loop {
            let ended = self.has_ended();
            if condition() {
                return;
            }
            assert!(!ended, "{} ended too early", self.line);
            assert!(Instant::now() < self.deadline, "{} ran out of time", self.line);
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// Leaves the child unreaped, so that its pid cannot be reused before [`Self::reap`].
    fn has_ended(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).expect("it is our child").is_some()
    }

    fn reap(&mut self) -> ExitStatus {
        // This fails only if the group is empty already.
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        self.reaped = true;
        self.child.wait().expect("it is our child")
    }

    fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.path().join(name)).expect("a log file")).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.reaped {
            return;
        }
        let output = Output { status: self.reap(), stdout: self.stdout(), stderr: self.stderr() };
        // The cause of a failure is often in the peer's output.
        if thread::panicking() {
            eprintln!("{}\n{output}", self.line);
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n--- stdout\n{}--- stderr\n{}", self.status, self.stdout, self.stderr)
    }
}
