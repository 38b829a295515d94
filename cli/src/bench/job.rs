//! One run of one row on one subject, and the command lines that make it.

use std::fmt;
use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::row::{KIB, Operation, Row, Traffic};

pub const MAX_SECONDS: u32 = 600;
/// Kernel rxe has no larger CQ, and perftest makes one for the send queues of all its QPs.
const MAX_IN_FLIGHT: u32 = 16384;

/// What carries the traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    /// urxe with its default settings: io_uring where that is allowed
    Urxe,
    /// urxe on plain sockets
    Sockets,
    /// Kernel rxe
    Kernel,
    /// The bare loop: the same datagrams and CRCs with no protocol
    Bare,
    /// One TCP stream, with iperf3
    Tcp,
    /// UCX over TCP
    Ucx,
}

impl Subject {
    pub fn can_run(self, row: Row) -> bool {
        match (self, row) {
            (Self::Urxe | Self::Sockets, _) => row != Row::Stream,
            (Self::Kernel, _) => row.traffic().is_some(),
            (Self::Bare | Self::Tcp, _) => row == Row::Stream,
            (Self::Ucx, Row::Bandwidth(traffic)) => traffic == Traffic::plain(Operation::Write, traffic.size),
            (Self::Ucx, Row::Latency(traffic)) => traffic == Traffic::plain(Operation::Send, traffic.size),
            (Self::Ucx, _) => false,
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A row on a subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Case {
    pub row: Row,
    pub on: Subject,
}

/// The kinds of program that a benchmark ever starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Perftest(Traffic),
    Iperf,
    Ucx,
    /// This executable, as `urxe bench --worker`.
    Worker,
}

impl Case {
    pub fn program(self) -> Program {
        match (self.on, self.row.traffic()) {
            (Subject::Tcp, _) => Program::Iperf,
            (Subject::Ucx, _) => Program::Ucx,
            (_, Some(traffic)) => Program::Perftest(traffic),
            (_, None) => Program::Worker,
        }
    }

    pub fn is_latency(self) -> bool {
        matches!(self.row, Row::Latency(_))
    }

    /// Whether its program can only run for a count, and not for a time.
    pub fn is_counted(self) -> bool {
        self.is_latency() || self.on == Subject::Ucx
    }

    /// perftest keeps a timestamp for each iteration.
    pub fn max_iterations(self) -> u32 {
        match self.program() {
            Program::Perftest(traffic) => 2_000_000 / traffic.qps,
            Program::Ucx => 1_000_000_000,
            Program::Iperf | Program::Worker => 0,
        }
    }

    pub fn servers(self) -> u32 {
        match self.row {
            Row::Threads(_) => 0,
            row => row.traffic().map_or(1, |traffic| traffic.pairs),
        }
    }

    pub fn clients(self) -> u32 {
        match self.row {
            Row::Checked(senders) => senders,
            _ => self.servers().max(1),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} on {}", self.row, self.on))
    }
}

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

    /// When a run counts as hung. Setting up many QPs or large buffers is slow under emulation.
    pub fn time_limit(self) -> Duration {
        let qps = match self.case.row {
            Row::Idle(qps) => qps / 20,
            row => row.traffic().map_or(1, |traffic| traffic.qps),
        };
        let setup = 15 + 5 * self.case.clients() + qps / 8 + self.case.row.size() / (256 * KIB);
        Duration::from_secs((setup + 4 * self.seconds).into())
    }
}

impl Part {
    pub fn command(self, host: &Host) -> Result<Command> {
        let case = self.job.case;
        let mut command = match case.program() {
            Program::Perftest(traffic) => self.perftest(traffic, host)?,
            Program::Iperf => self.iperf(),
            Program::Ucx => self.ucx(host),
            Program::Worker => {
                let mut command = Command::new(std::env::current_exe()?);
                command.args([
                    "bench",
                    "--netdev",
                    host.netdev(),
                    "--worker",
                    &serde_json::to_string(&self)?,
                ]);
                command
            }
        };
        if matches!(case.on, Subject::Urxe | Subject::Sockets) {
            command.env_remove("URXE_NETDEV").envs(host.device_options(case.on).environment()?);
        }
        Ok(command)
    }

    fn perftest(self, traffic: Traffic, host: &Host) -> Result<Command> {
        let Job { case, seconds, iterations } = self.job;
        let (device, gid) = match case.on {
            Subject::Kernel => {
                host.kernel.as_ref().map(|rxe| (&*rxe.name, rxe.gid)).context("no kernel rxe")?
            }
            _ => ("rxe0", 1),
        };
        let mut line = format!("{} -F -d {device} -x {gid} -p {}", perftest_name(case, traffic), self.port);
        if traffic.operation != Operation::Atomic {
            line += &format!(" -s {}", traffic.size);
        }
        if !case.is_latency() {
            line += &format!(" -N -q {} -t {}", traffic.qps, (MAX_IN_FLIGHT / traffic.qps).min(128));
        }
        line += &if iterations == 0 { format!(" -D {seconds} -f 0") } else { format!(" -n {iterations}") };
        if !self.is_server {
            line += &format!(" {}", self.server);
        }
        Ok(command(&line))
    }

    fn iperf(self) -> Command {
        let Self { server, port, job, .. } = self;
        command(&match self.is_server {
            true => format!("iperf3 --server --one-off --bind {server} --port {port}"),
            false => format!("iperf3 --client {server} --port {port} --time {} --json", job.seconds),
        })
    }

    fn ucx(self, host: &Host) -> Command {
        let Self { server, port, job: Job { case, iterations, .. }, .. } = self;
        let test = if case.is_latency() { "tag_lat" } else { "ucp_put_bw" };
        let (size, warm_up) = (case.row.size(), iterations.div_ceil(20));
        let mut command = command(&match self.is_server {
            true => format!("ucx_perftest -p {port}"),
            false => format!(
                "ucx_perftest {server} -p {port} -t {test} -s {size} -n {iterations} -w {warm_up} -f -v"
            ),
        });
        command.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", host.netdev());
        command
    }
}

fn perftest_name(case: Case, traffic: Traffic) -> String {
    format!("ib_{}_{}", traffic.operation.name(), if case.is_latency() { "lat" } else { "bw" })
}

fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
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
