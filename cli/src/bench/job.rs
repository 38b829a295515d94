//! One run of one case, and its processes.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::case::Case;
use super::row::{KIB, Row};

pub const MAX_SECONDS: u32 = 600;

/// All that a server learns from its client. It holds no text that reaches a command line.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Job {
    pub case: Case,
    pub seconds: u32,
    /// For each QP. With none, the job runs for its seconds.
    pub iterations: u32,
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
        Ok(self)
    }

    pub fn duration(self) -> Duration {
        Duration::from_secs(self.seconds.into())
    }

    /// When a run counts as hung. Setting up many QPs or large buffers is slow under emulation.
    pub fn time_limit(self) -> Duration {
        let qps = match self.case.row {
            Row::Idle(qps) => qps / 20,
            Row::Epoll(_, connections) => connections,
            row => row.traffic().map_or(1, |traffic| traffic.qps),
        };
        let setup = 15 + 5 * self.case.clients() + qps / 8 + self.case.row.size() / (256 * KIB);
        Duration::from_secs((setup + 4 * self.seconds).into())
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
    }
}
