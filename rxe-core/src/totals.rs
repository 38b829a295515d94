//! Work done, by kind and by outcome.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{CompletionKind, Status};

const KINDS: [&str; 12] = [
    "send",
    "write",
    "read",
    "compare_swap",
    "fetch_add",
    "bind",
    "local_invalidate",
    "flush",
    "atomic_write",
    "register",
    "receive",
    "receive_write",
];

/// The completion statuses as libibverbs spells them, indexed by value.
pub(crate) const STATUSES: [&str; 14] = [
    "SUCCESS",
    "LOC_LEN_ERR",
    "LOC_QP_OP_ERR",
    "LOC_EEC_OP_ERR",
    "LOC_PROT_ERR",
    "WR_FLUSH_ERR",
    "MW_BIND_ERR",
    "BAD_RESP_ERR",
    "LOC_ACCESS_ERR",
    "REM_INV_REQ_ERR",
    "REM_ACCESS_ERR",
    "REM_OP_ERR",
    "RETRY_EXC_ERR",
    "RNR_RETRY_EXC_ERR",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Totals {
    /// QPs made.
    pub qps: u64,
    /// Times that a QP was connected to a peer.
    pub connections: u64,
    /// UDP payload sent, and received by a QP.
    pub sent_bytes: u64,
    pub rcvd_bytes: u64,
    /// The bytes that peers have written, read or changed atomically.
    pub served_bytes: u64,
    /// Successful work requests, signaled or not, and their bytes.
    succeeded: [[u64; 2]; KINDS.len()],
    failed: [u64; STATUSES.len()],
}

#[inline]
fn index(kind: CompletionKind) -> usize {
    match kind {
        CompletionKind::Flush => 7,
        CompletionKind::AtomicWrite => 8,
        CompletionKind::Register => 9,
        CompletionKind::Receive => 10,
        CompletionKind::ReceiveWrite => 11,
        _ => kind as usize,
    }
}

impl Totals {
    #[inline]
    pub(crate) fn count_success(&mut self, kind: CompletionKind, len: u32) {
        let [count, bytes] = &mut self.succeeded[index(kind)];
        (*count, *bytes) = (*count + 1, *bytes + u64::from(len));
    }

    #[cold]
    pub(crate) fn count_failure(&mut self, status: Status) {
        self.failed[status as usize] += 1;
    }

    /// Returns the name, count and bytes of each kind of work request that has succeeded.
    pub fn operations(&self) -> impl Iterator<Item = (&'static str, u64, u64)> + use<> {
        let all = KINDS.into_iter().zip(self.succeeded);
        all.map(|(name, [count, bytes])| (name, count, bytes)).filter(|&(_, count, _)| count > 0)
    }

    /// Returns the name and count of each error status that has occurred, except flushes.
    pub fn errors(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let all = STATUSES.into_iter().zip(self.failed);
        all.filter(|&(name, count)| count > 0 && name != STATUSES[Status::Flushed as usize])
    }

    pub fn flushes(&self) -> u64 {
        self.failed[Status::Flushed as usize]
    }

    /// Returns true if any message has been sent or received.
    pub fn has_traffic(&self) -> bool {
        use CompletionKind::*;
        let kinds = [Send, Write, Read, CompareSwap, FetchAdd, Flush, AtomicWrite, Receive, ReceiveWrite];
        self.served_bytes > 0 || kinds.into_iter().any(|kind| self.succeeded[index(kind)][0] > 0)
    }

    /// Returns the larger of the bytes that this device requested and the bytes that it received or served,
    /// which estimates its traffic without counting a message twice.
    pub fn traffic_bytes(&self) -> u64 {
        let (requests, receives) = self.succeeded.split_at(index(CompletionKind::Receive));
        let asked = requests.iter().map(|[_, bytes]| bytes).sum::<u64>();
        asked.max(receives[0][1] + self.served_bytes)
    }
}
