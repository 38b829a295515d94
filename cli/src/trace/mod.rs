//! `urxe trace`: what has become of a running process's work requests, from its flight recorder.

mod debug_info;
mod explain;
mod process;
mod symbols;
pub mod timeline;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
pub use explain::Explanation;
pub use process::TracedProcess;
use rxe_core::history::Event;
pub use symbols::{Frame, Symbols};
use urxe::verbs::Qpn;
use urxe_runtime::observe::recorder::{self, Entry, wr_id_text};
use urxe_runtime::observe::stat::{self, Status};

use crate::stat::printable;

const MOST_REQUESTS: usize = 10;
const MOST_EVENTS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Show only this QP, such as 0x069694
    #[arg(long, value_name = "QPN", value_parser = qpn)]
    qp: Option<Qpn>,

    /// Tell the story of the requests with this wr_id, in decimal or as 0x1092
    #[arg(long, value_name = "N", value_parser = number)]
    wr_id: Option<u64>,

    /// Show every request and event, and not just the 10 and 20 that matter most
    #[arg(long, short)]
    all: bool,

    /// A process of yours that runs with --history, --strict or a verdict option
    pid: u32,
}

fn number(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_lowercase();
    let parsed =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
    parsed.map_err(|_| "give a number, such as 4242 or 0x1092")
}

fn qpn(text: &str) -> Result<Qpn, &'static str> {
    let fits = number(text).ok().filter(|&number| number < 1 << 24);
    fits.map(|number| Qpn::new(number as u32))
        .ok_or("give a QP number as urxe stat shows it, such as 0x069694")
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let pid = args.pid;
    let reports = stat::reports_with_history(&|found| found == pid)
        .context("cannot look for devices in /proc/net/unix")?;
    let Some(traced) = TracedProcess::all(&reports).next() else {
        match reports.first().map(|report| report.status) {
            None => bail!("process {pid} is not yours, or has no device open; urxe stat lists those that do"),
            Some(Status::Stopped) => bail!("process {pid} is stopped; continue it first"),
            Some(Status::Unresponsive) => bail!("process {pid} does not answer"),
            Some(Status::Running) => {
                bail!("process {pid} keeps no history; run it with --history 16384, --strict or --summary")
            }
        }
    };
    let text: String = args.lines(&traced)?.iter().map(|line| printable(line) + "\n").collect();
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` closed the pipe.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        printed => printed?,
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn lines(&self, traced: &TracedProcess<'_>) -> anyhow::Result<Vec<String>> {
        let (recording, symbols) = (traced.recording, &mut Symbols::default());
        let forgotten = match recording.forgotten {
            0 => String::new(),
            count => format!("; {count} older ones are forgotten, and --history keeps more"),
        };
        let title =
            format!("{} (pid {}): {} events{forgotten}", traced.program, traced.pid, recording.entries.len());
        let most = |usual| if self.all { usize::MAX } else { usual };
        let is_meant = |qpn| self.qp.is_none_or(|wanted| wanted == qpn);
        let of_qp = self.qp.map(|qpn| format!(" of QP {qpn}")).unwrap_or_default();

        let (mut lines, requests) = match self.wr_id {
            Some(wr_id) => {
                let newest_first = traced.history.requests.iter().rev();
                let found: Vec<_> = newest_first
                    .filter(|it| it.wr_id == wr_id && is_meant(it.qpn))
                    .map(|it| (it, 0))
                    .collect();
                ensure!(
                    !found.is_empty(),
                    "no request{of_qp} with wr_id {} is in the history of {title}",
                    wr_id_text(wr_id)
                );
                (vec![title], found)
            }
            None => {
                let events: Vec<_> =
                    recording.entries.iter().filter(|entry| is_meant(entry.event.qpn)).collect();
                ensure!(
                    self.qp.is_none() || !events.is_empty(),
                    "no event{of_qp} is in the history of {title}"
                );
                let mut lines = vec![title, "The latest events, and how long ago:".into()];
                let now = recorder::now();
                for entry in &events[events.len().saturating_sub(most(MOST_EVENTS))..] {
                    lines.push(event_line(entry, now, symbols.place(&recording.modules, &entry.callers)));
                }
                let missing = traced.missing().into_iter().filter(|missing| is_meant(missing.first.qpn));
                let missing: Vec<_> = missing.map(|missing| (missing.first, missing.count - 1)).collect();
                lines.push(
                    if missing.is_empty() { "No completion is missing." } else { "What is missing:" }.into(),
                );
                (lines, missing)
            }
        };
        for &(request, more) in requests.iter().take(most(MOST_REQUESTS)) {
            lines.extend(traced.explain(request, more, symbols).lines());
        }
        if let left @ 1.. = requests.len().saturating_sub(most(MOST_REQUESTS)) {
            lines.push(format!("  ... and {left} more, which --all lists"));
        }
        Ok(lines)
    }
}

fn event_line(entry: &Entry, now: u64, place: Option<String>) -> String {
    let Event { qpn, wr_id, what } = entry.event;
    let mut subject = Vec::from_iter((qpn != Qpn::default()).then(|| format!("QP {qpn}")));
    subject.extend(what.has_wr_id().then(|| format!("wr_id {}", wr_id_text(wr_id))));
    let subject = if subject.is_empty() { String::new() } else { subject.join(" ") + ": " };
    let place = place.map(|place| format!(", in {place}")).unwrap_or_default();
    format!("{:12.6} s  {subject}{what}{place}", now.saturating_sub(entry.time) as f64 / 1e9)
}
