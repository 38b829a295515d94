//! Decides whether a duplicate SEND or WRITE is acknowledged.
//!
//! Kernel rxe loses its place in a READ if an ACK with an earlier PSN arrives between two of its responses.
//! It then completes the READ with success and part of the data, and its QP fails. So after a READ of several
//! packets, a duplicate gets no ACK at first. A go-back-N requester repeats the READ too, whose response
//! acknowledges everything before it. Any other requester gets its ACK when it tries again.

use crate::{Instant, Interval};

/// Copies of a packet that come closer together than this were made by the network, not by the requester.
const LEAST_RETRY_INTERVAL: Interval = Interval::from_millis(1);

#[derive(Clone, Copy, Default)]
pub(super) enum DuplicateAcks {
    #[default]
    Prompt,
    /// A READ of several packets has been executed since the last SEND or WRITE.
    BehindRead,
    /// The latest duplicate that got no ACK, with no READ repeated since.
    Withheld { psn: u64, at: Instant },
}

impl DuplicateAcks {
    pub fn note_read(&mut self, packets: u32) {
        if packets > 1 {
            *self = Self::BehindRead;
        }
    }

    pub fn note_repeated_read(&mut self) {
        if let Self::Withheld { .. } = self {
            *self = Self::BehindRead;
        }
    }

    /// Returns true if the duplicate at `psn` should be acknowledged.
    pub fn allow(&mut self, psn: u64, now: Instant) -> bool {
        match *self {
            Self::Prompt => true,
            Self::Withheld { psn: latest, at } if psn <= latest => now >= at + LEAST_RETRY_INTERVAL,
            _ => {
                *self = Self::Withheld { psn, at: now };
                false
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behind_a_long_read_a_duplicate_is_acknowledged_only_when_retried_without_the_read() {
        let (mut acks, start) = (DuplicateAcks::default(), Instant::default());
        let later = start + LEAST_RETRY_INTERVAL;
        acks.note_read(1);
        assert!(acks.allow(5, start));

        acks.note_read(2);
        assert!(!acks.allow(5, start) && !acks.allow(5, start) && !acks.allow(6, start));
        acks.note_repeated_read();
        assert!(!acks.allow(5, later) && !acks.allow(6, later));
        assert!(acks.allow(5, later + LEAST_RETRY_INTERVAL));
    }
}
