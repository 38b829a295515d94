//! Rows are the workloads. A row's name describes it fully: users type it, and hosts exchange it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub const KIB: u32 = 1 << 10;
pub const MIB: u32 = 1 << 20;
pub const ATOMIC_SIZE: u32 = 8;
pub const MAX_PAIRS: u32 = 16;
/// The size of a CQ that the requests in flight cannot fill.
pub const LARGE_CQ: u32 = 4096;
/// The payload that fits in one packet on any link.
pub const MIN_PATH_MTU: u32 = 256;
pub const ISCSI_BLOCK: u32 = 512;
/// The message size for the senders of `incast` and the bulk QPs of `loaded`.
pub const BULK_MESSAGE: u32 = 64 * KIB;
const MAX_SIZE: u32 = 8 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Row {
    /// The throughput of one TCP stream or of the bare loop, without RDMA.
    Stream,
    Bandwidth(Traffic),
    Latency(Traffic),
    /// Small writes beside this many connected QPs that do nothing.
    Idle(u32),
    /// Small writes, all signaled, through a CQ of this many entries.
    Cq(u32),
    /// Small writes from this many threads, each with its own QPs and CQ.
    Threads(u32),
    /// This many processes write to one receiver, read back and compare.
    Checked(u32),
    /// A program that has a TCP transport of its own, with messages of this size.
    Application(Application, u32),
    /// Requests and replies between two `epoll` loops, over this many connections. A write has an immediate.
    Epoll(Operation, u32),
    /// Valkey's SET, from this many clients.
    Valkey(u32),
    /// This many processes write to one receiver at once.
    Incast(u32),
    /// An 8-byte write, beside this many QPs that write all they can.
    Loaded(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Application {
    UcxLatency,
    UcxBandwidth,
    Fabric,
    Qperf,
    Iscsi,
    MooncakeWrite,
    MooncakeRead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Traffic {
    pub operation: Operation,
    /// Pairs of processes that run at once.
    pub pairs: u32,
    pub qps: u32,
    pub size: u32,
    pub transport: Transport,
    pub fault: Option<Fault>,
    /// If set, one TCP flow competes with this traffic, in the direction of its data.
    pub has_rival: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Rc,
    Uc,
    Ud,
}

/// The fault that both devices inject into the packets that they send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Delay,
    Jitter,
    Reorder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Write,
    Read,
    Send,
    Atomic,
}

impl Application {
    const ALL: [Self; 7] = [
        Self::UcxLatency,
        Self::UcxBandwidth,
        Self::Fabric,
        Self::Qperf,
        Self::Iscsi,
        Self::MooncakeWrite,
        Self::MooncakeRead,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::UcxLatency => "ucx-lat",
            Self::UcxBandwidth => "ucx-bw",
            Self::Fabric => "fabric-lat",
            Self::Qperf => "qperf-lat",
            Self::Iscsi => "iscsi-read",
            Self::MooncakeWrite => "mooncake-write",
            Self::MooncakeRead => "mooncake-read",
        }
    }

    /// Mooncake's transfers are synchronous, so only long ones fill a link.
    fn max_size(self) -> u32 {
        if matches!(self, Self::MooncakeWrite | Self::MooncakeRead) { 64 * MIB } else { MAX_SIZE }
    }
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rc => "rc",
            Self::Uc => "uc",
            Self::Ud => "ud",
        }
    }
}

impl Fault {
    fn name(self) -> &'static str {
        match self {
            Self::Delay => "delay",
            Self::Jitter => "jitter",
            Self::Reorder => "reorder",
        }
    }

    /// Returns the fault in the syntax of `--fault`.
    pub fn spec(self) -> &'static str {
        match self {
            Self::Delay => "delay=1ms",
            Self::Jitter => "delay=1ms-1100us",
            Self::Reorder => "reorder=1%",
        }
    }
}

impl Operation {
    const ALL: [Self; 4] = [Self::Write, Self::Read, Self::Send, Self::Atomic];

    pub fn name(self) -> &'static str {
        match self {
            Self::Write => "write",
            Self::Read => "read",
            Self::Send => "send",
            Self::Atomic => "atomic",
        }
    }
}

impl Traffic {
    pub const fn plain(operation: Operation, size: u32) -> Self {
        Self { operation, size, qps: 1, pairs: 1, transport: Transport::Rc, fault: None, has_rival: false }
    }

    pub fn is_plain(self) -> bool {
        self == Self::plain(self.operation, self.size)
    }

