//! The language of `--fault`.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use super::Direction;
use super::kind::Kind;
use crate::{Error, EventKind};

const MOST_PARTS: usize = 256;
const LONGEST_TIME: Duration = Duration::from_secs(24 * 60 * 60);

/// Faults for a device to inject, parsed from text such as `loss=1%, drop=ack:3`. The default is `none`.
///
/// | Part | Effect |
/// |---|---|
/// | `loss=1%`, `duplicate=1%`, `reorder=1%`, `corrupt=1%` | Affects each packet with that probability |
/// | `delay=5ms`, `delay=1ms-5ms` | Holds every packet back |
/// | `drop=ack:3`, `drop=send:1-4` | Drops those packets of a kind, counted from 1 |
/// | `direction=out`, `in`, `both` | Whether the above act on packets sent (the default) or received |
/// | `fail-qp=100`, `fail-qp=2:100` | Each QP, or the second one made, fails after 100 send requests |
/// | `cut=500ms@2s`, `cut=1s@100 packets` | Takes the link down for a while |
/// | `event=port-error@2s` | Raises that, `port-active`, `gid-change` or `device-fatal` |
/// | `remove@2s`, `plug@3s` | Takes the device away, as a hot unplug does; brings it back |
/// | `device=rxe1`, `peer=192.0.2.7` | Limits every other fault to that device, or to traffic with that peer |
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Faults {
    pub(super) loss: Chance,
    pub(super) duplicate: Chance,
    pub(super) reorder: Chance,
    pub(super) corrupt: Chance,
    /// The shortest and the longest delay.
    pub(super) delay: (Duration, Duration),
    pub(super) drops: Vec<(Kind, RangeInclusive<u64>)>,
    directions: Option<Directions>,
    devices: Vec<String>,
    peers: Vec<IpAddr>,
    pub(super) failures: Vec<Failure>,
    pub(super) incidents: Vec<(Trigger, Incident)>,
    /// The parts as they were written, in lower case and without spaces.
    parts: Vec<String>,
}

