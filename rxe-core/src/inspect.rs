//! Snapshots of a device's queues, for someone who wants to know why a program hangs.
//!
//! The names of the fields are those of `urxe stat --json`, and so must never change.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Totals;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    /// True if a thread held a lane's lock too long, so that its QPs and their share of the counters are
    /// missing.
    pub incomplete: bool,
    pub counters: BTreeMap<String, u64>,
    pub work: Work,
    pub peers: Vec<PeerSnapshot>,
    pub qps: Vec<QpSnapshot>,
    pub cqs: Vec<CqSnapshot>,
    pub srqs: Vec<SrqSnapshot>,
}

/// [`Totals`], by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Work {
    pub operations: BTreeMap<String, Operations>,
    pub served_bytes: u64,
    pub error_completions: BTreeMap<String, u64>,
    pub flushes: u64,
    pub sent_bytes: u64,
    pub rcvd_bytes: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Operations {
    pub count: u64,
    pub bytes: u64,
}

impl From<Totals> for Work {
    fn from(totals: Totals) -> Self {
        Self {
            operations: totals
                .operations()
                .map(|(kind, count, bytes)| (kind.into(), Operations { count, bytes }))
                .collect(),
            served_bytes: totals.served_bytes,
            error_completions: totals.errors().map(|(status, count)| (status.into(), count)).collect(),
            flushes: totals.flushes(),
            sent_bytes: totals.sent_bytes,
            rcvd_bytes: totals.rcvd_bytes,
        }
    }
}

/// A process that reliable QPs are connected to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerSnapshot {
    pub address: IpAddr,
    /// The start of the peer's range of QP numbers, which distinguishes processes at one address.
    pub first_qpn: u32,
    /// How many of our QPs are connected to the peer.
    pub qps: u32,
    /// True if the peer is a urxe process that has agreed to selective resending.
    pub selective: bool,
    /// The smoothed and the least round trip in microseconds, once there has been an answer.
    pub rtt_us: Option<u64>,
    pub min_rtt_us: Option<u64>,
    /// The direction to the peer, which carries SENDs and WRITEs.
    pub send: DirectionSnapshot,
    /// The direction from the peer, which carries the responses to READs and atomics.
    pub read: DirectionSnapshot,
}

/// One direction of the path to a peer. Sizes are in bytes on the link, and rates in bytes a second.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirectionSnapshot {
    pub congestion_window: u64,
    pub slow_start: bool,
    pub flow_window: u64,
    pub in_flight: u64,
    /// The rate over the last round trip, or zero if the path has been idle since.
    pub delivery_rate: u64,
    pub pacing_rate: Option<u64>,
    pub resent_pkts: u64,
    /// How often loss or ECN has cut the congestion window.
    pub congestion_events: u64,
    /// How often the receiver's socket buffer has overflowed.
    pub overflows: u64,
    pub limit: Limit,
}

/// What keeps one direction of a path from going faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    /// Nothing in the network: everything is sent as soon as it is posted.
    Program,
    /// The congestion window, or the pace that follows from it.
    Congestion,
    /// The flow window: the receiver reads no faster.
    Receiver,
    /// A limit that only a later version of urxe knows.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QpSnapshot {
    pub qpn: u32,
    #[serde(rename = "type")]
    pub kind: String,
    pub state: String,
    /// Zero for a receiving XRC QP.
    #[serde(default)]
    pub pd: u64,
    pub peer: Option<RemoteQp>,
    pub path_mtu: u32,
    /// The PSN of the next new request.
    pub sq_psn: u32,
    /// The PSN of the oldest unanswered request, or `sq_psn` if there is none.
    pub unacked_psn: u32,
    /// The PSN that the peer's next request should have.
    pub rq_psn: u32,
    pub sq: Use,
    pub rq: Option<Use>,
    pub send_cq: Option<u64>,
    pub recv_cq: Option<u64>,
    pub srq: Option<u64>,
    /// The `wr_id` of the oldest send that has not finished.
    pub oldest_wr_id: Option<u64>,
    pub stalls: Vec<Stall>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RemoteQp {
    pub address: IpAddr,
    pub qpn: u32,
}

/// The slots of a queue.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Use {
    pub used: u32,
    pub capacity: u32,
}

/// What a QP is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stall {
    /// Room in a CQ.
    CqFull,
    /// A receive to be posted by the peer.
    PeerNotReady,
    /// Any answer from the peer.
    PeerSilent,
    /// A receive to be posted by the QP's own program.
    NoReceive,
    /// The poll of a signaled completion, which is all that frees send slots in strict mode.
    SqFull,
    /// A reason that a later version has.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CqSnapshot {
    pub id: u64,
    #[serde(flatten)]
    pub slots: Use,
    /// How many QPs and XRC SRQs complete on this CQ. `None` if the snapshot is incomplete.
    #[serde(default)]
    pub users: Option<u64>,
    /// True if the CQ is armed, or has been polled while empty since the last snapshot.
    #[serde(default)]
    pub awaited: bool,
    /// The completions that are ready to be polled.
    pub entries: Vec<Completions>,
    /// The completions that are waiting for room.
    pub waiting: Vec<Completions>,
}

/// The completions of one work queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Completions {
    pub qpn: u32,
    pub queue: Queue,
    pub count: u64,
    pub failed: u64,
    /// The `wr_id`s of the oldest few.
    pub wr_ids: Vec<u64>,
    pub last_wr_id: u64,
    /// The time since the oldest one finished.
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Queue {
    Send,
    Recv,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SrqSnapshot {
    pub id: u64,
    #[serde(flatten)]
    pub slots: Use,
    /// Receives that no message has taken.
    pub available: u32,
    pub limit: u32,
    pub cq: Option<u64>,
    #[serde(default)]
    pub pd: u64,
}

/// The numbers of CQs and SRQs, by their addresses.
pub struct Ids(pub(crate) HashMap<usize, u64>);

impl Ids {
    pub fn of<T>(&self, object: Option<&Arc<T>>) -> Option<u64> {
        self.0.get(&Arc::as_ptr(object?).addr()).copied()
    }
}
