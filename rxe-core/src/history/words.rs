//! Encodes an event as 64-bit words, for the ring buffer and for transfer to `urxe trace`.

use super::{CqId, Event, Packets, What};
use crate::inspect::Queue;
use crate::{Psn, Qpn};

/// The first tags of three groups: rare calls, calls that are made for each request, and packets.
const RARE_CALLS: u8 = 16;
const FREQUENT_CALLS: u8 = 32;
const PACKETS: u8 = 48;
/// A flag in the code byte of a posted send, whose lower bits hold its kind.
const SIGNALED: u8 = 0x80;

impl Event {
    pub const WORDS: usize = 3;

    /// Returns true if `words` encode a rare call, such as a destroy, for which a full stack walk is
    /// affordable.
    #[inline]
    pub fn is_rare_call(words: &[u64; Self::WORDS]) -> bool {
        (RARE_CALLS..FREQUENT_CALLS).contains(&(words[0] as u8))
    }

    /// Returns true if `words` encode a post, a poll or the arming of a CQ.
    #[inline]
    pub fn is_frequent_call(words: &[u64; Self::WORDS]) -> bool {
        (FREQUENT_CALLS..PACKETS).contains(&(words[0] as u8))
    }

    #[inline]
    pub fn is_of_packets(words: &[u64; Self::WORDS]) -> bool {
        words[0] as u8 >= PACKETS
    }

    /// The first word has a tag, a code, the QP and a PSN; the second the `wr_id`; and the third two numbers.
    #[inline(always)]
    pub fn words(self) -> [u64; Self::WORDS] {
        let plain = |tag, code, first, second| (tag, code, Psn::default(), first, second);
        let of_packets = |tag, Packets { name, psn, count }| (PACKETS + tag, name, psn, count, 0);
        let (tag, code, psn, first, second): (u8, u8, Psn, u32, u32) = match self.what {
            What::Retired => plain(1, 0, 0, 0),
            What::Completed { queue, status, length } => plain(2, status, length, queue as u32),
            What::NoRoom => plain(3, 0, 0, 0),
            What::Lost => plain(4, 0, 0, 0),
            What::Discarded(queue) => plain(5, 0, 0, queue as u32),
            What::Withdrawn { count, by_reset } => plain(6, by_reset.into(), count, 0),
            What::Notified(cq) => plain(7, 0, cq.0, 0),
            What::Raised { kind, cq } => plain(8, kind, cq.0, 0),
            What::Failed(state) => plain(9, state, 0, 0),
            What::Created([send, receive]) => plain(RARE_CALLS, 0, send.0, receive.0),
            What::Destroyed([send, receive]) => plain(RARE_CALLS + 1, 0, send.0, receive.0),
            What::Moved(state) => plain(RARE_CALLS + 2, state, 0, 0),
            What::Resized { cq, entries } => plain(RARE_CALLS + 3, 0, cq.0, entries),
            What::PostedSend { kind, is_signaled, length, psn, packets } => {
                (FREQUENT_CALLS, kind | if is_signaled { SIGNALED } else { 0 }, psn, length, packets)
            }
            What::PostedReceive { length, srq } => plain(FREQUENT_CALLS + 1, 0, length, srq),
            What::Refused { queue, errno } => plain(FREQUENT_CALLS + 2, errno, 0, queue as u32),
            What::Polled { cq, status } => plain(FREQUENT_CALLS + 3, status, cq.0, 0),
            What::PolledInVain(cq) => plain(FREQUENT_CALLS + 4, 0, cq.0, 0),
            What::Armed { cq, solicited_only } => plain(FREQUENT_CALLS + 5, solicited_only.into(), cq.0, 0),
            What::Sent(packets) => of_packets(0, packets),
            What::Received(packets) => of_packets(1, packets),
            What::Ignored(packets) => of_packets(2, packets),
            What::Dropped(packets) => of_packets(3, packets),
        };
        let head = u64::from(tag) | u64::from(code) << 8 | u64::from(self.qpn.get()) << 16;
        [head | u64::from(psn.get()) << 40, self.wr_id, u64::from(first) | u64::from(second) << 32]
    }

    /// Decodes [`Self::words`]. Returns `None` for a tag that only a later version knows.
    pub fn from_words([head, wr_id, numbers]: [u64; Self::WORDS]) -> Option<Self> {
        let (tag, code, psn) = (head as u8, (head >> 8) as u8, Psn::new((head >> 40) as u32));
        let (first, second) = (numbers as u32, (numbers >> 32) as u32);
        let queue = if second == Queue::Send as u32 { Queue::Send } else { Queue::Recv };
        let (cq, packets) = (CqId(first), Packets { name: code, psn, count: first });
        let what = match (tag & 0xf0, tag & 0x0f) {
            (0, 1) => What::Retired,
            (0, 2) => What::Completed { queue, status: code, length: first },
            (0, 3) => What::NoRoom,
            (0, 4) => What::Lost,
            (0, 5) => What::Discarded(queue),
            (0, 6) => What::Withdrawn { count: first, by_reset: code != 0 },
            (0, 7) => What::Notified(cq),
            (0, 8) => What::Raised { kind: code, cq },
            (0, 9) => What::Failed(code),
            (RARE_CALLS, 0) => What::Created([cq, CqId(second)]),
            (RARE_CALLS, 1) => What::Destroyed([cq, CqId(second)]),
            (RARE_CALLS, 2) => What::Moved(code),
            (RARE_CALLS, 3) => What::Resized { cq, entries: second },
            (FREQUENT_CALLS, 0) => {
                let (kind, is_signaled) = (code & !SIGNALED, code & SIGNALED != 0);
                What::PostedSend { kind, is_signaled, length: first, psn, packets: second }
            }
            (FREQUENT_CALLS, 1) => What::PostedReceive { length: first, srq: second },
            (FREQUENT_CALLS, 2) => What::Refused { queue, errno: code },
            (FREQUENT_CALLS, 3) => What::Polled { cq, status: code },
            (FREQUENT_CALLS, 4) => What::PolledInVain(cq),
            (FREQUENT_CALLS, 5) => What::Armed { cq, solicited_only: code != 0 },
            (PACKETS, 0) => What::Sent(packets),
            (PACKETS, 1) => What::Received(packets),
            (PACKETS, 2) => What::Ignored(packets),
            (PACKETS, 3) => What::Dropped(packets),
            _ => return None,
        };
        Some(Self { qpn: Qpn::new((head >> 16) as u32), wr_id, what })
    }
}

#[test]
fn every_kind_of_event_comes_back_from_its_words() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut kinds = std::collections::HashSet::new();
    for tag in (0..=u8::MAX).cycle().take(25_600) {
        let words = [rng.u64(..) << 8 | u64::from(tag), rng.u64(..), rng.u64(..) >> rng.u32(..40)];
        let Some(event) = Event::from_words(words) else { continue };
        assert_eq!(Event::from_words(event.words()), Some(event));
        assert_eq!(Event::is_of_packets(&words), event.what.packets().is_some());
        kinds.insert(std::mem::discriminant(&event.what));
    }
    assert_eq!(kinds.len(), 23);
}
