//! What the kernel would know of a device's port, in any process and with the device open or not.

use std::collections::BTreeMap;
use std::env;
use std::net::IpAddr;

use urxe::verbs::Counters;
use urxe_runtime::observe::journal::{self, Subject};
use urxe_runtime::observe::stat::{self, Report};
use urxe_verbs::context::Context;
use urxe_verbs::device::{self, Device};

pub struct Port {
    pub netdev: String,
    pub ifindex: u32,
    pub active: bool,
    pub gids: Vec<IpAddr>,
    /// 0 if the port has none.
    pub lid: u16,
}

impl Port {
    /// Asks the device if this process has it open, since an open device leaves out an address that it cannot bind.
    pub fn of(listed @ Device { device, .. }: &Device) -> Self {
        if let Some(port) = Context::any_of(listed).and_then(|open| open.context.port().ok()) {
            return Self {
                netdev: port.netdev,
                ifindex: port.ifindex,
                active: port.active,
                gids: port.gids,
                lid: port.lid,
            };
        }
        match device.link() {
            Ok(link) => Self {
                lid: link.lid(),
                netdev: link.name,
                ifindex: link.ifindex,
                active: link.up,
                gids: link.addresses,
            },
            Err(_) => Self {
                netdev: device.netdev().unwrap_or("lo").into(),
                ifindex: 0,
                active: false,
                gids: Vec::new(),
                lid: 0,
            },
        }
    }
}

/// Whether `report` comes from a process that has this device open.
pub fn is_of(report: &Report, Device { device, .. }: &Device) -> bool {
    report.name == device.name()
        && report.details.as_ref().map(|details| details.udp_port) == device::udp_port()
}

/// A port's counters, over all processes.
pub struct Counts {
    pub by_name: BTreeMap<String, u64>,
    pub sent_bytes: u64,
    pub rcvd_bytes: u64,
}

impl Counts {
    pub fn zero() -> Self {
        Self::from_counters(&Counters::default())
    }

    fn from_counters(counters: &Counters) -> Self {
        let by_name = counters.iter().map(|(name, count)| (name.into(), count)).collect();
        Self { by_name, sent_bytes: counters.totals.sent_bytes, rcvd_bytes: counters.totals.rcvd_bytes }
    }

    /// Reads the run's journal, which also covers the processes that have ended. Without a journal, this asks the
    /// processes that have the device open.
    pub fn of(listed: &Device) -> Self {
        let entries =
            env::var_os(journal::VARIABLE).and_then(|directory| journal::read(directory.as_ref()).ok());
        let mut sum = Counters::default();
        for entry in entries.iter().flatten() {
            if matches!(&entry.label.subject, Subject::Counters(name) if name == listed.device.name()) {
                sum.add(&entry.counters());
            }
        }
        let mut counts = Self::from_counters(&sum);
        if entries.is_none() {
            let reports =
                stat::reports().unwrap_or_default().into_iter().filter(|report| is_of(report, listed));
            reports.filter_map(|report| report.details).for_each(|details| counts.add(details.snapshot));
        }
        counts
    }

    fn add(&mut self, snapshot: stat::Snapshot) {
        self.by_name.iter_mut().for_each(|(name, sum)| *sum += snapshot.counters.get(name).unwrap_or(&0));
        self.sent_bytes += snapshot.work.sent_bytes;
        self.rcvd_bytes += snapshot.work.rcvd_bytes;
    }
}
