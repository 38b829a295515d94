//! `urxe stat`: prints one snapshot of this user's devices and their queues.

mod peers;
mod prometheus;
mod stalls;
mod table;
mod view;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use urxe_runtime::observe::stat::{self, Report};
pub use view::{Line, Rates, View, printable};

pub const NO_DEVICES: &str = "No program of yours has a device open in this network namespace.";
pub const UNACKNOWLEDGED: &str = "a destroy waits until the object's events are acknowledged; \
    call ibv_ack_cq_events, ibv_ack_async_event or rdma_ack_cm_event first";

#[derive(clap::Args)]
pub struct Args {
    /// Print everything as JSON
    #[arg(long)]
    json: bool,

    /// Print the counters in Prometheus' text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,

    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
pub struct Selection {
    /// List every queue, and not just the 20 of each kind that need attention most
    #[arg(long, short)]
    pub all: bool,

    /// Show only these processes
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
}

impl Selection {
    pub fn reports(&self) -> anyhow::Result<Vec<Report>> {
        let wanted = |pid| self.pids.is_empty() || self.pids.contains(&pid);
        stat::reports_of(&wanted).context("cannot look for devices in /proc/net/unix")
    }
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let reports = args.selection.reports()?;
    for &pid in &args.selection.pids {
        ensure!(
            reports.iter().any(|report| report.pid == pid),
            "process {pid} is not yours, or has no device open; run urxe stat alone to list those that do"
        );
    }
    match print(&args, &reports) {
        // A reader such as `head` closed the pipe.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        printed => printed?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print(args: &Args, reports: &[Report]) -> io::Result<()> {
    #[derive(serde::Serialize)]
    struct Json<'a> {
        devices: &'a [Report],
    }

    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        serde_json::to_writer_pretty(&mut out, &Json { devices: reports })?;
        writeln!(out)?;
    } else if args.prometheus {
        write!(out, "{}", prometheus::Metrics::of(reports))?;
    } else {
        let view = View { all: args.selection.all, is_brief: false, rates: None };
        view.lines(reports).iter().try_for_each(|line| writeln!(out, "{}", line.text()))?;
    }
    out.flush()
}
