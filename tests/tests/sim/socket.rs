//! A host's socket buffer, and the times at which the host does not run.

use std::collections::VecDeque;

use rxe_core::Instant;

use crate::network::Frame;

/// What a stock Linux grants a socket at most.
pub const STOCK_BUFFER: usize = 425_984;
/// What the kernel keeps beside each datagram.
const OVERHEAD: usize = 768;

pub struct Socket {
    frames: VecDeque<Frame>,
    free: usize,
    /// Packets that found it full.
    pub dropped: u64,
    pub stalled_until: Instant,
}

impl Socket {
    pub fn new(size: usize) -> Self {
        Self { frames: VecDeque::new(), free: size, dropped: 0, stalled_until: Instant::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn push(&mut self, frame: &Frame) {
        match self.free.checked_sub(frame.bytes.len() + OVERHEAD) {
            Some(free) => {
                self.free = free;
                self.frames.push_back(frame.clone());
            }
            None => self.dropped += 1,
        }
    }

    /// Takes out the oldest packets, up to `most`.
    pub fn read(&mut self, most: usize) -> Vec<Frame> {
        let frames: Vec<_> = self.frames.drain(..most.min(self.frames.len())).collect();
        self.free += frames.iter().map(|frame| frame.bytes.len() + OVERHEAD).sum::<usize>();
        frames
    }
}
