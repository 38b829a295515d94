//! Flows that meet in one queue: many senders to one receiver, and a small message beside bulk.
//! Every process sleeps while it waits, since there may be many more of them than cores.

mod rdma;
mod tcp;

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::job::{Job, Part};
use crate::row::Row;
use crate::sample::{Sample, percentile};

pub fn client(part: Part) -> Result<Sample> {
    match part.job.case.row {
        _ if part.job.case.on.is_rdma() => rdma::client(part),
        Row::Loaded(flows) => tcp::loaded_client(part, flows),
        _ => tcp::incast_sender(part),
    }
}

pub fn server(part: Part) -> Result<()> {
    match part.job.case.row {
        _ if part.job.case.on.is_rdma() => rdma::server(part),
        Row::Loaded(flows) => tcp::loaded_server(part, flows),
        _ => tcp::incast_receiver(part),
    }
}

/// Returns the measured interval of a run that starts now, which follows its warm-up.
fn window(job: Job) -> Range<Instant> {
    let start = Instant::now() + Duration::from_secs(job.tuning.warm_up.into());
    start..start + job.duration()
}

fn loaded_sample(job: Job, mut latencies_us: Vec<f64>, bulk_bytes_per_s: f64) -> Sample {
    latencies_us.sort_by(f64::total_cmp);
    let [p50_us, p99_us, p999_us] = [0.5, 0.99, 0.999].map(|share| percentile(&latencies_us, share));
    let rate = latencies_us.len() as f64 / f64::from(job.seconds);
    Sample { p50_us, p99_us, p999_us, rival_gb_per_s: Some(bulk_bytes_per_s / 1e9), ..Sample::of_rate(rate) }
}
