//! What `--fail-on` can ask for.

use std::str::FromStr;

use serde::Serialize;
use urxe_runtime::observe::journal::Misuse;

use super::quantity::{self, bytes};
use super::summary::Counts;
use super::text;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    /// Holds the fewest bytes that pass.
    NoTraffic(u64),
    Misuse,
    CqStall,
    ErrorCompletion,
    NoFault,
}

const ALL: [Check; 5] =
    [Check::NoTraffic(0), Check::Misuse, Check::CqStall, Check::ErrorCompletion, Check::NoFault];

#[derive(Clone)]
pub struct Checks(pub Vec<Check>);

#[derive(Serialize)]
pub struct Failure {
    pub check: &'static str,
    pub reason: String,
}

impl Check {
    fn name(self) -> &'static str {
        match self {
            Self::NoTraffic(_) => "no-traffic",
            Self::Misuse => "misuse",
            Self::CqStall => "cq-stall",
            Self::ErrorCompletion => "error-completion",
            Self::NoFault => "no-fault",
        }
    }

    fn parse(written: &str) -> Result<Self, String> {
        let (name, value) =
            written.split_once('=').map_or((written, None), |(name, value)| (name, Some(value)));
        let name = name.trim().to_lowercase().replace('_', "-");
        match (ALL.into_iter().find(|check| check.name() == name), value) {
            (Some(check), None) => Ok(check),
            (Some(Self::NoTraffic(_)), Some(size)) => quantity::size(size)
                .map(Self::NoTraffic)
                .ok_or_else(|| format!("{written:?} needs a size, such as no-traffic=1MB")),
            _ => Err(format!("{written:?} is no check: use {}", ALL.map(Self::name).join(", "))),
        }
    }

    /// Returns why a run with these counts fails this check, if it does.
    fn objection(self, counts: &Counts) -> Option<String> {
        let overruns = counts.misuse.get(&Misuse::CqOverrun).map_or(0, |overruns| overruns.count);
        match self {
            Self::NoTraffic(_) if counts.devices.is_empty() => Some("no process opened a device".into()),
            Self::NoTraffic(_) if !counts.has_traffic => {
                Some("a device was opened, but no message was sent or received".into())
            }
            Self::NoTraffic(least) if counts.traffic_bytes < least => Some(format!(
                "the devices carried {}, and {} are wanted",
                bytes(counts.traffic_bytes),
                bytes(least)
            )),
            Self::Misuse if !counts.misuse.is_empty() => {
                Some(text::misuse(counts).collect::<Vec<_>>().join("; "))
            }
            Self::CqStall if counts.cq_stalls > 0 => Some(format!(
                "completions had to wait for room in a full CQ ({}); poll sooner or enlarge it",
                counts.cq_stalls
            )),
            Self::CqStall if overruns > 0 => {
                Some(format!("a full CQ has overrun ({overruns}); poll sooner or enlarge it"))
            }
            Self::ErrorCompletion if !counts.work.error_completions.is_empty() => {
                Some(format!("{}; --log info gives the causes", text::errors(counts)))
            }
            Self::NoFault if counts.faults.named().next().is_none() => {
                Some("no fault struck; give --fault, raise its chances or run for longer".into())
            }
            _ => None,
        }
    }
}

impl FromStr for Checks {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts: Vec<_> =
            text.split([',', '\n']).map(str::trim).filter(|part| !part.is_empty()).collect();
        // An empty list is an error, lest `--fail-on "$UNSET"` make a job that checks nothing.
        parts.extend(parts.is_empty().then_some(""));
        parts.into_iter().map(Check::parse).collect::<Result<_, _>>().map(Self)
    }
}

pub fn failures(checks: impl Iterator<Item = Check>, counts: &Counts) -> Vec<Failure> {
    let mut checks: Vec<_> = checks.collect();
    checks.sort();
    checks.dedup();
    checks
        .into_iter()
        .filter_map(|check| Some(Failure { check: check.name(), reason: check.objection(counts)? }))
        .collect()
}
