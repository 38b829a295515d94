//! The results of a run. This is also the format of `--json`.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::case::Case;
use super::inventory::Machine;
use super::link::Link;
use super::ratio::Ratio;
use super::sample::Sample;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub machine: Machine,
    pub peer: Option<Machine>,
    /// How the machine was virtualised, with `--vm`.
    pub guest: Option<String>,
    /// The emulated link, with `--link`.
    pub link: Option<Link>,
    pub seconds: u32,
    pub notes: Vec<String>,
    pub results: Vec<Measurement>,
    pub ratios: Vec<Ratio>,
    /// With `--vm`, the same run again with each end in a guest of its own.
    pub two_guests: Option<Box<Report>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Measurement {
    #[serde(flatten)]
    pub case: Case,
    pub message_bytes: u32,
    /// Absent if any round failed.
    pub median: Option<Sample>,
    pub rounds: Vec<Sample>,
    pub error: Option<String>,
}

impl Report {
    /// Returns this report, followed by the nested two-guest report if there is one.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.two_guests.as_deref())
    }

    pub fn median(&self, case: Case) -> Option<Sample> {
        self.results.iter().find(|result| result.case == case)?.median
    }

    /// Describes the link, the machines and the rounds, as pairs of label and text.
    pub fn details(&self) -> Vec<(&'static str, String)> {
        let describe = |Machine { cpu, cores, linux, netdev, mtu, urxe }: &Machine| {
            format!("{cpu}, {cores} cores, Linux {linux}, {netdev} with MTU {mtu}, urxe {urxe}")
        };
        let rounds = self.results.iter().map(|result| result.rounds.len()).max().unwrap_or(0);
        let guests = if self.peer.is_some() { "Two guests" } else { "One guest" };
        let details = [
            ("Link", self.link.as_ref().map(Link::to_string)),
            ("Machine", Some(describe(&self.machine))),
            ("Peer", self.peer.as_ref().map(describe)),
            (guests, self.guest.as_ref().map(|guest| format!("{guest}. Only the ratios mean anything."))),
            ("Rounds", Some(format!("{rounds}, of {} s a run", self.seconds))),
        ];
        details.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
    }
}

impl Measurement {
    pub fn new(case: Case) -> Self {
        Self { case, message_bytes: case.row.size(), median: None, rounds: Vec::new(), error: None }
    }

    pub fn add(&mut self, sample: Result<Sample>) {
        match sample {
            Ok(sample) => self.rounds.push(sample),
            Err(error) => self.error = Some(format!("{error:#}")),
        }
        self.median = Sample::median(&self.rounds).filter(|_| self.error.is_none());
    }

    /// Returns (max - min) / median over the rounds, of latency if it was measured and otherwise of rate.
    pub fn spread(&self) -> Option<f64> {
        let figure = |sample: &Sample| sample.latency_us().unwrap_or(sample.messages_per_s);
        let figures = || self.rounds.iter().map(figure);
        let range = figures().reduce(f64::max)? - figures().reduce(f64::min)?;
        (self.rounds.len() > 1).then_some(range / figure(&self.median?))
    }
}
