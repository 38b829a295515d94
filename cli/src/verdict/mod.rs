//! `urxe run --summary`, `--report`, `--fail-on` and `--hang-timeout`: what a program did with its
//! devices, and whether that passes.

mod checks;
mod child;
mod descendants;
mod hang;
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

use crate::stat::View;

/// That of `timeout`.
const HUNG: u8 = 124;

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

    /// Fail a run that would exit 0, on any of these, separated by commas; may be repeated
    ///
    /// no-traffic, no-traffic=1MB: no message was carried, or fewer bytes than that
    /// misuse: strict mode, which this turns on, has reported something
    /// cq-stall: a CQ was full
    /// error-completion: a work request failed, other than by a flush
    /// no-fault: no injected fault struck
    #[arg(long, value_name = "CHECKS", verbatim_doc_comment)]
    fail_on: Vec<Checks>,

    /// When work is outstanding and nothing has moved for this long, such as 60s, print why, end the program and exit 124
    #[arg(long, value_name = "TIME", value_parser = quantity::time)]
    hang_timeout: Option<Duration>,
}

impl Options {
    pub fn is_wanted(&self) -> bool {
        self.summary || self.report.is_some() || !self.fail_on.is_empty() || self.hang_timeout.is_some()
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
            tell([format!(
                "urxe: there is no verdict, as the counts in {:?} are lost: {error}",
                journal.path
            )]);
            drop(journal);
            return Ok(Outcome::new(status, false));
        }
    };
    drop(journal);
    let mut summary = Summary::new(&command, status, started.elapsed(), is_strict, seed, &entries);
    summary.conclude(hang.into_iter().chain(checks::failures(options.checks(), &summary.counts)).collect());
    if options.summary {
        tell(text::lines(&summary));
    }
    tell(
        summary.failures.iter().map(|Failure { check, reason }| format!("urxe: failed on {check}: {reason}")),
    );
    if let Some(mut file) = report {
        let json = serde_json::to_string_pretty(&summary)?;
        if let Err(error) = writeln!(file, "{json}").and_then(|()| file.flush()) {
            tell([format!("urxe: {}: {error}", cannot_write())]);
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

    /// If a signal has killed the program, this does not return.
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

/// Gives how the program has ended, or else that it hung and was ended.
fn wait(
    child: &Child,
    descendants: &Descendants,
    journal: &Path,
    timeout: Option<Duration>,
) -> io::Result<(Option<ExitStatus>, Option<Failure>)> {
    let Some(timeout) = timeout else { return Ok((child.wait(None)?, None)) };
    let mut watch = Watch::new(timeout);
    loop {
        if let Some(status) = child.wait(Some(watch.interval()))? {
            return Ok((Some(status), None));
        }
        if let Some(reports) = watch.look(journal, descendants) {
            let reason = format!("work was outstanding, and nothing moved for {timeout:?}");
            tell([format!("urxe: the program hangs: {reason}")]);
            tell(
                View { all: false, is_brief: true, rates: None }
                    .lines(&reports)
                    .iter()
                    .map(|line| line.text()),
            );
            descendants.end(child.pid());
            return Ok((None, Some(Failure { check: "hang-timeout", reason })));
        }
    }
}

/// A standard error that has been closed changes no verdict.
fn tell(lines: impl IntoIterator<Item = String>) {
    let text: String = lines.into_iter().map(|line| line + "\n").collect();
    let _ = io::stderr().write_all(text.as_bytes());
}

/// The directory in which the program's processes keep their counts.
struct Journal {
    path: PathBuf,
    /// None within another run, whose journal holds this one.
    _root: Option<TempDir>,
}

impl Journal {
    /// A descendant may be another user. So anyone can write there who knows the name, and nobody can list that.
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
