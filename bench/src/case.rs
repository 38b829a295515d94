//! A case is one row (a workload) on one subject (a device or transport). This maps it to its program.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::row::{Application, MIN_PATH_MTU, Operation, Row, Traffic, Transport};

/// The device or transport that carries a row's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    /// urxe with its default settings: io_uring where that is allowed
    Urxe,
    /// urxe on plain sockets
    Sockets,
    /// The urxe executable that --baseline names
    Baseline,
    /// Kernel rxe
    Kernel,
    /// The bare loop: the same datagrams and CRCs with no protocol
    Bare,
    /// The same program on its TCP transport, or one iperf3 stream
    Tcp,
    /// UCX over TCP, beside perftest
    Ucx,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Case {
    pub row: Row,
    pub on: Subject,
}

/// The programs that a benchmark can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Perftest(Traffic),
    Iperf,
    Ucx,
    Fabric,
    Qperf,
    /// `iscsi-perf` and `tgtd`, each started by a worker.
    Iscsi,
    /// `valkey-benchmark` and `valkey-server`, each started by a worker.
    Valkey,
    /// `mooncake.py`.
    Mooncake(Operation),
    /// This executable, as `urxe bench --worker`.
    Worker,
}

impl Subject {
    pub fn can_run(self, row: Row) -> bool {
        let is_plain = |operation| row.traffic() == Some(Traffic::plain(operation, row.size()));
        let has_own_tcp = matches!(row, Row::Application(..) | Row::Epoll(..) | Row::Valkey(_));
        match (self, row) {
            (Self::Urxe | Self::Sockets | Self::Baseline, _) => row != Row::Stream,
            (Self::Kernel, _) => has_own_tcp || row.traffic().is_some_and(|traffic| traffic.fault.is_none()),
            (Self::Tcp, _) => has_own_tcp || matches!(row, Row::Stream | Row::Incast(_) | Row::Loaded(_)),
            (Self::Bare, Row::Latency(_)) => is_plain(Operation::Send) && row.size() <= MIN_PATH_MTU,
            (Self::Bare, _) => row == Row::Stream,
            (Self::Ucx, _) => is_plain(if row.is_latency() { Operation::Send } else { Operation::Write }),
        }
    }

    pub fn is_rdma(self) -> bool {
        matches!(self, Self::Urxe | Self::Sockets | Self::Baseline | Self::Kernel)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Case {
    pub fn program(self) -> Program {
        match (self.on, self.row) {
            (Subject::Ucx, _) => Program::Ucx,
            (Subject::Bare, _) => Program::Worker,
            (_, Row::Stream) => Program::Iperf,
            (_, Row::Bandwidth(traffic) | Row::Latency(traffic)) => Program::Perftest(traffic),
            (_, Row::Application(Application::UcxLatency | Application::UcxBandwidth, _)) => Program::Ucx,
            (_, Row::Application(Application::Fabric, _)) => Program::Fabric,
            (_, Row::Application(Application::Qperf, _)) => Program::Qperf,
            (_, Row::Application(Application::Iscsi, _)) => Program::Iscsi,
            (_, Row::Application(Application::MooncakeWrite, _)) => Program::Mooncake(Operation::Write),
            (_, Row::Application(Application::MooncakeRead, _)) => Program::Mooncake(Operation::Read),
            (_, Row::Valkey(_)) => Program::Valkey,
            _ => Program::Worker,
        }
    }

    /// Returns true if the case's program runs for an iteration count and cannot run for a set time.
    pub fn needs_iterations(self) -> bool {
        match self.program() {
            Program::Perftest(_) => self.row.is_latency(),
            program => matches!(program, Program::Ucx | Program::Fabric | Program::Valkey),
        }
    }

    /// The largest iteration count, or 0 if the program takes none. perftest's is low because it stores a
    /// timestamp for each iteration.
    pub fn max_iterations(self) -> u32 {
        match self.program() {
            Program::Perftest(traffic) => 2_000_000 / traffic.qps,
            Program::Ucx | Program::Fabric | Program::Valkey => 1_000_000_000,
            _ => 0,
        }
    }

    /// On UC and UD a send completes even if it is lost, so only the receiver knows the rate.
    pub fn is_counted_by_server(self) -> bool {
        matches!(self.row, Row::Bandwidth(traffic) if traffic.transport != Transport::Rc)
    }

    pub fn servers(self) -> u32 {
        match self.row {
            Row::Threads(_) => 0,
            row => row.traffic().map_or(1, |traffic| traffic.pairs),
        }
    }

    pub fn clients(self) -> u32 {
        match self.row {
            Row::Checked(senders) | Row::Incast(senders) => senders,
            _ => self.servers().max(1),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} on {}", self.row, self.on))
    }
}
