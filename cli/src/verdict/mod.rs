//! `urxe run --summary`, `--report`, `--trace`, `--fail-on` and `--hang-timeout`: what a program did with its
//! devices, and whether that passes.

mod checks;
mod child;
mod descendants;
mod hang;
mod misuse;
mod quantity;
mod summary;
mod text;

use std::env;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::Context;
use checks::{Check, Checks, Failure};
use child::Child;
pub use child::is_told_to_end;
use descendants::Descendants;
use hang::Watch;
use summary::Summary;
use tempfile::TempDir;
use urxe_runtime::observe::journal;

use crate::stat::{View, printable};
use crate::trace::{Explanation, timeline};

/// The exit status for a run that hangs, as with timeout(1).
const HUNG: u8 = 124;
/// How many places of misuse are printed. `--report` lists them all.
const MOST_PLACES: usize = 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Verdict options")]
#[group(id = "verdict")]
pub struct Options {
    /// When the program ends, print what it and its descendants did with the devices
    #[arg(long)]
    summary: bool,

    /// Write the same to this file, as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// Write a timeline of all processes' requests, packets and calls to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Fail a run that would exit 0, on any of these, separated by commas; may be repeated
    ///
    /// no-traffic, no-traffic=1MB: no message was carried, or fewer bytes than that
    /// misuse: strict mode, which this turns on, has reported something
    /// cq-stall: a CQ was full
    /// error-completion: a work request failed, other than by a flush
    /// no-fault: no injected fault struck
    #[arg(long, value_name = "CHECKS", verbatim_doc_comment)]
    fail_on: Vec<Checks>,

    /// When the program waits and nothing has moved for this long, such as 60s, print why, end the program and exit 124
    #[arg(long, value_name = "TIME", value_parser = quantity::time)]
    hang_timeout: Option<Duration>,
}

impl Options {
    pub fn is_wanted(&self) -> bool {
        let writes = self.summary || self.report.is_some() || self.trace.is_some();
        writes || !self.fail_on.is_empty() || self.hang_timeout.is_some()
    }

    pub fn needs_history(&self) -> bool {
        self.trace.is_some()
    }

    pub fn needs_strict(&self) -> bool {
        self.checks().any(|check| check == Check::Misuse)
    }

    fn checks(&self) -> impl Iterator<Item = Check> {
        self.fail_on.iter().flat_map(|checks| checks.0.iter().copied())
    }
}

pub fn run(
    mut command: Command,
    options: &Options,
    is_strict: bool,
    seed: Option<u64>,
) -> anyhow::Result<Outcome> {
    let cannot_write =
        || format!("cannot write the report {:?}", options.report.as_deref().unwrap_or("".as_ref()));
    let report = options.report.as_deref().map(create).transpose().with_context(cannot_write)?;
    let cannot_trace =
        || format!("cannot write the trace {:?}", options.trace.as_deref().unwrap_or("".as_ref()));
    let trace = options.trace.as_deref().map(create).transpose().with_context(cannot_trace)?;
    if trace.is_some() {
        command.env(journal::HISTORY_VARIABLE, "1");
    }
    let journal =
        Journal::new().context("cannot make a directory for the counts; set TMPDIR to one of yours")?;
    let descendants = Descendants::from_now().context("cannot adopt the program's orphans")?;
    let started = Instant::now();
    let child = match Child::spawn(command.env(journal::VARIABLE, &journal.path)) {
        Ok(child) => child,
        Err(error) => {
            return Ok(Outcome::NotStarted(crate::launch::cannot_start(command.get_program(), &error)));
        }
    };
    let (status, hang) = wait(&child, &descendants, &journal.path, options.hang_timeout)?;

    let entries = match journal::read(&journal.path) {
        Ok(entries) => entries,
        Err(error) => {
            print_errors([format!(
                "urxe: there is no verdict, as the counts in {:?} are lost: {error}",
                journal.path
            )]);
            drop(journal);
            return Ok(Outcome::new(status, false));
        }
    };
    let mut summary = Summary::new(&command, status, started.elapsed(), is_strict, seed, &entries);
    let mut failures = checks::failures(options.checks(), &summary.counts);
    if let Some(Hang { failure, explanations }) = hang {
        failures.insert(0, failure);
        summary.hang = explanations;
    }
    summary.conclude(failures);
    match trace.map(|file| timeline::write(file, &journal.path, &entries)) {
        None | Some(Ok(0)) => {}
        Some(Ok(lacking)) => {
            print_errors([format!("urxe: the trace lacks the {lacking} oldest events; --history keeps more")])
        }
        Some(Err(error)) => {
            print_errors([format!("urxe: {}: {error}", cannot_trace())]);
            summary.passed = false;
        }
    }
    drop(journal);
    let (shown, left) = summary.misuse_places.split_at(summary.misuse_places.len().min(MOST_PLACES));
    print_errors(shown.iter().flat_map(misuse::Place::lines).map(|line| printable(&line)));
    print_errors(
        (!left.is_empty())
            .then(|| format!("urxe: misuse in {} more places, which --report lists", left.len())),
    );
    if options.summary {
        print_errors(text::lines(&summary));
    }
    print_errors(
        summary.failures.iter().map(|Failure { check, reason }| format!("urxe: failed on {check}: {reason}")),
    );
    if let Some(mut file) = report {
        let json = serde_json::to_string_pretty(&summary)?;
        if let Err(error) = writeln!(file, "{json}").and_then(|()| file.flush()) {
            print_errors([format!("urxe: {}: {error}", cannot_write())]);
            summary.passed = false;
        }
    }
    Ok(Outcome::new(status, summary.passed))
}

