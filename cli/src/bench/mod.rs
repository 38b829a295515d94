//! `urxe bench`: measures urxe beside kernel rxe, TCP, UCX and the bare loop.

mod case;
mod command;
mod host;
mod html;
mod inventory;
mod job;
mod launch;
mod line;
mod output;
mod plot;
mod process;
mod procfs;
mod ratio;
mod remote;
mod report;
mod rounds;
mod row;
mod sample;
mod selection;
mod sys;
mod table;
mod vm;
mod workers;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};

use case::Subject;
use host::Host;
use job::MAX_SECONDS;
use remote::Peer;
use report::Report;
use rounds::{Bench, Plan};
use vm::Guests;

#[derive(clap::Args)]
pub struct Args {
    /// Run only these rows: a name such as write-bw-64K or epoll-send-50, a part of names such as lat, or one of
    /// the sets summary, programs, sizes and reordering
    #[arg(value_name = "ROW")]
    rows: Vec<String>,

    /// Run only on these subjects
    #[arg(long, value_name = "SUBJECT,...", value_delimiter = ',', value_parser = parse_subject)]
    on: Vec<Subject>,

    /// Also run every row on this other urxe executable, as the subject baseline
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,

    /// Run the main rows briefly, in under a minute
    #[arg(long)]
    quick: bool,

    /// How many times to run each row [default: 3, or 2 with --quick]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,

    /// How long each run lasts [default: 2, or 1 with --quick]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_SECONDS)))]
    seconds: Option<u32>,

    /// Also write the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Also write the report as a page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Run everything in QEMU guests that have kernel rxe: in one, and then between two
    #[arg(long, conflicts_with_all = ["netdev", "port"])]
    vm: bool,

    /// Run only in one guest, or only between two
    #[arg(long, value_name = "1|2", requires = "vm", value_parser = value_parser!(u8).range(1..=2))]
    guests: Option<u8>,

    /// The guest's kernel [default: an installed one that has rxe, or else Debian's, fetched once]
    #[arg(long, value_name = "VMLINUZ", requires = "vm")]
    kernel: Option<PathBuf>,

    /// Use this network interface instead of loopback
    #[arg(long, value_name = "NAME")]
    netdev: Option<String>,

    /// Be the far end for a host that runs --peer; unauthenticated
    #[arg(long, requires = "netdev", conflicts_with_all = ["rows", "on", "quick", "rounds", "seconds", "json", "html", "peer"])]
    server: bool,

    /// Measure between this host and one that runs --server
    #[arg(long, value_name = "HOST", requires = "netdev")]
    peer: Option<String>,

    /// Use this TCP and UDP port and the 16 after it
    #[arg(long, value_name = "N", default_value_t = 18600, value_parser = value_parser!(u16).range(1..=65_500))]
    port: u16,

    #[arg(long, hide = true)]
    worker: Option<String>,
}

impl Args {
    fn plan(&self) -> Result<Plan> {
        Ok(Plan {
            rows: selection::rows(&self.rows, self.quick)?,
            subjects: self.subjects(),
            rounds: self.rounds.unwrap_or(if self.quick { 2 } else { 3 }),
            seconds: self.seconds.unwrap_or(if self.quick { 1 } else { 2 }),
        })
    }

    fn subjects(&self) -> Vec<Subject> {
        let has_set = self.rows.iter().any(|pattern| selection::is_set(pattern));
        let is_wanted = |subject: &Subject| match subject {
            Subject::Baseline if self.baseline.is_some() => true,
            _ if !self.on.is_empty() => self.on.contains(subject),
            Subject::Baseline => false,
            Subject::Urxe | Subject::Tcp | Subject::Bare => true,
            Subject::Kernel => !has_set || self.vm,
            Subject::Sockets => !has_set && !self.quick,
            Subject::Ucx => !has_set,
        };
        Subject::value_variants().iter().copied().filter(is_wanted).collect()
    }
}

fn parse_subject(name: &str) -> Result<Subject, String> {
    Subject::from_str(name.trim(), true)
        .map_err(|_| "it is not urxe, sockets, baseline, kernel, bare, tcp or ucx".to_owned())
}

pub fn main(args: Args) -> Result<ExitCode> {
    let netdev = args.netdev.as_ref().map(|netdev| netdev.trim().to_owned());
    let host = Host::new(netdev, args.port, args.baseline.as_deref().map(check_baseline).transpose()?)?;
    match &args.worker {
        Some(part) => workers::run(serde_json::from_str(part)?, &host)?,
        None if args.server => remote::serve(&host)?,
        None => return measure(&args, host),
    }
    Ok(ExitCode::SUCCESS)
}

fn check_baseline(path: &Path) -> Result<PathBuf> {
    let version = Command::new(path).arg("--version").output();
    let version = version.with_context(|| format!("cannot run the baseline {path:?}"))?;
    ensure!(version.stdout.starts_with(b"urxe "), "the baseline {path:?} is not a urxe executable");
    Ok(path.to_owned())
}

/// Fails if any run did. A missing peer or a missed target is a result, not a failure.
fn measure(args: &Args, host: Host) -> Result<ExitCode> {
    let plan = args.plan()?;
    // Find a bad path before the run and not after it.
    for path in args.json.iter().chain(&args.html) {
        File::options()
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    let report = if args.vm {
        in_guests(args, &plan)?
    } else {
        let peer = args.peer.as_ref().map(|peer| Peer::connect(peer, args.port)).transpose()?;
        Bench::new(host, peer)?.run(&plan)?
    };

    if let Some(path) = &args.json {
        fs::write(path, serde_json::to_string_pretty(&report)? + "\n")?;
    }
    if let Some(path) = &args.html {
        fs::write(path, html::page(&report)?)?;
    }
    println!("{}", Vec::from_iter(report.parts().map(table::text)).join("\n\n"));
    let failed = report.parts().flat_map(|part| &part.results).any(|result| result.error.is_some());
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn in_guests(args: &Args, plan: &Plan) -> Result<Report> {
    let guests =
        Guests { kernel: args.kernel.as_deref(), baseline: args.baseline.as_deref(), port: args.port };
    match args.guests {
        Some(1) => guests.one(plan),
        Some(_) => guests.two(plan),
        None => {
            let one = guests.one(plan)?;
            Ok(Report { two_guests: Some(guests.two(plan)?.into()), ..one })
        }
    }
}
