//! Maps QP numbers to lanes, and multicast groups to their QPs.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use super::QpId;
use rxe_core::{Limits, NumberMap, Qpn, Result, Secrets, ensure};

/// A destroyed QP's number is reused only after this many more have been destroyed. Its peer may still send
/// to it, and a connection manager rejects it as stale for some seconds.
const QUARANTINE: usize = 8192;

#[derive(Default)]
pub(super) struct Directory {
    ranges: Vec<Range<u32>>,
    /// How many numbers the ranges hold.
    numbers: usize,
    /// The lane of each QP number. Numbers in quarantine stay in this map.
    lanes: NumberMap<Qpn, u8>,
    quarantine: VecDeque<Qpn>,
    groups: HashMap<IpAddr, Vec<QpId>>,
    /// The contents of `groups`, ordered by QP.
    memberships: BTreeSet<(Qpn, IpAddr)>,
}

impl Directory {
    /// Allocates a random free QP number.
    pub fn add(
        &mut self,
        lane: usize,
        most: u32,
        secrets: &Secrets,
        more: impl FnOnce() -> Result<Range<u32>>,
    ) -> Result<Qpn> {
        ensure!(
            self.lanes.len() - self.quarantine.len() < most as usize,
            ENOMEM,
            "the device has its {most} QPs; destroy some"
        );
        // Keep a quarter of the numbers free, so that a random draw soon finds one.
        if self.lanes.len() >= self.numbers * 3 / 4 {
            let range = more()?;
            self.numbers += range.len();
            self.ranges.push(range);
        }
        loop {
            let range = &self.ranges[secrets.draw() as usize % self.ranges.len()];
            let qpn = Qpn::new(range.start + secrets.draw() % range.len() as u32);
            if let Entry::Vacant(entry) = self.lanes.entry(qpn) {
                entry.insert(lane as u8);
                return Ok(qpn);
            }
        }
    }

    /// Quarantines a QP's number, and returns the multicast groups that the QP was in.
    pub fn remove(&mut self, qpn: Qpn) -> Vec<IpAddr> {
        if self.quarantine.len() == QUARANTINE
            && let Some(oldest) = self.quarantine.pop_front()
        {
            self.lanes.remove(&oldest);
        }
        self.quarantine.push_back(qpn);
        let own = self
            .memberships
            .range((qpn, Ipv4Addr::UNSPECIFIED.into())..)
            .take_while(|(member, _)| *member == qpn);
        let groups: Vec<_> = own.map(|&(_, group)| group).collect();
        groups.iter().for_each(|&group| self.leave(qpn, group));
        groups
    }

    pub fn has_range_of(&self, qpn: Qpn) -> bool {
        self.ranges.iter().any(|range| range.contains(&qpn.get()))
    }

    pub fn lane(&self, qpn: Qpn) -> Option<usize> {
        self.lanes.get(&qpn).map(|&lane| lane.into())
    }

    pub fn members(&self, group: IpAddr) -> &[QpId] {
        self.groups.get(&group).map_or(&[], Vec::as_slice)
    }

    pub fn attach(&mut self, id: QpId, group: IpAddr, limits: &Limits) -> Result<bool> {
        let members = self.members(group);
        if members.contains(&id) {
            return Ok(false);
        }
        let (groups, qps) = (limits.multicast_groups, limits.multicast_qps);
        ensure!(members.len() < qps as usize, ENOMEM, "group {group} has its {qps} QPs");
        ensure!(
            !members.is_empty() || self.groups.len() < groups as usize,
            ENOMEM,
            "the device is in its {groups} groups"
        );
        self.groups.entry(group).or_default().push(id);
        self.memberships.insert((id.qpn, group));
        Ok(true)
    }

    pub fn detach(&mut self, id: QpId, group: IpAddr) -> Result<()> {
        ensure!(self.members(group).contains(&id), EINVAL, "QP {} is not attached to {group}", id.qpn);
        self.leave(id.qpn, group);
        Ok(())
    }

    fn leave(&mut self, qpn: Qpn, group: IpAddr) {
        self.memberships.remove(&(qpn, group));
        let members = self.groups.entry(group).or_default();
        members.retain(|member| member.qpn != qpn);
        if members.is_empty() {
            self.groups.remove(&group);
        }
    }
}