    fn parse(operation: &str, size: &str, options: &[&str]) -> Result<Self> {
        let known = Operation::ALL.into_iter().find(|known| known.name() == operation);
        let mut traffic =
            Self::plain(known.context("it is not write, read, send or atomic")?, parse_size(size, MAX_SIZE)?);
        options.iter().try_for_each(|option| traffic.set(option))?;
        ensure!(
            traffic.transport == Transport::Rc
                || traffic.operation == Operation::Send && traffic.size <= MIN_PATH_MTU,
            "UC and UD are measured with sends of at most {MIN_PATH_MTU} bytes"
        );
        ensure!(
            traffic.operation != Operation::Atomic || traffic.size == ATOMIC_SIZE,
            "atomics have 8 bytes"
        );
        ensure!(
            !traffic.has_rival || (traffic.pairs, traffic.transport) == (1, Transport::Rc),
            "a rival runs beside one pair of processes on RC"
        );
        let bytes = u64::from(traffic.size) * u64::from(traffic.qps * traffic.pairs);
        ensure!(bytes <= 1 << 30, "size times QPs times pairs is over 1 GiB");
        Ok(traffic)
    }

    fn set(&mut self, option: &str) -> Result<()> {
        match (option, option.split_at_checked(1)) {
            ("uc", _) => self.transport = Transport::Uc,
            ("ud", _) => self.transport = Transport::Ud,
            ("delay", _) => self.fault = Some(Fault::Delay),
            ("jitter", _) => self.fault = Some(Fault::Jitter),
            ("reorder", _) => self.fault = Some(Fault::Reorder),
            ("rival", _) => self.has_rival = true,
            (_, Some(("q", qps))) => self.qps = count(qps, 1, 1024, "QPs")?,
            (_, Some(("x", pairs))) => self.pairs = count(pairs, 1, MAX_PAIRS, "pairs")?,
            _ => bail!(
                "{option:?} is none of qN (QPs), xN (pairs of processes), uc, ud, delay, jitter, reorder and rival"
            ),
        }
        Ok(())
    }

    fn name(self, kind: &str) -> String {
        let counted = |letter, count| (count > 1).then(|| format!("{letter}{count}"));
        let words = [
            Some(format!("{}-{kind}-{}", self.operation.name(), size_name(self.size))),
            counted('q', self.qps),
            counted('x', self.pairs),
            (self.transport != Transport::Rc).then(|| self.transport.name().to_owned()),
            self.fault.map(|fault| fault.name().to_owned()),
            self.has_rival.then(|| "rival".to_owned()),
        ];
        Vec::from_iter(words.into_iter().flatten()).join("-")
    }
}

impl Row {
    /// The bytes in a message.
    pub fn size(self) -> u32 {
        match self {
            Self::Bandwidth(traffic) | Self::Latency(traffic) => traffic.size,
            Self::Stream | Self::Checked(_) => 64 * KIB,
            Self::Idle(_) | Self::Cq(_) | Self::Threads(_) | Self::Epoll(..) | Self::Valkey(_) => 64,
            Self::Application(_, size) => size,
            Self::Incast(_) => BULK_MESSAGE,
            Self::Loaded(_) => 8,
        }
    }

    pub fn is_latency(self) -> bool {
        use Application::*;
        matches!(self, Self::Latency(_) | Self::Loaded(_) | Self::Application(UcxLatency | Fabric | Qperf, _))
    }

    pub fn fault(self) -> Option<Fault> {
        self.traffic()?.fault
    }

    pub fn has_rival(self) -> bool {
        self.traffic().is_some_and(|traffic| traffic.has_rival)
    }

    pub fn traffic(self) -> Option<Traffic> {
        match self {
            Self::Bandwidth(traffic) | Self::Latency(traffic) => Some(traffic),
            _ => None,
        }
    }

