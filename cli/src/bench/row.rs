//! What is measured. A row's name says all of it, and is what users type and hosts exchange.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub const KIB: u32 = 1 << 10;
pub const MIB: u32 = 1 << 20;
pub const ATOMIC_SIZE: u32 = 8;
pub const MAX_PAIRS: u32 = 16;
/// A CQ that the work in flight cannot fill.
pub const LARGE_CQ: u32 = 4096;

const QUICK: &str = "write-bw-64K read-bw-64K send-bw-64K write-bw-64 send-lat-2 write-lat-2";
const REST: &str = "write-bw-1M read-bw-1M send-bw-1M write-bw-2 write-bw-1K write-bw-4K write-bw-8M
    read-bw-2 read-bw-64 read-bw-4K read-bw-8M send-bw-2 send-bw-64 send-bw-4K send-bw-8M atomic-bw-8
    read-lat-2 atomic-lat-8 send-lat-4K send-lat-64K write-bw-64K-q16 write-bw-64K-q128 write-bw-64K-q1024
    send-bw-64K-x4 send-lat-2-x4 idle-10000 cq-16 threads-2";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Row {
    /// As many bytes as one stream carries, without RDMA.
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Traffic {
    pub operation: Operation,
    /// Pairs of processes that run at once.
    pub pairs: u32,
    pub qps: u32,
    pub size: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Write,
    Read,
    Send,
    Atomic,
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
        Self { operation, size, qps: 1, pairs: 1 }
    }

    pub fn is_plain(self) -> bool {
        self.qps == 1 && self.pairs == 1
    }

    fn parse(operation: &str, size: &str, options: &[&str]) -> Result<Self> {
        let known = Operation::ALL.into_iter().find(|known| known.name() == operation);
        let mut traffic =
            Self::plain(known.context("it is not write, read, send or atomic")?, parse_size(size)?);
        for option in options {
            match option.split_at_checked(1) {
                Some(("q", qps)) => traffic.qps = count(qps, 1, 1024, "QPs")?,
                Some(("x", pairs)) => traffic.pairs = count(pairs, 1, MAX_PAIRS, "pairs")?,
                _ => bail!("{option:?} is neither qN (QPs) nor xN (pairs of processes)"),
            }
        }
        ensure!(
            traffic.operation != Operation::Atomic || traffic.size == ATOMIC_SIZE,
            "atomics have 8 bytes"
        );
        let bytes = u64::from(traffic.size) * u64::from(traffic.qps * traffic.pairs);
        ensure!(bytes <= 1 << 30, "size times QPs times pairs is over 1 GiB");
        Ok(traffic)
    }

    fn name(self, kind: &str) -> String {
        let option = |letter, count| if count > 1 { format!("-{letter}{count}") } else { String::new() };
        let (operation, size) = (self.operation.name(), size_name(self.size));
        format!("{operation}-{kind}-{size}{}{}", option('q', self.qps), option('x', self.pairs))
    }
}

impl Row {
    /// The bytes in a message.
    pub fn size(self) -> u32 {
        match self {
            Self::Bandwidth(traffic) | Self::Latency(traffic) => traffic.size,
            Self::Stream | Self::Checked(_) => 64 * KIB,
            Self::Idle(_) | Self::Cq(_) | Self::Threads(_) => 64,
        }
    }

    pub fn traffic(self) -> Option<Traffic> {
        match self {
            Self::Bandwidth(traffic) | Self::Latency(traffic) => Some(traffic),
            _ => None,
        }
    }

