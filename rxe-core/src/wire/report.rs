//! urxe's extension to an ACK or a sequence error NAK, used only with a peer that has agreed to it. It lists
//! the later packets that the responder holds, like TCP's SACK (RFC 2018), and describes the responder's
//! socket.
//!
//! The report is the packet's payload, in words of 32 bits in network order:
//!
//! | Word | Content |
//! |---|---|
//! | 0 | Flags (8 bits), and the wait in microseconds (24) |
//! | 1 | The horizon |
//! | 2, 3 and so on | The first PSN of a block, and the PSN behind its last |

use std::ops::Range;

use zerocopy::FromBytes;
use zerocopy::network_endian::U32;

use crate::{Interval, Psn};

const HAS_GAP: u32 = 1 << 24;
const IS_PARTIAL: u32 = 1 << 25;
const HAS_OVERFLOWED: u32 = 1 << 26;
const IS_FOR_DUPLICATE: u32 = 1 << 27;
const LONGEST_WAIT: u32 = (1 << 24) - 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// How long the newest request waited in the responder's socket.
    pub wait: Interval,
    /// True if that socket has just overflowed, which explains the gaps.
    pub has_overflowed: bool,
    /// True if a request has arrived twice, like TCP's D-SACK (RFC 2883).
    pub is_for_duplicate: bool,
    /// Set while there is a gap. Below this PSN, whatever is neither acknowledged nor in a block is missing.
    pub horizon: Option<Psn>,
    /// True if the responder has received packets beyond the horizon, which this report does not describe.
    pub is_partial: bool,
    /// The ranges of requests that the responder holds, lowest first.
    pub blocks: Vec<Range<Psn>>,
}

impl Report {
    /// How many blocks fit into a payload of `bytes`.
    pub const fn most_blocks(bytes: u32) -> usize {
        bytes as usize / 8 - 1
    }

    /// Returns `None` if `payload` is empty or is not a report.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let ([head, horizon], blocks) = <[[U32; 2]]>::ref_from_bytes(payload).ok()?.split_first()?;
        let has = |flag: u32| head.get() & flag != 0;
        Some(Self {
            wait: Interval::from_micros((head.get() & LONGEST_WAIT).into()),
            has_overflowed: has(HAS_OVERFLOWED),
            is_for_duplicate: has(IS_FOR_DUPLICATE),
            horizon: has(HAS_GAP).then(|| Psn::new(horizon.get())),
            is_partial: has(IS_PARTIAL),
            blocks: blocks.iter().map(|[start, end]| Psn::new(start.get())..Psn::new(end.get())).collect(),
        })
    }

    pub fn payload_len(&self) -> u32 {
        8 + 8 * self.blocks.len() as u32
    }

    /// Writes the report. `payload` must have [`Self::payload_len`] bytes.
    pub fn write(&self, payload: &mut [u8]) {
        let flags = [
            (self.horizon.is_some(), HAS_GAP),
            (self.is_partial, IS_PARTIAL),
            (self.has_overflowed, HAS_OVERFLOWED),
            (self.is_for_duplicate, IS_FOR_DUPLICATE),
        ];
        let flags: u32 = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).sum();
        let wait = (self.wait.as_nanos() / 1000).min(LONGEST_WAIT.into()) as u32;
        let blocks = self.blocks.iter().flat_map(|block| [block.start.get(), block.end.get()]);
        let words = [flags | wait, self.horizon.map_or(0, Psn::get)].into_iter().chain(blocks);
        payload.as_chunks_mut().0.iter_mut().zip(words).for_each(|(room, word)| *room = word.to_be_bytes());
    }
}

#[test]
fn a_report_parses_back() {
    let report = Report {
        wait: Interval::from_micros(700),
        has_overflowed: true,
        horizon: Some(Psn::new(9)),
        blocks: vec![Psn::new(0xff_fffe)..Psn::new(2), Psn::new(5)..Psn::new(9)],
        ..Report::default()
    };
    let mut bytes = vec![0; report.payload_len() as usize];
    report.write(&mut bytes);
    assert_eq!(bytes[..8], [5, 0, 0x02, 0xbc, 0, 0, 0, 9]);
    assert_eq!([&bytes[..], &bytes[..12], &[]].map(Report::parse), [Some(report), None, None]);
}
