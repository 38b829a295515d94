//! The events of a history, and their descriptions.

use std::fmt;

use super::Packets;
use crate::inspect::Queue;
use crate::totals::STATUSES;
use crate::{Psn, QpState, Qpn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// Zero if the event concerns no QP.
    pub qpn: Qpn,
    /// Meaningful only if [`What::has_wr_id`].
    pub wr_id: u64,
    pub what: What,
}

/// A CQ's number in `urxe stat`, with its device's index in the process. Number zero means no CQ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CqId(pub(super) u32);

impl CqId {
    pub fn new(device: u8, number: u64) -> Self {
        Self(u32::from(device) << 24 | number as u32 & 0xff_ffff)
    }

    pub fn number(self) -> u32 {
        self.0 & 0xff_ffff
    }
}

impl fmt::Display for CqId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CQ {}", self.number())
    }
}

/// What happened. Kinds, statuses and states are stored as libibverbs' numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum What {
    PostedSend {
        kind: u8,
        is_signaled: bool,
        length: u32,
        psn: Psn,
        packets: u32,
    },
    /// `srq` is zero for a QP's own queue.
    PostedReceive {
        length: u32,
        srq: u32,
    },
    Refused {
        queue: Queue,
        errno: u8,
    },

    Sent(Packets),
    Received(Packets),
    /// Received, but discarded because the QP's state, type or peer did not match.
    Ignored(Packets),
    /// Dropped by an injected fault.
    Dropped(Packets),

    /// An unsignaled send has succeeded.
    Retired,
    Completed {
        queue: Queue,
        status: u8,
        length: u32,
    },
    /// The completion waits for room in its CQ.
    NoRoom,
    /// The completion went to a CQ that had overrun.
    Lost,
    /// An unfinished request was discarded by a reset of its QP.
    Discarded(Queue),
    /// Completions were removed: by a reset, those that waited for room; by a reconnect, the failed ones.
    Withdrawn {
        count: u32,
        by_reset: bool,
    },

    Polled {
        cq: CqId,
        status: u8,
    },
    PolledInVain(CqId),
    Armed {
        cq: CqId,
        solicited_only: bool,
    },
    /// The CQ has put an event into its channel.
    Notified(CqId),
    Resized {
        cq: CqId,
        entries: u32,
    },
    /// An asynchronous event of the QP, of `cq`, or of neither.
    Raised {
        kind: u8,
        cq: CqId,
    },

    /// The QP was created, with this send CQ and receive CQ.
    Created([CqId; 2]),
    /// The program has changed the QP's state.
    Moved(u8),
    /// The QP has entered SQE or the error state.
    Failed(u8),
    Destroyed([CqId; 2]),
}

impl Event {
    #[inline]
    pub fn of_qp(qpn: Qpn, what: What) -> Self {
        Self { qpn, wr_id: 0, what }
    }

    #[inline]
    pub fn of_no_qp(what: What) -> Self {
        Self::of_qp(Qpn::default(), what)
    }
}

impl What {
    pub const RESET: Self = Self::Moved(QpState::Reset as u8);

    pub fn has_wr_id(self) -> bool {
        use What::*;
        matches!(self, PostedSend { .. } | PostedReceive { .. } | Refused { .. } | Polled { .. })
            || matches!(self, Retired | Completed { .. } | NoRoom | Lost | Discarded(_))
    }

    pub fn packets(self) -> Option<Packets> {
        match self {
            Self::Sent(packets)
            | Self::Received(packets)
            | Self::Ignored(packets)
            | Self::Dropped(packets) => Some(packets),
            _ => None,
        }
    }

    /// Returns the CQ, if the event concerns a CQ as a whole.
    pub fn cq(self) -> Option<CqId> {
        use What::*;
        match self {
            PolledInVain(cq) | Armed { cq, .. } | Notified(cq) | Resized { cq, .. } | Raised { cq, .. } => {
                Some(cq).filter(|cq| cq.number() != 0)
            }
            _ => None,
        }
    }

    /// Returns the operation of a post, such as `RDMA WRITE`.
    pub fn operation(self) -> Option<&'static str> {
        Some(match self {
            Self::PostedReceive { .. } => "receive",
            Self::PostedSend { kind: 0, .. } => "SEND",
            Self::PostedSend { kind: 1, .. } => "RDMA WRITE",
            Self::PostedSend { kind: 2, .. } => "RDMA READ",
            Self::PostedSend { kind: 3, .. } => "compare and swap",
            Self::PostedSend { kind: 4, .. } => "fetch and add",
            Self::PostedSend { kind: 5, .. } => "bind",
            Self::PostedSend { kind: 6, .. } => "local invalidation",
            Self::PostedSend { kind: 8, .. } => "FLUSH",
            Self::PostedSend { kind: 9, .. } => "ATOMIC WRITE",
            Self::PostedSend { .. } => "fast registration",
            _ => return None,
        })
    }

    /// A completion's status as libibverbs spells it after `IBV_WC_`.
    pub fn status_name(status: u8) -> &'static str {
        STATUSES.get(usize::from(status)).unwrap_or(&"GENERAL_ERR")
    }
}