    fn parse(name: &str) -> Result<Self> {
        Ok(match name.split('-').collect::<Vec<_>>()[..] {
            ["stream"] => Self::Stream,
            ["idle", qps] => Self::Idle(count(qps, 0, 50_000, "QPs")?),
            ["cq", entries] => Self::Cq(count(entries, 1, LARGE_CQ, "entries")?),
            ["threads", threads] => Self::Threads(count(threads, 1, 64, "threads")?),
            ["checked", senders] => Self::Checked(count(senders, 1, MAX_PAIRS, "senders")?),
            [operation, "bw", size, ref options @ ..] => {
                Self::Bandwidth(Traffic::parse(operation, size, options)?)
            }
            [operation, "lat", size, ref options @ ..] => {
                let traffic = Traffic::parse(operation, size, options)?;
                ensure!(traffic.qps == 1, "latency is measured on one QP");
                Self::Latency(traffic)
            }
            _ => bail!("rows are named like write-bw-64K, write-bw-4K-q16, send-lat-2 or cq-16"),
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
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&String::from(*self))
    }
}

/// The rows that `patterns` name: each is a row's whole name, or part of the names of standard rows.
pub fn select(patterns: &[String], quick: bool) -> Result<Vec<Row>> {
    let names = QUICK.split_whitespace().chain(if quick { "" } else { REST }.split_whitespace());
    let standard: Vec<Row> = names.map(str::parse).collect::<Result<_>>()?;
    if patterns.is_empty() {
        return Ok(standard);
    }
    let mut rows = Vec::new();
    for pattern in patterns {
        let part = pattern.trim().to_lowercase();
        let matches: Vec<_> =
            standard.iter().filter(|row| row.to_string().to_lowercase().contains(&part)).collect();
        match pattern.parse() {
            Ok(row) => rows.push(row),
            Err(error) if matches.is_empty() => return Err(error),
            Err(_) => rows.extend(matches),
        }
    }
    Ok(rows)
}

pub fn size_name(size: u32) -> String {
    match size {
        _ if size.is_multiple_of(MIB) => format!("{}M", size / MIB),
        _ if size.is_multiple_of(KIB) => format!("{}K", size / KIB),
        _ => size.to_string(),
    }
}

fn parse_size(text: &str) -> Result<u32> {
    let (digits, unit) = match (text.strip_suffix('k'), text.strip_suffix('m')) {
        (Some(digits), _) => (digits, KIB),
        (_, Some(digits)) => (digits, MIB),
        _ => (text, 1),
    };
    let size = digits.parse::<u32>().ok().and_then(|number| number.checked_mul(unit));
    size.filter(|size| (2..=8 * MIB).contains(size)).context("sizes go from 2 to 8M, such as 64, 4K or 1M")
}

fn count(text: &str, least: u32, most: u32, what: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|count| (least..=most).contains(count));
    count.with_context(|| format!("it takes {least} to {most} {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(patterns: &[&str]) -> Vec<String> {
        let patterns: Vec<_> = patterns.iter().map(|&pattern| pattern.to_owned()).collect();
        select(&patterns, false).unwrap().into_iter().map(String::from).collect()
    }

    #[test]
    fn a_row_prints_as_its_name() {
        assert_eq!(names(&[]), QUICK.split_whitespace().chain(REST.split_whitespace()).collect::<Vec<_>>());
    }

    #[test]
    fn a_whole_name_is_one_row_and_a_part_is_every_standard_row_with_it() {
        assert_eq!(names(&["write-bw-64"]), ["write-bw-64"]);
        assert_eq!(names(&[" Read-BW-2048-x2-q3 "]), ["read-bw-2K-q3-x2"]);
        assert_eq!(names(&["ATOMIC"]), ["atomic-bw-8", "atomic-lat-8"]);
    }

    #[test]
    fn a_row_past_a_limit_is_refused_with_the_limit() {
        for (name, reason) in [
            ("write-bw-9M", "2 to 8M"),
            ("write-bw-4194304M", "2 to 8M"),
            ("write-bw-64-q0", "1 to 1024 QPs"),
            ("write-bw-8M-q1024", "1 GiB"),
            ("write-bw-64-é", "neither"),
            ("atomic-bw-64", "8 bytes"),
            ("send-lat-2-q2", "one QP"),
            ("copy-bw-2", "write, read"),
        ] {
            let error = Row::try_from(name.to_owned()).unwrap_err();
            assert!(error.contains(reason), "{name}: {error}");
        }
    }
}
