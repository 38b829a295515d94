//! The parameters of an emulated link, and the parser for `--link`.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::row::{KIB, MIB, size_name};

const NAMED: [(&str, &str); 6] = [
    ("office", "rate=1G,rtt=0.2ms,queue=256K"),
    ("cloud", "rate=5G,rtt=0.5ms,queue=2M"),
    ("zones", "rate=5G,rtt=2ms,queue=2M"),
    ("cities", "rate=500M,rtt=20ms,queue=1280K"),
    ("lossy", "rate=500M,rtt=2ms,queue=256K,loss=0.1%"),
    ("slow", "rate=100M,rtt=1ms,queue=64K"),
];
const SWEEP: &str = "rate=500M,rtt=0.2ms/1ms/5ms/20ms/50ms";

/// The largest socket buffer that Linux grants, unless `rmem_max` and `wmem_max` have been raised.
const STOCK_BUFFER: u32 = 425_984;
/// In Mb/s. Faster links default to offload, since one core cannot relay their frames one by one.
const FASTEST_WITHOUT_OFFLOAD: f64 = 2000.0;
const MIN_DEFAULT_QUEUE: u32 = 256 * KIB;
/// Bounds the relay's memory use: it holds every frame that is queued or in flight.
const MAX_IN_FLIGHT: f64 = (512 * MIB) as f64;

const RATES: &[(&str, f64)] =
    &[("m", 1.0), ("mb/s", 1.0), ("mbit", 1.0), ("g", 1e3), ("gb/s", 1e3), ("gbit", 1e3)];
const TIMES: &[(&str, f64)] = &[("us", 1e-3), ("µs", 1e-3), ("ms", 1.0), ("s", 1e3)];
const SIZES: &[(&str, f64)] =
    &[("", 1.0), ("k", KIB as f64), ("kib", KIB as f64), ("m", MIB as f64), ("mib", MIB as f64)];

/// An emulated link. Both directions have the same parameters, and each has its own queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub name: String,
    pub mbit_per_s: f64,
    pub round_trip_ms: f64,
    pub queue_bytes: u32,
    pub loss_percent: f64,
    pub mtu: u32,
    /// If set, a TSO or GSO batch crosses as one unit, and is queued or lost whole.
    pub offload: bool,
    /// The cap on socket buffers in both hosts. `None` keeps the machine's own limits.
    pub buffer_bytes: Option<u32>,
}

/// A link whose settings are still being read.
#[derive(Default)]
struct Settings {
    mbit_per_s: Option<f64>,
    round_trips_ms: Vec<f64>,
    queue_bytes: Option<u32>,
    loss_percent: f64,
    mtu: Option<u32>,
    offload: Option<bool>,
    buffer_bytes: Option<Option<u32>>,
}

/// The links of one `--link`: names and settings, separated by commas. The settings apply to every name.
pub fn parse(text: &str) -> Result<Vec<Link>> {
    let spec = String::from_iter(text.to_lowercase().split_whitespace());
    links(&spec).with_context(|| format!("there is no link {text:?}"))
}

fn links(spec: &str) -> Result<Vec<Link>> {
    let (changes, names): (Vec<_>, Vec<_>) = words(spec).partition(|word| word.contains('='));
    let mut bases = Vec::new();
    for name in names {
        match (name, NAMED.iter().find(|(known, _)| *known == name)) {
            (_, Some(&named)) => bases.push(named),
            ("all", _) => bases.extend(NAMED),
            ("sweep", _) => bases.push((name, SWEEP)),
            _ => bail!("{name:?} is none of {}, all and sweep", NAMED.map(|(name, _)| name).join(", ")),
        }
    }
    if bases.is_empty() {
        bases.push(("", ""));
    }
    let mut links = Vec::new();
    for (name, base) in bases {
        let mut settings = Settings::default();
        words(&base.to_lowercase()).chain(changes.iter().copied()).try_for_each(|word| settings.set(word))?;
        let is_series = settings.round_trips_ms.len() > 1;
        let shown = changes.iter().copied().filter(|word| !(is_series && word.starts_with("rtt=")));
        let name = Vec::from_iter(words(name).chain(shown)).join(",");
        ensure!(
            !settings.round_trips_ms.is_empty(),
            "give a name, or at least rate and rtt: rate=1G,rtt=2ms"
        );
        for &round_trip in &settings.round_trips_ms {
            let name = if is_series { format!("{name},rtt={round_trip}ms") } else { name.clone() };
            links.push(settings.link(name, round_trip)?);
        }
    }
    Ok(links)
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').filter(|word| !word.is_empty())
}

impl Settings {
    fn set(&mut self, word: &str) -> Result<()> {
        let (key, value) = word.split_once('=').unwrap_or_default();
        let size = |range| quantity(value, SIZES, range).map(|bytes| bytes as u32);
        match key {
            "rate" => {
                let rate = quantity(value, RATES, 1.0..=100e3);
                self.mbit_per_s = Some(rate.context("rate goes from 1M to 100G")?);
            }
            "rtt" => {
                let times = value.split('/').map(|time| quantity(time, TIMES, 0.0..=1000.0));
                self.round_trips_ms = times.collect::<Option<_>>().context("rtt goes from 0ms to 1s")?;
            }
            "queue" => {
                self.queue_bytes = Some(size(1024.0..=MAX_IN_FLIGHT).context("queue goes from 1K to 512M")?)
            }
            "loss" => {
                self.loss_percent =
                    quantity(value, &[("%", 1.0)], 0.0..=20.0).context("loss goes from 0% to 20%")?;
            }
            "mtu" => self.mtu = Some(size(1280.0..=9000.0).context("mtu goes from 1280 to 9000")?),
            "offload" if value == "on" || value == "off" => self.offload = Some(value == "on"),
            "offload" => bail!("offload is on or off"),
            "buffers" if value == "host" => self.buffer_bytes = Some(None),
            "buffers" => {
                let bytes =
                    size(65536.0..=MAX_IN_FLIGHT).context("buffers goes from 64K to 512M, or is host")?;
                self.buffer_bytes = Some(Some(bytes));
            }
            _ => bail!("{key:?} is none of rate, rtt, queue, loss, mtu, offload and buffers"),
        }
        Ok(())
    }

