//! The rows of `urxe stat` that show round trips and congestion control for each peer.

use std::cmp::Reverse;
use std::time::Duration;

use urxe_runtime::observe::stat::{DirectionSnapshot, Limit, PeerSnapshot};

pub const HEADING: [&str; 12] = [
    "PEER",
    "QPS",
    "RESENDS",
    "RTT",
    "MIN_RTT",
    "WAY",
    "CWND",
    "FLOW_WND",
    "IN_FLIGHT",
    "RATE",
    "RESENT",
    "LIMIT",
];

/// Returns one row for each direction that has carried data, the busiest first.
pub fn rows(peers: &[PeerSnapshot]) -> Vec<[String; HEADING.len()]> {
    let directions = peers.iter().flat_map(|peer| [(peer, "send", &peer.send), (peer, "read", &peer.read)]);
    let mut used: Vec<_> =
        directions.filter(|(.., it)| it.pacing_rate.is_some() || it.in_flight > 0).collect();
    used.sort_by_key(|(.., direction)| Reverse((direction.in_flight, direction.delivery_rate)));
    used.into_iter().map(|(peer, way, direction)| row(peer, way, direction)).collect()
}

fn row(peer: &PeerSnapshot, way: &str, direction: &DirectionSnapshot) -> [String; HEADING.len()] {
    let time = |micros: Option<u64>| {
        micros.map(|micros| format!("{:.1?}", Duration::from_micros(micros))).unwrap_or_default()
    };
    let size = |bytes: u64| format!("{:.1}K", bytes as f64 / 1024.0);
    let limit = match direction.limit {
        Limit::Program => "program",
        Limit::Congestion if direction.slow_start => "slow start",
        Limit::Congestion => "congestion",
        Limit::Receiver => "receiver",
        Limit::Other => "other",
    };
    [
        peer.address.to_string(),
        peer.qps.to_string(),
        if peer.selective { "selective" } else { "go-back-N" }.into(),
        time(peer.rtt_us),
        time(peer.min_rtt_us),
        way.into(),
        size(direction.congestion_window),
        size(direction.flow_window),
        size(direction.in_flight),
        format!("{:.1}Mb/s", direction.delivery_rate as f64 * 8e-6),
        direction.resent_pkts.to_string(),
        limit.into(),
    ]
}