/// `-` stands for standard output.
fn create(path: &Path) -> io::Result<Box<dyn Write>> {
    Ok(if path == "-" { Box::new(io::stdout()) } else { Box::new(BufWriter::new(File::create(path)?)) })
}

/// How a run has ended.
#[derive(Clone, Copy)]
pub enum Outcome {
    Passed,
    /// The program exited with 0, and a check failed.
    Rejected,
    Failed(ExitStatus),
    Hung,
    NotStarted(ExitCode),
}

impl Outcome {
    /// `status` is None if the program hung.
    fn new(status: Option<ExitStatus>, has_passed: bool) -> Self {
        match status {
            None => Self::Hung,
            Some(status) if !status.success() => Self::Failed(status),
            Some(_) if has_passed => Self::Passed,
            Some(_) => Self::Rejected,
        }
    }

    /// Returns urxe's own exit code. If a signal has killed the program, the same signal kills urxe instead.
    pub fn exit(self) -> ExitCode {
        match self {
            Self::Passed => ExitCode::SUCCESS,
            Self::Rejected => ExitCode::FAILURE,
            Self::Failed(status) => child::end_like(status),
            Self::Hung => HUNG.into(),
            Self::NotStarted(code) => code,
        }
    }
}

struct Hang {
    failure: Failure,
    explanations: Vec<Explanation>,
}

/// Returns how the program has ended, or else that it hung and was ended.
fn wait(
    child: &Child,
    descendants: &Descendants,
    journal: &Path,
    timeout: Option<Duration>,
) -> io::Result<(Option<ExitStatus>, Option<Hang>)> {
    let Some(timeout) = timeout else { return Ok((child.wait(None)?, None)) };
    let mut watch = Watch::new(timeout);
    loop {
        if let Some(status) = child.wait(Some(watch.interval()))? {
            return Ok((Some(status), None));
        }
        if let Some(reports) = watch.sample(journal, descendants) {
            let reason = format!("it was waiting, and nothing moved for {timeout:?}");
            print_errors([format!("urxe: the program hangs: {reason}")]);
            let (lines, explanations) = hang::explain(&reports);
            print_errors(lines.iter().map(|line| printable(line)));
            print_errors(
                View { all: false, is_brief: true, rates: None }
                    .lines(&reports)
                    .iter()
                    .map(|line| line.text()),
            );
            descendants.end(child.pid());
            return Ok((
                None,
                Some(Hang { failure: Failure { check: "hang-timeout", reason }, explanations }),
            ));
        }
    }
}

/// Prints to standard error. Unlike `eprintln!`, this does not panic if that has been closed.
fn print_errors(lines: impl IntoIterator<Item = String>) {
    let text: String = lines.into_iter().map(|line| line + "\n").collect();
    let _ = io::stderr().write_all(text.as_bytes());
}

/// The directory in which the program's processes keep their counts.
struct Journal {
    path: PathBuf,
    /// The temporary parent directory. A nested run has none, since its journal lies within the outer run's.
    _root: Option<TempDir>,
}

impl Journal {
    /// A descendant may run as another user, so the directory is world-writable. Its name is secret instead: it is
    /// random, and its parent cannot be listed.
    fn new() -> io::Result<Self> {
        let (parent, root) =
            match env::var_os(journal::VARIABLE).map(PathBuf::from).filter(|path| path.is_dir()) {
                Some(outer) => (outer, None),
                None => {
                    let root = TempDir::with_prefix("urxe-run-")?;
                    fs::set_permissions(&root, Permissions::from_mode(0o711))?;
                    (std::path::absolute(&root)?, Some(root))
                }
            };
        let path = tempfile::Builder::new().prefix("").rand_bytes(20).tempdir_in(parent)?.keep();
        fs::set_permissions(&path, Permissions::from_mode(0o1777))?;
        Ok(Self { path, _root: root })
    }
}
