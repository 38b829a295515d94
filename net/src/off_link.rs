//! Finds out that a link-local GID is used towards a peer behind a router, which a program sees only as silence.
//!
//! The routing table says so of a peer with a routed address. A link-local peer is taken to be on the link, and the
//! only sign is that it leaves neighbour discovery unanswered once there are packets for it.

use std::collections::HashSet;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use crate::netlink::Client;
use crate::{Link, Setting};

/// The time between checks. Together with [`DISCOVERY_TIMEOUT`] it is short enough for the warning to come before a QP
/// with the usual timeout of 0.5 s fails.
const INTERVAL: Duration = Duration::from_millis(100);
/// How long neighbour discovery may go unanswered.
const DISCOVERY_TIMEOUT: Duration = Duration::from_millis(190);
/// How long a peer is watched while nothing is sent to it.
const WATCH_TIME: Duration = Duration::from_secs(10);
/// Only this many peers are ever checked, since a wrong choice of GID shows among the first.
const MAX_PEERS: usize = 256;

struct Watched {
    peer: Ipv6Addr,
    since: Instant,
    unanswered_since: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct OffLinkCheck {
    seen: HashSet<Ipv6Addr>,
    watched: Vec<Watched>,
    due: Option<Instant>,
    has_warned: bool,
}

impl OffLinkCheck {
    /// Returns whether `peer` is new, so that [`Self::run`] has work.
    pub fn add(&mut self, peer: Ipv6Addr, now: Instant) -> bool {
        let is_new = !self.has_warned && self.seen.len() < MAX_PEERS && self.seen.insert(peer);
        if is_new {
            self.watched.push(Watched { peer, since: now, unanswered_since: None });
            self.due.get_or_insert(now + INTERVAL);
        }
        is_new
    }

    /// Checks the watched peers if a check is due, and returns the time of the next one.
    pub fn run(&mut self, now: Instant, link: &Link) -> Option<Instant> {
        if self.due? <= now {
            if let Some(finding) = self.find(now, link) {
                tracing::warn!("{finding}: {}", way_out(link));
                self.has_warned = true;
                self.watched.clear();
            }
            self.due = (!self.watched.is_empty()).then(|| now + INTERVAL);
        }
        self.due
    }

    fn find(&mut self, now: Instant, link: &Link) -> Option<String> {
        let mut netlink = Client::open().ok();
        let table = netlink.as_mut().and_then(|netlink| netlink.neighbour_table(link.ifindex).ok());
        let (table, mut finding) = (table.unwrap_or_default(), None);
        self.watched.retain_mut(|Watched { peer, since, unanswered_since }| {
            if !peer.is_unicast_link_local() {
                if netlink.as_mut().and_then(|netlink| netlink.gateway((*peer).into(), None, link.ifindex)).is_some() {
                    finding = Some(format!("the peer {peer} is behind a router, which forwards nothing from a link-local GID"));
                }
                return false;
            }
            match table.iter().find(|entry| entry.ip == *peer) {
                Some(entry) if !entry.is_unanswered() => return false,
                Some(_) if now - *unanswered_since.get_or_insert(now) >= DISCOVERY_TIMEOUT => {
                    finding = Some(format!(
                        "the peer's link-local GID {peer} does not answer on {}, so its host is down or behind a router",
                        link.name
                    ));
                }
                _ => {}
            }
            now - *since < WATCH_TIME
        });
        finding
    }
}

fn way_out(link: &Link) -> String {
    match link.gids().find(|&(_, gid)| !crate::gids::is_link_local(gid)) {
        Some((index, gid)) => {
            let advice =
                format!("to cross a router, use GID index {index} ({gid}) here and the like at the peer");
            match gid.is_ipv4() {
                true => {
                    format!("{advice}, or {} at both if the program always takes index 0", Setting::Ipv4Gid0)
                }
                false => advice,
            }
        }
        None => format!("to cross a router, give {} an address that is not link-local", link.name),
    }
}