    fn link(&self, name: String, round_trip_ms: f64) -> Result<Link> {
        let mbit_per_s = self.mbit_per_s.context("give a rate too, such as rate=1G")?;
        let bandwidth_delay = mbit_per_s * round_trip_ms * 125.0;
        let queue_bytes = self.queue_bytes.unwrap_or((bandwidth_delay as u32).max(MIN_DEFAULT_QUEUE));
        ensure!(
            bandwidth_delay / 2.0 + f64::from(queue_bytes) <= MAX_IN_FLIGHT,
            "it would hold more than 512 MiB each way: lower its rate, rtt or queue"
        );
        Ok(Link {
            name,
            mbit_per_s,
            round_trip_ms,
            queue_bytes,
            loss_percent: self.loss_percent,
            mtu: self.mtu.unwrap_or(1500),
            offload: self.offload.unwrap_or(mbit_per_s > FASTEST_WITHOUT_OFFLOAD),
            buffer_bytes: self.buffer_bytes.unwrap_or(Some(STOCK_BUFFER)),
        })
    }
}

/// Parses a number with one of `units`, which must lie in `range`. Zero needs no unit.
fn quantity(text: &str, units: &[(&str, f64)], range: RangeInclusive<f64>) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(|c| !matches!(c, '0'..='9' | '.')).unwrap_or(text.len()));
    let scale = units.iter().find(|(name, _)| *name == unit || text == "0")?.1;
    Some(number.parse::<f64>().ok()? * scale).filter(|value| range.contains(value))
}

impl Link {
    pub fn round_trip(&self) -> Duration {
        Duration::from_secs_f64(self.round_trip_ms / 1e3)
    }

    pub fn time_to_send(&self, bytes: u32) -> Duration {
        Duration::from_nanos((f64::from(bytes) * 8e3 / self.mbit_per_s).round() as u64)
    }

    /// The round trip when the queue of one direction is full.
    pub fn loaded_round_trip(&self) -> Duration {
        self.round_trip() + self.time_to_send(self.queue_bytes)
    }

    pub fn is_lossy(&self) -> bool {
        self.loss_percent > 0.0
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, mbit_per_s, round_trip_ms, loss_percent, .. } = self;
        let queue = size_name(self.queue_bytes);
        let unit = if self.offload { "batch" } else { "frame" };
        write!(f, "{name}: {mbit_per_s} Mb/s, a round trip of {round_trip_ms} ms, a queue of {queue}")?;
        write!(f, " and {loss_percent}% loss, {unit} by {unit}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(spec: &str) -> Vec<String> {
        parse(spec).unwrap().iter().map(Link::to_string).collect()
    }

    #[test]
    fn settings_change_every_named_link_and_work_as_people_type_them() {
        assert_eq!(
            described(" Cloud, LOSS = 1 %,slow,\r\n"),
            [
                "cloud,loss=1%: 5000 Mb/s, a round trip of 0.5 ms, a queue of 2M and 1% loss, batch by batch",
                "slow,loss=1%: 100 Mb/s, a round trip of 1 ms, a queue of 64K and 1% loss, frame by frame",
            ]
        );
        assert_eq!(described("all").len(), 6);
        let buffers =
            ["slow", "slow,buffers=1M", "slow,buffers=host"].map(|spec| parse(spec).unwrap()[0].buffer_bytes);
        assert_eq!(buffers, [Some(425_984), Some(MIB), None]);
    }

    #[test]
    fn each_round_trip_of_a_series_is_a_link_whose_queue_holds_one_round_trip() {
        let links = parse("rate=1Gb/s,rtt=500us/40ms").unwrap();
        let links = Vec::from_iter(links.iter().map(|link| (&*link.name, link.queue_bytes)));
        assert_eq!(links, [("rate=1gb/s,rtt=0.5ms", 256 * KIB), ("rate=1gb/s,rtt=40ms", 5_000_000)]);
    }

    #[test]
    fn a_wrong_link_is_refused_with_the_way_out() {
        for (spec, reason) in [
            ("", "rate=1G,rtt=2ms"),
            ("moon", "office, cloud"),
            ("rtt=1ms", "give a rate"),
            ("slow,rate=100", "1M to 100G"),
            ("slow,rtt=-1ms", "0ms to 1s"),
            ("slow,rtt=1ms/", "0ms to 1s"),
            ("slow,loss=0.01", "0% to 20%"),
            ("slow,queue=nan", "1K to 512M"),
            ("slow,offload=é", "on or off"),
            ("slow,jitter=1ms", "none of rate"),
            ("rate=100G,rtt=1s", "512 MiB"),
        ] {
            let error = format!("{:#}", parse(spec).unwrap_err());
            assert!(error.contains(reason), "{spec}: {error}");
        }
    }
}
