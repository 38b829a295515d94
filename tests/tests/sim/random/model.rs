//! What the programs have done, and so what they may expect.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use rxe_core::cm::CommId;
use rxe_core::{CompletionKind, Qpn, Sge};

use crate::rig::FastRegion;
use crate::shared::fixture::*;

const FILLER: u8 = 0xee;

/// One work request's own memory: up to four pieces, with gaps round them that nothing may touch.
pub struct Buffer {
    pub region: Region,
    pieces: Vec<Range<usize>>,
}

impl Buffer {
    pub fn new(host: &Host, len: usize, rng: &mut Rng) -> Self {
        let mut cuts: Vec<_> = (0..rng.usize(..4)).map(|_| rng.usize(..=len)).chain([0, len]).collect();
        cuts.sort_unstable();
        let pieces = (1..).zip(cuts.windows(2)).map(|(gaps, cut)| cut[0] + gaps..cut[1] + gaps).collect();
        Self { region: host.region_of(vec![FILLER; len + cuts.len()], Access::LOCAL_WRITE), pieces }
    }

    pub fn sges(&self) -> Vec<Sge> {
        self.pieces.iter().map(|piece| self.region.sge(piece.start as u64, piece.len() as u32)).collect()
    }

    pub fn fill(&self, mut data: &[u8]) {
        for piece in &self.pieces {
            self.region.write(piece.start, data.split_off(..piece.len()).unwrap());
        }
    }

    /// The message of `len` bytes that the device has placed here.
    pub fn landed(&self, len: usize) -> Vec<u8> {
        let (mut message, mut end) = (Vec::with_capacity(len), 0);
        self.region.bytes.with(|bytes| {
            for piece in &self.pieces {
                assert_eq!([bytes[piece.start - 1], bytes[piece.end]], [FILLER; 2], "bytes land in a gap");
                let part = piece.len().min(len - message.len());
                message.extend_from_slice(&bytes[piece.start..][..part]);
                end = if part > 0 { piece.start + part } else { end };
            }
        });
        assert_eq!(message.len(), len, "the message is longer than its buffer");
        assert!(len == 0 || self.region.bytes.written_to() == end, "the last byte does not land last");
        message
    }
}

/// Where a message is bound for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receiver {
    End(usize),
    /// A receive queue behind the peer, on XRC.
    Queue(usize),
    Group,
}

/// A send work request. Its `wr_id` is its index among its end's requests.
pub struct Request {
    pub operation: Operation,
    pub kind: CompletionKind,
    pub flags: SendFlags,
    pub to: Receiver,
    /// The data that the request carries or, for a READ or an atomic, must bring back.
    pub data: Vec<u8>,
    /// The part of the peer's arena that it touches.
    pub place: Range<usize>,
    pub buffer: Option<Buffer>,
    pub last_psn: Psn,
    /// The status that the request must end with, if its connection lasts until then.
    pub fate: Status,
    /// The ends that have received it.
    pub received_by: Vec<usize>,
}

impl Request {
    /// Returns what the receiver's completion says beside the data, if the request takes a receive.
    pub fn announcement(&self) -> Option<(CompletionKind, Extra)> {
        match self.operation {
            Operation::Send(extra) => Some((CompletionKind::Receive, extra)),
            Operation::Write(_, word) => Some((CompletionKind::ReceiveWrite, Extra::Immediate(word?))),
            _ => None,
        }
    }

    pub fn must_complete(&self) -> bool {
        self.flags.contains(SendFlags::SIGNALED) || self.fate != Success
    }

    pub fn changes_arena(&self) -> bool {
        matches!(self.operation, Operation::Write(..) | Operation::Atomic(..) | Operation::AtomicWrite(..))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.place.start < other.place.end && other.place.start < self.place.end
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// The connection manager is at work. Only receives may be posted.
    Connecting,
    Connected,
    /// Last WQE Reached has come, and all that could be polled then has been.
    Emptied,
    /// Reset or destroyed, and all that could be polled then has been. Receives from an SRQ may follow.
    Leaving,
    /// Any such SRQ receives have been polled too.
    Gone,
}

/// A QP, from one reset to the next.
pub struct Endpoint {
    pub qp: Option<Qp>,
    pub qpn: Qpn,
    pub host: usize,
    pub setup: Setup,
    /// The index of the peer end. A UD QP is its own peer.
    pub peer: usize,
    pub life: Life,
    pub send_cq: usize,
    /// The receive queues that this QP takes from.
    pub queues: Vec<usize>,
    pub requests: Vec<Request>,
    /// How many of `requests` are known to have ended.
    pub ended: usize,
    pub next_psn: Psn,
    /// The latest of the peer's PSNs that this QP has answered on the wire.
    pub answered: Option<Psn>,
    /// True if something was done to this QP or its peer that may break it, so that a failure is no bug.
    pub is_excused: bool,
    /// True if what is posted now can only be flushed.
    pub is_poisoned: bool,
    pub in_group: bool,
    /// What the peer reads and writes.
    pub arena: Region,
    /// What the peer's arena holds once all the requests here are done.
    pub shadow: Vec<u8>,
    /// A fast region, and whether it is valid once all the requests here are done.
    pub fast_region: (FastRegion, bool),
    pub comm_id: Option<CommId>,
    pub uses_manager: bool,
}

impl Endpoint {
    pub fn is_reliable(&self) -> bool {
        !matches!(self.setup.kind, QpType::Uc | QpType::Ud)
    }

    pub fn state(&self) -> QpState {
        self.qp.as_ref().map_or(QpState::Reset, |qp| qp.query().unwrap().state)
    }

    pub fn may_send(&self) -> bool {
        self.life == Life::Connected && self.setup.kind != QpType::XrcRecv
    }

    pub fn outstanding(&self) -> &[Request] {
        &self.requests[self.ended..]
    }

    /// Returns how many completions the send queue still owes, at least.
    pub fn owed(&self) -> usize {
        self.outstanding().iter().filter(|request| request.must_complete()).count()
    }
}

pub enum Owner {
    End(usize),
    Srq(Srq),
    Xrc(Srq, u32),
}

/// A receive queue of any kind.
pub struct Queue {
    pub owner: Owner,
    pub host: usize,
    pub depth: usize,
    /// The receives that have not completed, oldest first.
    pub posted: VecDeque<(u64, Buffer)>,
    pub ever_posted: usize,
    /// For each end that takes from this queue: the CQ of its receives, and the latest that has completed.
    pub users: Vec<User>,
    /// True if a reset may have discarded some of `posted`. That never happens to an SRQ.
    pub has_lost_some: bool,
}

pub struct User {
    pub end: usize,
    pub cq: usize,
    pub latest: u64,
}

impl Queue {
    pub fn srq(&self) -> Option<&Srq> {
        match &self.owner {
            Owner::End(_) => None,
            Owner::Srq(srq) | Owner::Xrc(srq, _) => Some(srq),
        }
    }
}

pub struct Watched {
    pub cq: Cq,
    pub host: usize,
    pub capacity: u32,
    pub arms: u32,
    pub armed: Option<Armed>,
}

pub struct Armed {
    pub solicited_only: bool,
    pub wake_ups_before: u32,
    /// How many of the next completions may have been in the CQ before it was armed.
    pub older: u32,
}