    fn parse(name: &str) -> Result<Self> {
        let (stem, size) = name.rsplit_once('-').unwrap_or_default();
        if let Some(application) = Application::ALL.into_iter().find(|known| known.name() == stem) {
            let size = parse_size(size, application.max_size())?;
            ensure!(
                application != Application::Iscsi || size.is_multiple_of(ISCSI_BLOCK),
                "iSCSI reads whole blocks of {ISCSI_BLOCK} bytes"
            );
            return Ok(Self::Application(application, size));
        }
        let connections = |text| count(text, 1, 500, "connections");
        Ok(match name.split('-').collect::<Vec<_>>()[..] {
            ["stream"] => Self::Stream,
            ["idle", qps] => Self::Idle(count(qps, 0, 50_000, "QPs")?),
            ["cq", entries] => Self::Cq(count(entries, 1, LARGE_CQ, "entries")?),
            ["threads", threads] => Self::Threads(count(threads, 1, 64, "threads")?),
            ["checked", senders] => Self::Checked(count(senders, 1, MAX_PAIRS, "senders")?),
            ["incast", senders] => Self::Incast(count(senders, 1, 64, "senders")?),
            ["loaded", qps] => Self::Loaded(count(qps, 1, 256, "bulk QPs")?),
            ["valkey", "set", number] => Self::Valkey(connections(number)?),
            ["epoll", "send", number] => Self::Epoll(Operation::Send, connections(number)?),
            ["epoll", "write", number] => Self::Epoll(Operation::Write, connections(number)?),
            [operation, "bw", size, ref options @ ..] => {
                Self::Bandwidth(Traffic::parse(operation, size, options)?)
            }
            [operation, "lat", size, ref options @ ..] => {
                let traffic = Traffic::parse(operation, size, options)?;
                ensure!(traffic.qps == 1, "latency is measured on one QP");
                ensure!(!traffic.has_rival, "a rival runs beside bandwidth rows only");
                Self::Latency(traffic)
            }
            _ => bail!(
                "rows are named like write-bw-64K, write-bw-4K-q16, send-lat-2, ucx-lat-8 or epoll-send-50"
            ),
        })
    }
}

impl FromStr for Row {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::parse(&name.trim().to_lowercase()).with_context(|| format!("there is no row {name:?}"))
    }
}

impl TryFrom<String> for Row {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse().map_err(|error| format!("{error:#}"))
    }
}

impl From<Row> for String {
    fn from(row: Row) -> Self {
        match row {
            Row::Stream => "stream".to_owned(),
            Row::Bandwidth(traffic) => traffic.name("bw"),
            Row::Latency(traffic) => traffic.name("lat"),
            Row::Idle(qps) => format!("idle-{qps}"),
            Row::Cq(entries) => format!("cq-{entries}"),
            Row::Threads(threads) => format!("threads-{threads}"),
            Row::Checked(senders) => format!("checked-{senders}"),
            Row::Incast(senders) => format!("incast-{senders}"),
            Row::Loaded(qps) => format!("loaded-{qps}"),
            Row::Application(application, size) => format!("{}-{}", application.name(), size_name(size)),
            Row::Valkey(clients) => format!("valkey-set-{clients}"),
            Row::Epoll(operation, connections) => format!("epoll-{}-{connections}", operation.name()),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&String::from(*self))
    }
}

pub fn size_name(size: u32) -> String {
    match size {
        _ if size.is_multiple_of(MIB) => format!("{}M", size / MIB),
        _ if size.is_multiple_of(KIB) => format!("{}K", size / KIB),
        _ => size.to_string(),
    }
}

fn parse_size(text: &str, most: u32) -> Result<u32> {
    let (digits, unit) = match (text.strip_suffix('k'), text.strip_suffix('m')) {
        (Some(digits), _) => (digits, KIB),
        (_, Some(digits)) => (digits, MIB),
        _ => (text, 1),
    };
    let size = digits.parse::<u32>().ok().and_then(|number| number.checked_mul(unit));
    size.filter(|size| (2..=most).contains(size))
        .with_context(|| format!("sizes go from 2 to {}, such as 64, 4K or 1M", size_name(most)))
}

fn count(text: &str, least: u32, most: u32, what: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|count| (least..=most).contains(count));
    count.with_context(|| format!("it takes {least} to {most} {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_past_a_limit_is_refused_with_the_limit() {
        for (name, reason) in [
            ("write-bw-9M", "2 to 8M"),
            ("write-bw-4194304M", "2 to 8M"),
            ("write-bw-64-q0", "1 to 1024 QPs"),
            ("write-bw-8M-q1024", "1 GiB"),
            ("write-bw-64-é", "none of"),
            ("read-bw-64-ud", "with sends"),
            ("send-bw-1K-uc", "at most 256"),
            ("iscsi-read-1000", "whole blocks"),
            ("epoll-send-0", "1 to 500"),
            ("atomic-bw-64", "8 bytes"),
            ("send-lat-2-q2", "one QP"),
            ("mooncake-read-65M", "2 to 64M"),
            ("incast-0", "1 to 64 senders"),
            ("write-bw-1M-x2-rival", "one pair"),
            ("write-lat-2-rival", "bandwidth rows"),
            ("copy-bw-2", "write, read"),
        ] {
            let error = Row::try_from(name.to_owned()).unwrap_err();
            assert!(error.contains(reason), "{name}: {error}");
        }
    }
}