/// A probability, in units of 2⁻³².
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Chance(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Directions {
    Out,
    In,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Failure {
    /// The QP to fail, counted from 1 in order of creation. `None` means every QP.
    pub qp: Option<u64>,
    pub after: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trigger {
    After(Duration),
    Packets(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Incident {
    Cut(Duration),
    Event(EventKind),
    Removal,
    Plugging,
}

/// The error says what to write instead.
type Parsed<T> = Result<T, String>;
type Setter = fn(&mut Faults, &str) -> Parsed<()>;

const SETTERS: [(&str, Setter); 14] = [
    ("loss", |faults, text| chance(text).map(|chance| faults.loss = chance)),
    ("duplicate", |faults, text| chance(text).map(|chance| faults.duplicate = chance)),
    ("reorder", |faults, text| chance(text).map(|chance| faults.reorder = chance)),
    ("corrupt", |faults, text| chance(text).map(|chance| faults.corrupt = chance)),
    ("delay", |faults, text| range(text, time).map(|range| faults.delay = range.into_inner())),
    ("direction", |faults, text| choose(text, &DIRECTIONS).map(|chosen| faults.directions = Some(chosen))),
    ("drop", |faults, text| targets(text).map(|targets| faults.drops.push(targets))),
    ("fail-qp", |faults, text| failure(text).map(|failure| faults.failures.push(failure))),
    ("cut", |faults, text| faults.schedule(text, |length| time(length).map(Incident::Cut))),
    ("event", |faults, text| faults.schedule(text, |name| choose(name, &EVENTS).map(Incident::Event))),
    ("remove", |faults, text| faults.schedule(text, |rest| bare("remove", rest, Incident::Removal))),
    ("plug", |faults, text| faults.schedule(text, |rest| bare("plug", rest, Incident::Plugging))),
    ("device", |faults, text| device(text).map(|name| faults.devices.push(name))),
    ("peer", |faults, text| peer(text).map(|address| faults.peers.push(address))),
];
const REPEATABLE: [&str; 8] = ["drop", "fail-qp", "cut", "event", "remove", "plug", "device", "peer"];
/// These parts limit every other fault in the spec to a device or a peer.
const SCOPES: [&str; 2] = ["device=", "peer="];

const DIRECTIONS: [(&str, Directions); 3] =
    [("out", Directions::Out), ("in", Directions::In), ("both", Directions::Both)];
const EVENTS: [(&str, EventKind); 4] = [
    ("port-error", EventKind::PortError),
    ("port-active", EventKind::PortActive),
    ("gid-change", EventKind::GidChange),
    ("device-fatal", EventKind::DeviceFatal),
];

impl Faults {
    /// Returns true if there are no faults.
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// Returns the faults that apply to the device with this name.
    #[doc(hidden)]
    pub fn on(&self, device: &str) -> Self {
        let is_meant =
            self.devices.is_empty() || self.devices.iter().any(|name| name.eq_ignore_ascii_case(device));
        if is_meant { self.clone() } else { Self::default() }
    }

    /// Fails if a `device=` part names a device that is not among `names`.
    #[doc(hidden)]
    pub fn ensure_devices(&self, names: &[&str]) -> Result<(), Error> {
        let unknown =
            self.devices.iter().find(|wanted| !names.iter().any(|name| name.eq_ignore_ascii_case(wanted)));
        let advice = format!("use one of {}", names.join(", "));
        unknown.map_or(Ok(()), |name| Err(wrong(&format!("device={name}"), &advice)))
    }

    #[doc(hidden)]
    pub fn may_befall_arrivals(&self) -> bool {
        self.acts(Direction::In) || !self.incidents.is_empty()
    }

    pub(super) fn is_for_all_peers(&self) -> bool {
        self.peers.is_empty()
    }

    #[inline]
    pub(super) fn is_for_peer(&self, peer: IpAddr) -> bool {
        self.is_for_all_peers() || self.peers.contains(&peer)
    }

    /// Returns true if per-packet faults apply in `direction`.
    #[inline]
    pub(super) fn acts(&self, direction: Direction) -> bool {
        self.directions.unwrap_or(Directions::Out).include(direction)
    }

    /// Returns true if a cut affects this traffic. A link goes down both ways, but a cut that is limited to a
    /// peer honours `direction=`.
    pub(super) fn cuts(&self, direction: Direction, peer: IpAddr) -> bool {
        self.is_for_all_peers()
            || self.is_for_peer(peer) && self.directions.unwrap_or(Directions::Both).include(direction)
    }

    fn add(&mut self, written: &str) -> Parsed<()> {
        let written: String = written.split_whitespace().collect();
        let part = match written.split_once('=') {
            Some((name, device)) if name.eq_ignore_ascii_case("device") => format!("device={device}"),
            _ => written.to_lowercase().replace('_', "-"),
        };
        let (name, value) = part.split_at(part.find(['=', '@']).unwrap_or(part.len()));
        let value = value.strip_prefix('=').unwrap_or(value);
        let set = choose(name, &SETTERS)?;
        if value.contains('=') {
            return Err("put a comma between two faults".into());
        }
        if self.parts.len() == MOST_PARTS {
            return Err(format!("give {MOST_PARTS} faults at most"));
        }
        if !REPEATABLE.contains(&name)
            && self.parts.iter().any(|old| old.split(['=', '@']).next() == Some(name))
        {
            return Err(format!("give {name} only once"));
        }
        set(self, value)?;
        self.parts.push(part);
        Ok(())
    }

    /// Checks the rules that involve more than one part.
    fn check_whole(&self) -> Result<(), Error> {
        let is_scope = |part: &&String| SCOPES.iter().any(|scope| part.starts_with(scope));
        if let Some(scope) = self.parts.first().filter(|_| self.parts.iter().all(|part| is_scope(&part))) {
            return Err(wrong(scope, "it only says where; add what, such as loss=100%"));
        }
        let of_device = self
            .parts
            .iter()
            .find(|part| ["event", "remove", "plug"].iter().any(|name| part.starts_with(name)));
        let of_device = of_device.filter(|_| !self.is_for_all_peers());
        of_device.map_or(Ok(()), |part| Err(wrong(part, "it befalls a whole device; leave out peer")))
    }

    fn schedule(&mut self, text: &str, incident: fn(&str) -> Parsed<Incident>) -> Parsed<()> {
        let (what, when) = text.split_once('@').unwrap_or((text, "0s"));
        let incident = incident(what)?;
        let trigger = match when.strip_suffix("packets").or(when.strip_suffix("packet")) {
            Some(count) => ordinal(count).map(Trigger::Packets),
            None => time(when).map(Trigger::After),
        };
        self.incidents.push((trigger.map_err(|_| "say when as @2s or @100packets")?, incident));
        Ok(())
    }
}

impl FromStr for Faults {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut faults = Self::default();
        let parts: Vec<_> = text.split([',', '\n']).map(str::trim).filter(|part| !part.is_empty()).collect();
        for part in &parts {
            match part.eq_ignore_ascii_case("none") {
                true if parts.len() == 1 => {}
                true => return Err(wrong(part, "give it alone")),
                false => faults.add(part).map_err(|advice| wrong(part, &advice))?,
            }
        }
        faults.check_whole().map(|()| faults)
    }
}

fn wrong(part: &str, advice: &str) -> Error {
    let part: String = part.chars().take(60).collect();
    Error::new(libc::EINVAL, format!("the fault {part:?} is wrong: {advice}"))
}

impl Directions {
    #[inline]
    fn include(self, direction: Direction) -> bool {
        !matches!((self, direction), (Self::Out, Direction::In) | (Self::In, Direction::Out))
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.parts.join(","))
    }
}

fn choose<T: Copy>(name: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(known, _)| *known == name);
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        format!("use one of {}", choices.iter().map(|&(known, _)| known).collect::<Vec<_>>().join(", "))
    })
}

