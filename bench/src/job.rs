//! One run of one case, and its processes.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::case::Case;
use super::link::Link;
use super::row::{KIB, Row};

pub const MAX_SECONDS: u32 = 600;
/// perftest's defaults: a `timeout` of 67 ms, and the length of a send queue.
const DEFAULT_ACK_TIMEOUT: u8 = 14;
const DEFAULT_DEPTH: u32 = 128;
const MAX_ACK_TIMEOUT: u8 = 31;

/// The description of a run that a client sends to the server. The server is unauthenticated, so a job holds
/// no free text that could reach a command line.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Job {
    pub case: Case,
    pub seconds: u32,
    /// Iterations for each QP. If 0, the job runs for `seconds` instead.
    pub iterations: u32,
    #[serde(default)]
    pub tuning: Tuning,
}

/// Options that adapt the benchmark programs to the link. urxe's own settings stay at their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    /// Seconds at the start of a run that are not measured.
    pub warm_up: u32,
    /// A QP's `timeout`.
    pub ack_timeout: u8,
    /// The messages that perftest keeps posted on each QP.
    pub depth: u32,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { warm_up: 0, ack_timeout: DEFAULT_ACK_TIMEOUT, depth: DEFAULT_DEPTH }
    }
}

impl Tuning {
    pub fn new(row: Row, link: Option<&Link>) -> Self {
        // A row and its rival TCP flow never start together. The warm-up hides the time that one runs alone.
        let Some(link) = link else { return Self { warm_up: row.has_rival().into(), ..Self::default() } };
        let loaded = link.loaded_round_trip();
        let is_enough = |&exponent: &u8| Duration::from_nanos(4096 << exponent) >= 3 * loaded;
        // Keep the queue depth near what the link holds. At its end perftest waits for everything that it has
        // posted, which takes seconds on a slow link.
        let messages = loaded.div_duration_f64(link.time_to_send(row.size()));
        Self {
            // 40 round trips are enough for slow start and its recovery.
            warm_up: ((0.04 * link.round_trip_ms).ceil() as u32).max(1),
            ack_timeout: (DEFAULT_ACK_TIMEOUT..MAX_ACK_TIMEOUT).find(is_enough).unwrap_or(MAX_ACK_TIMEOUT),
            depth: ((4.0 * messages).ceil() as u32).clamp(4, DEFAULT_DEPTH),
        }
    }
}

/// One process of a job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Part {
    pub job: Job,
    pub is_server: bool,
    pub server: Ipv4Addr,
    pub port: u16,
}

impl Job {
    pub fn check(self) -> Result<Self> {
        ensure!(self.case.on.can_run(self.case.row), "there is no benchmark {}", self.case);
        ensure!((1..=MAX_SECONDS).contains(&self.seconds), "a run lasts 1 to {MAX_SECONDS} seconds");
        let most = self.case.max_iterations();
        ensure!(self.iterations <= most, "{} takes at most {most} iterations", self.case);
        let Tuning { warm_up, ack_timeout, depth } = self.tuning;
        ensure!(
            warm_up <= MAX_SECONDS && ack_timeout <= MAX_ACK_TIMEOUT && (1..=DEFAULT_DEPTH).contains(&depth),
            "the warm-up, timeout or depth is out of range"
        );
        Ok(self)
    }

    pub fn duration(self) -> Duration {
        Duration::from_secs(self.seconds.into())
    }

    /// The time after which a run counts as hung. It allows for slow setup of QPs and buffers under
    /// emulation.
    pub fn time_limit(self) -> Duration {
        let qps = match self.case.row {
            Row::Idle(qps) => qps / 20,
            Row::Epoll(_, connections) | Row::Valkey(connections) | Row::Loaded(connections) => connections,
            row => row.traffic().map_or(1, |traffic| traffic.qps),
        };
        let setup = 15 + 5 * self.case.clients() + qps / 8 + (self.case.row.size() / (256 * KIB)).min(32);
        Duration::from_secs((setup + 4 * (self.seconds + self.tuning.warm_up)).into())
    }
}

impl Part {
    pub fn server_address(self) -> SocketAddrV4 {
        SocketAddrV4::new(self.server, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(row: &str, on: &str, seconds: u32, iterations: u32) -> Result<Job> {
        let job =
            serde_json::json!({"case": {"row": row, "on": on}, "seconds": seconds, "iterations": iterations});
        serde_json::from_value::<Job>(job)?.check()
    }

    #[test]
    fn a_job_is_a_known_benchmark_within_its_limits() {
        check("send-lat-2", "ucx", 1, 1000).unwrap();
        check("send-lat-2", "sh", 1, 1000).unwrap_err();
        check("send-lat-2 --mmap=file", "urxe", 1, 1000).unwrap_err();
        check("read-lat-2", "ucx", 1, 1000).unwrap_err();
        check("send-lat-2", "urxe", 1, 2_000_001).unwrap_err();
        check("stream", "tcp", 0, 0).unwrap_err();
        check("stream", "tcp", 601, 0).unwrap_err();
        let job = check("stream", "tcp", 1, 0).unwrap();
        Job { tuning: Tuning { warm_up: u32::MAX, ..job.tuning }, ..job }.check().unwrap_err();
    }

    #[test]
    fn a_long_link_gets_a_longer_warm_up_timeout_and_send_queue() {
        let tunings = ["office", "cities", "rate=1G,rtt=100ms"].map(|spec| {
            let link = &crate::link::parse(spec).unwrap()[0];
            let Tuning { warm_up, ack_timeout, depth } =
                Tuning::new("write-bw-1M".parse().unwrap(), Some(link));
            (warm_up, ack_timeout, depth)
        });
        assert_eq!(tunings, [(1, 14, 4), (1, 15, 10), (4, 18, 96)]);
    }
}
