//! A host's socket buffer, and the times at which the host does not run.

use std::collections::VecDeque;

use rxe_core::Instant;

use crate::network::Frame;

/// What a stock Linux grants a socket at most.
pub const STOCK_BUFFER: usize = 425_984;
/// What the kernel keeps beside each datagram.
const OVERHEAD: usize = 768;

pub struct Unread {
    pub frame: Frame,
    pub arrival: Instant,
    /// True for the first packet to be queued after the socket dropped some.
    pub follows_overflow: bool,
}

pub struct Socket {
    frames: VecDeque<Unread>,
    has_overflowed: bool,
    free: usize,
    /// How many packets found the buffer full.
    pub dropped: u64,
    pub stalled_until: Instant,
}

impl Socket {
    pub fn new(size: usize) -> Self {
        Self {
            frames: VecDeque::new(),
            has_overflowed: false,
            free: size,
            dropped: 0,
            stalled_until: Instant::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn push(&mut self, frame: &Frame, arrival: Instant) {
        match self.free.checked_sub(frame.bytes.len() + OVERHEAD) {
            Some(free) => {
                self.free = free;
                let follows_overflow = std::mem::take(&mut self.has_overflowed);
                self.frames.push_back(Unread { frame: frame.clone(), arrival, follows_overflow });
            }
            None => (self.dropped, self.has_overflowed) = (self.dropped + 1, true),
        }
    }

    /// Takes out the oldest packets, up to `most`.
    pub fn read(&mut self, most: usize) -> Vec<Unread> {
        let frames: Vec<_> = self.frames.drain(..most.min(self.frames.len())).collect();
        self.free += frames.iter().map(|unread| unread.frame.bytes.len() + OVERHEAD).sum::<usize>();
        frames
    }
}