/// Parses a percentage. The `%` is required, since 0.5 could mean 50% or 0.5%.
fn chance(text: &str) -> Parsed<Chance> {
    let percent = text.strip_suffix('%').and_then(|number| number.parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
    let share = percent.ok_or("give a chance from 0% to 100%, such as 0.5%")? / 100.0;
    Ok(Chance((share * (1u64 << 32) as f64).ceil() as u64))
}

fn time(text: &str) -> Parsed<Duration> {
    [("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0)]
        .into_iter()
        .find_map(|(unit, seconds)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds))
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|&time| time <= LONGEST_TIME)
        .ok_or_else(|| "give a time of up to a day in us, ms or s, such as 5ms".into())
}

fn ordinal(text: &str) -> Parsed<u64> {
    text.parse().ok().filter(|&number| number > 0).ok_or_else(|| "count from 1".into())
}

fn range<T: PartialOrd>(text: &str, end: fn(&str) -> Parsed<T>) -> Parsed<RangeInclusive<T>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(end(first)?..=end(last)?).filter(|range| !range.is_empty()).ok_or("put the lower end first".into())
}

fn targets(text: &str) -> Parsed<(Kind, RangeInclusive<u64>)> {
    let (kind, which) = text.split_once(':').ok_or("give a kind of packet and which one, such as ack:3")?;
    Ok((choose(kind, &Kind::NAMES)?, range(which, ordinal)?))
}

fn failure(text: &str) -> Parsed<Failure> {
    let (qp, after) = text.split_once(':').map_or((None, text), |(qp, after)| (Some(qp), after));
    let after = after.parse().map_err(|_| "give the number of requests that succeed, such as 100")?;
    Ok(Failure { qp: qp.map(ordinal).transpose()?, after })
}

/// Parses an incident that takes no value.
fn bare(name: &str, value: &str, incident: Incident) -> Parsed<Incident> {
    value.is_empty().then_some(incident).ok_or_else(|| format!("write {name}, or say when as {name}@2s"))
}

fn device(text: &str) -> Parsed<String> {
    (!text.is_empty()).then(|| text.into()).ok_or_else(|| "give a device's name, such as rxe1".into())
}

fn peer(text: &str) -> Parsed<IpAddr> {
    let address =
        text.trim_matches(['[', ']']).parse::<IpAddr>().ok().filter(|address| !address.is_unspecified());
    address
        .map(|address| address.to_canonical())
        .ok_or_else(|| "give an IP address, such as 127.0.0.2".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_spaces_do_not_matter() {
        let clean = "loss=0.5%,delay=1ms-2ms,drop=read-response:3,cut=1s@10packets";
        let typed = " LOSS = 0.5 % ,Delay=1 ms - 2 MS\r\ndrop = Read_Response : 3,, cut=1s @ 10 packets\r\n";
        assert_eq!(typed.parse::<Faults>(), clean.parse());
        assert_eq!(typed.parse::<Faults>().unwrap().to_string(), clean);
    }

    #[test]
    fn a_wrong_part_is_named_with_the_way_out() {
        for (part, advice) in [
            ("los=1%", "one of loss, duplicate"),
            ("loss", "0% to 100%"),
            ("loss=0.5", "0% to 100%"),
            ("loss=101%", "0% to 100%"),
            ("loss=NaN%", "0% to 100%"),
            ("loss=1% delay=1ms", "comma"),
            ("corrupt=2%", "only once"),
            ("delay=5", "us, ms or s"),
            ("delay=1e300s", "up to a day"),
            ("delay=2ms-1ms", "lower end"),
            ("drop=ack", "such as ack:3"),
            ("drop=ack:0", "from 1"),
            ("drop=syn:1", "one of any, send"),
            ("fail-qp=soon", "number of requests"),
            ("cut=1s@later", "@2s"),
            ("event=fire", "port-error"),
            ("direction=up", "out, in, both"),
            ("remove=rxe0", "remove@2s"),
            ("plug=rxe0", "plug@2s"),
            ("device=", "such as rxe1"),
            ("peer=localhost", "IP address"),
            ("none", "alone"),
        ] {
            let error = format!("corrupt=1%, {part} ,reorder=1%").parse::<Faults>().unwrap_err().to_string();
            assert!(error.contains(&format!("{part:?}")) && error.contains(advice), "{error}");
        }
    }

    #[test]
    fn a_scope_needs_a_fault_that_it_can_hold() {
        let error = |text: &str| text.parse::<Faults>().unwrap_err().to_string();
        assert!(error("device=rxe0, peer=::1").contains("add what"));
        assert!(error("peer=::1, remove@1s").contains("\"remove@1s\" is wrong: it befalls a whole device"));
        assert_eq!(" None\r\n".parse(), Ok(Faults::default()));
    }

    #[test]
    fn a_devices_name_stays_as_it_is() {
        let faults: Faults = "Device = mlx5_0, LOSS=1%".parse().unwrap();
        assert_eq!(faults.on("MLX5_0").to_string(), "device=mlx5_0,loss=1%");
        assert!(faults.on("mlx5-0").is_empty() && faults.ensure_devices(&["rxe0"]).is_err());
    }

    #[test]
    fn too_many_parts_are_refused() {
        assert!("drop=ack:1,".repeat(MOST_PARTS).parse::<Faults>().is_ok());
        assert!("drop=ack:1,".repeat(MOST_PARTS + 1).parse::<Faults>().is_err());
    }
}