fn state_name(state: u8) -> &'static str {
    ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE"].get(usize::from(state)).unwrap_or(&"ERR")
}

fn event_name(kind: u8) -> &'static str {
    match kind {
        0 => "CQ_ERR",
        1 => "QP_FATAL",
        2 => "QP_REQ_ERR",
        3 => "QP_ACCESS_ERR",
        4 => "COMM_EST",
        5 => "SQ_DRAINED",
        8 => "DEVICE_FATAL",
        9 => "PORT_ACTIVE",
        10 => "PORT_ERR",
        11 => "LID_CHANGE",
        15 => "SRQ_LIMIT_REACHED",
        16 => "QP_LAST_WQE_REACHED",
        18 => "GID_CHANGE",
        _ => "UNKNOWN",
    }
}

impl fmt::Display for What {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = |queue| if queue == Queue::Send { "send" } else { "receive" };
        match *self {
            Self::PostedSend { is_signaled, length, psn, packets, .. } => {
                let signaled = if is_signaled { "signaled" } else { "unsignaled" };
                write!(f, "posted {} of {length} B, {signaled}", self.operation().unwrap_or_default())?;
                if packets > 0 { write!(f, ", PSN {:#08x}", psn.get()) } else { Ok(()) }
            }
            Self::PostedReceive { length, srq: 0 } => write!(f, "posted receive of {length} B"),
            Self::PostedReceive { length, srq } => write!(f, "posted receive of {length} B to SRQ {srq}"),
            Self::Refused { queue, errno } if i32::from(errno) == libc::ENOMEM => {
                write!(f, "post refused: the {} queue is full", noun(queue))
            }
            Self::Refused { queue, errno } => {
                write!(f, "post of a {} refused with errno {errno}", noun(queue))
            }
            Self::Sent(packets) => write!(f, "sent {packets}"),
            Self::Received(packets) => write!(f, "got {packets}"),
            Self::Ignored(packets) => {
                write!(f, "ignored {packets}: the QP's state, type or peer does not fit")
            }
            Self::Dropped(packets) => write!(f, "a fault dropped {packets}"),
            Self::Retired => f.write_str("succeeded unsignaled, with no completion"),
            Self::Completed { queue, status: 0, length } => {
                write!(f, "{} completed, {length} B", noun(queue))
            }
            Self::Completed { queue, status, .. } => {
                write!(f, "{} completed with IBV_WC_{}", noun(queue), Self::status_name(status))
            }
            Self::NoRoom => f.write_str("the completion waits: its CQ is full"),
            Self::Lost => f.write_str("the completion is lost: its CQ has overrun"),
            Self::Discarded(queue) => write!(f, "{} discarded, with no completion", noun(queue)),
            Self::Withdrawn { count, by_reset: true } => {
                write!(f, "completions that waited for room are discarded: {count}")
            }
            Self::Withdrawn { count, .. } => {
                write!(f, "the last connection's failed completions are discarded: {count}")
            }
            Self::Polled { cq, .. } => write!(f, "polled from {cq}"),
            Self::PolledInVain(cq) => write!(f, "polled {cq} and found nothing"),
            Self::Armed { cq, solicited_only: false } => write!(f, "armed {cq}"),
            Self::Armed { cq, .. } => write!(f, "armed {cq} for solicited completions only"),
            Self::Notified(cq) => write!(f, "{cq} raised its completion event"),
            Self::Resized { cq, entries } => write!(f, "resized {cq} to {entries}"),
            Self::Raised { kind, cq } if cq.number() != 0 => {
                write!(f, "{cq} raised IBV_EVENT_{}", event_name(kind))
            }
            Self::Raised { kind, .. } => write!(f, "raised IBV_EVENT_{}", event_name(kind)),
            Self::Created(_) => f.write_str("QP created"),
            Self::Moved(state) => write!(f, "QP moved to {}", state_name(state)),
            Self::Failed(state) => write!(f, "QP stopped, and is in {}", state_name(state)),
            Self::Destroyed(_) => f.write_str("QP destroyed"),
        }
    }
}
