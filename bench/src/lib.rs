//! `urxe bench`: measures urxe beside kernel rxe, TCP, UCX and the bare loop.

#![allow(clippy::print_stdout)]

mod case;
pub mod columns;
mod command;
mod host;
mod hosts;
mod html;
mod inventory;
mod job;
mod launch;
mod line;
mod link;
mod os;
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
/// The C library's declarations of libibverbs' types, for the rows that call libibverbs.
#[path = "../../verbs/src/sys/mod.rs"]
#[allow(dead_code, unsafe_code, unused_imports)]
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
use link::Link;
use remote::RemoteHost;
use report::Report;
use rounds::{Bench, Plan};
use vm::Guests;

#[derive(clap::Args)]
pub struct Args {
    /// Run only these rows: a name such as write-bw-64K or epoll-send-50, a part of names such as lat, or one of
    /// the sets summary, programs, sizes, reordering, middleware, mooncake, valkey and incast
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

    /// How long each run lasts [default: 2, or 3 with --link, or 1 with --quick]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_SECONDS)))]
    seconds: Option<u32>,

    /// Also write the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Also write the report as a page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Measure over an emulated link: office, cloud, zones, cities, lossy, slow, all or sweep, with any of
    /// rate=1G, rtt=2ms, queue=256K and loss=0.1%, separated by commas. May be repeated
    #[arg(long, value_name = "LINK", conflicts_with_all = ["netdev", "server", "peer", "guests"])]
    link: Vec<String>,

    /// Also write a plot of rate against round trip as SVG, for links such as sweep
    #[arg(long, value_name = "FILE", requires = "link")]
    plot: Option<PathBuf>,

    /// Run everything in QEMU guests that have kernel rxe: in one, and then between two. With --link, between two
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

    /// The link that the host of this guest emulates, as JSON
    #[arg(long, hide = true, requires = "peer")]
    guests_link: Option<String>,
}

impl Args {
    fn plan(&self) -> Result<Plan> {
        Ok(Plan {
            rows: selection::rows(&self.rows, self.quick, !self.link.is_empty())?,
            subjects: self.subjects(),
            rounds: self.rounds.unwrap_or(if self.quick { 2 } else { 3 }),
            seconds: self.seconds.unwrap_or(if self.quick {
                1
            } else if self.link.is_empty() {
                2
            } else {
                3
            }),
        })
    }

    fn subjects(&self) -> Vec<Subject> {
        let has_set = !self.link.is_empty() || self.rows.iter().any(|pattern| selection::is_set(pattern));
        let is_wanted = |subject: &Subject| match subject {
            Subject::Baseline if self.baseline.is_some() => true,
            _ if !self.on.is_empty() => self.on.contains(subject),
            Subject::Baseline => false,
            Subject::Urxe | Subject::Tcp => true,
            Subject::Bare => self.link.is_empty(),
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

/// Runs `urxe bench`. `preload_list` returns the `LD_PRELOAD` value that loads urxe into a program.
pub fn main(args: Args, preload_list: command::PreloadList) -> Result<ExitCode> {
    command::PRELOAD_LIST.get_or_init(|| preload_list);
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

/// Runs the benchmark. The exit code is a failure if any run failed, but not if a target was missed or a
/// subject is not installed.
fn measure(args: &Args, host: Host) -> Result<ExitCode> {
    let plan = args.plan()?;
    let links = args.link.iter().map(|spec| link::parse(spec)).collect::<Result<Vec<_>>>()?.concat();
    ensure!(
        args.plot.is_none() || plot::is_series(&links),
        "--plot needs links of one rate and loss whose round trips differ, such as sweep or rate=1G,rtt=1ms/10ms"
    );
    // Report an unwritable output path now, before the long run.
    for path in args.json.iter().chain(&args.html).chain(&args.plot) {
        File::options()
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| format!("cannot write {path:?}"))?;
    }

    // Each link's report is saved as it comes, so that a run that is cut short keeps them.
    let mut reports = Vec::new();
    let mut keep = |report: Report| {
        let gap = if reports.is_empty() { "" } else { "\n" };
        let text = Vec::from_iter(report.parts().map(table::text)).join("\n\n");
        reports.push(report);
        save(args, &reports)?;
        println!("{gap}{text}");
        Ok(())
    };
    let guests =
        Guests { kernel: args.kernel.as_deref(), baseline: args.baseline.as_deref(), port: args.port };
    match (args.vm, links.is_empty()) {
        (false, true) => keep(from_this_host(args, &plan, host)?)?,
        (false, false) => on_links(args, &plan, &links, keep)?,
        (true, true) => keep(in_guests(&guests, args.guests, &plan)?)?,
        (true, false) => guests.on_links(&plan, &links, keep)?,
    }
    let mut results = reports.iter().flat_map(Report::parts).flat_map(|part| &part.results);
    Ok(if results.any(|result| result.error.is_some()) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn save(args: &Args, reports: &[Report]) -> Result<()> {
    if let Some(path) = &args.json {
        let json = match reports {
            [report] if args.link.is_empty() => serde_json::to_string_pretty(report),
            _ => serde_json::to_string_pretty(reports),
        };
        fs::write(path, json? + "\n")?;
    }
    if let Some(path) = &args.html {
        fs::write(path, html::page(reports)?)?;
    }
    if let Some(path) = &args.plot
        && let Some(plot) = plot::round_trips(reports)?
    {
        fs::write(path, plot.svg)?;
    }
    Ok(())
}

fn from_this_host(args: &Args, plan: &Plan, host: Host) -> Result<Report> {
    let link: Option<Link> = args.guests_link.as_deref().map(serde_json::from_str).transpose()?;
    let path = match &link {
        Some(link) => ratio::Path::Guests(link),
        None if args.peer.is_some() => ratio::Path::Peer,
        None => ratio::Path::OneHost,
    };
    let peer = args.peer.as_ref().map(|peer| RemoteHost::connect(peer, args.port)).transpose()?;
    Bench::new(host, peer, path, None)?.run(plan)
}

fn on_links(
    args: &Args,
    plan: &Plan,
    links: &[Link],
    mut keep: impl FnMut(Report) -> Result<()>,
) -> Result<()> {
    hosts::gain_rights()?;
    for link in links {
        eprintln!("Link {link}");
        keep(hosts::run(link, plan, args.port, args.baseline.as_deref())?)?;
    }
    Ok(())
}

fn in_guests(guests: &Guests<'_>, count: Option<u8>, plan: &Plan) -> Result<Report> {
    match count {
        Some(1) => guests.one(plan),
        Some(_) => guests.two(plan),
        None => {
            let one = guests.one(plan)?;
            Ok(Report { two_guests: Some(guests.two(plan)?.into()), ..one })
        }
    }
}
