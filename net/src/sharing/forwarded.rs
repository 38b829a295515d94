//! Datagrams that neighbours have passed on, until the receiver takes them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::message::Message;
use crate::{Datagrams, Sink, lock};

/// Beyond this many bytes datagrams are dropped, as by a full socket.
const CAPACITY: usize = 2 << 20;
const AT_A_TIME: usize = 64;

#[derive(Default)]
pub(super) struct Forwarded {
    messages: Mutex<VecDeque<Vec<u8>>>,
    /// Changed only with `messages` locked.
    bytes: AtomicUsize,
}

impl Forwarded {
    pub fn push(&self, datagrams: Datagrams<'_>) {
        self.push_encoded(Message::Forward(datagrams).to_vec());
    }

    pub fn push_encoded(&self, message: Vec<u8>) {
        let mut messages = lock(&self.messages);
        if self.bytes.load(Relaxed) + message.len() <= CAPACITY {
            self.bytes.fetch_add(message.len(), Relaxed);
            messages.push_back(message);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.load(Relaxed) == 0
    }

    #[cold]
    pub fn deliver(&self, sink: &mut impl Sink) -> usize {
        let mut delivered = 0;
        for message in std::iter::from_fn(|| self.pop()).take(AT_A_TIME) {
            if let Some(Message::Forward(datagrams)) = Message::decode(&message) {
                sink.receive(datagrams);
                delivered += 1;
            }
        }
        delivered
    }

    fn pop(&self) -> Option<Vec<u8>> {
        let mut messages = lock(&self.messages);
        let message = messages.pop_front()?;
        self.bytes.fetch_sub(message.len(), Relaxed);
        Some(message)
    }
}
